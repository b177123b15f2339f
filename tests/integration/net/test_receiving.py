"""An acknowledged instance is complete and recorded. A rejected one leaves no file or row."""

import errno
import os
import resource
import shutil
import signal
import socket
import stat
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from copy import deepcopy
from itertools import count, pairwise

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydicom import dcmread, uid
from pydicom.encaps import encapsulate, generate_frames
from pynetdicom import AE
from sqlalchemy import text

from db.models import Instance
from lymph_dicom import PRODUCT_NAME
from lymph_dicom.errors import LymphDicomError, SettingsError
from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.slides.dicom.decoder import DECODABLE_TRANSFER_SYNTAXES
from lymph_dicom.slides.factory import open_slide
from storescp.errors import DATASET_MISMATCH, MALFORMED_DATASET, OUT_OF_RESOURCES, TOO_LARGE, UID_IN_USE
from storescp.sop_classes import STORAGE_SYNTAXES
from tests.support.environment import require_executable, wait_until
from tests.support.network import (
    AE_TITLE,
    SLIDE,
    RawSender,
    encode_dataset,
    make_minimal_dataset,
    make_small_slide,
    run_dcmtk,
    run_node,
    send_dataset,
)

SYNTAXES = [
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.JPEGBaseline8Bit,
    uid.JPEG2000Lossless,
]


@pytest.fixture
def raw(node, stack):
    return stack.enter_context(closing(RawSender(node.port)))


def assert_nothing_stored(node):
    wait_until(lambda: not node.list_files("incoming"))
    assert node.list_files() == node.list_rows(Instance) == []


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_store_keeps_bytes_and_records_sender(node, syntax):
    slide = make_small_slide(syntax=syntax, matrix_size=(500, 500), PatientID="Bjørn", AccessionNumber="A7")
    assert send_dataset(node.port, slide).Status == 0

    assert node.get_path(slide).read_bytes().endswith(encode_dataset(slide))
    assert dcmread(node.get_path(slide)).file_meta.TransferSyntaxUID == syntax
    assert node.get_path(slide).stat().st_mode & 0o077 == 0
    (row,) = node.list_rows(Instance)
    assert (row.calling_ae, row.called_ae, row.address) == ("SCANNER", AE_TITLE, "127.0.0.1")
    assert (row.study_uid, row.size_bytes) == (slide.StudyInstanceUID, node.get_path(slide).stat().st_size)
    (event,) = node.list_events("received")
    assert (event.actor, event.patient_id, event.accession) == ("SCANNER", "Bjørn", "A7")
    assert not node.list_files("incoming")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_dcmtk_echoes_and_stores_real_slides(node, data):
    assert run_dcmtk("echoscu", node.port).returncode == 0
    for directory, option in [("wsi2dcm-cmu1-pyramid", "-xy"), ("philips", "-xv")]:
        paths = sorted(path for path in (data / "slides/dicom" / directory).iterdir())
        sent = run_dcmtk("storescu", node.port, *paths, options=["-R", option])
        assert sent.returncode == 0, sent.stderr
        for original in map(dcmread, paths):
            assert dcmread(node.get_path(original)).PixelData == original.PixelData


