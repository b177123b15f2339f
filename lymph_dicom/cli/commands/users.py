"""The `users` and `install-viewer` commands."""

from pathlib import Path
from typing import Annotated

import typer

from lymph_dicom.cli.listing import print_document, print_records
from lymph_dicom.cli.options import ConfigOption, DatabaseOptions, expand_option_groups
from lymph_dicom.cli.output import JsonFlag
from lymph_dicom.service.admin.actor import get_current_username

commands = typer.Typer()
user_commands = typer.Typer(help="Issue and revoke tokens for the review page.", no_args_is_help=True)
commands.add_typer(user_commands, name="users")

NameArgument = Annotated[str, typer.Argument(help="The name that appears in verified reports.")]
USER_COLUMNS = {
    "Name": "name",
    "Organization": "organization",
    "Added": "created_at",
    "Revoked": "revoked_at",
}


@commands.command("install-viewer")
def install_viewer(
    config: ConfigOption = None,
    viewer_dir: Annotated[
        Path | None,
        typer.Option(
            "--viewer-dir",
            metavar="DIR",
            help="Where to install. [default: ~/.local/share/lymph-dicom-viewer]",
        ),
    ] = None,
    tarball: Annotated[
        Path | None,
        typer.Option("--from", metavar="FILE", help="A tarball that `npm pack` wrote on another machine."),
    ] = None,
) -> None:
    """Download the review page's slide viewer from npm."""
    from lymph_dicom.config.loader import load_settings
    from lymph_dicom.web.viewer_installer import VIEWER, install_viewer_library

    directory = install_viewer_library(load_settings(config, viewer_dir=viewer_dir).viewer_dir, tarball)
    print(f"Installed {VIEWER.name} in {directory}")


@user_commands.command("add")
@expand_option_groups
def issue_token(
    name: NameArgument,
    database_options: DatabaseOptions,
    organization: Annotated[
        str | None, typer.Option("--organization", help="The organization that appears in verified reports.")
    ] = None,
) -> None:
    """Print a new token for a user. The user's previous token stops working."""
    from lymph_dicom.service.auth.users import add_user

    with database_options.open_database() as (database, _):
        print(add_user(database, name, organization, get_current_username()))
    typer.echo("Paste this token into the review page to sign in. It cannot be shown again.", err=True)


@user_commands.command("revoke")
@expand_option_groups
def revoke_token(name: NameArgument, database_options: DatabaseOptions) -> None:
    """Revoke a user's token and end their sessions."""
    from lymph_dicom.service.auth.users import revoke_user

    with database_options.open_database() as (database, _):
        revoke_user(database, name, get_current_username())


@user_commands.command("list")
@expand_option_groups
def print_users(database_options: DatabaseOptions, as_json: JsonFlag = False) -> None:
    """List the named users."""
    from db.queries.users import list_users

    with database_options.open_database() as (database, _), database.open_read_session() as session:
        records = [
            {
                "name": user.name,
                "organization": user.organization,
                "created_at": user.created_at,
                "revoked_at": user.revoked_at,
            }
            for user in list_users(session)
        ]
    if as_json:
        print_document(records)
    elif records:
        print_records(USER_COLUMNS, records)
    else:
        print("There are no users. Run `lymph-dicom users add NAME` to create one.")
