"""The settings of commit 293c098 keep their names, defaults and meanings."""

import csv
import json
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from lymph_dicom.config.loader import load_settings
from lymph_dicom.config.settings import Settings

GOLDEN_DIRECTORY = Path(__file__).parents[2] / "data/golden/settings"


def copy_config(source_directory, directory):
    """Copy the golden configuration to `directory`, and create the TLS files that it names."""
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=service"
    command = ["openssl", *options.split(), "-out", "service.pem", "-keyout", "service.key"]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    return Path(shutil.copy(source_directory / "every-setting.toml", directory))


def dump_settings(settings, directory):
    """Return `settings` as JSON values, with secrets revealed and `directory` replaced by $DIRECTORY."""

    def format_value(value):
        return value.get_secret_value() if hasattr(value, "get_secret_value") else str(value)

    text = json.dumps(settings.model_dump(), default=format_value)
    return json.loads(text.replace(str(directory), "$DIRECTORY"))


def list_setting_paths(schema, node=None, path=""):
    """Return the TOML path of each setting. NAME is a key that the user chooses, and [] a list of tables."""
    node = schema if node is None else node
    if "$ref" in node:
        return list_setting_paths(schema, schema["$defs"][node["$ref"].rpartition("/")[2]], path)
    children = [(f"{path}.{name}".lstrip("."), child) for name, child in node.get("properties", {}).items()]
    children += [(path, child) for child in node.get("anyOf", ())]
    if "$ref" in node.get("items", {}) and not node["items"]["$ref"].endswith("Type"):
        children.append((f"{path}[]", node["items"]))
    if isinstance(node.get("additionalProperties"), dict):
        children.append((f"{path}.NAME", node["additionalProperties"]))
    return {path, *(item for name, child in children for item in list_setting_paths(schema, child, name))} - {
        ""
    }


def assert_released_values(actual, expected, path=""):
    """Compare recursively, and ignore keys of `actual` that were added after the release."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_released_values(actual[name], value, f"{path}.{name}")
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_released_values(actual_item, expected_item, f"{path}[]")
    else:
        assert actual == expected, path


def iter_variables(table, prefix="LYMPH_DICOM_"):
    """Yield the name and value of one environment variable for each setting in `table`."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from iter_variables(value, f"{prefix}{name.upper()}__")
        else:
            yield prefix + name.upper(), value if isinstance(value, str) else json.dumps(value)


def read_golden_json(name):
    return json.loads((GOLDEN_DIRECTORY / name).read_text())


@pytest.fixture
def config_path(tmp_path):
    return copy_config(GOLDEN_DIRECTORY, tmp_path)


def test_settings_schema_contains_every_released_name():
    with (GOLDEN_DIRECTORY / "names.tsv").open() as file:
        released_paths = {row["toml_path"] for row in csv.DictReader(file, delimiter="\t")}

    assert released_paths - list_setting_paths(Settings.model_json_schema()) == set()


def test_load_settings_without_input_gives_released_defaults(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))

    assert_released_values(dump_settings(load_settings(), tmp_path), read_golden_json("defaults.json"))


def test_load_settings_from_file_gives_released_values(config_path, tmp_path):
    actual = dump_settings(load_settings(config_path), tmp_path)

    assert_released_values(actual, read_golden_json("values.json"))


def test_load_settings_from_variables_gives_released_values(config_path, tmp_path, monkeypatch):
    for name, value in iter_variables(tomllib.loads(config_path.read_text())):
        monkeypatch.setenv(name, value)
    config_path.write_text("")
    monkeypatch.setenv("LYMPH_DICOM_CONFIG", str(config_path))

    assert_released_values(dump_settings(load_settings(), tmp_path), read_golden_json("values.json"))
