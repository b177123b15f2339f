"""The `correct`, `withdraw` and `delete` commands."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from lymph_dicom.cli import options
from lymph_dicom.cli.commands.reprocess import print_deliveries, track_deliveries
from lymph_dicom.cli.listing import Columns, Record, format_count, print_document, print_records
from lymph_dicom.cli.options import DatabaseOptions, expand_option_groups, make_id_option, make_text_option
from lymph_dicom.cli.output import JsonFlag, show_progress
from lymph_dicom.service.admin.actor import get_current_username

if TYPE_CHECKING:
    from db.database import Database
    from lymph_dicom.config.settings import Settings
    from lymph_dicom.service.corrections.change import ChangeReport

commands = typer.Typer()

ReasonOption = Annotated[str, make_text_option("--reason", "The reason, which the audit log records.")]

CHANGE_COLUMNS: Columns = {"Field": "field", "Before": "before", "After": "after"}
RESULT_COLUMNS: Columns = {"Slide": "slide", "Run": "run", "Verdict": "verdict", "Verified by": "verified_by"}
NOTE_COLUMNS: Columns = {"Rejection note to": "destination", "Objects": "count"}
COPY_COLUMNS: Columns = {
    "Remove by hand from": "destination",
    "Study UID": "study_uid",
    "Series UID": "series_uid",
}
NEW_RUN_COLUMNS: Columns = {
    "Slide": "slide",
    "New run": "run",
    "State": "state",
    "Verdict": "verdict",
    "": "message",
}


@commands.command("correct")
@expand_option_groups
def correct_identity(
    slide_id: Annotated[int, make_id_option("--slide", "The slide number.")],
    reason: ReasonOption,
    *,
    patient_id: Annotated[str | None, make_text_option("--patient-id", "The correct patient ID.")] = None,
    patient_name: Annotated[
        str | None, make_text_option("--patient-name", "The correct name, as Family^Given.")
    ] = None,
    accession: Annotated[str | None, make_text_option("--accession", "The correct accession number.")] = None,
    species: Annotated[str | None, make_text_option("--species", "The correct species.")] = None,
    study_uid: Annotated[
        str | None,
        make_text_option(
            "--study-uid", "The correct study [default: that of the accession, or a new one].", "UID"
        ),
    ] = None,
    dry_run: options.DryRunFlag = False,
    wait: options.WaitFlag = True,
    pacs: options.PacsOption = None,
    database_options: DatabaseOptions,
    as_json: JsonFlag = False,
) -> None:
    """Correct a slide's patient, accession or species; withdraw its results and issue new ones."""
    from lymph_dicom.service.corrections.correction import correct_slide

    candidates = {"patient_id": patient_id, "patient_name": patient_name, "accession": accession}
    candidates |= {"species": species, "study_uid": study_uid}
    if not (values := {name: value for name, value in candidates.items() if value}):
        raise typer.BadParameter("pass --patient-id, --patient-name, --accession, --species or --study-uid.")
    with database_options.open_database(pacs=pacs) as (database, settings):
        with show_progress("Correcting"):
            before, after, report = correct_slide(
                database, settings, slide_id, values, get_current_username(), reason, dry_run
            )
        changes = [
            {"field": name, "before": getattr(before, name), "after": getattr(after, name)}
            for name in candidates
            if getattr(before, name) != getattr(after, name)
        ]
        _finish_change(database, settings, report, changes, dry_run, wait, as_json)


@commands.command("withdraw")
@expand_option_groups
def withdraw_received_instances(
    uids: Annotated[list[str], typer.Argument(help="SOP Instance UIDs, as `show` and `status` print them.")],
    reason: ReasonOption,
    *,
    dry_run: options.DryRunFlag = False,
    wait: options.WaitFlag = True,
    pacs: options.PacsOption = None,
    database_options: DatabaseOptions,
    as_json: JsonFlag = False,
) -> None:
    """Withdraw received images or ROIs and the results that used them, and analyze what remains."""
    from lymph_dicom.service.corrections.withdrawal import withdraw_instances

    with database_options.open_database(pacs=pacs) as (database, settings):
        report = withdraw_instances(database, settings, uids, get_current_username(), reason, dry_run)
        _finish_change(database, settings, report, [], dry_run, wait, as_json)


