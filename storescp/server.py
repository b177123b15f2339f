"""Accepts associations from allowed callers, and handles C-ECHO and C-STORE."""

import logging
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self, cast

from pydicom import Dataset
from pydicom.uid import ImplicitVRLittleEndian
from pynetdicom import AE, Association, build_context, evt
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.presentation import PresentationContext
from pynetdicom.sop_class import Verification

from storescp.errors import SUCCESS, StoreError
from storescp.pdu import MAX_PDU_BYTES, PduReader
from storescp.settings import ListenerSettings
from storescp.sop_classes import STORAGE_SYNTAXES, UNCOMPRESSED_SYNTAXES
from storescp.spool import PartialFile
from storescp.storage import InstanceStore, Sender
from storescp.transfers import Transfer
from storescp.transport import AssociationServer, StreamingSocket

ASSOCIATION_REQUEST_TIMEOUT_S = 30
NETWORK_TIMEOUT_S = 300
TRANSFER_IDLE_TIMEOUT_S = 30
REJECTION_LOG_INTERVAL_S = 60
# The result, source and reasons of an A-ASSOCIATE-RJ (PS3.8, table 9-21).
REJECTED_PERMANENT, SERVICE_USER, UNKNOWN_CALLING_AE, UNKNOWN_CALLED_AE = 1, 1, 3, 7

log = logging.getLogger(__name__)


def handle_store(event: evt.Event, instance_store: InstanceStore, sender: Sender) -> Dataset | int:
    """Store the instance that the C-STORE `event` streamed to disk, and return the response status."""
    announced_uid = str(cast(C_STORE, event.request).AffectedSOPInstanceUID)
    with StreamingSocket.from_association(event.assoc).reader.take_received_file() as partial_file:
        try:
            instance_store.store_file(partial_file, sender, announced_uid)
        except StoreError as error:
            return error.build_response()
        except Exception:
            log.exception("Failed to store an instance from %r", sender.name)
            raise
    return SUCCESS


def get_sender(association: Association) -> Sender:
    request = association.requestor.primitive
    assert request
    return Sender(request.calling_ae_title, association.requestor.address, request.called_ae_title)


