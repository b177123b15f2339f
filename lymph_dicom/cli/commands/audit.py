"""The `audit` and `audit verify` commands."""

import re
from typing import Annotated

import typer

from lymph_dicom.cli import options
from lymph_dicom.cli.listing import Columns, ListingOptions, Record, format_count, print_document
from lymph_dicom.cli.options import DatabaseOptions, expand_option_groups, make_id_option, make_text_option
from lymph_dicom.cli.output import JsonFlag, show_progress

commands = typer.Typer()
group = typer.Typer()
commands.add_typer(group, name="audit")


def _format_details(event: Record) -> str:
    details = {"verdict": event["verdict"], "model": event["model"], **event["details"]}
    if event["action"] == "redacted":
        return format_count(len(details["event_hashes"]), "event")
    return " ".join(f"{key}={value}" for key, value in details.items() if value not in (None, ""))


EVENT_COLUMNS: Columns = {
    "Event": "id",
    "Time": "at",
    "Actor": "actor",
    "Action": "action",
    "Patient": "patient_id",
    "Accession": "accession",
    "Slide": "slide_id",
    "Details": _format_details,
}


@group.callback(invoke_without_command=True)
@expand_option_groups
def list_events(
    context: typer.Context,
    listing: ListingOptions,
    database_options: DatabaseOptions,
    patient: options.PatientOption = None,
    accession: options.AccessionOption = None,
    slide_id: Annotated[int | None, make_id_option("--slide", "A slide number.")] = None,
    run_id: options.RunOption = None,
    since: options.SinceOption = None,
    until: options.UntilOption = None,
    actor: Annotated[
        str | None, make_text_option("--actor", "A user, a calling AE title, or service.")
    ] = None,
    action: Annotated[
        str | None,
        make_text_option("--action", "An action, such as received, analysed, delivered or viewed."),
    ] = None,
    verdict: options.VerdictOption = None,
    model: options.ModelOption = None,
) -> None:
    """List who sent, analyzed, received and viewed what, and when."""
    if context.invoked_subcommand:
        if any(context.params.values()):  # They would be ignored, and the default data directory verified.
            raise typer.BadParameter(f"put the options after `{context.invoked_subcommand}`.")
        return
    from db.queries.search import EventFilter, build_event_query
    from lymph_dicom.cli.date_ranges import parse_date_range

    start, end = parse_date_range(since, until)
    event_filter = EventFilter(
        slide_id, run_id, accession, patient, start, end, actor, action, verdict, model
    )
    with database_options.open_database() as (database, _), database.open_read_session() as session:
        listing.print_query(session, build_event_query(session, event_filter), EVENT_COLUMNS, "events")


@group.command("verify")
@expand_option_groups
def verify_log(
    database_options: DatabaseOptions,
    first_id: Annotated[int, make_id_option("--from-event", "Start at this event, after a known gap.")] = 1,
    head: Annotated[
        str | None, make_text_option("--head", "The head that an earlier verification printed.", "N:HASH")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Report every event that was altered or removed."""
    from db.audit import ChainHead
    from db.audit_chain import verify_chain

    match = re.fullmatch(r"(\d{1,10}):([0-9a-f]{64})", head.lower()) if head else None
    if head and not (match and int(match[1]) >= first_id):
        raise typer.BadParameter("--head must be N:HASH as printed earlier, with N at least --from-event.")
    expected_head = ChainHead(int(match[1]), match[2]) if match else None
    with database_options.open_database() as (database, _), show_progress("Verifying") as progress:
        report = verify_chain(database, first_id, expected_head, progress)
    head = f"{report.head.id}:{report.head.hash}"
    if as_json:
        print_document(
            {
                "ok": not report.errors,
                "events": report.event_count,
                "head": head,
                "faults": report.errors,
                "redacted": report.redacted_count,
            }
        )
    elif report.errors:
        print(*report.errors, "The audit log is NOT intact.", sep="\n")
    else:
        print(f"The audit log is intact from event {first_id}: {format_count(report.event_count, 'event')}.")
        if report.redacted_count:
            print(f"`delete` has erased the identifiers of {format_count(report.redacted_count, 'event')}.")
        print(f"Head: {head}")
    raise typer.Exit(int(bool(report.errors)))
