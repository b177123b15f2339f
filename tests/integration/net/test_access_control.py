"""The allow-list, TLS in both directions, and settings that would be unsafe."""

import socket

import pytest
from pydantic import ValidationError

from db.models import Instance
from lymph_dicom.config.destination import Destination, DicomAddress
from lymph_dicom.errors import SettingsError
from lymph_dicom.net.client import check_destination
from lymph_dicom.net.errors import PeerError
from storescp.settings import Caller, ListenerSettings, TlsSettings
from tests.support.environment import find_free_port, wait_until
from tests.support.network import AE_TITLE, make_small_slide, run_dcmtk, run_node, send_dataset

SCANNER = {"ae_title": "SCANNER", "address": "127.0.0.1"}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "10.1.2.3", "lab-server"])
def test_listener_settings_beyond_loopback_require_allow_list(host):
    with pytest.raises(ValidationError, match="needs an allow-list"):
        ListenerSettings(host=host)
    assert ListenerSettings(host=host, callers=[SCANNER]).host == host


def test_listener_binds_one_loopback_address_by_default(node):
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", node.port))


def test_allow_list_requires_both_title_and_address(start_node):
    node = start_node(callers=[SCANNER, {"ae_title": "PACS", "address": "127.0.1.0/24"}])

    def is_accepted(title, address):
        return (
            send_dataset(node.port, make_small_slide(), calling=title, bind_address=(address, 0)) is not None
        )

    assert is_accepted("SCANNER", "127.0.0.1")
    assert is_accepted("PACS", "127.0.1.9")
    assert not is_accepted("PACS", "127.0.0.1")
    for _ in range(3):
        assert not is_accepted("SCANNER", "127.0.2.1")
    assert len(node.list_rows(Instance)) == 2
    wait_until(lambda: len(node.list_events("refused")) == 2)
    assert {event.details["address"] for event in node.list_events("refused")} == {"127.0.0.1", "127.0.2.1"}


def test_caller_matches_ipv4_mapped_address():
    assert Caller(**SCANNER).matches_address("::ffff:127.0.0.1")
    assert not Caller(**SCANNER).matches_address("::1")


def test_listener_rejects_unknown_called_title(start_node):
    node = start_node(other_ae_titles=["LYMPH_CAT"])
    assert send_dataset(node.port, make_small_slide(), called="LYMPH_CAT").Status == 0
    assert node.list_rows(Instance)[0].called_ae == "LYMPH_CAT"
    assert "Called AE Title Not Recognized" in run_dcmtk("echoscu", node.port, called="THE_PACS").stderr
    assert "other_ae_titles" in wait_until(lambda: node.list_events("refused"))[0].details["reason"]


def build_dcmtk_options(certificates, name):
    identity = ["+tls", certificates / f"{name}.key", certificates / f"{name}.pem"] if name else ["+tla"]
    return [*identity, "+cf", certificates / "ca.pem"]


def build_tls(certificates, name, ca="ca"):
    identity = {"certificate": certificates / f"{name}.pem", "key": certificates / f"{name}.key"}
    return TlsSettings(**identity if name else {}, ca=ca and certificates / f"{ca}.pem")


def test_mutual_tls_accepts_only_certificates_signed_by_ca(start_node, certificates, tmp_path):
    node, slide = start_node(tls=build_tls(certificates, "service")), make_small_slide(side_length_px=1024)
    slide.save_as(path := tmp_path / "slide.dcm", enforce_file_format=True)
    with socket.create_connection(("127.0.0.1", node.port)):  # a handshake that never begins blocks nobody
        for options in (
            [],
            build_dcmtk_options(certificates, None),
            build_dcmtk_options(certificates, "untrusted"),
        ):
            assert run_dcmtk("storescu", node.port, path, options=["-R", *options]).returncode != 0
        assert not node.list_files()
        sent = run_dcmtk(
            "storescu", node.port, path, options=["-R", *build_dcmtk_options(certificates, "peer")]
        )
    assert sent.returncode == 0, sent.stderr
    assert node.get_path(slide).read_bytes().endswith(slide.PixelData)
    assert "TLS failed" in node.list_events("refused")[0].details["reason"]


