"""The `status`, `doctor` and `health` commands."""

from typing import Annotated

import typer

from lymph_dicom.cli.listing import (
    Columns,
    Record,
    format_count,
    format_local_time,
    print_document,
    print_records,
)
from lymph_dicom.cli.options import DatabaseOptions, PacsOption, expand_option_groups, make_id_option
from lymph_dicom.cli.output import JsonFlag, print_table, show_progress
from lymph_dicom.errors import SettingsError
from lymph_dicom.utils.text import escape_control_characters

commands = typer.Typer()

DEFAULT_ISSUE_COUNT = 20
UNDELIVERED_COLUMNS: Columns = {
    "Undelivered to": "destination",
    "State": "state",
    "Objects": "count",
    "Oldest": "oldest_at",
    "Last error": "message",
    "Next step": "next_step",
}


@commands.command("status")
@expand_option_groups
def show_status(
    database_options: DatabaseOptions,
    limit: Annotated[int, make_id_option("--limit", "The number of issues to list.")] = DEFAULT_ISSUE_COUNT,
    as_json: JsonFlag = False,
) -> None:
    """Show the queue, and the reason and next step for whatever has no result or is undelivered."""
    from lymph_dicom.service.admin.status import get_status

    with database_options.open_database() as (database, settings):
        status = get_status(database, settings, limit)
    if as_json:
        print_document(status)
        return
    queue, disk = status["queue"], status["disk"]
    disk_warning = "; nearly full, so slides are rejected" * disk["nearly_full"]
    print_table(
        ["Service", "running" if status["serving"] else "not running"],
        [
            ("Data", status["data_dir"]),
            ("Disk", f"{disk['free_gb']:,} of {disk['total_gb']:,} GB free{disk_warning}"),
            (
                "Slides",
                f"{status['slides']:,}, with {queue['arriving']:,} arriving and {queue['waiting']:,} waiting",
            ),
            ("Queue", f"{format_count(queue['queued'], 'run')} queued, {queue['running']:,} running"),
            ("Failures", format_count(status["failures"]["count"], "slide")),
            ("Undelivered", format_count(sum(group["count"] for group in status["undelivered"]), "object")),
            ("Unmatched", format_count(status["unmatched_rois"]["count"], "ROI")),
            ("Unreadable", format_count(status["unreadable"]["count"], "instance")),
            ("Needs action", format_count(status["issues"]["count"], "issue")),
        ],
    )
    print_records(UNDELIVERED_COLUMNS, status["undelivered"])
    for issue in status["issues"]["latest"]:
        _print_issue(issue)
    if status["issues"]["count"] > limit:
        print(f"These are the newest {limit:,}. For all, pass --limit {status['issues']['count']}.")


def _print_issue(issue: Record) -> None:
    subjects = [
        issue["path"],
        issue["slide"] and f"Slide {issue['slide']}",
        issue["accession"] and f"accession {issue['accession']}",
        issue["sop_instance_uid"] and f"instance {issue['sop_instance_uid']}",
    ]
    heading = f"{format_local_time(issue['at'])}  {', '.join(filter(None, subjects))}"
    lines = heading, f"  {issue['message']}", f"  Next step: {issue['next_step']}", ""
    print(*map(escape_control_characters, lines), sep="\n")


@commands.command("doctor")
@expand_option_groups
def run_doctor(
    database_options: DatabaseOptions,
    pacs: PacsOption = None,
    include_files: Annotated[
        bool, typer.Option("--files", help="Also check every stored DICOM file.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check the settings, database, disk, broker and models, and contact each destination."""
    from lymph_dicom.service.admin.diagnostics import CheckResult, run_checks

    try:
        settings = database_options.load_settings(pacs=pacs)
    except SettingsError as error:
        results = [CheckResult("settings", "failed", str(error))]
    else:
        listener = f"{settings.ae_title} on {settings.host}:{settings.port}"
        with show_progress("Checking"):
            results = [CheckResult("settings", "ok", listener), *run_checks(settings, include_files)]
    has_failed = any(result.outcome == "failed" for result in results)
    if as_json:
        checks = [
            {"check": name, "outcome": outcome, "message": message} for name, outcome, message in results
        ]
        print_document({"ok": not has_failed, "checks": checks})
    else:
        print_table(["Check", "Outcome", ""], results)
    raise typer.Exit(int(has_failed))


@commands.command("health")
@expand_option_groups
def run_health_check(database_options: DatabaseOptions) -> None:
    """Exit with status 0 if the service on this host is healthy. Uses http_host, http_port and http_tls."""
    from lymph_dicom.service.admin.health_check import check_health

    check_health(database_options.load_settings())
    print("ok")
