"""DICOMweb against a server that misbehaves. test_orthanc.py has one that works."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from db.models import Delivery, Instance
from lymph_dicom.config.destination import Destination
from lymph_dicom.net.client import create_pacs_client
from lymph_dicom.net.connection import PeerConnection
from lymph_dicom.net.errors import PeerError
from storescp.settings import ListenerSettings, TlsSettings
from storescp.storage import InstanceStore
from tests.support.environment import wait_until
from tests.support.network import make_small_slide

SLIDE = make_small_slide()
STORED = {"00081199": {"Value": [{"00081155": {"Value": [SLIDE.SOPInstanceUID]}}]}}


def build_failure(reason):
    return {"00081198": {"Value": [{"00081197": {"Value": [reason]}}]}}


@pytest.fixture
def start_server(stack):
    """A function that starts a server with one fixed response, sent bytewise if `pause_s` is set."""

    def start_server(status, body=b"", headers=(), tls=None, pause_s=0, response_delay_s=0):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                server.requests.append(self.headers)
                time.sleep(response_delay_s)
                self.send_response_only(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                with suppress(OSError):
                    for piece in [bytes([byte]) for byte in content] if pause_s else [content]:
                        self.wfile.write(piece)
                        time.sleep(pause_s)

            do_GET = do_POST

        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if tls:
            server.socket = tls.create_server_context().wrap_socket(server.socket, server_side=True)
        server.requests, server.url = [], f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}/web/"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        stack.callback(server.shutdown)
        return server

    return start_server


def wait_for_first_attempt(node, slide=SLIDE):
    node.node.store_dataset(slide, "test")
    node.forward_dataset(slide, "pacs")
    return wait_until(lambda: [row for row in node.list_rows(Delivery) if row.attempt_count])[0]


@pytest.mark.parametrize(
    ("status", "body", "state", "message"),
    [
        (200, STORED, "delivered", ""),
        (409, build_failure(0x0111), "delivered", "0x0111"),
        (409, build_failure(0x0122), "failed", "0x0122"),
        (409, build_failure(0xA700), "pending", "out of resources"),
        (409, build_failure(0x0110), "pending", "0x0110"),
        (409, build_failure(0xB00E), "delivered", "0xB00E"),
        (409, build_failure(0xB00F), "pending", "0xB00F"),
        (409, build_failure(0xB000), "failed", "0xB000"),
        (409, build_failure(0xFF00), "failed", "0xFF00"),
        (409, build_failure(0xA778), "failed", "patient ID"),
        (202, {**STORED, **build_failure(None)}, "failed", "failed"),
        (200, b"<html>Please sign in</html>", "failed", "does not list the instance"),
        (415, b"", "failed", "HTTP 415"),
        (401, b"", "pending", "username and password"),
        (503, b"", "pending", "HTTP 503"),
    ],
)
def test_stow_state_follows_response(start_node, start_server, status, body, state, message):
    node = start_node(pacs=start_server(status, body).url)
    assert message in wait_for_first_attempt(node).message
    wait_until(
        lambda: (
            node.list_delivery_states() != ["pending"]
            or node.list_rows(Delivery)[0].attempt_count > 6
            or node.skip_retry_delays()
        )
    )
    assert node.list_delivery_states() == [state]


def test_stow_follows_no_redirect_and_uses_no_proxy(start_node, start_server, monkeypatch):
    other_server = start_server(200, STORED)
    for variable in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(variable, other_server.url)
    for variable in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(variable, raising=False)
    redirecting = start_server(307, headers=[("Location", f"{other_server.url}studies")])
    assert "HTTP 307" in wait_for_first_attempt(start_node(pacs=redirecting.url)).message
    assert redirecting.requests
    assert not other_server.requests


@pytest.mark.parametrize(
    ("credentials", "header"),
    [
        ({"token": "abc"}, "Bearer abc"),
        ({"username": "Aladdin", "password": "open sesame"}, "Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ=="),
    ],
)
def test_stow_sends_credentials_over_mutual_tls(start_node, start_server, certificates, credentials, header):
    service_tls, peer_tls = (
        TlsSettings(
            certificate=certificates / f"{name}.pem",
            key=certificates / f"{name}.key",
            ca=certificates / "ca.pem",
        )
        for name in ("service", "peer")
    )
    server = start_server(200, STORED, tls=peer_tls)
    assert (
        wait_for_first_attempt(
            start_node(pacs={"address": server.url, "tls": service_tls, **credentials})
        ).state
        == "delivered"
    )
    assert server.requests[0]["Authorization"] == header


def test_stow_rejects_untrusted_certificate(start_node, start_server, certificates):
    server = start_server(
        200,
        STORED,
        tls=TlsSettings(certificate=certificates / "untrusted.pem", key=certificates / "untrusted.key"),
    )
    assert "certificate verify failed" in wait_for_first_attempt(start_node(pacs=server.url)).message
    assert not server.requests


def test_stow_slow_response_times_out(start_node, start_server):
    server = start_server(200, b" " * 100_000, pause_s=0.05)
    assert (
        "timeout_s=0.5"
        in wait_for_first_attempt(start_node(pacs={"address": server.url, "timeout_s": 0.5})).message
    )


def test_stow_deadline_grows_with_instance_size(start_node, start_server):
    large = make_small_slide(
        side_length_px=2048, tile_size=512, SOPInstanceUID=SLIDE.SOPInstanceUID
    )  # 12 MB, so 12 s more
    node = start_node(pacs={"address": start_server(200, STORED, response_delay_s=3).url, "timeout_s": 2})
    assert wait_for_first_attempt(node, large).state == "delivered"


def test_wado_truncated_response_stores_only_complete_instances(node, start_server, tmp_path):
    SLIDE.save_as(path := tmp_path / "slide.dcm", enforce_file_format=True)
    parts = [path.read_bytes(), b"not DICOM", b"", path.read_bytes()[:5000]]
    body = b"\r\n".join(b"--edge\r\nContent-Type: application/dicom\r\n\r\n" + part for part in parts)
    server = start_server(200, body, [("Content-Type", 'multipart/related; boundary="edge"')])
    instance_store = InstanceStore(node.database, ListenerSettings(min_free_gb=0), "", lambda: None)
    with suppress(PeerError):
        create_pacs_client(
            PeerConnection(Destination(address=server.url, retrieve="wado-rs"), "US")
        ).retrieve_series("1.2", "1.3", instance_store)
    assert [row.sop_instance_uid for row in node.list_rows(Instance)] == [SLIDE.SOPInstanceUID]
    assert len(node.list_events("refused")) == 2
    assert not node.list_files("incoming")