def test_tls_without_ca_requests_no_certificate(start_node, certificates):
    node = start_node(tls=build_tls(certificates, "service", ca=None))
    assert run_dcmtk("echoscu", node.port, options=build_dcmtk_options(certificates, None)).returncode == 0


def test_delivery_over_mutual_tls_verifies_certificate_and_host_name(
    start_node, stack, certificates, tmp_path
):
    archive = stack.enter_context(run_node(tmp_path / "archive", tls=build_tls(certificates, "peer")))
    address, slide = f"{AE_TITLE}@127.0.0.1:{archive.port}", make_small_slide(side_length_px=1024)
    node = start_node(
        pacs={"address": address, "tls": build_tls(certificates, "service"), "commitment": True}
    )
    node.node.store_dataset(slide, "test")
    node.forward_dataset(slide, "pacs")
    wait_until(lambda: node.list_delivery_states() == ["delivered"])
    assert archive.get_path(slide).read_bytes().endswith(slide.PixelData)

    for host, client_tls, error_pattern in [
        ("127.0.0.1", build_tls(certificates, "service", ca="untrusted"), "certificate verify failed"),
        ("localhost", build_tls(certificates, "service"), "mismatch"),
        ("127.0.0.1", build_tls(certificates, None), "TLS"),
        ("127.0.0.1", None, "TLS"),
    ]:
        with pytest.raises(PeerError, match=error_pattern):
            check_destination(Destination(address=address.replace("127.0.0.1", host), tls=client_tls), "US")


@pytest.mark.parametrize(
    ("destination", "error_pattern"),
    [
        ("pacs.example:104", "AET@HOST:PORT"),
        ("mllp://lis.example", "mllp://HOST:PORT"),
        ("mllp://user:secret@lis.example:2575", "mllp://HOST:PORT"),
        ({"address": "mllp://lis.example:2575", "send_source": True}, "takes only"),
        ({"address": "mllp://lis.example:2575", "outputs": ["pdf"]}, "takes only"),
        ({"address": "PACS@host:104", "hl7": {"sending_facility": "LAB"}}, "mllp://"),
        ("PACS@host:70000", "AET@HOST:PORT"),
        ("A_TITLE_THAT_IS_TOO_LONG@host:104", "not an AE title"),
        ("https://user:secret@pacs.example/web", "credentials out of the URL"),
        ({"address": "http://pacs.example/web", "tls": {}}, "https://"),
        ({"address": "https://pacs.example", "commitment": True}, "AET@HOST:PORT"),
        ({"address": "https://pacs.example", "token": "secret\r\nHost: other"}, "line break"),
        ({"address": "PACS@host:104", "password": "secret"}, "DICOMweb URL"),
        ({"address": "PACS@host:104", "tls": {"ca": __file__}}, "TLS files do not load"),
    ],
)
def test_invalid_destination_is_rejected_without_showing_secret(destination, error_pattern):
    with pytest.raises(ValidationError, match=error_pattern) as error_info:
        Destination.model_validate(destination)
    assert "secret" not in str(error_info.value)


def test_dicom_address_parses_spaces_host_names_and_ipv6():
    assert DicomAddress.from_text(" MY PACS@pacs-1.lab.example:104 ") == (
        "MY PACS",
        "pacs-1.lab.example",
        104,
    )
    assert str(DicomAddress.from_text("PACS@[::1]:104")) == "PACS@[::1]:104"


def test_node_rejects_calling_destination_missing_from_allow_list(start_node):
    with pytest.raises(SettingsError, match="Add PACS to callers"):
        start_node(
            callers=[SCANNER], pacs={"address": f"PACS@127.0.0.1:{find_free_port()}", "commitment": True}
        )
