"""The `cases` and `show` commands."""

import typer

from lymph_dicom.cli.listing import (
    Columns,
    ListingOptions,
    Record,
    format_local_time,
    print_document,
    print_records,
)
from lymph_dicom.cli.options import (
    AnalysisFilterOptions,
    DatabaseOptions,
    FailedFlag,
    SlideFilterOptions,
    SlideNameOptions,
    expand_option_groups,
)
from lymph_dicom.cli.output import JsonFlag
from lymph_dicom.cli.result_formatting import print_summary
from lymph_dicom.service.admin.actor import get_current_username
from lymph_dicom.utils.text import escape_control_characters

commands = typer.Typer()


def _format_verdict(record: Record) -> str:
    verdict = record["verdict"] and record["verdict"] + " (provisional)" * record["provisional"]
    return " ".join(filter(None, [verdict, record["message"]]))


SLIDE_COLUMNS: Columns = {
    "Slide": "slide",
    "Received": lambda slide: format_local_time(slide["received_at"])[:-3],
    "Accession": "accession",
    "Patient": "patient_id",
    "Label": "label",
    "State": "state",
    "Verdict": _format_verdict,
}
INSTANCE_COLUMNS: Columns = {
    "Received": "received_at",
    "Kind": "kind",
    "From": lambda instance: f"{instance['calling_ae']} ({instance['address']})",
    "MB": lambda instance: "purged" if instance["purged_at"] else f"{instance['size_bytes'] / 1e6:,.1f}",
    "UID": "sop_instance_uid",
}
RUN_COLUMNS: Columns = {
    "Run": "run",
    "ID": "run_id",
    "Created": "created_at",
    "Trigger": lambda run: f"{run['trigger']}, by {run['requested_by']}",
    "Method": lambda run: ", ".join(filter(None, [run["analysis"], run["model"], run["profile"]])),
    "State": "state",
    "Verdict": _format_verdict,
}
DELIVERY_COLUMNS: Columns = {
    "Run": "run",
    "Object": "object",
    "Destination": "destination",
    "State": "state",
    "Delivered": "delivered_at",
    "Message": "message",
}


@commands.command("cases")
@expand_option_groups
def list_cases(
    slide_options: SlideFilterOptions,
    analysis_options: AnalysisFilterOptions,
    listing: ListingOptions,
    database_options: DatabaseOptions,
    failed: FailedFlag = False,
) -> None:
    """List the slides, with their cases and current verdicts."""
    from db.queries import search

    with database_options.open_database() as (database, _), database.open_read_session() as session:
        slide_filter = slide_options.build_filter(database, failed, **vars(analysis_options))
        query = search.build_slide_query(session, slide_filter, *search.SLIDE_COLUMNS)
        listing.print_query(session, query, SLIDE_COLUMNS, "slides")


@commands.command("show")
@expand_option_groups
def show_slides(
    slide_options: SlideNameOptions, database_options: DatabaseOptions, as_json: JsonFlag = False
) -> None:
    """Show the result, runs, files and deliveries of up to 100 slides."""
    from lymph_dicom.service.admin.slide_details import load_slide_details

    if slide_options == SlideNameOptions():
        raise typer.BadParameter("specify an accession number, patient, slide or run.")
    with database_options.open_database() as (database, _):
        slides = load_slide_details(database, slide_options.build_filter(database), get_current_username())
    if as_json:
        print_document(slides)
        return
    for slide in slides:
        _print_slide(slide, slide_options.run_id or slide["run_id"])


def _print_slide(slide: Record, run_id: int | None) -> None:
    patient = ", ".join(filter(None, [slide["patient_id"], slide["patient_name"], slide["species"]]))
    for line in (
        f"Slide {slide['slide']} ({slide['label'] or 'no label'}): {slide['state']}. {slide['message']}",
        f"Accession {slide['accession'] or 'not stated'}; patient {patient or 'not stated'}",
    ):
        print(escape_control_characters(line))
    for run in (run for run in slide["runs"] if run["run_id"] == run_id and run["summary"]):
        superseded_suffix = "" if run_id == slide["run_id"] else f", superseded by run {slide['run']}"
        print(f"\nRun {run['run']}{superseded_suffix}, in {run['folder']}")
        # The stored headline of a verified run states the reviewer's verdict; the summary's does not.
        print_summary(run["summary"] | {"headline": run["headline"]})
    print_records(RUN_COLUMNS, slide["runs"])
    print_records(INSTANCE_COLUMNS, slide["instances"])
    print_records(DELIVERY_COLUMNS, slide["deliveries"])
