"""C-STORE delivery from the outbox, to working and failing destinations."""

import math
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count

import pytest
from pydicom import Dataset, uid
from pynetdicom import AE, evt
from pynetdicom.sop_class import Verification

from db.models import Delivery, Instance
from db.queries import outbox
from db.types import get_utc_now
from lymph_dicom.config.destination import Destination
from lymph_dicom.demo.mock_pacs import INSTANCE_TYPES, MockPacs
from lymph_dicom.net.association import build_uncompressed_context, open_association
from lymph_dicom.net.client import check_destination
from lymph_dicom.net.connection import PeerConnection
from lymph_dicom.net.errors import PeerError
from lymph_dicom.utils.dicom import build_dataset
from tests.support.environment import find_free_port, wait_until
from tests.support.network import AE_TITLE, make_minimal_dataset, make_small_slide, run_node, send_dataset

SEG, SR = uid.SegmentationStorage, uid.Comprehensive3DSRStorage


def queue_results(node, *destinations, wake=True):
    """Insert a finished run with a SEG and an SR. Return its ID and those datasets."""
    slide = make_small_slide()
    results = [make_minimal_dataset(SEG, slide), make_minimal_dataset(SR, slide)]
    return node.finish_run([slide], results, destinations, wake), results


@contextmanager
def run_storage_scp(handle_store, syntaxes=(uid.ExplicitVRLittleEndian,)):
    entity = AE("PACS")
    for sop_class in INSTANCE_TYPES:
        entity.add_supported_context(sop_class, list(syntaxes))
    server = entity.start_server(
        ("127.0.0.1", 0), block=False, evt_handlers=[(evt.EVT_C_STORE, handle_store)]
    )
    yield f"PACS@127.0.0.1:{server.server_address[1]}"
    entity.shutdown()


