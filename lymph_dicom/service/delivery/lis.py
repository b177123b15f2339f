"""Delivers to a laboratory information system (LIS), as HL7 messages in place of DICOM objects.

The outbox queues a run's SR for an HL7 destination as for any other, so retries, cancellation and `resend`
are shared. The SR supplies the patient as the result was issued, and the run supplies the values. A
rejection note is sent as the withdrawal of the result that it refers to.
"""

import hashlib

from pydicom import Dataset, dcmread
from sqlalchemy.orm import Session

from db.database import Database
from db.models import Delivery
from db.queries import outbox
from db.states import DeliveryState
from lymph_dicom.net import mllp
from lymph_dicom.net.connection import PeerConnection
from lymph_dicom.net.errors import PeerMessage, PeerRejectedError
from lymph_dicom.service.delivery.oru import OruContent, OruReport, ResultStatus, build_oru_message

CONTROL_ID_LENGTH = 20  # the limit of MSH-10


class ObsoleteDeliveryError(Exception):
    """The delivery must be cancelled, because its message would overwrite a newer one or has no effect."""


def send_lis_report(database: Database, connection: PeerConnection, delivery: Delivery) -> PeerMessage:
    """Send `delivery` as an ORU^R01 message. Raises PeerError or ObsoleteDeliveryError."""
    instance = delivery.instance
    header = dcmread(database.data_directory.root / instance.path)
    if not str(header.get("PatientID") or "").strip():
        cause = "The slide has no patient ID, which an HL7 message requires. Set it with `correct`."
        raise PeerRejectedError(cause, code="no-patient-id")
    # The order number is committed first, so that a result whose acknowledgment was lost can be withdrawn.
    with database.begin_write_transaction() as session:
        row = session.get_one(Delivery, delivery.id)
        if not row.run:
            result_row = _find_withdrawn_delivery(session, row, header)
            assert result_row.reported_codes
            content = OruContent.from_withdrawn_codes(result_row.reported_codes)
        elif row.run.result:
            result_row, content = row, OruContent.from_result(row.run.result, instance.study_uid)
            row.reported_codes = content.to_codes()
        else:
            raise ObsoleteDeliveryError("The result was withdrawn.")
        row.order_number = result_row.order_number or _build_order_number(row, header)
        report = OruReport(
            header,
            content,
            _determine_status(session, row, result_row),
            row.order_number,
            # The same for every attempt, so that the receiver can detect a duplicate.
            control_id=hashlib.sha256(instance.sop_instance_uid.encode()).hexdigest()[:CONTROL_ID_LENGTH],
            created_at=instance.received_at.astimezone(),
        )
        message = build_oru_message(report, connection.destination.hl7)
    mllp.send_message(connection, message)
    return PeerMessage()


def _build_order_number(delivery: Delivery, header: Dataset) -> str:
    """Return a filler order number that all runs of a slide share, until it moves to another case."""
    identity = f"{header.PatientID}\\{header.get('AccessionNumber') or ''}"
    return f"{delivery.instance.slide_id}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"


def _find_withdrawn_delivery(session: Session, note_delivery: Delivery, note: Dataset) -> Delivery:
    """Return the latest attempted delivery of a report that the rejection `note` refers to."""
    uids = {str(element.value) for element in note.iterall() if element.keyword == "ReferencedSOPInstanceUID"}
    if delivery := outbox.find_latest_order_delivery(session, note_delivery.destination, uids):
        return delivery
    raise ObsoleteDeliveryError("The withdrawn result was never sent to this destination.")


def _determine_status(session: Session, delivery: Delivery, result_delivery: Delivery) -> ResultStatus:
    """Return the status of `delivery`, which is `result_delivery` or else its withdrawal."""
    delivered_results = [
        row
        for row in outbox.list_order_deliveries(session, delivery)
        if row.run and row.id != delivery.id and row.state == DeliveryState.DELIVERED
    ]
    # Retries can reorder messages, and an LIS shows the last one that it received.
    if any(row.id > result_delivery.id for row in delivered_results):
        raise ObsoleteDeliveryError("The destination has a later result for this slide.")
    if not delivery.run:
        return ResultStatus.WITHDRAWN
    if not delivery.run.verified_by:
        return ResultStatus.PRELIMINARY
    has_final = any(row.run and row.run.verified_by for row in delivered_results)
    return ResultStatus.CORRECTED if has_final else ResultStatus.FINAL
