"""Requests storage commitment from a destination, and records its reports."""

import logging
from collections.abc import Callable, Sequence
from datetime import timedelta

from pydicom import Dataset
from pydicom.uid import generate_uid
from pynetdicom import evt

from db import audit, transitions
from db.database import Database
from db.models import Delivery, Instance
from db.queries import outbox
from db.states import DeliveryState
from db.types import get_utc_now
from lymph_dicom.net import commitment
from lymph_dicom.net.connection import PeerConnection
from lymph_dicom.net.errors import PeerError, PeerRejectedError
from lymph_dicom.service.background import BackgroundTask, compute_delay_s
from lymph_dicom.service.delivery.worker import record_delivery_event, record_failure
from storescp.errors import SUCCESS

COMMITMENT_BATCH_SIZE = 500
MIN_REQUEST_INTERVAL = timedelta(seconds=30)

log = logging.getLogger(__name__)


class CommitmentClient:
    """Accepts a report only under the random Transaction UID of a request, for that request's instances."""

    def __init__(self, database: Database, on_report: Callable[[], None]) -> None:
        self._database = database
        self._on_report = on_report
        self._open_transaction_uids: set[str] = set()

    def request_commitment(
        self, connection: PeerConnection, transaction_uid: str, instances: Sequence[Instance]
    ) -> None:
        """Send a request. Commit `transaction_uid` to the rows first, since the report can arrive at once."""
        references = [
            commitment.build_reference(row.sop_class_uid, row.sop_instance_uid) for row in instances
        ]
        open_uids = self._open_transaction_uids
        open_uids.add(transaction_uid)
        try:
            commitment.send_request(
                connection,
                transaction_uid,
                references,
                self.handle_report,
                lambda: transaction_uid not in open_uids,
            )
        finally:
            open_uids.discard(transaction_uid)

    def handle_report(self, event: evt.Event) -> tuple[int, None]:
        report = event.event_information
        transaction_uid = str(report.get("TransactionUID"))
        failed_uids = _get_instance_uids(report, "FailedSOPSequence")
        committed_uids = _get_instance_uids(report, "ReferencedSOPSequence") - failed_uids
        with self._database.begin_write_transaction() as session:
            deliveries, instances = outbox.list_commitment_items(session, transaction_uid)
            for delivery in (row for row in deliveries if row.state == DeliveryState.SENT):
                if delivery.instance.sop_instance_uid in committed_uids:
                    transitions.mark_delivery_delivered(delivery, "")
                    record_delivery_event(session, audit.AuditAction.COMMITTED, delivery, {})
                elif delivery.instance.sop_instance_uid in failed_uids:
                    message = (
                        "The destination accepted the instance, but reports that storage commitment failed."
                    )
                    record_failure(session, delivery, PeerRejectedError(message, code="not-committed"))
                    if outbox.is_superseded(session, delivery.instance):
                        transitions.mark_delivery_cancelled(delivery)
            for instance in instances:
                if instance.sop_instance_uid in committed_uids:
                    instance.archived_at = get_utc_now()
        self._open_transaction_uids.discard(transaction_uid)
        if not deliveries and not instances:
            log.warning("Ignored a storage commitment report with an unknown Transaction UID")
            return commitment.INVALID_ARGUMENT, None
        self._on_report()
        return SUCCESS, None


class CommitmentWorker(BackgroundTask):
    """Requests commitment to the SENT deliveries of one destination, until it reports."""

    def __init__(
        self, destination_name: str, connection: PeerConnection, database: Database, client: CommitmentClient
    ) -> None:
        super().__init__(f"Storage commitment by {destination_name}", self.run_step)
        self._destination_name = destination_name
        self._connection = connection
        self._database = database
        self._client = client

    def run_step(self) -> float | None:
        name, state = self._destination_name, DeliveryState.SENT
        with self._database.open_read_session() as session:
            if not outbox.list_due_deliveries(session, name, state, limit=1):
                return compute_delay_s(outbox.find_next_attempt_time(session, name, state))
        transaction_uid = generate_uid(None)
        with self._database.begin_write_transaction() as session:
            batch = outbox.list_due_deliveries(session, name, state, COMMITMENT_BATCH_SIZE)
            for delivery in batch:
                delivery.commitment_uid = transaction_uid
                _schedule_next_request(delivery)
        try:
            if instances := [delivery.instance for delivery in batch]:
                self._client.request_commitment(self._connection, transaction_uid, instances)
        except PeerError as error:
            log.warning("Cannot request storage commitment from %s. %s", name, error)
            with self._database.begin_write_transaction() as session:
                for delivery in outbox.list_commitment_items(session, transaction_uid)[0]:
                    if delivery.state == state:
                        delivery.message = f"Stored, but not committed. {error.full_text}"
        return 0


def _get_instance_uids(report: Dataset, sequence_keyword: str) -> set[str]:
    return {item.get("ReferencedSOPInstanceUID") for item in report.get(sequence_keyword) or ()}


def _schedule_next_request(delivery: Delivery) -> None:
    """Double the interval, so that it eventually exceeds the delay of an archive that reports after hours."""
    current_time = get_utc_now()
    delivery.delivered_at = min(
        delivery.delivered_at or current_time, current_time
    )  # after a clock correction
    delivery.due_at = current_time + max(current_time - delivery.delivered_at, MIN_REQUEST_INTERVAL)
