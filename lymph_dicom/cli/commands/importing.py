"""The `import` command."""

from pathlib import Path
from typing import Annotated

import typer

from lymph_dicom.cli.commands.retrieve import report_slides
from lymph_dicom.cli.options import (
    DatabaseOptions,
    PacsOption,
    WaitFlag,
    expand_option_groups,
    make_text_option,
    translate_database_errors,
)
from lymph_dicom.cli.output import JsonFlag, show_progress
from lymph_dicom.errors import NotFoundError
from lymph_dicom.service.admin.actor import get_current_username
from lymph_dicom.utils.text import escape_control_characters

MANIFEST_HELP = (
    "A CSV file with the column slide, and any of patient_id, patient_name, accession, species, mpp."
)
PATTERN_HELP = "Take the identity from the file name, as in '{accession}_{patient_id}_*'."

commands = typer.Typer()


@commands.command("import")
@expand_option_groups
def import_files(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH...", help="Vendor slides, DICOM files, or directories of them."),
    ],
    database_options: DatabaseOptions,
    manifest_path: Annotated[
        Path | None, typer.Option("--manifest", metavar="CSV", help=MANIFEST_HELP)
    ] = None,
    name_pattern: Annotated[str | None, make_text_option("--pattern", PATTERN_HELP, "PATTERN")] = None,
    patient_id: Annotated[
        str | None, make_text_option("--patient-id", "The patient of every slide.", "ID")
    ] = None,
    patient_name: Annotated[
        str | None, make_text_option("--patient-name", "As Family^Given.", "NAME")
    ] = None,
    accession: Annotated[
        str | None, make_text_option("--accession", "The accession number.", "NUMBER")
    ] = None,
    species: Annotated[str | None, make_text_option("--species", "Such as dog or cat.", "NAME")] = None,
    mpp: Annotated[
        float | None,
        typer.Option("--mpp", metavar="UM", help="µm per pixel, instead of the file's own scale."),
    ] = None,
    pacs: PacsOption = None,
    wait: WaitFlag = True,
    as_json: JsonFlag = False,
) -> None:
    """Import slide files, with the ROI files beside them, into the service and analyze them."""
    from lymph_dicom.config.logging import configure_logging
    from lymph_dicom.service.attachment import attach_service
    from lymph_dicom.service.imports.identity import IdentityResolver, SlideIdentity
    from lymph_dicom.service.imports.importer import FileImporter, remove_obsolete_issues
    from lymph_dicom.service.imports.sources import find_sources
    from lymph_dicom.service.issues import NEXT_STEPS

    settings = database_options.load_settings(
        pacs=pacs, import_manifest=manifest_path, import_pattern=name_pattern
    )
    configure_logging("error")
    for path in filter(None, (*paths, manifest_path)):
        if not path.exists():
            raise NotFoundError(f"{path} does not exist.")
    paths = [path.parent.resolve() / path.name if path.is_file() else path.resolve() for path in paths]
    identity = SlideIdentity(patient_id or "", patient_name or "", accession or "", species or "", mpp)
    directories = list({path if path.is_dir() else path.parent for path in paths})
    import_directory = directories[0] if len(directories) == 1 else None
    resolver = IdentityResolver(identity, settings.import_manifest, settings.import_pattern, import_directory)
    read_errors: list[OSError] = []
    sources = [source for path in paths for source in find_sources(path, resolver, read_errors)]
    if not (sources or read_errors):
        raise NotFoundError("No slide or DICOM file was found. Name a plain image, such as a PNG, directly.")

    errors, new_file_count = list(map(str, read_errors)), 0
    uids: list[str] = []
    with translate_database_errors(), attach_service(settings) as store:
        remove_obsolete_issues(store, directories)
        importer = FileImporter(store, settings, get_current_username(), is_automatic=False)
        with show_progress("Importing files") as progress:
            for completed_count, source in enumerate(sources):
                progress(completed_count, len(sources))
                outcome = importer.import_source(source)
                uids += filter(None, (outcome.sop_instance_uid, *outcome.added_uids))
                new_file_count += bool(outcome.added_uids)
                if outcome.issue_code:
                    errors.append(f"{source.path}: {outcome.message} {NEXT_STEPS[outcome.issue_code]}")
        typer.echo(f"{new_file_count:,} of {len(sources):,} files added new instances.", err=True)
        errors += report_slides(store.database, uids, wait=wait, is_complete=True, as_json=as_json)
    for message in errors:
        typer.echo(f"Error: {escape_control_characters(message)}", err=True)
    if errors:
        raise typer.Exit(1)
