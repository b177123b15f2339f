"""Loads the settings. Precedence: command-line option, LYMPH_DICOM_* variable, TOML file."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from lymph_dicom.analyses.nuclear_size.profile import BUILT_IN_PROFILES
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import SettingsError

VARIABLE_PREFIX = "LYMPH_DICOM_"
CONFIG_VARIABLE = f"{VARIABLE_PREFIX}CONFIG"
TEST_VARIABLE_PREFIX = f"{VARIABLE_PREFIX}TEST_"

Table = dict[str, Any]


def load_settings(config_path: Path | None = None, **options: object) -> Settings:
    """Load and validate the settings, or raise SettingsError. `options` that are None are ignored.

    Relative paths start from the directory of `config_path`; those in `options` from the working directory.
    """
    config_path = config_path or (Path(name) if (name := os.environ.get(CONFIG_VARIABLE)) else None)
    sources = {
        f"in {config_path}": _read_file(config_path) if config_path else {},
        f"from a {VARIABLE_PREFIX}* variable": _read_variables(),
        "on the command line": _resolve_paths(
            {name: value for name, value in options.items() if value is not None}, Path()
        ),
    }
    base_directory = config_path.absolute().parent if config_path else Path.cwd()
    table = _resolve_tls_paths(reduce(_merge_tables, sources.values()), base_directory)
    try:
        return _resolve_paths(Settings.model_validate(table), base_directory)
    except ValidationError as error:
        raise SettingsError(_format_validation_error(error, sources)) from None


def resolve_profile(profile: str, base_directory: Path = Path()) -> str:
    """Return the name of a built-in `profile` in lower case, or else its absolute path."""
    if profile.lower() in BUILT_IN_PROFILES:
        return profile.lower()
    return str(_resolve_paths(Path(profile), base_directory))


def _read_file(path: Path) -> Table:
    """Parse `path`. pydantic-settings' TOML source rejects a byte order mark, and ignores a missing file."""
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise SettingsError(f"Cannot read the configuration {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise SettingsError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(
            f"{path} is not valid TOML: {error}. Write `name = value` lines, with text in straight quotes."
        ) from error


def _read_variables() -> Table:
    """Read LYMPH_DICOM_A__B as the setting a.b, and lists and tables as JSON."""
    variables = [
        name
        for name, value in os.environ.items()
        if value and name.startswith(VARIABLE_PREFIX) and not name.startswith(TEST_VARIABLE_PREFIX)
        if name != CONFIG_VARIABLE
    ]
    if not variables:
        return {}
    import pydantic_settings  # takes 0.1 s, so only when needed

    class EnvironmentSettings(Settings, pydantic_settings.BaseSettings):  # type: ignore[misc]
        """Only describes the fields. `Settings` itself must not read the environment."""

    try:
        table = pydantic_settings.EnvSettingsSource(
            EnvironmentSettings, env_prefix=VARIABLE_PREFIX, env_nested_delimiter="__", env_ignore_empty=True
        )()
    except pydantic_settings.SettingsError as error:
        raise SettingsError(
            f'A {VARIABLE_PREFIX}* variable is not valid JSON ({error}). Write a list as ["a", "b"].'
        ) from None
    # pydantic-settings silently skips a variable that it cannot assign.
    for variable in variables:
        field_path = variable.removeprefix(VARIABLE_PREFIX).lower().split("__")
        if field_path[0] not in Settings.model_fields:
            table[field_path[0]] = None  # validation then rejects it, and suggests a name
        elif _count_matching_keys(table, field_path) < len(field_path):
            raise SettingsError(f"{variable} does not name a setting, or conflicts with another variable.")
    return table


def _merge_tables(base: Table, overrides: Table) -> Table:
    merged = dict(base)
    for name, value in overrides.items():
        are_tables = isinstance(value, dict) and isinstance(base.get(name), dict)
        merged[name] = _merge_tables(base[name], value) if are_tables else value
    return merged


def _resolve_tls_paths(table: Table, base_directory: Path, is_tls: bool = False) -> Table:
    """Resolve the TLS paths in `table` before validation, which opens those files."""
    resolved = dict(table)
    for name, value in table.items():
        if isinstance(value, dict):
            resolved[name] = _resolve_tls_paths(value, base_directory, is_tls=name in ("tls", "http_tls"))
        elif is_tls and isinstance(value, str):
            resolved[name] = _resolve_paths(Path(value), base_directory)
    return resolved


def _resolve_paths(value: Any, base_directory: Path) -> Any:
    """Make every path in `value` absolute. Runs store paths, which other processes open from elsewhere."""
    if isinstance(value, Path):
        return (base_directory / value.expanduser()).absolute()
    if isinstance(value, dict):
        return {name: _resolve_paths(item, base_directory) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_resolve_paths(item, base_directory) for item in value)
    if isinstance(value, BaseModel):
        updates = {
            name: _resolve_paths(getattr(value, name), base_directory) for name in value.model_fields_set
        }
        if updates.get("profile"):
            updates["profile"] = resolve_profile(updates["profile"], base_directory)
        return value.model_copy(update=updates)
    return value


def _format_validation_error(validation_error: ValidationError, sources: Mapping[str, Table]) -> str:
    """Describe one error and its source in one line. Values are never quoted, since they may be passwords."""
    errors = validation_error.errors()
    # A misspelled name also causes a "missing" error for the correct name, and is the more useful report.
    error = next((error for error in errors if error["type"] == "extra_forbidden"), errors[0])
    cause = error["msg"].removeprefix("Value error, ")
    if error["type"] == "tuple_type":
        cause = "Input should be a list, in square brackets"
    if not (field_path := error["loc"]):
        return f"The settings are invalid: {cause}."
    name = "".join(f"[{key + 1}]" if isinstance(key, int) else f".{key}" for key in field_path).lstrip(".")
    # On a tie, the source with the highest precedence is named.
    source = max(
        reversed(list(sources)), key=lambda source: _count_matching_keys(sources[source], field_path)
    )
    setting = f"'{name}' {source}"
    if error["type"] != "extra_forbidden":
        return f"The setting {setting} is invalid: {cause}."
    key, is_nested = str(field_path[-1]), len(field_path) > 1
    if is_nested and key in Settings.model_fields:
        return f"The setting {setting} is inside a table. Move '{key}' above the first [table]."
    schema = Settings.model_json_schema()
    models = [schema, *(schema["$defs"].values() if is_nested else ())]
    valid_names = {name for model in models for name in model.get("properties", ())}
    suggestions = get_close_matches(key.lower(), valid_names - {key}, 1)
    hint = f"Did you mean '{suggestions[0]}'?" if suggestions else "See the settings reference in docs/."
    return f"There is no setting {setting}. {hint}"


def _count_matching_keys(value: Any, field_path: Sequence[int | str]) -> int:
    """Return how many leading keys of `field_path` exist in the nested tables of `value`."""
    if field_path and isinstance(value, dict) and field_path[0] in value:
        return 1 + _count_matching_keys(value[field_path[0]], field_path[1:])
    return 0
