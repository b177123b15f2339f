"""Each SCU and SCP role, against a real Orthanc."""

from datetime import timedelta

import pytest
from pydicom import dcmread, uid

from db.models import Instance, Retrieval, Slide
from db.queries import outbox
from db.queries.instances import find_instance_by_uid
from db.states import RetrievalState
from db.types import get_utc_now
from lymph_dicom.config.destination import Destination
from lymph_dicom.net.client import check_destination
from tests.support.environment import find_free_port, wait_until
from tests.support.network import AE_TITLE, make_minimal_dataset, make_small_slide
from tests.support.orthanc import Orthanc, enter_loopback_namespace
from tests.support.service import make_roi_report


@pytest.fixture(scope="module")
def orthanc(tmp_path_factory):
    with enter_loopback_namespace(), Orthanc(tmp_path_factory.mktemp("orthanc")) as orthanc:
        yield orthanc


@pytest.fixture
def start_peer_node(orthanc, start_node):
    """A function that starts a node with Orthanc as its destination, and registers it there."""

    def start_peer_node(web=False, retention_days=None, **options):
        caller = {"ae_title": "ORTHANC", "address": "127.0.0.1", "report_port": orthanc.port}
        destination = {"address": orthanc.dicomweb if web else orthanc.address, **options}
        node = start_node(
            port=find_free_port(), callers=[caller], pacs=destination, retention_days=retention_days
        )
        orthanc.register_modality(AE_TITLE, node.port)
        return node

    return start_peer_node


def get_uids(datasets):
    return {dataset.SOPInstanceUID for dataset in datasets}


def finish_run(node, slide):
    report = make_minimal_dataset(uid.Comprehensive3DSRStorage, slide)
    node.finish_run([slide], [report], ["pacs"])
    return report


@pytest.mark.parametrize("web", [False, True], ids=["C-STORE", "STOW-RS"])
def test_delivery_stores_results_and_forwarded_slide(orthanc, start_peer_node, web):
    node, slide = start_peer_node(web), make_small_slide(syntax=uid.JPEGBaseline8Bit)
    check_destination(Destination(address=orthanc.dicomweb if web else orthanc.address), AE_TITLE)
    report = finish_run(node, slide)
    node.forward_dataset(slide, "pacs")
    wait_until(lambda: node.list_delivery_states() == ["delivered"] * 2)
    stored = {dataset.SOPInstanceUID: dataset for dataset in orthanc.read_datasets(slide.StudyInstanceUID)}
    assert stored.keys() == get_uids([slide, report])
    assert stored[slide.SOPInstanceUID].PixelData == slide.PixelData


def test_commitment_by_orthanc_completes_delivery(start_peer_node):
    node = start_peer_node(commitment=True)
    report = finish_run(node, make_small_slide())
    wait_until(lambda: node.list_delivery_states() == ["delivered"])
    assert [event.details["sop_instance_uid"] for event in node.list_events("committed")] == [
        report.SOPInstanceUID
    ]


def test_commitment_scp_commits_only_stored_instances(orthanc, start_peer_node):
    node, stored, deleted, unknown = (
        start_peer_node(),
        make_small_slide(),
        make_small_slide(),
        make_small_slide(),
    )
    node.node.store_dataset(stored, "test")
    node.node.store_dataset(deleted, "test")
    node.get_path(deleted).unlink()
    references = [[item.SOPClassUID, item.SOPInstanceUID] for item in (stored, deleted, unknown)]
    path = orthanc.call_api("modalities/LYMPH-DICOM/storage-commitment", {"DicomInstances": references})[
        "Path"
    ].lstrip("/")
    wait_until(lambda: orthanc.call_api(path)["Status"] != "Pending")
    report = orthanc.call_api(path)
    assert {item["SOPInstanceUID"] for item in report["Success"]} == get_uids([stored])
    assert {item["SOPInstanceUID"] for item in report["Failures"]} == get_uids([deleted, unknown])


def request_retrieval(node, roi, delay=timedelta()):
    node.node.store_dataset(roi, "test")
    with node.database.begin_write_transaction() as session:
        outbox.request_fetch(
            session, find_instance_by_uid(session, roi.SOPInstanceUID).id, get_utc_now() + delay
        )
    node.node.wake_tasks()


@pytest.mark.parametrize("retrieve", ["c-get", "c-move", "wado-rs"])
def test_retrieval_for_roi_fetches_only_its_slide(orthanc, start_peer_node, retrieve):
    node = start_peer_node(retrieve == "wado-rs", retrieve=retrieve)
    base = make_small_slide(syntax=uid.JPEGBaseline8Bit)
    in_another_series = make_small_slide(1, like=base, SeriesInstanceUID=uid.generate_uid())
    another_slide = make_small_slide(2, StudyInstanceUID=base.StudyInstanceUID)
    orthanc.store_datasets(base, in_another_series, another_slide)

    request_retrieval(node, roi := make_roi_report(base, (1, 1, 9, 9)))
    wait_until(lambda: node.list_rows(Retrieval)[0].attempt_count)
    assert [(fetch.state, fetch.message) for fetch in node.list_rows(Retrieval)] == [("delivered", "")]
    assert {row.sop_instance_uid for row in node.list_rows(Instance)} == get_uids(
        [roi, base, in_another_series]
    )
    assert dcmread(node.get_path(base)).PixelData == base.PixelData
    assert len(node.list_events("fetched")) == 1
    assert not node.list_files("incoming")


def test_retrieval_of_absent_slide_is_retried_then_fails(orthanc, start_peer_node):
    node, late, never = start_peer_node(retrieve="c-get"), make_small_slide(), make_small_slide()
    for slide in (late, never):
        request_retrieval(node, make_roi_report(slide, (1, 1, 9, 9)))
    assert "has no slide" in wait_until(lambda: node.list_rows(Retrieval)[0].message)
    orthanc.store_datasets(late)
    wait_until(
        lambda: (
            [item.state for item in node.list_rows(Retrieval)] == ["delivered", "failed"]
            or node.skip_retry_delays(Retrieval)
        )
    )
    assert node.get_path(late).exists()


@pytest.mark.parametrize(
    "options", [{"commitment": True}, {}, {"web": True}], ids=["commitment", "C-FIND", "QIDO-RS"]
)
def test_retention_purges_only_archived_slide(orthanc, start_peer_node, options):
    node, only_here, archived = (
        start_peer_node(archive=True, retention_days=0, **options),
        make_small_slide(),
        make_small_slide(),
    )
    orthanc.store_datasets(archived)
    finish_run(node, only_here)
    wait_until(lambda: node.list_rows(Instance)[0].archive_queried_at)
    report = finish_run(node, archived)
    wait_until(lambda: node.list_events("purged"))
    assert [bool(slide.purged_at) for slide in node.list_rows(Slide)] == [False, True]
    assert [node.get_path(item).exists() for item in (only_here, archived, report)] == [True, False, True]


def test_retrieval_scheduled_by_fast_clock_starts_after_clock_correction(orthanc, start_peer_node):
    node, slide = start_peer_node(retrieve="c-get"), make_small_slide()
    orthanc.store_datasets(slide)
    request_retrieval(node, make_roi_report(slide, (1, 1, 9, 9)), timedelta(hours=1))
    wait_until(lambda: node.list_rows(Retrieval)[0].state == RetrievalState.COMPLETED)
    assert node.get_path(slide).exists()
