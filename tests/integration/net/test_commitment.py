"""Storage commitment with peers that behave differently from Orthanc."""

import queue
from datetime import timedelta

import pytest
from pydicom import Dataset, uid
from pynetdicom import AE, build_role, evt
from pynetdicom.sop_class import StorageCommitmentPushModel, StorageCommitmentPushModelInstance

from db.models import CommitmentReport, Delivery
from db.types import get_utc_now
from lymph_dicom.net.commitment import build_reference
from tests.support.environment import find_free_port, wait_until
from tests.support.network import AE_TITLE, SLIDE, make_small_slide, run_node


def open_association(node, **options):
    entity = AE("PEER")
    entity.add_requested_context(StorageCommitmentPushModel)
    return entity.associate("127.0.0.1", node.port, ae_title=AE_TITLE, **options)


def build_message(transaction_uid, **sequences):
    dataset = Dataset()
    dataset.TransactionUID = transaction_uid
    dataset.update(
        {keyword: [build_reference(*pair) for pair in pairs] for keyword, pairs in sequences.items()}
    )
    return dataset


def send_report(node, transaction_uid, **sequences):
    association = open_association(node, ext_neg=[build_role(StorageCommitmentPushModel, scp_role=True)])
    information = build_message(transaction_uid, **sequences)
    response, _ = association.send_n_event_report(
        information, 1, StorageCommitmentPushModel, StorageCommitmentPushModelInstance
    )
    association.release()
    return response.Status


def forward_slide(node):
    node.node.store_dataset(slide := make_small_slide(), "test")
    node.forward_dataset(slide, "pacs")
    return SLIDE, slide.SOPInstanceUID


@pytest.fixture
def slow_archive(stack):
    """An archive that stores instances and queues commitment requests. The test sends the reports."""
    entity = AE("PACS")
    entity.stored, entity.transaction_uids = [], queue.Queue()
    entity.add_supported_context(SLIDE)
    entity.add_supported_context(StorageCommitmentPushModel)
    handlers = [
        (evt.EVT_C_STORE, lambda event: entity.stored.append(event.request.AffectedSOPInstanceUID) or 0),
        (
            evt.EVT_N_ACTION,
            lambda event: (entity.transaction_uids.put(event.action_information.TransactionUID) or 0, None),
        ),
    ]
    server = entity.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers)
    stack.callback(entity.shutdown)
    entity.destination = {"address": f"PACS@127.0.0.1:{server.server_address[1]}", "commitment": True}
    return entity


def test_commitment_scp_without_report_port_reports_on_same_association(node):
    node.node.store_dataset(slide := make_small_slide(), "test")
    stored, wrong_class, unknown = (
        (SLIDE, slide.SOPInstanceUID),
        (uid.CTImageStorage, slide.SOPInstanceUID),
        (SLIDE, "1.2"),
    )
    reports = queue.Queue()
    handler = (
        evt.EVT_N_EVENT_REPORT,
        lambda event: (reports.put((event.event_type, event.event_information)) or 0, None),
    )
    association = open_association(node, evt_handlers=[handler])
    request = build_message("2.25.1", ReferencedSOPSequence=[stored, wrong_class, unknown])
    assert (
        association.send_n_action(request, 1, StorageCommitmentPushModel, StorageCommitmentPushModelInstance)[
            0
        ].Status
        == 0
    )
    event_type, report = reports.get(timeout=60)
    association.abort()
    assert (event_type, report.TransactionUID) == (2, "2.25.1")
    assert list(report.ReferencedSOPSequence) == [build_reference(*stored)]
    assert [item.FailureReason for item in report.FailedSOPSequence] == [0x0119, 0x0112]


def test_commitment_report_after_restart_counts_only_for_its_transaction(tmp_path, slow_archive):
    with run_node(tmp_path, pacs=slow_archive.destination) as node:
        sent = forward_slide(node)
        transaction_uid = slow_archive.transaction_uids.get(timeout=60)
    with run_node(tmp_path, pacs=slow_archive.destination) as node:
        assert send_report(node, "2.25.99", ReferencedSOPSequence=[sent]) != 0
        assert send_report(node, transaction_uid, ReferencedSOPSequence=[(SLIDE, "1.2")]) == 0
        assert node.list_delivery_states() == ["sent"]
        assert send_report(node, transaction_uid, ReferencedSOPSequence=[sent]) == 0
        assert node.list_delivery_states() == ["delivered"]


def test_commitment_failure_resends_instance(start_node, slow_archive):
    node = start_node(pacs=slow_archive.destination)
    sent = forward_slide(node)
    send_report(node, slow_archive.transaction_uids.get(timeout=60), FailedSOPSequence=[sent])
    send_report(node, slow_archive.transaction_uids.get(timeout=60), ReferencedSOPSequence=[sent])
    assert node.list_delivery_states() == ["delivered"]
    assert slow_archive.stored == [sent[1]] * 2


def test_commitment_unsupported_by_pacs_leaves_delivery_sent(start_node, pacs):
    node = start_node(pacs={"address": pacs.address, "commitment": True})
    forward_slide(node)
    assert "does not accept Storage Commitment" in wait_until(lambda: node.list_rows(Delivery)[0].message)
    assert node.list_delivery_states() == ["sent"]


def test_commitment_report_unsent_at_shutdown_is_sent_after_restart(tmp_path, stack):
    report_port, reports = find_free_port(), queue.Queue()
    callers = [{"ae_title": "PEER", "address": "127.0.0.1", "report_port": report_port}]
    with run_node(tmp_path, callers=callers) as node:
        node.node.store_dataset(slide := make_small_slide(), "test")
        association = open_association(node)
        request = build_message("2.25.1", ReferencedSOPSequence=[(SLIDE, slide.SOPInstanceUID)])
        response, _ = association.send_n_action(
            request, 1, StorageCommitmentPushModel, StorageCommitmentPushModelInstance
        )
        association.release()
    assert response.Status == 0

    scanner = AE("PEER")
    scanner.add_supported_context(StorageCommitmentPushModel, scu_role=True, scp_role=True)
    handler = evt.EVT_N_EVENT_REPORT, lambda event: (reports.put(event.event_information) or 0, None)
    scanner.start_server(("127.0.0.1", report_port), block=False, evt_handlers=[handler])
    stack.callback(scanner.shutdown)
    with run_node(tmp_path, callers=callers) as node:
        assert reports.get(timeout=60) == request
        wait_until(lambda: not node.list_rows(CommitmentReport))


def test_commitment_request_scheduled_by_fast_clock_is_repeated_once_after_correction(
    start_node, slow_archive
):
    node = start_node(pacs=slow_archive.destination)
    forward_slide(node)
    slow_archive.transaction_uids.get(timeout=60)
    with node.database.begin_write_transaction() as session:
        delivery = session.get_one(Delivery, 1)
        delivery.delivered_at = delivery.due_at = get_utc_now() + timedelta(hours=1)
    node.node.wake_tasks()

    slow_archive.transaction_uids.get(timeout=60)
    (delivery,) = node.list_rows(Delivery)
    assert delivery.delivered_at < get_utc_now() < delivery.due_at + timedelta(minutes=5)