@contextmanager
def run_interrupting_relay(port, byte_limits):
    """Relay connections to `port`, and close each after the next of `byte_limits`, if any is left."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            remaining_bytes = next(byte_limits, math.inf)
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)) as upstream:
                other = {self.request: upstream, upstream: self.request}
                while remaining_bytes > 0:
                    source = select.select(other, [], [])[0][0]
                    if not (block := source.recv(65536)):
                        return
                    other[source].sendall(block)
                    remaining_bytes -= len(block)

    with socketserver.TCPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.02,), daemon=True).start()
        yield relay.server_address[1]
        relay.shutdown()


def wait_for_message(node, **conditions):
    return wait_until(lambda: node.list_rows(Delivery, **conditions)[0].message)


def wait_for_failure_code(node):
    return wait_until(lambda: node.list_rows(Delivery)[0].failure_code)


def retry_until_states(node, states):
    wait_until(lambda: node.list_delivery_states() == states or node.skip_retry_delays())


def test_delivery_sends_results_unchanged_and_audits_them(start_node, pacs):
    node = start_node(pacs=pacs.address)
    run_id, results = queue_results(node, "pacs")
    wait_until(lambda: node.list_delivery_states() == ["delivered"] * 2)
    assert pacs.read_datasets("seg") + pacs.read_datasets("sr") == results
    assert [
        (item.run_id, item.patient_id, item.details["destination"]) for item in node.list_events("delivered")
    ] == [(run_id, results[0].PatientID, "pacs")] * 2


def test_forwarding_sends_slide_once_in_its_own_syntax(start_node, pacs):
    node, slide = start_node(pacs=pacs.address), make_small_slide(syntax=uid.JPEGBaseline8Bit)
    node.node.store_dataset(slide, "test")
    node.forward_dataset(slide, "pacs")
    wait_until(lambda: node.list_delivery_states() == ["delivered"])
    node.forward_dataset(slide, "pacs")
    assert node.list_delivery_states() == ["delivered"]
    (arrived,) = pacs.read_datasets("slide")
    assert (arrived.file_meta.TransferSyntaxUID, arrived.PixelData) == (uid.JPEGBaseline8Bit, slide.PixelData)


def test_delivery_during_outage_resumes_after_restart(tmp_path):
    pacs = MockPacs(tmp_path / "pacs", find_free_port())
    with run_node(tmp_path / "data", pacs=pacs.address) as node:
        _, results = queue_results(node, "pacs")
        assert wait_for_failure_code(node) == "connect"
        wait_until(lambda: node.list_rows(Delivery)[0].attempt_count > 8 or node.skip_retry_delays())
        assert node.list_delivery_states() == ["pending"] * 2
        assert len(node.list_events("delivery-failed")) == 1
    with pacs, run_node(tmp_path / "data", pacs=pacs.address) as node:
        retry_until_states(node, ["delivered"] * 2)
    assert pacs.received == [item.SOPInstanceUID for item in results]


def test_delivery_to_hung_destination_blocks_neither_others_nor_shutdown(tmp_path, pacs):
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        hanging = {"address": f"MUTE@127.0.0.1:{silent_server.getsockname()[1]}", "timeout_s": 3600}
        with run_node(tmp_path / "data", destinations={"mute": hanging, "working": pacs.address}) as node:
            queue_results(node, "mute", "working")
            wait_until(lambda: node.list_delivery_states(destination="working") == ["delivered"] * 2)
        assert node.list_delivery_states(destination="mute") == ["pending"] * 2
        wait_until(lambda: "Delivery to mute" not in [thread.name for thread in threading.enumerate()], 20)


def test_shutdown_sends_due_deliveries(tmp_path, pacs):
    with run_node(tmp_path / "data", pacs=pacs.address, drain_timeout=60) as node:
        queue_results(node, "pacs", wake=False)

    assert node.list_delivery_states() == ["delivered"] * 2


def test_delivery_timeout_of_one_instance_does_not_block_others(start_node, stack):
    released = threading.Event()

    def handle_store(event):
        if event.request.AffectedSOPClassUID == SEG:
            released.wait()
        return 0

    node = start_node(pacs={"address": stack.enter_context(run_storage_scp(handle_store)), "timeout_s": 1})
    stack.callback(released.set)
    queue_results(node, "pacs")
    wait_until(lambda: node.list_delivery_states() == ["pending", "delivered"])
    assert wait_for_failure_code(node) == "timeout"
    released.set()
    retry_until_states(node, ["delivered"] * 2)


def test_delivery_interrupted_midway_is_retried_without_thread_leak(start_node, stack, tmp_path):
    archive = stack.enter_context(run_node(tmp_path / "archive"))
    byte_limits = iter([100, 3_000_000, 3_000_000])
    port = stack.enter_context(run_interrupting_relay(archive.port, byte_limits))
    node, slide = (
        start_node(pacs=f"{AE_TITLE}@127.0.0.1:{port}"),
        make_small_slide(side_length_px=2304, tile_size=256),
    )
    threads = threading.active_count()
    node.node.store_dataset(slide, "test")
    node.forward_dataset(slide, "pacs")
    retry_until_states(node, ["delivered"])
    assert node.list_rows(Delivery)[0].attempt_count == 4
    assert archive.get_path(slide).read_bytes().endswith(slide.PixelData)
    wait_until(lambda: threading.active_count() <= threads, timeout_s=20)


@pytest.mark.parametrize("accepted", [[SR], []])
def test_delivery_of_rejected_sop_class_fails_only_that_instance(start_node, stack, tmp_path, accepted):
    node = start_node(pacs=stack.enter_context(MockPacs(tmp_path / "pacs", sop_classes=accepted)).address)
    queue_results(node, "pacs")
    retry_until_states(node, ["failed", "delivered" if accepted else "failed"])
    assert "does not accept Segmentation Storage" in wait_for_message(node)
    assert node.list_events("delivery-failed")[-1].details["final"]


@pytest.mark.parametrize(
    ("status", "state"),
    [
        (0xB000, "delivered"),
        (0x0111, "delivered"),
        (0xC000, "failed"),
        (0xA700, "pending"),
        (0x0110, "pending"),
        (0xA770, "delivered"),
        *((status, "failed") for status in (0xA771, 0xA777, 0xA778, 0xA779)),
    ],
)
def test_delivery_state_follows_response_status(start_node, stack, status, state):
    node = start_node(pacs=stack.enter_context(run_storage_scp(lambda _: status)))
    queue_results(node, "pacs")
    retry_until_states(node, [state] * 2)
    if state == "pending":
        wait_until(lambda: node.list_rows(Delivery)[0].attempt_count > 6 or node.skip_retry_delays())
        assert node.list_delivery_states() == ["pending"] * 2
    assert f"0x{status:04X}" in wait_for_message(node)


@pytest.mark.parametrize("status", [0xB000, 0xC000])
def test_delivery_error_comment_is_stored_but_not_logged(start_node, stack, caplog, status):
    response = Dataset()
    response.Status, response.ErrorComment = status, "Known here as Doe^Rex (twice)"
    caplog.set_level("INFO", "lymph_dicom")
    node = start_node(pacs=stack.enter_context(run_storage_scp(lambda _: response)))
    queue_results(node, "pacs")
    assert "Doe^Rex" in wait_for_message(node)
    wait_until(lambda: f"0x{status:04X}" in caplog.text)
    assert "Doe" not in caplog.text


def test_delivery_to_implicit_vr_pacs_converts_results_but_not_slides(start_node, stack):
    received = []
    address = stack.enter_context(
        run_storage_scp(lambda event: received.append(event.dataset) or 0, [uid.ImplicitVRLittleEndian])
    )
    node, slide = start_node(pacs=address), make_small_slide(syntax=uid.JPEGBaseline8Bit)
    _, results = queue_results(node, "pacs")
    node.node.store_dataset(slide, "test")
    node.forward_dataset(slide, "pacs")
    retry_until_states(node, ["delivered", "delivered", "failed"])
    assert received == results


def test_delivery_cancelled_during_batch_is_not_sent(start_node, stack):
    received = []

    def handle_store(event):
        received.append(event.request.AffectedSOPClassUID)
        with node.database.begin_write_transaction() as session:
            outbox.cancel_unsent_deliveries(session, 1)
        return 0

    node = start_node(pacs=stack.enter_context(run_storage_scp(handle_store)))
    queue_results(node, "pacs")
    wait_until(lambda: node.list_delivery_states() == ["delivered", "cancelled"])
    queue_results(node, "pacs")
    wait_until(lambda: node.list_delivery_states(run_id=2) == ["delivered"] * 2)
    assert received == [SEG, SEG, SR]


def test_delivery_of_truncated_file_fails_only_that_instance(start_node, pacs):
    node = start_node(pacs=pacs.address)
    _, (seg, sr) = queue_results(node)
    node.get_path(seg).write_bytes(node.get_path(seg).read_bytes()[:-4])
    node.forward_dataset(seg, "pacs")
    node.forward_dataset(sr, "pacs")
    retry_until_states(node, ["failed", "delivered"])
    assert pacs.received == [sr.SOPInstanceUID]


def test_node_start_warns_about_deliveries_to_unconfigured_destination(start_node, pacs, tmp_path, caplog):
    with run_node(tmp_path / "data") as node:
        queue_results(node, "renamed", "pacs")
    start_node(pacs=pacs.address)
    (warning,) = [message for message in caplog.messages if "cancel-deliveries" in message]
    assert "'renamed'" in warning


def test_open_association_reports_immediate_rejection(node):
    connection = PeerConnection(Destination(address=f"WRONG@127.0.0.1:{node.port}"), "US")
    delay_handler = evt.EVT_REQUESTED, lambda event: wait_until(event.assoc.dul.peek_next_pdu)

    with (
        pytest.raises(PeerError, match="Called AE title not recognised"),
        open_association(connection, [build_uncompressed_context(Verification)], handlers=[delay_handler]),
    ):
        pass


def test_check_destination_reports_cause_of_failure(node, pacs):
    check_destination(Destination(address=pacs.address), "US")
    with pytest.raises(PeerError, match="Connection refused"):
        check_destination(Destination(address=f"PACS@127.0.0.1:{find_free_port()}"), "US")
    with pytest.raises(PeerError, match="Called AE title not recognised"):
        check_destination(Destination(address=f"WRONG@127.0.0.1:{node.port}"), "US")
    with (
        socket.create_server(("127.0.0.1", 0)) as silent_server,
        pytest.raises(PeerError, match=r"timeout_s=0\.2"),
    ):
        check_destination(
            Destination(address=f"PACS@127.0.0.1:{silent_server.getsockname()[1]}", timeout_s=0.2), "US"
        )


def test_delivery_rejected_with_varying_error_comment_fails(start_node, stack):
    numbers = count()
    address = stack.enter_context(
        run_storage_scp(lambda _: build_dataset(Status=0xC000, ErrorComment=f"Request {next(numbers)}"))
    )
    node = start_node(pacs=address)
    queue_results(node, "pacs")
    retry_until_states(node, ["failed"] * 2)
    assert [row.attempt_count for row in node.list_rows(Delivery)] == [5, 5]


def test_delivery_scheduled_by_fast_clock_is_sent_after_clock_correction(tmp_path, pacs):
    with run_node(tmp_path / "data") as node:
        queue_results(node, "pacs")
        with node.database.begin_write_transaction() as session:
            outbox.postpone_deliveries(session, "pacs", get_utc_now() + timedelta(hours=1), "connect", "")
    with run_node(tmp_path / "data", pacs=pacs.address) as node:
        wait_until(lambda: node.list_delivery_states() == ["delivered"] * 2)
        assert len(pacs.received) == 2


def test_forwarding_sends_jpeg_xl_slide_unchanged(start_node, stack, tmp_path):
    archive = stack.enter_context(run_node(tmp_path / "archive"))
    node, slide = (
        start_node(pacs=f"{AE_TITLE}@127.0.0.1:{archive.port}"),
        make_small_slide(syntax=uid.JPEGBaseline8Bit),
    )
    slide.file_meta.TransferSyntaxUID = "1.2.840.10008.1.2.4.112"  # the frames are not decoded
    assert send_dataset(node.port, slide).Status == 0
    node.forward_dataset(slide, "pacs")
    wait_until(lambda: node.list_delivery_states() == ["delivered"])
    assert archive.list_rows(Instance)[0].transfer_syntax_uid == "1.2.840.10008.1.2.4.112"