def test_negotiation_selects_first_syntax_and_rejects_other_classes(node):
    entity = AE()
    entity.add_requested_context(SLIDE, [uid.JPEGBaseline8Bit, uid.ExplicitVRLittleEndian])
    entity.add_requested_context(
        SLIDE, [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.JPEG2000]
    )
    entity.add_requested_context(uid.CTImageStorage)
    association = entity.associate("127.0.0.1", node.port, ae_title=AE_TITLE)
    chosen = [context.transfer_syntax[0] for context in association.accepted_contexts]
    association.release()
    assert chosen == [uid.JPEGBaseline8Bit, uid.ExplicitVRLittleEndian]


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(0, 6000), max_size=6), st.booleans())
def test_store_gives_same_file_for_any_fragmentation(node, raw, cuts, in_one_pdu):
    slide = make_small_slide(side_length_px=32)
    command, body = raw.build_command(slide.SOPInstanceUID), encode_dataset(slide)
    edges = [0, *sorted(cuts)]
    fragments = [raw.build_fragment(command[:10], True, False), raw.build_fragment(command[10:], True)]
    fragments += [raw.build_fragment(body[start:end], last=False) for start, end in pairwise(edges)]
    fragments.append(raw.build_fragment(body[edges[-1] :]))
    pdus = [b"".join(fragments)] if in_one_pdu else fragments
    raw.socket.sendall(b"".join(raw.build_pdu(4, pdu) for pdu in pdus))
    assert raw.read_status() == 0
    assert node.get_path(slide).read_bytes().endswith(body)


@pytest.mark.parametrize("syntax", SYNTAXES[:3])
def test_store_rejects_dataset_truncated_anywhere(node, syntax):
    slide = make_small_slide(syntax=syntax, matrix_size=(500, 500))
    slide["PerFrameFunctionalGroupsSequence"].is_undefined_length = True
    body = encode_dataset(slide)
    before_pixels = body.index(b"\xe0\x7f\x10\x00")
    with closing(RawSender(node.port, syntax)) as raw:
        for end in (0, 5, 700, before_pixels - 8, before_pixels, before_pixels + 500, -9, -8, -1):
            assert raw.store_instance(slide.SOPInstanceUID, body[:end]) in (
                MALFORMED_DATASET,
                DATASET_MISMATCH,
            ), end
        assert_nothing_stored(node)
        assert raw.store_instance(slide.SOPInstanceUID, body) == 0


def test_store_rejects_slide_with_missing_frames(node):
    plain, jpeg = make_small_slide(), make_small_slide(syntax=uid.JPEGBaseline8Bit)
    plain.PixelData = plain.PixelData[:-2]
    jpeg.PixelData = encapsulate(list(generate_frames(jpeg.PixelData))[:-1])
    assert send_dataset(node.port, plain).ErrorComment == "PixelData has 27646 of 27648 bytes"
    assert send_dataset(node.port, jpeg).ErrorComment == "PixelData has 8 of 9 frames"
    assert_nothing_stored(node)
    assert [event.patient_id for event in node.list_events("refused")] == [plain.PatientID] * 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("keyword", ["SOPInstanceUID", "StudyInstanceUID", "SeriesInstanceUID"])
def test_store_rejects_path_in_uid(node, raw, tmp_path, keyword):
    slide = make_small_slide(**{keyword: "../../../escaped"})
    assert raw.store_instance(slide.SOPInstanceUID, encode_dataset(slide)) == DATASET_MISMATCH
    assert f"{keyword} is not a UID" in node.list_events("refused")[0].details["reason"]
    assert not list(tmp_path.parent.rglob("escaped*"))
    assert_nothing_stored(node)


def test_store_rejects_uid_that_differs_from_command(node, raw):
    assert raw.store_instance("1.2.3", encode_dataset(make_small_slide())) == DATASET_MISMATCH
    assert_nothing_stored(node)


@pytest.mark.parametrize("ending", ["disconnect", "abort", "garbage", "another command"])
def test_interrupted_transfer_leaves_no_file(node, raw, ending):
    slide = make_small_slide()
    raw.send_command(slide.SOPInstanceUID)
    raw.send_data(encode_dataset(slide)[:9000], last=False)
    wait_until(lambda: node.list_files("incoming"))
    if ending == "disconnect":
        raw.close()
    elif ending == "another command":
        raw.send_command("1.2.3")
    else:
        raw.socket.sendall(raw.build_pdu(7, bytes(4)) if ending == "abort" else b"GET / HTTP/1.1\r\n\r\n")
    reason = wait_until(lambda: node.list_events("refused"))[0].details["reason"]
    assert {"garbage": "invalid PDU", "another command": "overlapping"}.get(ending, "interrupted") in reason
    assert_nothing_stored(node)
    assert send_dataset(node.port, slide).Status == 0


