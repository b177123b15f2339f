"""The `export` commands."""

import csv
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO, TypeVar

import typer

from lymph_dicom.cli.listing import format_count, print_document, write_json
from lymph_dicom.cli.options import (
    AnalysisFilterOptions,
    DatabaseOptions,
    SlideFilterOptions,
    expand_option_groups,
)
from lymph_dicom.cli.output import JsonFlag, show_progress
from lymph_dicom.errors import LymphDicomError
from lymph_dicom.outputs.records import Record, format_csv_cell, list_columns, write_csv
from lymph_dicom.service.admin.actor import get_current_username
from lymph_dicom.utils.files import CSV_ENCODING
from lymph_dicom.utils.text import escape_control_characters

if TYPE_CHECKING:
    from lymph_dicom.service.admin.result_export import ResultExport

commands = typer.Typer()
group = typer.Typer(help="Export results, measurements or verified labels.", no_args_is_help=True)
commands.add_typer(group, name="export")

Item = TypeVar("Item")
OutputPathOption = Annotated[
    Path | None, typer.Option("--out", metavar="FILE", help="A new file [default: standard output].")
]
OutputDirectoryOption = Annotated[Path, typer.Option("--out", metavar="DIR", help="A new directory.")]
CsvFlag = Annotated[bool, typer.Option("--csv", help="Write CSV, which is the default.")]
AllRunsFlag = Annotated[bool, typer.Option("--all-runs", help="Include superseded runs.")]


@group.command("results")
@expand_option_groups
def export_results(
    slide_options: SlideFilterOptions,
    analysis_options: AnalysisFilterOptions,
    database_options: DatabaseOptions,
    all_runs: AllRunsFlag = False,
    output_path: OutputPathOption = None,
    as_json: JsonFlag = False,
    as_csv: CsvFlag = False,
) -> None:
    """Write one row per result: verdict, counts, measurements, model and caveats."""
    with _open_export("results", slide_options, analysis_options, database_options, all_runs) as export:
        _write_records(export.iter_results, output_path, as_json, as_csv)


@group.command("regions")
@expand_option_groups
def export_regions(
    slide_options: SlideFilterOptions,
    analysis_options: AnalysisFilterOptions,
    database_options: DatabaseOptions,
    all_runs: AllRunsFlag = False,
    output_path: OutputPathOption = None,
    as_json: JsonFlag = False,
    as_csv: CsvFlag = False,
) -> None:
    """Write one row per region: its verdict, counts and measurements."""
    with _open_export("regions", slide_options, analysis_options, database_options, all_runs) as export:
        _write_records(export.iter_regions, output_path, as_json, as_csv)


@group.command("geojson")
@expand_option_groups
def export_geojson(
    output_directory: OutputDirectoryOption,
    slide_options: SlideFilterOptions,
    analysis_options: AnalysisFilterOptions,
    database_options: DatabaseOptions,
    all_runs: AllRunsFlag = False,
) -> None:
    """Write one GeoJSON file per result, with its regions and nuclei, for QuPath."""
    from lymph_dicom.service.admin.result_export import validate_empty_directory
    from lymph_dicom.utils.files import open_atomic_writer

    validate_empty_directory(output_directory)
    with _open_export("geojson", slide_options, analysis_options, database_options, all_runs) as export:
        output_directory.mkdir(parents=True, exist_ok=True)
        for name, write_file in _track_progress(
            export.iter_geojson_writers(), len(export.run_ids), output_directory
        ):
            with open_atomic_writer(output_directory / name) as file:
                write_file(file)


@group.command("nuclei")
@expand_option_groups
def export_nuclei(
    slide_options: SlideFilterOptions,
    analysis_options: AnalysisFilterOptions,
    database_options: DatabaseOptions,
    all_runs: AllRunsFlag = False,
    output_path: OutputPathOption = None,
) -> None:
    """Write CSV with one row per nucleus, or per tissue patch if the analysis classifies patches."""
    with (
        _open_export("nuclei", slide_options, analysis_options, database_options, all_runs) as export,
        _open_output(output_path, is_csv=True) as file,
    ):
        writer = csv.DictWriter(file, export.list_object_columns())
        writer.writeheader()
        for run, table in _track_progress(export.iter_object_tables(), len(export.run_ids), output_path):
            run_cells = {key: format_csv_cell(value) for key, value in run.items()}
            writer.writerows(run_cells | row for row in table)


