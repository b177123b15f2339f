"""The `db` commands."""

from pathlib import Path
from typing import Annotated

import typer

from lymph_dicom.cli.listing import format_count, print_document, print_records
from lymph_dicom.cli.options import (
    DatabaseOptions,
    DryRunFlag,
    expand_option_groups,
    translate_database_errors,
)
from lymph_dicom.cli.output import JsonFlag, show_progress
from lymph_dicom.service.admin.actor import get_current_username

commands = typer.Typer()
group = typer.Typer(help="Upgrade, back up and restore the database.", no_args_is_help=True)
commands.add_typer(group, name="db")


@group.command("upgrade")
@expand_option_groups
def run_upgrade(database_options: DatabaseOptions, as_json: JsonFlag = False) -> None:
    """Upgrade the schema to this release, or create it. Stop the service first."""
    from lymph_dicom.service.admin.backup import upgrade_database

    settings = database_options.load_settings()
    with translate_database_errors(), show_progress("Upgrading"):
        before, after = upgrade_database(settings, get_current_username())
    if as_json:
        print_document({"before": before, "after": after})
    elif before is None:
        print(f"There was no database for {settings.data_dir}. Created an empty one, with schema {after}.")
    elif before == after:
        print(f"The schema is up to date ({after}).")
    else:
        print(f"Upgraded from {before} to {after}.")


@group.command("backup")
@expand_option_groups
def run_backup(
    file: Annotated[Path, typer.Argument(help="The backup file to create.")],
    database_options: DatabaseOptions,
    as_json: JsonFlag = False,
) -> None:
    """Copy the database to one file. The service can keep running."""
    from lymph_dicom.service.admin.backup import backup_database

    settings = database_options.load_settings()
    with translate_database_errors(), show_progress("Backing up"):
        backup_database(settings, file, get_current_username())
    size_bytes = file.stat().st_size
    if as_json:
        print_document({"file": file, "size_bytes": size_bytes})
        return
    print(f"Wrote {file} ({size_bytes / 1e6:,.1f} MB). It contains no slides or results.")
    print(f"Now copy instances/, results/ and rois/ from {settings.data_dir}.")


@group.command("restore")
@expand_option_groups
def run_restore(
    file: Annotated[Path, typer.Argument(help="A file that `db backup` wrote.")],
    database_options: DatabaseOptions,
    as_json: JsonFlag = False,
) -> None:
    """Restore a backup. An existing database is never replaced."""
    from lymph_dicom.service.admin.backup import restore_database

    settings = database_options.load_settings()
    with translate_database_errors(), show_progress("Restoring"):
        report = restore_database(settings, file, get_current_username())
    if as_json:
        print_document(
            {
                "missing_files": len(report.files.missing_files),
                "unrecorded_files": len(report.files.unrecorded_files),
                "revoked_users": report.revoked_users,
            }
        )
        return
    print(f"Restored the database for {settings.data_dir}.")
    if paths := report.files.missing_files:
        print(f"Missing: {format_count(len(paths), 'file')}. Copy instances/, results/ and rois/ back.")
    if paths := report.files.unrecorded_files:
        print(f"Received after the backup: {format_count(len(paths), 'file')}. Run `db recover`.")
    if report.revoked_users:
        print(f"Issue new tokens with `users add` to: {', '.join(report.revoked_users)}.")
    print("Repeat every `correct`, `withdraw` and `delete` that came after the backup.")


@group.command("recover")
@expand_option_groups
def run_recovery(
    database_options: DatabaseOptions, dry_run: DryRunFlag = False, as_json: JsonFlag = False
) -> None:
    """Record again the slides and ROIs that arrived after the restored backup, for the service to analyze."""
    from lymph_dicom.service.admin.recovery import audit_files, recover_files
    from lymph_dicom.service.corrections.change import validate_data_owner

    with database_options.open_database() as (database, settings), show_progress("Recovering") as progress:
        validate_data_owner(database)
        files = audit_files(database)
        paths = [] if dry_run else files.unrecorded_files
        report = recover_files(database, settings, paths, get_current_username(), progress)
    if as_json:
        print_document(
            {
                "unrecorded_files": files.unrecorded_files,
                "recovered": report.recovered_count,
                "errors": report.errors,
                "unrecorded_results": files.unrecorded_results,
            }
        )
    else:
        print(f"Recovered {report.recovered_count:,} of {len(files.unrecorded_files):,} unrecorded files.")
        print_records(
            {"Not recovered": "path", "Reason": "reason"},
            ({"path": path, "reason": reason} for path, reason in report.errors.items()),
        )
        if files.unrecorded_results:
            print("`delete` does not reach these results of lost runs. Archive or remove them:")
            print(*files.unrecorded_results, sep="\n")
    raise typer.Exit(int(bool(report.errors)))
