"""The `demo` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lymph_dicom.cli.commands.serve import wait_until_stopped
from lymph_dicom.cli.result_formatting import print_summary

if TYPE_CHECKING:
    from lymph_dicom.service.app import Service

commands = typer.Typer()


@commands.command("demo")
def run_demo(
    output_directory: Annotated[
        Path, typer.Option("--out", file_okay=False, help="The directory for the results.")
    ] = Path("demo-output"),
    serve: Annotated[bool, typer.Option("--serve", help="Keep running, and serve the review page.")] = False,
) -> None:
    """Send a synthetic slide through the service, to a mock PACS."""
    from lymph_dicom.demo.data import prepare_output_directory
    from lymph_dicom.demo.runner import run_demo_case, run_demo_service

    prepare_output_directory(output_directory)
    with run_demo_service() as (service, pacs):
        print(f"The service listens on 127.0.0.1:{service.node.port}, and delivers to {pacs.address}.")
        print("Sending a synthetic slide and three regions by C-STORE.\n", flush=True)
        print_summary(run_demo_case(service, pacs, output_directory))
        print("\nThe PACS received seg.dcm, sr.dcm, ann.dcm and pdf.dcm.")
        print(f"Copies are in {output_directory.absolute()}")
        print(f"The picture is {output_directory.absolute() / 'picture.png'}")
        if serve:
            _serve_review_page(service)


def _serve_review_page(service: "Service") -> None:
    from lymph_dicom.service.auth.users import add_user
    from lymph_dicom.web.server import run_web_server

    with run_web_server(service) as app_context:
        # Only a named user can verify a verdict.
        token = add_user(service.database, "Demo user", organization="", actor="demo")
        print(f"\nOpen {app_context.build_sign_in_url(token)}\nPress Ctrl-C to stop.", flush=True)
        wait_until_stopped()
