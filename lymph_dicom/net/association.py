"""Requests DICOM associations, and checks DIMSE responses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from pydicom import Dataset
from pydicom.uid import UID
from pynetdicom import Association, build_context, evt
from pynetdicom.pdu_primitives import A_ASSOCIATE, SCP_SCU_RoleSelectionNegotiation
from pynetdicom.presentation import PresentationContext

from lymph_dicom.config.destination import DicomAddress
from lymph_dicom.net.connection import PeerConnection
from lymph_dicom.net.errors import (
    PeerError,
    PeerMessage,
    PeerRejectedError,
    PeerUnavailableError,
    check_status_code,
)
from storescp.pdu import MAX_PDU_BYTES, PartialFileFactory
from storescp.sop_classes import UNCOMPRESSED_SYNTAXES
from storescp.transport import RequestorAE, StreamingSocket


def build_uncompressed_context(sop_class: str) -> PresentationContext:
    return build_context(sop_class, list(UNCOMPRESSED_SYNTAXES))


@contextmanager
def open_association(
    connection: PeerConnection,
    contexts: Sequence[PresentationContext],
    *,
    roles: Sequence[SCP_SCU_RoleSelectionNegotiation] = (),
    handlers: Sequence[evt.EventHandlerType] = (),
    create_partial_file: PartialFileFactory | None = None,
) -> Iterator[Association]:
    """Yield an association. The peer may have rejected any of `contexts`: see `require_sop_class`."""
    destination = connection.destination
    address = DicomAddress.from_text(destination.address)
    with connection.open_socket(address.host, address.port, destination.tls) as peer_socket:
        entity = RequestorAE(connection.own_ae_title, peer_socket, create_partial_file)
        # The connection's deadlines must expire before pynetdicom's.
        entity.acse_timeout, entity.network_timeout = destination.timeout_s + 1, None
        association = None
        try:
            with connection.enforce_deadline(error_type=PeerUnavailableError):
                association = entity.associate(
                    address.host,
                    address.port,
                    list(contexts),
                    address.ae_title,
                    MAX_PDU_BYTES,
                    list(roles),
                    evt_handlers=list(handlers),
                )
                _require_acceptance(association, connection.own_ae_title)
            yield association
            if association.is_established:
                # Not `release`, which can loop forever if a commitment report arrives at the same time.
                with suppress(PeerError), connection.enforce_deadline():
                    association.acse.negotiate_release()
        finally:
            if association:
                StreamingSocket.from_association(association).close_association()


def _require_acceptance(association: Association, own_ae_title: str) -> None:
    # pynetdicom treats an immediate rejection as a failure to connect, and leaves it unread.
    response = association.acceptor.primitive or association.dul.receive_pdu()
    if isinstance(response, A_ASSOCIATE) and response.result:
        raise PeerUnavailableError(
            f"The destination rejected the association: {response.reason_str}. "
            f"Check its AE title, and that it accepts the calling AE title {own_ae_title}.",
            code="association-rejected",
        )
    if association.acceptor.primitive is None:
        raise PeerUnavailableError(
            "The destination closed the connection. Check that the port is a DICOM port, "
            "and that both sides or neither use TLS.",
            code="disconnected",
        )


def require_sop_class(association: Association, sop_class: str) -> None:
    """Raise PeerError unless `association` is open and has an accepted context for `sop_class`."""
    if not any(context.abstract_syntax == sop_class for context in association.accepted_contexts):
        message = f"The destination does not accept {UID(sop_class).name}. Enable it there, or stop using it."
        raise PeerRejectedError(message, code="sop-class")
    if not association.is_established:
        raise PeerError("The destination ended the association. Check its log.", code="disconnected")


def check_response(response: Dataset) -> PeerMessage:
    """Return the warning in a DIMSE `response`, which is empty on success, or raise PeerError."""
    if "Status" not in response:
        raise PeerError(
            "The destination disconnected without a response. Check its log.", code="disconnected"
        )
    return check_status_code(response.Status, str(response.get("ErrorComment") or ""))
