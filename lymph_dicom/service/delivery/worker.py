"""Sends the pending deliveries of one destination."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from functools import partial

from pydicom.uid import KeyObjectSelectionDocumentStorage
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from db import audit, transitions
from db.database import Database
from db.models import Delivery, Instance
from db.queries import outbox
from db.states import DeliveryState
from db.types import get_utc_now
from lymph_dicom.net.base import OutgoingFile
from lymph_dicom.net.client import create_pacs_client
from lymph_dicom.net.connection import PeerConnection
from lymph_dicom.net.errors import PeerError, PeerMessage, PeerRejectedError, PeerUnavailableError
from lymph_dicom.service.background import BackgroundTask, compute_backoff_s, compute_delay_s
from lymph_dicom.service.delivery.lis import ObsoleteDeliveryError, send_lis_report

DELIVERY_BATCH_SIZE = 16
MAX_REJECTED_ATTEMPTS = 5

SendFunction = Callable[[Delivery], PeerMessage]

log = logging.getLogger(__name__)


class DeliveryWorker(BackgroundTask):
    """Each destination has its own worker, so that an outage of one delays no other."""

    def __init__(
        self,
        destination_name: str,
        connection: PeerConnection,
        database: Database,
        on_sent: Callable[[], None],
    ) -> None:
        super().__init__(f"Delivery to {destination_name}", self.run_step)
        self._destination_name = destination_name
        self._connection = connection
        self._database = database
        self._on_sent = on_sent
        self._connection_failure_count = 0

    def run(self) -> None:
        super().run()
        # On shutdown, send what is due until the connection is aborted, or a PACS would show half a result.
        with suppress(DBAPIError):
            while not self._connection.is_aborted and self.run_step() == 0:
                pass

    def run_step(self) -> float | None:
        name, state = self._destination_name, DeliveryState.PENDING
        with self._database.open_read_session() as session:
            batch = outbox.list_due_deliveries(session, name, state, DELIVERY_BATCH_SIZE)
            if not batch:
                return compute_delay_s(outbox.find_next_attempt_time(session, name, state))
        try:
            self._send_batch(batch)
            self._connection_failure_count = 0
        except PeerUnavailableError as error:
            self._record_outage(error)
        except PeerError:
            pass  # recorded on its delivery; the others go on a new connection, before that one's retry
        self._on_sent()
        return 0

    def _send_batch(self, batch: Sequence[Delivery]) -> None:
        with self._open_session(batch) as send:
            for delivery in batch:
                with self._database.open_read_session() as session:
                    row = session.get(Delivery, delivery.id)
                if row and row.state == DeliveryState.PENDING and not self._connection.is_aborted:
                    self._send_delivery(delivery, send)

    @contextmanager
    def _open_session(self, batch: Sequence[Delivery]) -> Iterator[SendFunction]:
        if self._connection.destination.is_hl7:
            yield partial(send_lis_report, self._database, self._connection)
            return
        files = [self._describe_file(delivery.instance) for delivery in batch]
        with create_pacs_client(self._connection).open_store_session(files) as store_file:
            yield lambda delivery: store_file(self._describe_file(delivery.instance))

    def _describe_file(self, instance: Instance) -> OutgoingFile:
        return OutgoingFile(
            self._database.data_directory.root / instance.path,
            instance.size_bytes,
            instance.sop_class_uid,
            instance.sop_instance_uid,
            instance.transfer_syntax_uid,
        )

    def _send_delivery(self, delivery: Delivery, send: SendFunction) -> None:
        """Send `delivery` and record the outcome. Raises PeerError if the connection cannot be reused."""
        instance = delivery.instance
        try:
            if not self._database.data_directory.has_file(instance.path, instance.size_bytes):
                message = "The stored file is missing or has changed. Restore it from a backup, or reprocess."
                raise PeerRejectedError(message, code="file-missing")
            warning = send(delivery)
        except ObsoleteDeliveryError as error:
            with self._database.begin_write_transaction() as session:
                transitions.mark_delivery_cancelled(session.get_one(Delivery, delivery.id), str(error))
        except PeerUnavailableError:
            raise
        except PeerError as error:
            self._record_attempt_failure(delivery, error)
            if not isinstance(error, PeerRejectedError):
                raise
        except Exception as error:  # one defective file must not block the others
            log.exception("Cannot send %s", instance.sop_instance_uid)
            message = f"The stored file cannot be sent ({type(error).__name__}). See the service's log."
            file_error = PeerRejectedError(message, code="file-invalid")
            self._record_attempt_failure(delivery, file_error)
            raise file_error from error
        else:
            self._record_success(delivery, warning)

    def _record_success(self, delivery: Delivery, warning: PeerMessage) -> None:
        destination = self._connection.destination
        with self._database.begin_write_transaction() as session:
            # This applies even if it was cancelled during the transfer, since the destination has it now.
            row = session.get_one(Delivery, delivery.id)
            # An archive hides a rejection note with the rejected objects, and so may not commit to it.
            is_note = delivery.instance.sop_class_uid == KeyObjectSelectionDocumentStorage
            needs_commitment = destination.commitment and not is_note
            transitions.set_state(row, DeliveryState.SENT if needs_commitment else DeliveryState.DELIVERED)
            row.attempt_count += 1
            row.delivered_at = row.due_at = get_utc_now()
            if not row.commitment_uid:  # keep a commitment failure, so that a repeat of it is detected
                row.message, row.failure_code = warning.full_text, None
            record_delivery_event(
                session,
                audit.AuditAction.DELIVERED,
                row,
                {"address": destination.address, "warning": warning.full_text},
            )
        uid = delivery.instance.sop_instance_uid
        log.info("Delivered %s to %s. %s", uid, self._destination_name, warning.summary)

    def _record_attempt_failure(self, delivery: Delivery, error: PeerError) -> None:
        with self._database.begin_write_transaction() as session:
            row = session.get_one(Delivery, delivery.id)
            if row.state == DeliveryState.PENDING and not self._connection.is_aborted:
                row.attempt_count += 1
                record_failure(session, row, error)

    def _record_outage(self, error: PeerUnavailableError) -> None:
        if self._connection.is_aborted:
            return
        name, due_at = self._destination_name, _compute_retry_time(self._connection_failure_count + 1)
        with self._database.begin_write_transaction() as session:
            outbox.postpone_deliveries(session, name, due_at, error.code, error.full_text)
            if not self._connection_failure_count:
                audit.record_event(
                    session,
                    audit.SERVICE_ACTOR,
                    audit.AuditAction.DELIVERY_FAILED,
                    details={"destination": name, "reason": error.full_text},
                )
                log.warning("Cannot deliver to %s; retrying until it is available. %s", name, error)
        self._connection_failure_count += 1


def _compute_retry_time(failure_count: int) -> datetime:
    backoff_s = compute_backoff_s(failure_count, max_s=outbox.MAX_RETRY_INTERVAL.total_seconds())
    return get_utc_now() + timedelta(seconds=backoff_s)


def record_failure(session: Session, delivery: Delivery, error: PeerError) -> None:
    """Schedule a retry of `delivery`, or fail it if the same rejection repeats. Repeats are not logged."""
    is_repeat = delivery.failure_code == error.code
    is_rejection = isinstance(error, PeerRejectedError)
    is_final = is_repeat and is_rejection and delivery.attempt_count >= MAX_REJECTED_ATTEMPTS
    transitions.set_state(
        delivery, DeliveryState.FAILED if is_final else DeliveryState.PENDING, error.full_text
    )
    delivery.failure_code, delivery.delivered_at = error.code, None
    delivery.due_at = _compute_retry_time(delivery.attempt_count)
    if is_final or not is_repeat:
        record_delivery_event(
            session,
            audit.AuditAction.DELIVERY_FAILED,
            delivery,
            {"reason": error.full_text, "final": is_final},
        )
        next_step = "run `resend` to retry" if is_final else "retrying"
        uid = delivery.instance.sop_instance_uid
        log.warning("Cannot deliver %s to %s; %s. %s", uid, delivery.destination, next_step, error)


def record_delivery_event(
    session: Session, action: audit.AuditAction, delivery: Delivery, details: Mapping[str, object]
) -> None:
    instance = delivery.instance
    audit.record_event(
        session,
        audit.SERVICE_ACTOR,
        action,
        slide=instance.slide,
        run=delivery.run,
        details={
            "destination": delivery.destination,
            "sop_instance_uid": instance.sop_instance_uid,
            "sop_class_uid": instance.sop_class_uid,
            **details,
        },
    )
