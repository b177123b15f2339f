"""Storage commitment messages (PS3.4, annex J), for both roles."""

import time
from collections.abc import Callable, Iterable
from io import BytesIO

from pydicom import Dataset
from pynetdicom import build_role, evt
from pynetdicom.dimse_primitives import N_EVENT_REPORT
from pynetdicom.dsutils import encode
from pynetdicom.sop_class import StorageCommitmentPushModel, StorageCommitmentPushModelInstance

from lymph_dicom.net.association import (
    build_uncompressed_context,
    check_response,
    open_association,
    require_sop_class,
)
from lymph_dicom.net.connection import PeerConnection
from lymph_dicom.utils.dicom import build_dataset

REQUEST_ACTION_TYPE = 1
NO_SUCH_INSTANCE, INVALID_ARGUMENT, CLASS_CONFLICT, NO_SUCH_ACTION = 0x0112, 0x0115, 0x0119, 0x0123
REPORT_TIMEOUT_S = 2  # some peers report on the requesting association, if it is still open


def build_reference(sop_class_uid: str, sop_instance_uid: str) -> Dataset:
    return build_dataset(ReferencedSOPClassUID=sop_class_uid, ReferencedSOPInstanceUID=sop_instance_uid)


def send_request(
    connection: PeerConnection,
    transaction_uid: str,
    references: Iterable[Dataset],
    handle_report: Callable[[evt.Event], tuple[int, None]],
    is_reported: Callable[[], bool],
) -> None:
    """Request commitment to `references`, and keep the association open briefly or until `is_reported()`."""
    request = build_dataset(TransactionUID=transaction_uid, ReferencedSOPSequence=list(references))
    contexts = [build_uncompressed_context(StorageCommitmentPushModel)]
    with open_association(
        connection, contexts, handlers=[(evt.EVT_N_EVENT_REPORT, handle_report)]
    ) as association:
        with connection.enforce_deadline():
            require_sop_class(association, StorageCommitmentPushModel)
            response, _ = association.send_n_action(
                request, REQUEST_ACTION_TYPE, StorageCommitmentPushModel, StorageCommitmentPushModelInstance
            )
            check_response(response)
        deadline, has_report = time.monotonic() + REPORT_TIMEOUT_S, False
        while not has_report and time.monotonic() < deadline:
            has_report = is_reported()
            time.sleep(0.05)  # also lets the response to the report go out before the release


def send_report(connection: PeerConnection, report: Dataset) -> None:
    """Send `report` on a new association."""
    contexts = [build_uncompressed_context(StorageCommitmentPushModel)]
    roles = [build_role(StorageCommitmentPushModel, scp_role=True)]
    with open_association(connection, contexts, roles=roles) as association, connection.enforce_deadline():
        require_sop_class(association, StorageCommitmentPushModel)
        response, _ = association.send_n_event_report(
            report, _get_event_type(report), StorageCommitmentPushModel, StorageCommitmentPushModelInstance
        )
        check_response(response)


def send_inline_report(request_event: evt.Event, report: Dataset) -> None:
    """Send `report` on the requesting association. Awaits no response: the caller may release at any time."""
    context = request_event.context
    message = N_EVENT_REPORT()
    message.MessageID, message.EventTypeID = 1, _get_event_type(report)
    message.AffectedSOPClassUID = StorageCommitmentPushModel
    message.AffectedSOPInstanceUID = StorageCommitmentPushModelInstance
    message.EventInformation = BytesIO(encode(report, context.transfer_syntax.is_implicit_VR, True) or b"")
    request_event.assoc.dimse.send_msg(message, context.context_id)


def _get_event_type(report: Dataset) -> int:
    return 2 if "FailedSOPSequence" in report else 1
