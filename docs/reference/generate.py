"""Writes the reference pages in this directory from the code. Run it with `make docs`."""

import inspect
import json
import re
from enum import EnumType
from pathlib import Path
from typing import get_args

import typer
from pydantic import BaseModel

import lymph_dicom
from db.transitions import TRANSITIONS
from lymph_dicom.cli.main import app
from lymph_dicom.config.settings import Settings

DOCS_DIRECTORY = Path(__file__).parents[1]
STATES_MARKER = "<!-- states -->"
NOTICE = "Generated from the code by `make docs`."


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cell.replace('|', '&#124;') for cell in line)} |" for line in lines)


def format_default(value):
    if value is None or value is False or value in ("", (), [], {}):
        return ""
    text = json.dumps(value, default=str, ensure_ascii=False).replace(str(Path.home()), "~")
    return f"`{text}`"


def format_parameter(parameter):
    is_option = parameter.param_type_name == "option"
    names = [*parameter.opts, *parameter.secondary_opts] if is_option else [parameter.name.upper()]
    annotation = parameter.type_descriptor.annotation
    choices = list(annotation) if isinstance(annotation, EnumType) else []
    description = " ".join([parameter.help or "", f"One of {', '.join(choices)}." if choices else ""])
    default = "required" if parameter.required else format_default(parameter.default)
    return [", ".join(f"`{name}`" for name in names), default, description.strip()]


def iterate_command_sections(command, name):
    if subcommands := getattr(command, "commands", None):
        for subname, subcommand in subcommands.items():
            yield from iterate_command_sections(subcommand, f"{name} {subname}".strip())
        if not (name and command.params):
            return
    rows = [format_parameter(parameter) for parameter in command.params if not parameter.hidden]
    table = format_table(["Argument or option", "Default", "Meaning"], rows) if rows else ""
    yield f"## {name}\n\n{inspect.cleandoc(command.help or '')}\n\n{table}".strip()


def render_cli():
    sections = iterate_command_sections(typer.main.get_command(app), "")
    introduction = "The exit status is 0 on success, 1 after an error, and 2 for a wrong command line."
    return "\n\n".join([f"# Commands\n\n{NOTICE} {introduction}", *sections])


def find_models(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for argument in get_args(annotation) for model in find_models(argument)]


def iterate_settings_sections(model, path):
    rows = [
        [
            f"`{field.alias or name}`",
            "required"
            if field.is_required()
            else format_default(field.get_default(call_default_factory=True)),
            field.description or "",
        ]
        for name, field in model.model_fields.items()
    ]
    title = f"`{path}`" if path else "Top level"
    yield f"## {title}\n\n{format_table(['Setting', 'Default', 'Meaning'], rows)}"
    for name, field in model.model_fields.items():
        for nested_model in find_models(field.annotation):
            yield from iterate_settings_sections(nested_model, f"{path}.{name}".strip("."))


def render_settings():
    introduction = "[Service](../service.md#settings) says where settings are read from."
    return "\n\n".join([f"# Settings\n\n{NOTICE} {introduction}", *iterate_settings_sections(Settings, "")])


def format_docstring(member):
    """Convert NumPy-style sections to Markdown lists."""
    summary, *sections = re.split(r"^(\w+)\n-{3,}\n", inspect.getdoc(member) or "", flags=re.MULTILINE)
    parts = [summary.strip()]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title == "Examples":
            parts.append(f"```python\n{body.strip()}\n```")
            continue
        entries = re.findall(r"^(\S.*)\n?((?: +.*\n?)*)", body, flags=re.MULTILINE)
        lines = [f"- `{name}`: {' '.join(text.split())}".rstrip(": ") for name, text in entries]
        parts.append(f"{title}:\n\n" + "\n".join(lines))
    return "\n\n".join(parts)


def format_signature(name, function):
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return name + str(signature.replace(parameters=parameters, return_annotation=signature.empty))


def iterate_api_sections():
    for name in sorted(
        lymph_dicom.__all__, key=lambda name: (name.endswith("Error"), name[0].isupper(), name)
    ):
        member = getattr(lymph_dicom, name)
        if not inspect.isclass(member):
            signature = format_signature(name, member)
            yield f"## {name}\n\n```python\n{signature}\n```\n\n{format_docstring(member)}"
            continue
        yield f"## {name}\n\n{format_docstring(member)}"
        for key, attribute in vars(member).items():
            is_function = inspect.isfunction(attribute)
            if (is_function or isinstance(attribute, property)) and key[0] != "_" and attribute.__doc__:
                title = format_signature(key, attribute) if is_function else key
                yield f"### `{title}`\n\n{format_docstring(attribute)}"


def render_api():
    introduction = (
        "These names, imported from `lymph_dicom`, are the public API. Everything else is internal."
    )
    return "\n\n".join([f"# Python API\n\n{NOTICE} {introduction}", *iterate_api_sections()])


def render_architecture():
    """Return the architecture page with new diagrams between its two markers."""
    before, _, after = (DOCS_DIRECTORY / "architecture.md").read_text("utf-8").split(STATES_MARKER)
    lines = ["```mermaid", "flowchart LR"]
    for entity, table in TRANSITIONS.items():
        prefix = entity.__name__[:3]
        lines.append(f"subgraph {entity.__name__}")
        lines.append("  " + "; ".join(f"{prefix}_{state}[{state}]" for state in table))
        for state, targets in table.items():
            if target_ids := [f"{prefix}_{target}" for target in sorted(targets - {state})]:
                lines.append(f"  {prefix}_{state} --> {' & '.join(target_ids)}")
        lines.append("end")
    return STATES_MARKER.join([before, "\n".join(["", *lines, "```", ""]), after]).rstrip()


PAGES = {
    DOCS_DIRECTORY / "reference/cli.md": render_cli,
    DOCS_DIRECTORY / "reference/settings.md": render_settings,
    DOCS_DIRECTORY / "reference/python-api.md": render_api,
    DOCS_DIRECTORY / "architecture.md": render_architecture,
}

if __name__ == "__main__":
    for path, render_page in PAGES.items():
        path.write_text(render_page() + "\n", "utf-8")
