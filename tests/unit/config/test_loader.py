"""Each setting has one name in the file, in the environment and on the command line."""

import re
from pathlib import Path

import pytest

from lymph_dicom.config.loader import load_settings
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import SettingsError


@pytest.fixture
def load_toml(tmp_path):
    def load_toml(text, **options):
        (path := tmp_path / "service.toml").write_text(text)
        return load_settings(path, **options)

    return load_toml


def test_load_settings_prefers_option_then_variable_then_file(load_toml, monkeypatch):
    monkeypatch.setenv("LYMPH_DICOM_PORT", "2")
    monkeypatch.setenv("LYMPH_DICOM_QUIET_PERIOD", "2")
    settings = load_toml("port = 1\nquiet_period = 1\nworkers = 7", port=3, workers=None)

    assert (settings.port, settings.quiet_period, settings.workers) == (3, 2, 7)


def test_load_settings_merges_variable_into_file_table(load_toml, monkeypatch):
    monkeypatch.setenv("LYMPH_DICOM_DESTINATIONS__WEB__PASSWORD", "[not json")
    monkeypatch.setenv("LYMPH_DICOM_OUTPUTS", '["sr"]')
    settings = load_toml('[destinations.web]\naddress = "http://127.0.0.1/dicom"\nusername = "ada"')

    assert settings.destinations["web"].password.get_secret_value() == "[not json"
    assert settings.outputs == ("sr",)


def test_load_settings_resolves_relative_paths(load_toml, tmp_path):
    text = 'data_dir = "data"\nprofile = "WHO"\n[[routes]]\nmodel = "mine"\nprofile = "lab.json"'
    settings = load_toml(text)

    assert (settings.data_dir, settings.profile) == (tmp_path / "data", "who")
    assert (settings.routes[0].model, settings.routes[0].profile) == (
        tmp_path / "mine",
        str(tmp_path / "lab.json"),
    )
    assert load_toml(text, data_dir=Path("here")).data_dir == Path.cwd() / "here"


def test_load_settings_resolves_tls_files_beside_configuration(load_toml, tmp_path):
    (tmp_path / "ca.pem").write_text("not a certificate")
    with pytest.raises(SettingsError, match="TLS files do not load"):
        load_toml('[destinations.a]\naddress = "A@127.0.0.1:104"\ntls = { ca = "ca.pem" }')


def test_load_settings_accepts_byte_order_mark_and_crlf(load_toml):
    assert load_toml("\ufeffport = 104\r\n\r\nae_title = 'LAB'\r\n") == load_toml(
        'port = 104\nae_title = "LAB"'
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("quiet-period = 5", "no setting 'quiet-period' in .*service.toml. Did you mean 'quiet_period'"),
        ("Port = 5", "Did you mean 'port'"),
        ("[destinations.a]\nadress = 'A@b:1'", "'destinations.a.adress'.*Did you mean 'address'"),
        ("[[routes]]\nskip = true\nport = 5", r"'routes\[1\].port'.*above the first \[table\]"),
        ("quiet_period = '1 minute'", "'quiet_period' in .*valid number"),
        ("quiet_period = nan", "'quiet_period'"),
        ("port = true", "'port'"),
        ("pacs = 'PACS:104'", "AET@HOST:PORT"),
        ("outputs = 'sr'", "a list"),
        ("outputs = ['jpeg']", "'seg', 'sr', 'ann', 'pdf' or 'map'"),
        ("ae_title = LAB", r"not valid TOML.*line 1"),
        ("host = '0.0.0.0'", "allow-list"),
        ("[[routes]]\ndestinations = ['attic']", "destination 'attic'"),
        ("[[routes]]\nattributes = { Stain = 'HE' }", "'Stain' is not a DICOM keyword"),
        ("broker_url = 'redis://:hunter2@localhost'", "needs a PostgreSQL"),
        ("database_url = 'mysql://ada:hunter2@localhost/x'", "postgresql://"),
        ("database_url = 'postgresql://ada:hunter2@localhost:port/x'", "database_url"),
        ("database_url = 'postgresql:///x'\nbroker_url = 'hunter2'", "redis://"),
    ],
)
def test_load_settings_invalid_value_gives_one_line_without_secret(load_toml, text, expected):
    with pytest.raises(SettingsError, match=expected) as error_info:
        load_toml(text)

    assert not re.search("\n|hunter2", str(error_info.value))


def test_load_settings_rejects_unknown_variable(monkeypatch):
    monkeypatch.setenv("LYMPH_DICOM_QUIET_PERIODS", "5")
    with pytest.raises(SettingsError, match=r"'quiet_periods' from a LYMPH_DICOM_\* variable"):
        load_settings()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"OUTPUTS": "[sr"}, "outputs"),
        ({"PORT__NUMBER": "5"}, "LYMPH_DICOM_PORT__NUMBER"),
        ({"PACS": "PACS@127.0.0.1:104", "PACS__COMMITMENT": "true"}, "LYMPH_DICOM_PACS__COMMITMENT"),
        ({"PACS__ADDRESS": "PACS@127.0.0.1:104", "PACS__COMITMENT": "true"}, "'commitment'"),
        ({"PACS__ADDRESS": "http://127.0.0.1", "PACS__OUTPUTS": "[sr"}, "pacs"),
    ],
)
def test_load_settings_rejects_variable_that_cannot_be_assigned(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"LYMPH_DICOM_{name}", value)
    with pytest.raises(SettingsError, match=expected):
        load_settings()


@pytest.mark.parametrize("password", ["123", "null", "true", '"quoted"', '{"a": 1}'])
@pytest.mark.parametrize("prefix", ["LYMPH_DICOM_PACS", "LYMPH_DICOM_DESTINATIONS__PACS"])
def test_load_settings_does_not_parse_password_variable_as_json(monkeypatch, prefix, password):
    for name, value in {"ADDRESS": "http://127.0.0.1", "USERNAME": "007", "PASSWORD": password}.items():
        monkeypatch.setenv(f"{prefix}__{name}", value)
    destination = load_settings().all_destinations["pacs"]

    assert (destination.username, destination.password.get_secret_value()) == ("007", password)


def test_settings_all_fields_have_description():
    schema = Settings.model_json_schema()
    fields = [
        item for model in (schema, *schema["$defs"].values()) for item in model.get("properties", {}).items()
    ]

    assert [name for name, field in fields if not field.get("description")] == []