@commands.command("delete")
@expand_option_groups
def delete_records(
    reason: ReasonOption,
    *,
    slide_ids: Annotated[list[int] | None, make_id_option("--slide", "A slide number; repeatable.")] = None,
    patient: options.PatientOption = None,
    dry_run: options.DryRunFlag = False,
    database_options: DatabaseOptions,
    as_json: JsonFlag = False,
) -> None:
    """Erase slides or a patient irreversibly: pixels, results and identifiers."""
    from lymph_dicom.service.corrections.erasure import erase_records
    from lymph_dicom.service.corrections.removal import finish_removals

    if bool(slide_ids) == bool(patient):
        raise typer.BadParameter("pass either --slide or --patient.")
    with database_options.open_database() as (database, settings):
        report = erase_records(
            database, settings, slide_ids or (), patient, get_current_username(), reason, dry_run
        )
        # The list of copies exists nowhere else now, so it is printed before the slow part.
        if as_json:
            print_document(_describe_report(report, dry_run))
        else:
            _print_report(report, "Would erase" if dry_run else "Erased")
        if not dry_run:
            with show_progress("Removing files"):
                finish_removals(database)


def _finish_change(
    database: "Database",
    settings: "Settings",
    report: "ChangeReport",
    changes: Sequence[Record],
    dry_run: bool,
    wait: bool,
    as_json: bool,
) -> None:
    """Wait for the new runs and the deliveries if `wait` is set, and print the outcome."""
    from db.queries import records
    from lymph_dicom.service.admin.polling import wait_for_runs

    run_ids = [] if dry_run else report.new_run_ids
    if not as_json:
        print_records(CHANGE_COLUMNS, changes)
        _print_report(report, "Would withdraw" if dry_run else "Withdrew")
    if wait:
        with show_progress("Analyzing") as progress:
            wait_for_runs(database, settings, run_ids, progress)
    with database.open_read_session() as session:
        new_runs = [row._asdict() for row in records.list_run_outcomes(session, run_ids)]
        delivery_ids = [*report.delivery_ids, *records.list_delivery_ids(session, run_ids)]
    deliveries = track_deliveries(database, settings, delivery_ids, wait)
    if as_json:
        outcome = {"changes": changes, "new_runs": new_runs, "deliveries": deliveries}
        print_document({**_describe_report(report, dry_run), **outcome})
    else:
        print_records(NEW_RUN_COLUMNS, new_runs)
        print_deliveries(deliveries)
        if any(result["verified_by"] for result in report.removed_results):
            print("A verified verdict does not carry over: a pathologist must verify the new result.")
    raise typer.Exit(int(any(run["state"] == "failed" for run in new_runs)))


def _describe_report(report: "ChangeReport", dry_run: bool) -> Record:
    return {
        "dry_run": dry_run,
        "slides": report.slide_ids,
        "instances": report.instance_count,
        "results": report.removed_results,
        "rejection_notes": report.rejection_notes,
        "remove_by_hand": report.manual_removals,
    }


def _print_report(report: "ChangeReport", verb: str) -> None:
    instances, results = (
        format_count(report.instance_count, "instance"),
        format_count(len(report.removed_results), "result"),
    )
    slides = f" of slide {', '.join(map(str, report.slide_ids))}" * bool(report.slide_ids)
    print(f"{verb} {instances} and {results}{slides}.")
    print_records(RESULT_COLUMNS, report.removed_results)
    print_records(NOTE_COLUMNS, report.rejection_notes)
    print_records({**COPY_COLUMNS, "Instance UID": "sop_instance_uid"}, report.manual_removals)
