"""Every command, option and environment variable of release 0.1.0 is still accepted."""

import json
from pathlib import Path

import pytest
import typer

from lymph_dicom.cli.main import app

RELEASED_COMMANDS = json.loads(
    (Path(__file__).parents[2] / "data/golden/cli/commands.json").read_text("utf-8")
)


@pytest.fixture(scope="module")
def root_command():
    return typer.main.get_command(app)


@pytest.mark.parametrize("command_name", RELEASED_COMMANDS)
def test_released_command_keeps_its_parameters(root_command, command_name):
    command, released = root_command, RELEASED_COMMANDS[command_name]
    for word in command_name.split():
        command = command.commands[word]
    options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]

    assert {flag for option in options for flag in (*option.opts, *option.secondary_opts)} >= set(
        released["options"]
    )
    assert {option.envvar for option in options} >= set(released["variables"])
    assert sum(argument.required for argument in arguments) <= released["arguments"] <= len(arguments)