@group.command("labels")
@expand_option_groups
def export_verified_labels(
    output_directory: OutputDirectoryOption,
    slide_options: SlideFilterOptions,
    database_options: DatabaseOptions,
    copy_images: Annotated[bool, typer.Option("--copy", help="Copy the slides instead of linking.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write the verified verdicts as a manifest for `calibrate`."""
    from lymph_dicom.service.admin.label_export import export_labels
    from lymph_dicom.service.admin.result_export import record_export

    with database_options.open_database() as (database, _), show_progress("Exporting") as progress:
        slide_filter = slide_options.build_filter(database)
        export = export_labels(database, slide_filter, output_directory, copy_images, progress)
        record_export(database, get_current_username(), "labels", slide_filter, export.label_count)
    if as_json:
        print_document(
            {"manifest": export.manifest_path, "count": export.label_count, "left_out": export.skip_reasons}
        )
        return
    for slide_id, reason in export.skip_reasons.items():
        print(escape_control_characters(f"Skipped slide {slide_id}. {reason}"))
    labels = format_count(export.label_count, "label")
    print(f"Wrote {labels}. Next: lymph-dicom calibrate {export.manifest_path}")


@contextmanager
def _open_export(
    export_type: str,
    slide_options: SlideFilterOptions,
    analysis_options: AnalysisFilterOptions,
    database_options: DatabaseOptions,
    all_runs: bool,
) -> Iterator["ResultExport"]:
    """Select the runs and audit the export; afterwards, print the totals to standard error."""
    from lymph_dicom.service.admin.result_export import ResultExport, record_export

    with database_options.open_database() as (database, _):
        slide_filter = slide_options.build_filter(database, **vars(analysis_options))
        export = ResultExport.from_filter(database, slide_filter, all_runs)
        record_export(database, get_current_username(), export_type, slide_filter, len(export.run_ids))
        yield export
    message = f"Exported {format_count(len(export.run_ids), 'run')}."
    if export.skipped_slide_count:
        message += f" Skipped {format_count(export.skipped_slide_count, 'slide')} with no current result."
    typer.echo(message, err=True)


def _write_records(
    iter_records: Callable[[], Iterable[Record]], output_path: Path | None, as_json: bool, as_csv: bool
) -> None:
    """Stream the records. CSV takes two passes, because its columns differ between analyses."""
    as_json = as_json or bool(output_path and output_path.suffix.lower() == ".json" and not as_csv)
    with _open_output(output_path, is_csv=not as_json) as file:
        if as_json:
            write_json(iter_records(), file)
        else:
            columns = list_columns(iter_records()) or ["slide"]
            write_csv(columns, (map(record.get, columns) for record in iter_records()), file)


@contextmanager
def _open_output(output_path: Path | None, is_csv: bool) -> Iterator[TextIO]:
    if not output_path:
        yield sys.stdout
        return
    from lymph_dicom.utils.files import open_atomic_writer

    if output_path.exists() or not output_path.parent.is_dir():
        raise LymphDicomError(
            f"Cannot create {output_path}. --out must be a new file in an existing directory."
        )
    with open_atomic_writer(output_path) as file:
        text_file = TextIOWrapper(file, CSV_ENCODING if is_csv else "utf-8", newline="")
        yield text_file
        text_file.detach()


def _track_progress(items: Iterable[Item], item_count: int, output_path: Path | None) -> Iterator[Item]:
    if not output_path and sys.stdout.isatty():  # A progress bar would overwrite the rows.
        yield from items
        return
    with show_progress("Exporting") as progress:
        for completed_count, item in enumerate(items, start=1):
            yield item
            progress(completed_count, item_count)
