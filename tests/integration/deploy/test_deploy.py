"""Static checks of deploy/, which need neither a Docker engine nor a running systemd."""

import base64
import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import yaml

from lymph_dicom.config.loader import load_settings
from lymph_dicom.config.settings import Settings
from tests.support.browser import OHIF
from tests.support.environment import require_executable

ROOT = Path(__file__).parents[3]
DEPLOY = ROOT / "deploy"
CLUSTER = ("compose.yaml", "compose.cluster.yaml")


def run_compose_config(*files, **variables):
    command = [require_executable("docker-compose"), *(f"--file={DEPLOY / name}" for name in files)]
    with tempfile.NamedTemporaryFile() as empty:  # in place of anyone's own deploy/.env
        command += ["--env-file", empty.name, "config"]
        return subprocess.run(command, env={"PATH": os.defpath, **variables}, capture_output=True, text=True)


def parse_services(process):
    assert process.returncode == 0, process.stderr
    return yaml.safe_load(process.stdout)["services"]


def test_example_configuration_binds_to_loopback():
    settings = load_settings(DEPLOY / "lymph-dicom.toml")
    assert (settings.host, settings.http_host) == ("127.0.0.1", "127.0.0.1")
    assert (settings.all_destinations, settings.retention_days) == ({}, None)


def test_example_configuration_uncommented_sets_every_setting(tmp_path):
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout service.key -out service.pem"
    subprocess.run(
        [require_executable("openssl"), *request.split()], cwd=tmp_path, check=True, capture_output=True
    )
    (tmp_path / "lab-ca.pem").symlink_to("service.pem")
    text = re.sub(r"(?m)^#(?=\S)", "", (DEPLOY / "lymph-dicom.toml").read_text())
    (config := tmp_path / "all.toml").write_text(text.replace("/etc/lymph-dicom", str(tmp_path)))

    assert load_settings(config).model_fields_set == set(Settings.model_fields)


def test_compose_without_secrets_publishes_on_loopback_only():
    process = run_compose_config("compose.yaml")
    services = parse_services(process)
    ports = [port for service in services.values() for port in service["ports"]]
    assert len(ports) == 4
    assert all("127.0.0.1" in json.dumps(port) for port in ports)
    assert services["orthanc"]["environment"] == {"ORTHANC_PASSWORD": ""}

    address = {name: service["networks"]["lab"]["ipv4_address"] for name, service in services.items()}
    settings = load_settings(DEPLOY / "compose/lymph-dicom.toml")
    assert [str(proxy) for proxy in settings.http_proxy.addresses] == [f"{address['ohif']}/32"]
    assert settings.find_caller("ORTHANC", address["orthanc"])
    assert address["lymph-dicom"] in (DEPLOY / "compose/nginx.conf").read_text()


def test_cluster_compose_requires_password_and_shares_settings(monkeypatch):
    assert "Set POSTGRES_PASSWORD" in run_compose_config(*CLUSTER).stderr

    services = parse_services(run_compose_config(*CLUSTER, POSTGRES_PASSWORD="for-this-test"))
    assert not any("ports" in services[name] for name in ("postgres", "redis", "worker"))
    for key in ("environment", "volumes"):
        assert services["worker"][key] == services["lymph-dicom"][key]
    for name, value in services["worker"]["environment"].items():
        if name.startswith("LYMPH_DICOM_"):
            monkeypatch.setenv(name, value)
    assert load_settings(DEPLOY / "compose/lymph-dicom.toml").broker_url


def test_dockerfiles_run_unprivileged_and_include_wheel_packages():
    dockerfiles = (DEPLOY / "Dockerfile").read_text() + (DEPLOY / "compose/Dockerfile").read_text()
    run_stages = [stage for stage in dockerfiles.split("\nFROM ") if "\nCMD " in stage]
    assert [re.findall(r"\nUSER (\S+)", stage) for stage in run_stages] == [
        ["10001:10001"],
        ["orthanc"],
        ["www-data"],
    ]
    assert f"{OHIF.name}@{OHIF.version}" in dockerfiles
    assert base64.b64decode(OHIF.integrity.removeprefix("sha512-")).hex() in dockerfiles

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = re.search(r"ARG EXTRAS=(\S+)", dockerfiles)[1].split(",")
    assert set(extras) <= set(project["project"]["optional-dependencies"])
    included_paths = re.findall(r"(?m)^!(\S+)", (ROOT / ".dockerignore").read_text())
    assert set(project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]) <= set(included_paths)
    assert [name for name in included_paths if not (ROOT / name).exists()] == []


def test_systemd_unit_passes_verification_and_security_threshold(tmp_path):
    text = (DEPLOY / "lymph-dicom.service").read_text()
    unit = tmp_path / "lymph-dicom.service"
    unit.write_text(text.replace("/opt/lymph-dicom/bin", str(Path(sys.executable).parent)))
    analyze = require_executable("systemd-analyze")

    verified = subprocess.run([analyze, "verify", unit], capture_output=True, text=True)
    assert (verified.returncode, "lymph-dicom" in verified.stderr) == (0, False), verified.stderr
    security_report = subprocess.run(
        [analyze, "security", "--offline=true", "--threshold=25", unit], capture_output=True, text=True
    )
    assert security_report.returncode == 0, security_report.stdout
