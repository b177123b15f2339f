"""The `evaluate nuclear-size` command."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from lymph_dicom.cli.commands.analyze import DefaultSpeciesOption, ModelOption, ProfileOption
from lymph_dicom.cli.commands.calibrate import MANIFEST_HELP, print_confusion
from lymph_dicom.cli.options import (
    DatabaseOptions,
    SinceOption,
    SlideFilterOptions,
    UntilOption,
    expand_option_groups,
)
from lymph_dicom.cli.output import JsonFlag, print_json, print_table, show_progress
from lymph_dicom.utils.text import escape_control_characters

UNBLINDED_NOTE = (
    "The labels are verified verdicts. Reviewers saw the algorithm's verdict first, so agreement is likely "
    "to be higher than in a blinded study."
)


@expand_option_groups
def evaluate_nuclear_size(
    database_options: DatabaseOptions,
    manifest: Annotated[Path | None, typer.Argument(help=MANIFEST_HELP)] = None,
    verified: Annotated[
        bool,
        typer.Option(
            "--verified", help="Use the service's verified slides instead of a manifest; read only."
        ),
    ] = False,
    since: SinceOption = None,
    until: UntilOption = None,
    profile: ProfileOption = "default",
    model: ModelOption = None,
    default_species: DefaultSpeciesOption = "dog",
    output_directory: Annotated[
        Path | None,
        typer.Option("--out", file_okay=False, help="A directory for validation.pdf and validation.json."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Validate a profile on labeled cases that it was not fitted to."""
    from lymph_dicom.analyses.base import AnalysisConfig
    from lymph_dicom.training.validation.evaluation import PDF_FILE_NAME, evaluate_profile
    from lymph_dicom.training.validation.text import STATISTIC_HEADINGS, list_statistic_rows

    if verified == bool(manifest):
        raise typer.BadParameter("Give either MANIFEST or --verified.")
    if manifest and (since or until):
        raise typer.BadParameter("--since and --until apply only with --verified.")
    config = AnalysisConfig(model=model, profile=profile)
    with show_progress("Validating") as progress:
        if manifest:
            report = evaluate_profile(manifest, config, default_species, output_directory, progress)
        else:
            slide_options = SlideFilterOptions(since=since, until=until)
            with _export_verified_slides(database_options, slide_options) as (path, source, notes):
                report = evaluate_profile(
                    path, config, default_species, output_directory, progress, source, notes
                )
    if as_json:
        print_json(report)
        return
    lines = [
        *(
            f"Line {row['line']}, case {row['case']}: labeled {row['label']}; {row['headline']}"
            for row in report["discordant"]
        ),
        *(
            f"Line {row['line']}, case {row['case']}: omitted, since {row['reason']}"
            for row in report["omitted"]
        ),
        *report["notes"],
        f"Wrote {output_directory / PDF_FILE_NAME} and its JSON."
        if output_directory
        else "Give --out DIR for the PDF.",
    ]
    print(
        escape_control_characters(
            f"Profile {report['profile']}, on {report['images']:,} images of {report['cases']:,} cases"
        )
    )
    print_confusion(report["confusion"])
    print_table(STATISTIC_HEADINGS, list_statistic_rows(report))
    print(*map(escape_control_characters, lines), sep="\n")


@contextmanager
def _export_verified_slides(
    database_options: DatabaseOptions, slide_options: SlideFilterOptions
) -> Iterator[tuple[Path, str, list[str]]]:
    """Yield a temporary manifest of links to the verified slides, a description of it, and notes."""
    from lymph_dicom.service.admin.label_export import export_labels

    with TemporaryDirectory() as directory:
        with database_options.open_database() as (database, _):
            slide_filter = slide_options.build_filter(database)
            export = export_labels(database, slide_filter, Path(directory), False, lambda *_: None)
        period = f" since {slide_options.since}" * bool(
            slide_options.since
        ) + f" until {slide_options.until}" * bool(slide_options.until)
        skipped = [
            f"Slide {slide_id} was skipped. {reason}" for slide_id, reason in export.skip_reasons.items()
        ]
        yield export.manifest_path, f"The service's verified slides{period}", [UNBLINDED_NOTE, *skipped]
