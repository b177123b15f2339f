"""The conditions for purging a slide. A second lymph-dicom node acts as the archive."""

from datetime import timedelta

import pytest
from pydicom import Dataset, dcmread, uid
from pynetdicom import AE, evt
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelFind

from db.models import Delivery, Instance, Run, Slide
from db.types import get_utc_now
from lymph_dicom.config.destination import Destination
from lymph_dicom.errors import SettingsError
from lymph_dicom.net.connection import PeerConnection
from lymph_dicom.service.delivery.commitment_scu import CommitmentClient
from lymph_dicom.service.retention import RetentionWorker
from storescp.errors import UID_IN_USE
from tests.support.environment import find_free_port
from tests.support.network import AE_TITLE, make_minimal_dataset, make_small_slide, run_node, send_dataset

LONG_AGO = get_utc_now() - timedelta(days=31)


@pytest.fixture
def archive(stack, tmp_path):
    return stack.enter_context(run_node(tmp_path / "archive"))


@pytest.fixture
def levels(node, archive):
    """The levels of a purgeable slide: it is old, its results are delivered, and the archive has it."""
    base = make_small_slide()
    levels = [base, make_small_slide(1, like=base)]
    node.finish_run(levels, [make_minimal_dataset(uid.Comprehensive3DSRStorage, base)], ["pacs"])
    update_row(node, Delivery, state="delivered")
    update_row(node, Slide, last_instance_at=LONG_AGO)
    update_row(node, Run, created_at=LONG_AGO)
    for level in levels:
        archive.node.store_dataset(level, "test")
    return levels


def update_row(node, model, **values):
    with node.database.begin_write_transaction() as session:
        for name, value in values.items():
            setattr(session.get_one(model, 1), name, value)


def run_sweep(node, port, commitment=True):
    connection = PeerConnection(
        Destination(address=f"{AE_TITLE}@127.0.0.1:{port}", commitment=commitment), "US"
    )
    RetentionWorker(
        30, {"archive": connection}, node.database, CommitmentClient(node.database, lambda: None)
    ).run_step()


def test_retention_purges_images_and_keeps_records_and_results(node, archive, levels):
    run_sweep(node, archive.port)
    assert [dcmread(path).SOPClassUID for path in node.list_files()] == [uid.Comprehensive3DSRStorage]
    assert [bool(row.purged_at) for row in node.list_rows(Instance)] == [True, True, False]
    assert [(event.patient_id, event.details["instances"]) for event in node.list_events("purged")] == [
        (levels[0].PatientID, 2)
    ]


PURGE_BLOCKING_CONDITIONS = {
    "it changed lately": lambda node, archive, levels: update_row(
        node, Slide, last_instance_at=get_utc_now()
    ),
    "it was reprocessed lately": lambda node, archive, levels: update_row(
        node, Run, created_at=get_utc_now()
    ),
    "a run is queued": lambda node, archive, levels: update_row(node, Run, state="queued"),
    "it waits for an ROI": lambda node, archive, levels: update_row(node, Slide, state="waiting"),
    "a result is not committed": lambda node, archive, levels: update_row(node, Delivery, state="sent"),
    "a result failed": lambda node, archive, levels: update_row(node, Delivery, state="failed"),
    "no result went anywhere": lambda node, archive, levels: update_row(node, Delivery, state="cancelled"),
    "a level is to be forwarded": lambda node, archive, levels: node.forward_dataset(levels[0], "another"),
    "the archive lacks a level": lambda node, archive, levels: archive.get_path(levels[1]).unlink(),
}


@pytest.mark.parametrize("condition", PURGE_BLOCKING_CONDITIONS)
def test_retention_keeps_files_when_purge_is_blocked(node, archive, levels, condition):
    PURGE_BLOCKING_CONDITIONS[condition](node, archive, levels)
    run_sweep(node, archive.port)
    assert all(node.get_path(level).exists() for level in levels)
    # Only an incomplete archive lets the sweep get as far as the request.
    is_requested = bool(node.list_rows(Instance)[0].archive_queried_at)
    assert is_requested == (condition == "the archive lacks a level")


@pytest.mark.parametrize(
    ("availability", "is_retained"), [("", False), ("OFFLINE", False), ("UNAVAILABLE", True)]
)
def test_retention_ignores_instances_listed_as_unavailable(node, levels, stack, availability, is_retained):
    def handle_find(_):
        for level, level_availability in zip(levels, ("ONLINE", availability), strict=True):
            match = Dataset()
            match.SOPInstanceUID, match.InstanceAvailability = level.SOPInstanceUID, level_availability
            yield 0xFF00, match

    index = AE(AE_TITLE)
    index.add_supported_context(StudyRootQueryRetrieveInformationModelFind)
    server = index.start_server(("127.0.0.1", 0), block=False, evt_handlers=[(evt.EVT_C_FIND, handle_find)])
    stack.callback(index.shutdown)
    run_sweep(node, server.server_address[1], commitment=False)
    assert [node.get_path(level).exists() for level in levels] == [is_retained] * 2


def test_retention_keeps_files_when_confirmation_has_expired(node, levels):
    with node.database.begin_write_transaction() as session:
        for row_id in (1, 2):
            session.get_one(Instance, row_id).archived_at = LONG_AGO
    run_sweep(node, find_free_port())
    assert all(node.get_path(level).exists() for level in levels)


def test_store_after_purge_accepts_only_identical_content(node, archive, levels):
    run_sweep(node, archive.port)
    assert (
        send_dataset(node.port, make_small_slide(9, SOPInstanceUID=levels[0].SOPInstanceUID)).Status
        == UID_IN_USE
    )
    assert send_dataset(node.port, levels[0]).Status == 0
    assert dcmread(node.get_path(levels[0])).PixelData == levels[0].PixelData
    assert (node.list_rows(Instance)[0].state, node.list_rows(Instance)[0].purged_at) == ("received", None)


def test_retention_without_archive_is_rejected(start_node, pacs):
    with pytest.raises(SettingsError, match="archive = true"):
        start_node(retention_days=30, pacs=pacs.address)