def test_listener_start_removes_partial_files(start_node, tmp_path):
    (tmp_path / "data/incoming").mkdir(parents=True)
    (tmp_path / "data/incoming/left.part").write_bytes(b"half")
    assert not start_node().list_files("incoming")


def test_listener_drops_oversized_association_request(node):
    with socket.create_connection(("127.0.0.1", node.port), timeout=60) as caller:
        caller.sendall(struct.pack(">BxL", 1, 2**31))
        assert caller.recv(1) == b""


def test_silent_disconnects_do_not_count_toward_max_associations(start_node):
    node = start_node(max_associations=2)
    for _ in range(6):
        socket.create_connection(("127.0.0.1", node.port)).close()
    assert wait_until(lambda: send_dataset(node.port, make_small_slide()), timeout_s=20).Status == 0


def test_store_of_reencoded_duplicate_changes_nothing(node):
    slide = make_small_slide(matrix_size=(500, 500))
    assert send_dataset(node.port, slide).Status == 0
    stored_content = node.get_path(slide).read_bytes()

    reencoded = deepcopy(slide)
    reencoded.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    reencoded["PerFrameFunctionalGroupsSequence"].is_undefined_length = True
    reencoded.RetrieveAETitle = "PACS"
    reencoded.private_block(0x0009, "ARCHIVE", create=True).add_new(1, "LO", "shelf 4")
    assert send_dataset(node.port, slide).Status == send_dataset(node.port, reencoded).Status == 0
    assert [path.read_bytes() for path in node.list_files()] == [stored_content]
    assert [event.details["outcome"] for event in node.list_events("received")] == [
        "stored",
        *["already held"] * 2,
    ]


@pytest.mark.parametrize("change", ["patient", "scale", "one pixel"])
def test_store_rejects_different_content_under_stored_uid(node, change):
    slide = make_small_slide()
    send_dataset(node.port, slide)
    stored_content = node.get_path(slide).read_bytes()
    if change == "patient":
        slide.PatientID = "SOMEONE-ELSE"
    elif change == "scale":
        slide.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing = [0.0005, 0.0005]
    else:
        slide.PixelData = bytes([slide.PixelData[0] ^ 1]) + slide.PixelData[1:]
    assert send_dataset(node.port, slide).Status == UID_IN_USE
    assert [path.read_bytes() for path in node.list_files()] == [stored_content]
    assert "Different content" in node.list_events("refused")[0].details["reason"]