class Listener:
    """Binds on construction and serves inside a `with` block. `contexts` and `handlers` add services."""

    def __init__(
        self,
        settings: ListenerSettings,
        instance_store: InstanceStore,
        *,
        contexts: Sequence[PresentationContext] = (),
        handlers: Sequence[evt.EventHandlerType] = (),
        drain_timeout_s: float = 60,
    ) -> None:
        self._settings = settings
        self._instance_store = instance_store
        self._drain_timeout_s = drain_timeout_s
        self._tls_context = settings.tls.create_server_context() if settings.tls else None
        self._open_sockets: set[StreamingSocket] = set()
        self._transfers: dict[Association, Transfer] = {}
        self._rejection_times: dict[tuple[str, str], float] = {}

        entity = AE(settings.ae_title)
        entity.maximum_pdu_size = MAX_PDU_BYTES
        entity.maximum_associations = settings.max_associations
        entity.acse_timeout, entity.network_timeout = ASSOCIATION_REQUEST_TIMEOUT_S, NETWORK_TIMEOUT_S
        syntaxes_by_class = {Verification: UNCOMPRESSED_SYNTAXES, **STORAGE_SYNTAXES}
        own_contexts = [build_context(uid, list(syntaxes)) for uid, syntaxes in syntaxes_by_class.items()]
        self._server = entity.make_server(
            (settings.host, settings.port),
            contexts=[*own_contexts, *contexts],
            evt_handlers=[
                (evt.EVT_REQUESTED, self._handle_association_request),
                (evt.EVT_C_STORE, self._handle_store),
                *handlers,
            ],
            server_class=AssociationServer,
            request_handler=self._handle_connection,
        )
        self.port: int = self._server.server_address[1]

    def __enter__(self) -> Self:
        self._instance_store.spool.remove_partial_files()
        threading.Thread(target=self._server.serve_forever, args=(0.2,), name="listener", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        """Stop accepting, and close each connection once it is idle or `drain_timeout_s` has elapsed."""
        self._server.shutdown()
        deadline = time.monotonic() + self._drain_timeout_s
        while open_sockets := self._open_sockets.copy():
            for streaming_socket in open_sockets:
                if streaming_socket.reader.idle_s > 1 or time.monotonic() > deadline:
                    streaming_socket.abort_connection()
            time.sleep(0.02)

    def _handle_connection(
        self, connection: socket.socket, peer_address: tuple[Any, ...], server: AssociationServer
    ) -> None:
        sender, callers = Sender("unknown", peer_address[0]), self._settings.callers
        if callers and not any(caller.matches_address(sender.address) for caller in callers):
            self._record_rejection(sender, "The address is not allowed. Add it to callers.")
            return connection.close()
        connection.settimeout(ASSOCIATION_REQUEST_TIMEOUT_S)
        if self._tls_context:
            try:  # in the connection's thread, so that a stalled handshake blocks no other caller
                connection = self._tls_context.wrap_socket(connection, server_side=True)
            except OSError as error:
                reason = f"TLS failed ({error}). Check the caller's TLS settings and certificate."
                return self._record_rejection(sender, reason)
        connection.settimeout(NETWORK_TIMEOUT_S)
        return self._serve_association(server.create_association(connection, peer_address), connection)

    def _serve_association(self, association: Association, connection: socket.socket) -> None:
        def create_partial_file() -> PartialFile:
            transfer.sender_name = get_sender(association).name
            transfer_stack.enter_context(self._instance_store.transfers.register_transfer(transfer))
            return self._instance_store.create_partial_file()

        streaming_socket = StreamingSocket(association, connection, create_partial_file)
        with ExitStack() as stack:
            self._open_sockets.add(streaming_socket)
            stack.callback(self._open_sockets.remove, streaming_socket)
            transfer = self._transfers[association] = Transfer()
            stack.callback(self._transfers.pop, association)
            transfer_stack = stack.enter_context(ExitStack())
            streaming_socket.start_association()
            while not streaming_socket.wait_until_closed(timeout_s=1):
                # Some senders keep one association open all day.
                if streaming_socket.reader.idle_s > TRANSFER_IDLE_TIMEOUT_S:
                    transfer_stack.close()
            streaming_socket.close_association()
            self._record_interruption(association, streaming_socket.reader)

    def _record_interruption(self, association: Association, reader: PduReader) -> None:
        """Record why `association` ended, if it was aborted or an instance was in transfer."""
        if not association.requestor.primitive:
            return
        reason = f"The association was aborted because of {reader.protocol_violation}."
        if reader.partial_file:
            reason = reason if reader.protocol_violation else "The transfer was interrupted."
            reason += " Send the instances that were not acknowledged again."
            self._instance_store.record_rejection(get_sender(association), reason)
        elif reader.protocol_violation:
            self._record_rejection(get_sender(association), reason)

    def _handle_store(self, event: evt.Event) -> Dataset | int:
        transfer = self._transfers.get(event.assoc, Transfer())  # the connection may have just closed
        status = handle_store(event, self._instance_store, get_sender(event.assoc))
        if status == SUCCESS:
            transfer.last_uid = str(cast(C_STORE, event.request).AffectedSOPInstanceUID)
        return status

    def _handle_association_request(self, event: evt.Event) -> None:
        settings, sender = self._settings, get_sender(event.assoc)
        if settings.callers and not settings.find_caller(sender.name, sender.address):
            reason = "The calling AE title is not allowed at this address. Add it to callers."
            self._reject_association(event.assoc, UNKNOWN_CALLING_AE, reason)
        elif sender.called_ae not in (settings.ae_title, *settings.other_ae_titles):
            reason = (
                f"The called AE title is unknown. Call {settings.ae_title}, or add it to other_ae_titles."
            )
            self._reject_association(event.assoc, UNKNOWN_CALLED_AE, reason)
        else:
            _select_transfer_syntaxes(event.assoc)

    def _reject_association(self, association: Association, reason_code: int, reason: str) -> None:
        association.acse.send_reject(REJECTED_PERMANENT, SERVICE_USER, reason_code)
        self._record_rejection(get_sender(association), reason)
        association.kill()

    def _record_rejection(self, sender: Sender, reason: str) -> None:
        """Record `reason` at most once per interval and address, so that a caller cannot fill the disk."""
        current_time, key = time.monotonic(), (sender.address, reason)
        cutoff = current_time - REJECTION_LOG_INTERVAL_S
        recent_times = {other: at for other, at in self._rejection_times.copy().items() if at > cutoff}
        if key not in recent_times:
            self._rejection_times = {**recent_times, key: current_time}
            self._instance_store.record_rejection(sender, reason)


def _select_transfer_syntaxes(association: Association) -> None:
    """Select the sender's first supported syntax, so that it need not transcode. Implicit VR ranks last."""
    assert association.requestor.primitive
    for context in association.requestor.primitive.presentation_context_definition_list:
        supported_syntaxes = STORAGE_SYNTAXES.get(str(context.abstract_syntax), ())
        if candidates := [syntax for syntax in context.transfer_syntax if syntax in supported_syntaxes]:
            context.transfer_syntax = [min(candidates, key=lambda syntax: syntax == ImplicitVRLittleEndian)]
