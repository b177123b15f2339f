"""The entry point. It registers the commands, and prints an expected error as one line with status 1."""

import os
import sys
import warnings
from typing import Annotated, Any

import typer

from lymph_dicom import PRODUCT_NAME, __version__
from lymph_dicom.cli.commands import (
    admin,
    analyze,
    batch,
    calibrate,
    convert,
    demo,
    importing,
    retrieve,
    segmentation,
    serve,
    users,
)
from lymph_dicom.errors import LymphDicomError
from lymph_dicom.utils.text import escape_control_characters

# Library parameters whose option is not their name with hyphens.
OPTION_NAMES = {
    "centroblast_counts": "--centroblasts",
    "companion": "--cd20",
    "companion_mpp": "--cd20-mpp",
    "markers": "--marker",
    "output_directory": "--out",
    "roi_labels": "--roi-label",
    "rois": "--roi",
}

app = typer.Typer(
    help="Measure nuclei on whole-slide images and classify lymphoma by nuclear size.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (
    demo,
    analyze,
    batch,
    convert,
    serve,
    importing,
    retrieve,
    segmentation,
    calibrate,
    admin,
    users,
):
    app.add_typer(module.commands)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(PRODUCT_NAME, __version__)
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # importing onnxruntime otherwise queues usage reports
    # pydicom's warnings quote invalid values, including names. Those that matter are raised as errors.
    warnings.filterwarnings("ignore", module="pydicom")
    try:
        app(prog_name=PRODUCT_NAME)
    except (LymphDicomError, OSError) as error:
        option = _find_option(getattr(error, "parameter", None))
        sys.exit(
            f"Error: {escape_control_characters(str(error))}" + (f" (Option: {option})" if option else "")
        )


def _find_option(parameter: str | None) -> str | None:
    """Return the option of the invoked command that sets the library's `parameter`, if it has one."""
    if not parameter:
        return None
    command: Any = typer.main.get_command(app)
    for word in sys.argv[1:]:
        command = getattr(command, "commands", {}).get(word, command)
    flag = OPTION_NAMES.get(parameter, f"--{parameter.replace('_', '-')}")
    options = [option for option in command.params if flag in option.opts]
    return "/".join([flag, *options[0].secondary_opts]) if options else None
