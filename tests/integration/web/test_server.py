import os
import pty
import re
import socket
import subprocess
import sys

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families
from pydantic import ValidationError

from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import LymphDicomError, SettingsError
from lymph_dicom.web.viewer_installer import VIEWER, VIEWER_SCRIPT, install_viewer_library
from tests.support import browser, environment
from tests.support.orthanc import enter_loopback_namespace
from tests.support.service import make_phantom_slide, make_roi_report
from tests.support.web import create_http_client, run_web_only


def test_servers_on_default_port_both_start_with_separate_tokens(tmp_path):
    with run_web_only(tmp_path / "a") as (first, _), run_web_only(tmp_path / "b") as (other, _):
        assert first.url != other.url and first.url.startswith("http://127.0.0.1:")
        assert create_http_client(other.url, first.token).get("/").status_code == 401
        browser = create_http_client(first.url)
        same_browser = create_http_client(other.url)
        same_browser.cookies = browser.cookies
        assert (
            browser.get(first.sign_in_url).ok
            and same_browser.get(other.sign_in_url).ok
            and browser.get("/").ok
        )
    with run_web_only(tmp_path / "a") as (again, _):
        assert again.token == first.token


def test_server_with_occupied_explicit_port_fails(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        port = occupied_socket.getsockname()[1]
        with (
            pytest.raises(SettingsError, match=f"{port}.*--http-port"),
            run_web_only(tmp_path, http_port=port),
        ):
            pass


def test_settings_non_loopback_host_needs_tls_or_proxy():
    with pytest.raises(ValidationError, match=r"needs \[http_tls\]"):
        Settings(http_host="0.0.0.0")
    assert Settings(http_host="0.0.0.0", http_proxy={"addresses": ["127.0.0.2"]})


def test_server_behind_proxy_rejects_other_plain_clients(tmp_path):
    address, proxy = "192.0.2.1", {"addresses": ["192.0.2.2"]}
    with enter_loopback_namespace():
        subprocess.run(
            [environment.require_executable("ip"), "address", "add", address, "dev", "lo"], check=True
        )
        with run_web_only(tmp_path, http_host=address, http_proxy=proxy) as (server, _):
            assert create_http_client(server.url, server.token).get("/").status_code == 403
            assert create_http_client(server.url).get(server.sign_in_url).status_code == 403
            assert create_http_client(server.url).get("/health").ok


def test_server_with_tls_serves_only_https(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [environment.require_executable("openssl"), *request.split(), "-out", certificate, "-keyout", key],
        check=True,
    )
    with run_web_only(tmp_path / "data", http_port=0, http_tls={"certificate": certificate, "key": key}) as (
        server,
        _,
    ):
        browser = create_http_client(server.url)
        assert browser.get(server.sign_in_url, verify=str(certificate)).ok
        assert [cookie.secure for cookie in browser.cookies] == [True]
        with pytest.raises(requests.ConnectionError):
            create_http_client(server.url.replace("https", "http")).get("/health")


def test_serve_prints_sign_in_url_to_terminal(tmp_path):
    parent_fd, child_fd = pty.openpty()
    options = "--data-dir", tmp_path, "--port", "0", "--http-port", "0"
    command = [sys.executable, "-m", "lymph_dicom", "serve", *options]
    with subprocess.Popen(command, stdout=child_fd) as process, os.fdopen(parent_fd) as terminal:
        os.close(child_fd)
        try:
            link, url = re.search(r"((http://[^/]+)\S+)", terminal.readline()).groups()
            assert "Worklist" in create_http_client(url).get(link).text
        finally:
            process.terminate()
    assert process.returncode == 0


def test_health_with_full_disk_gives_503(tmp_path):
    with run_web_only(tmp_path, http_port=0, min_free_gb=1e9) as (server, _):
        assert create_http_client(server.url).get("/health").status_code == 503


def test_metrics_count_slides_runs_and_failures(service, case):
    def read_samples():
        text = service.create_client().get("/metrics").text
        assert "Bello" not in text
        families = text_string_to_metric_families(text)
        return {
            (sample.name, *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
        }

    service.wait_until_idle()
    before = read_samples()
    service.analyze_slide()
    service.send(make_roi_report(make_phantom_slide()))
    unreadable = make_phantom_slide(PhotometricInterpretation="CMYK")
    service.send(unreadable, make_roi_report(make_phantom_slide(like=unreadable)))
    service.wait_until_idle()
    after = read_samples()

    names = "slides_total", "runs_total", "rois_unmatched", "slides_failed", "runs_queued"
    assert [after[f"lymph_dicom_{name}",] - before[f"lymph_dicom_{name}",] for name in names] == [
        2,
        2,
        1,
        1,
        0,
    ]
    assert after["lymph_dicom_undelivered", "pacs", "pending"] == 0


def test_install_viewer_unpacks_script_and_license(tmp_path):
    environment.run_cli("install-viewer", "--viewer-dir", tmp_path, "--from", browser.get_tarball(VIEWER))
    assert {VIEWER_SCRIPT, "LICENSE"} <= {path.name for path in (tmp_path / VIEWER.version).iterdir()}


def test_install_viewer_with_wrong_checksum_installs_nothing(tmp_path):
    (other := tmp_path / "other.tgz").write_bytes(b"something else")
    with pytest.raises(LymphDicomError, match="checksum differs"):
        install_viewer_library(tmp_path / "viewer", other)
    assert not list((tmp_path / "viewer").iterdir())