def test_store_concurrent_same_uid_acknowledges_only_stored_instance(node):
    competing_slides = [make_small_slide(seed, SOPInstanceUID="2.25.7") for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        statuses = [
            response.Status
            for response in pool.map(lambda item: send_dataset(node.port, item), competing_slides)
        ]
    assert sorted(statuses) == [0, *[UID_IN_USE] * 7]
    assert (
        dcmread(node.get_path(competing_slides[0])).PixelData == competing_slides[statuses.index(0)].PixelData
    )


def test_store_restores_missing_file(node):
    slide = make_small_slide()
    send_dataset(node.port, slide)
    node.get_path(slide).unlink()
    assert send_dataset(node.port, slide).Status == 0
    assert dcmread(node.get_path(slide)).PixelData == slide.PixelData


def test_store_of_unreadable_instance_marks_it_received(node):
    send_dataset(node.port, slide := make_small_slide())
    with node.database.begin_write_transaction() as session:
        session.get_one(Instance, 1).state = "unreadable"
    assert send_dataset(node.port, slide).Status == 0
    assert [row.state for row in node.list_rows(Instance)] == ["received"]


def test_store_acknowledges_and_drops_own_results(node):
    slide = make_small_slide()
    report = make_minimal_dataset(uid.Comprehensive3DSRStorage, slide)
    node.finish_run([slide], [report], [])
    report.PatientName = "Coerced^By^The^PACS"
    returning = [report] + [
        make_minimal_dataset(sop_class, slide, ManufacturerModelName=PRODUCT_NAME)
        for sop_class in (uid.SegmentationStorage, uid.ParametricMapStorage, uid.EncapsulatedPDFStorage)
    ]
    assert [send_dataset(node.port, item).Status for item in returning] == [0] * 4
    assert len(node.list_files()) == len(node.list_rows(Instance)) == 2

    saved_by_a_viewer = make_minimal_dataset(
        uid.Comprehensive3DSRStorage, slide, ManufacturerModelName=PRODUCT_NAME
    )
    send_dataset(node.port, saved_by_a_viewer)
    assert node.get_path(saved_by_a_viewer).exists()


def test_store_enforces_size_limit_while_streaming(start_node):
    node = start_node(max_instance_gb=0.002)
    with closing(RawSender(node.port)) as raw:
        raw.send_command("1.2.3")
        raw.send_data(bytes(1_000_000), last=False)
        wait_until(lambda: node.list_files("incoming"))
        raw.send_data(bytes(1_500_000), last=False)
        assert_nothing_stored(node)
        raw.send_data(b"")
        assert raw.read_status() == TOO_LARGE
    assert "max_instance_gb" in node.list_events("refused")[0].details["reason"]


def test_store_below_min_free_space_is_out_of_resources(start_node, tmp_path):
    node = start_node(min_free_gb=shutil.disk_usage(tmp_path).total / 1e9)
    assert send_dataset(node.port, make_small_slide()).Status == OUT_OF_RESOURCES
    with pytest.raises(LymphDicomError, match="min_free_gb"):
        node.node.store_dataset(make_small_slide(), "a reviewer")
    assert_nothing_stored(node)


@pytest.mark.parametrize("side", [640, 1024], ids=["at the last flush", "while streaming"])
def test_store_with_write_error_is_out_of_resources_and_recovers(node, stack, side):
    slide = make_small_slide(side_length_px=side)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    stack.callback(signal.signal, signal.SIGXFSZ, signal.signal(signal.SIGXFSZ, signal.SIG_IGN))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_200_000, limits[1]))
    try:
        assert send_dataset(node.port, slide).Status == OUT_OF_RESOURCES
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_nothing_stored(node)
    assert send_dataset(node.port, slide).Status == 0


def test_store_with_database_error_is_not_acknowledged(node):
    slide = make_small_slide()
    with node.database.begin_write_transaction() as session:
        session.execute(
            text("CREATE TRIGGER full BEFORE INSERT ON instances BEGIN SELECT RAISE(ABORT, 'x'); END")
        )
    assert send_dataset(node.port, slide).Status == OUT_OF_RESOURCES
    assert_nothing_stored(node)
    with node.database.begin_write_transaction() as session:
        session.execute(text("DROP TRIGGER full"))
    assert send_dataset(node.port, slide).Status == 0
    assert node.list_files() == [node.get_path(slide)]


def test_store_syncs_file_and_directory_before_commit(node, monkeypatch):
    """Only a power failure would reveal a missing fsync, so the calls are recorded."""
    synced, fsync = [], os.fsync

    def record_fsync(descriptor):
        fsync(descriptor)
        file_status = os.fstat(descriptor)
        content = os.listdir(descriptor) if stat.S_ISDIR(file_status.st_mode) else file_status.st_size  # noqa: PTH208
        synced.append((file_status.st_ino, content, node.list_rows(Instance)))

    monkeypatch.setattr(os, "fsync", record_fsync)
    slide = make_small_slide()
    assert send_dataset(node.port, slide).Status == 0
    path = node.get_path(slide)
    assert synced == [
        (path.stat().st_ino, path.stat().st_size, []),
        (path.parent.parent.stat().st_ino, [path.parent.name], []),
        (path.parent.stat().st_ino, [path.name], []),
    ]
    with node.database.begin_write_transaction() as session:
        assert session.scalar(text("PRAGMA synchronous")) == 2  # FULL


