"""Answers a scanner's storage commitment request with the instances that are stored."""

import logging
import math
import time
from collections.abc import Callable
from datetime import timedelta

from pydicom import Dataset
from pynetdicom import evt

from db import audit
from db.database import Database
from db.models import CommitmentReport
from db.queries import commitment_reports
from db.queries.instances import find_instances_by_uid
from db.types import get_utc_now
from lymph_dicom.config.destination import Destination, DicomAddress
from lymph_dicom.net import commitment
from lymph_dicom.net.connection import PeerConnection
from lymph_dicom.net.errors import PeerError
from lymph_dicom.service.background import BackgroundTask, compute_backoff_s
from lymph_dicom.utils.dicom import build_dataset
from storescp.errors import SUCCESS
from storescp.server import get_sender
from storescp.settings import ListenerSettings

REPORT_LIFETIME = timedelta(days=7)  # after this, a failed attempt is the last

log = logging.getLogger(__name__)


def handle_commitment_request(
    event: evt.Event, settings: ListenerSettings, database: Database, on_queued: Callable[[], None]
) -> tuple[int, None]:
    """Handle the N-ACTION `event`. After the response, send its report or call `on_queued`.

    The report for a caller with a `report_port` is committed to the database, so it survives a restart.
    """
    if event.action_type != commitment.REQUEST_ACTION_TYPE:
        return commitment.NO_SUCH_ACTION, None
    request, sender = event.action_information, get_sender(event.assoc)
    if not request.get("TransactionUID") or not request.get("ReferencedSOPSequence"):
        return commitment.INVALID_ARGUMENT, None
    uid_pairs = [
        [str(item.get("ReferencedSOPClassUID")), str(item.get("ReferencedSOPInstanceUID"))]
        for item in request.ReferencedSOPSequence
    ]
    report = _build_report(database, request.TransactionUID, uid_pairs)
    committed_uids = [item.ReferencedSOPInstanceUID for item in report.get("ReferencedSOPSequence", ())]
    with database.begin_write_transaction() as session:
        audit.record_event(
            session,
            sender.name,
            audit.AuditAction.COMMITMENT_ASKED,
            details={
                "address": sender.address,
                "held": committed_uids,
                "not_held": len(uid_pairs) - len(committed_uids),
            },
        )
        caller = settings.find_caller(sender.name, sender.address)
        if report_port := caller.report_port if caller else None:
            session.add(
                CommitmentReport(
                    calling_ae=sender.name,
                    called_ae=sender.called_ae,
                    address=sender.address,
                    port=report_port,
                    transaction_uid=str(request.TransactionUID),
                    uid_pairs=uid_pairs,
                )
            )

    def handle_response_sent(_: evt.Event) -> None:
        event.assoc.unbind(evt.EVT_PDU_SENT, handle_response_sent)
        if report_port:
            on_queued()
        else:
            commitment.send_inline_report(event, report)

    event.assoc.bind(evt.EVT_PDU_SENT, handle_response_sent)
    return SUCCESS, None


def _build_report(database: Database, transaction_uid: str, uid_pairs: list[list[str]]) -> Dataset:
    """Report on each [SOP Class UID, SOP Instance UID] in `uid_pairs`."""
    with database.open_read_session() as session:
        instances = find_instances_by_uid(session, [uid for _, uid in uid_pairs])
    sequences: dict[str, list[Dataset]] = {}
    for sop_class_uid, sop_instance_uid in uid_pairs:
        item, instance = (
            commitment.build_reference(sop_class_uid, sop_instance_uid),
            instances.get(sop_instance_uid),
        )
        if not instance or not database.data_directory.has_file(instance.path, instance.size_bytes):
            item.FailureReason = commitment.NO_SUCH_INSTANCE
        elif instance.sop_class_uid != sop_class_uid:
            item.FailureReason = commitment.CLASS_CONFLICT
        keyword = "FailedSOPSequence" if "FailureReason" in item else "ReferencedSOPSequence"
        sequences.setdefault(keyword, []).append(item)
    return build_dataset(TransactionUID=transaction_uid, **sequences)


class CommitmentReportWorker(BackgroundTask):
    """Sends the queued reports of the callers with `calling_ae` to their `report_port`."""

    def __init__(self, calling_ae: str, settings: ListenerSettings, database: Database) -> None:
        super().__init__(f"Storage commitment reports to {calling_ae}", self.run_step)
        self._calling_ae = calling_ae
        self._settings = settings
        self._database = database
        self._connection: PeerConnection | None = None
        self._retries: dict[int, tuple[int, float]] = {}  # failure count and monotonic due time, by row ID

    def run_step(self) -> float | None:
        with self._database.open_read_session() as session:
            rows = commitment_reports.list_unsent_reports(session, self._calling_ae)
        for row in rows:
            failure_count, due_at = self._retries.get(row.id, (0, -math.inf))
            if self.is_stopping or due_at > time.monotonic():
                continue
            if self._try_report(row, is_first_attempt=not failure_count) or self._is_expired(row):
                with self._database.begin_write_transaction() as session:
                    commitment_reports.delete_report(session, row.id)
                self._retries.pop(row.id, None)
            else:
                self._retries[row.id] = (
                    failure_count + 1,
                    time.monotonic() + compute_backoff_s(failure_count + 1),
                )
        return min((max(due_at - time.monotonic(), 0) for _, due_at in self._retries.values()), default=None)

    def _try_report(self, row: CommitmentReport, is_first_attempt: bool) -> bool:
        """Return whether `row` was sent. The report is built now, since an instance may have been deleted."""
        address = str(DicomAddress(row.calling_ae, row.address, row.port))
        self._connection = PeerConnection(Destination(address=address, tls=self._settings.tls), row.called_ae)
        try:
            commitment.send_report(
                self._connection, _build_report(self._database, row.transaction_uid, row.uid_pairs)
            )
        except PeerError as error:
            if is_first_attempt:
                log.warning("Cannot report storage commitment to %s; retrying. %s", address, error)
            return False
        return True

    def _is_expired(self, row: CommitmentReport) -> bool:
        is_expired = row.created_at < get_utc_now() - REPORT_LIFETIME
        if is_expired:
            log.warning("Dropped a storage commitment report for %s, which must ask again", row.calling_ae)
        return is_expired

    def stop(self) -> None:
        super().stop()
        if self._connection:
            self._connection.abort_connection()