@pytest.mark.parametrize("failing", [1, 2, 3], ids=["the file", "its new directory", "its name"])
def test_store_with_fsync_error_is_not_acknowledged(node, monkeypatch, failing):
    calls, fsync = count(1), os.fsync

    def fail_fsync(descriptor):
        if next(calls) == failing:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_fsync)
    assert send_dataset(node.port, make_small_slide()).Status == OUT_OF_RESOURCES
    assert_nothing_stored(node)


def test_transfer_is_listed_until_its_association_is_idle_or_closed(node, raw, monkeypatch):
    def list_last_uids():
        return [transfer.last_uid for transfer in node.node.instance_store.transfers.list_transfers()]

    assert list_last_uids() == []
    slide = make_small_slide()
    raw.store_instance(slide.SOPInstanceUID, encode_dataset(slide))
    assert list_last_uids() == [slide.SOPInstanceUID]
    with monkeypatch.context() as patch:
        patch.setattr("storescp.server.TRANSFER_IDLE_TIMEOUT_S", 0)
        wait_until(lambda: not list_last_uids())
    raw.store_instance(slide.SOPInstanceUID, encode_dataset(slide))
    assert list_last_uids() == [slide.SOPInstanceUID]
    raw.close()
    wait_until(lambda: not list_last_uids(), timeout_s=20)


def test_listener_shutdown_finishes_open_transfer_and_accepts_no_caller(tmp_path):
    def is_closed():
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", node.port)):
            return False
        return True

    def finish_transfer():
        wait_until(is_closed)
        raw.send_data(body[100:])
        return raw.read_status()

    slide = make_small_slide()
    body = encode_dataset(slide)
    with ThreadPoolExecutor() as pool, run_node(tmp_path, drain_timeout=60) as node:
        raw = RawSender(node.port)
        raw.send_command(slide.SOPInstanceUID)
        raw.send_data(body[:100], last=False)
        wait_until(lambda: node.list_files("incoming"))
        status = pool.submit(finish_transfer)
    raw.close()
    assert status.result() == 0


def test_node_start_with_port_in_use_names_port(start_node, node):
    with pytest.raises(SettingsError, match=f"Cannot listen on 127.0.0.1:{node.port}"):
        start_node(port=node.port)


def test_overlapping_requests_abort_association_and_log_cause(node, raw, caplog):
    slides = make_small_slide(), make_small_slide()
    with node.database.begin_write_transaction():  # delays the response to the first request
        for slide in slides:
            raw.send_command(slide.SOPInstanceUID)
            with suppress(ConnectionError):
                raw.send_data(encode_dataset(slide))
        with suppress(ConnectionError):
            assert not raw.read_pdu()
    wait_until(lambda: "overlapping requests" in caplog.text)
    assert slides[1].SOPInstanceUID not in [row.sop_instance_uid for row in node.list_rows(Instance)]


def test_listener_accepts_only_decodable_slide_syntaxes():
    assert set(STORAGE_SYNTAXES[SLIDE]) <= set(DECODABLE_TRANSFER_SYNTAXES)


def test_jpeg_lossless_slide_from_dcmsend_is_stored_in_decodable_syntax(node, tmp_path):
    (slide := make_small_slide()).save_as(original := tmp_path / "original.dcm", enforce_file_format=True)
    subprocess.run(
        [require_executable("dcmcjpeg"), "+e1", original, path := tmp_path / "lossless.dcm"], check=True
    )
    assert run_dcmtk("dcmsend", node.port, path).returncode == 0
    box = PixelBox(0, 0, 96, 96)
    with open_slide(node.get_path(slide)) as stored_slide, open_slide(original) as original_slide:
        assert (stored_slide.read_region(box, 0.25) == original_slide.read_region(box, 0.25)).all()
