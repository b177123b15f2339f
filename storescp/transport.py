"""All use of pynetdicom's private members, which is why its minor version is pinned.

pynetdicom negotiates, runs the state machine and dispatches messages. But it reads 4 kB at a time, copies
each PDU several times, cannot limit an instance's size while it streams, and queues a whole file to send
it. So the data set of a C-STORE goes from the socket to disk here, and pynetdicom sees an empty one.
benchmarks/receive.py measures the gain.
"""

import logging
import queue
import socket
import time
from contextlib import suppress
from io import BytesIO
from typing import Any

from pynetdicom import AE, Association, _config
from pynetdicom.dimse import DIMSEServiceProvider
from pynetdicom.transport import T_CONNECT, AssociationSocket, RequestHandler, ThreadedAssociationServer

from storescp.pdu import MAX_PDU_BYTES, PartialFileFactory, PduReader

MAX_QUEUED_SEND_BYTES = 4 << 20


def configure_pynetdicom() -> None:
    """Set pynetdicom's process-wide options. Called when a server or requestor is created, not on import."""
    _config.STORE_SEND_CHUNKED_DATASET = True
    _config.LOG_HANDLER_LEVEL = "none"
    # It logs patient names, and a traceback for each dropped connection.
    logging.getLogger("pynetdicom").propagate = False


class StreamingSocket(AssociationSocket):
    """Replaces the socket of `association`, and reads `connection` through a PduReader."""

    def __init__(
        self,
        association: Association,
        connection: socket.socket,
        create_partial_file: PartialFileFactory | None,
    ) -> None:
        super().__init__(association, client_socket=connection)
        self.event_queue.get()  # drop the connection event: a duplicate for acceptors, false for requestors
        self._is_connected = association.is_acceptor
        self._ready.clear()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        association.dimse = _BoundedDimseProvider(association)
        association.dul.daemon = True
        self.reader = PduReader(
            connection,
            lambda context_id: association._accepted_cx[context_id].transfer_syntax[0],
            create_partial_file,
        )
        self._connection = connection
        self._pdu = BytesIO()

    @staticmethod
    def from_association(association: Association) -> "StreamingSocket":
        assert isinstance(association.dul.socket, StreamingSocket)
        return association.dul.socket

    def connect(self, primitive: T_CONNECT) -> None:
        self._is_connected = True
        primitive.result = "Evt2"
        self.provider_queue.put(primitive)
        self._ready.set()

    @property
    def ready(self) -> bool:
        return (self._is_connected and self.reader.has_unread_data) or super().ready

    def recv(self, nr_bytes: int) -> bytearray:
        if nr_bytes and self._pdu.tell() == len(self._pdu.getvalue()):
            self._pdu = BytesIO(self.reader.read_pdu())
        return bytearray(self._pdu.read(nr_bytes))

    def start_association(self) -> None:
        self.assoc.dul.socket = self
        self.assoc.start()
        self.assoc._dul_ready.wait()

    def wait_until_closed(self, timeout_s: float) -> bool:
        """Return whether the association ended within `timeout_s`."""
        self.assoc.dul.join(timeout_s)
        return not self.assoc.dul.is_alive()

    def abort_connection(self) -> None:
        shutdown_socket(self._connection)

    def close_association(self) -> None:
        """Stop the association's threads, in any state, and delete its partial file."""
        association = self.assoc
        self.abort_connection()
        association.dul.kill_dul()
        association.dul.join()
        # Otherwise a caller that disconnected silently counts toward max_associations until the timeout.
        association.dul.to_user_queue.put(None)  # type: ignore[arg-type]
        association.kill()
        if association.is_alive():
            association.join()
        self._connection.close()
        self.reader.close()


def shutdown_socket(connection: socket.socket) -> None:
    """Interrupt another thread's blocking read or write on `connection`, bypassing any TLS layer."""
    with suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


class _BoundedDimseProvider(DIMSEServiceProvider):
    """Applies backpressure to the send queue, so that a file is sent in bounded memory."""

    def __init__(self, association: Association) -> None:
        super().__init__(association)
        self._queue_pdu = self.dul.send_pdu
        self.dul.send_pdu = self._send_with_backpressure  # type: ignore[method-assign,assignment]

    @property
    def maximum_pdu_size(self) -> int:
        return min(super().maximum_pdu_size or MAX_PDU_BYTES, MAX_PDU_BYTES)

    def _send_with_backpressure(self, pdu: Any) -> None:
        send_queue = self.dul.to_provider_queue
        while send_queue.qsize() > 4 and send_queue.qsize() * self.maximum_pdu_size > MAX_QUEUED_SEND_BYTES:
            if not self.dul.is_alive():
                raise ConnectionError("the connection was lost")
            time.sleep(0.002)
        self._queue_pdu(pdu)

    def get_msg(self, block: bool = False) -> Any:
        """Block only while the connection lasts. pynetdicom's close notification can go to another thread."""
        # The association's own thread can pause late, and would then consume the awaited response.
        if not block and not self.assoc._reactor_checkpoint.is_set():
            return None, None
        while block and self.dul.is_alive():
            with suppress(queue.Empty):
                return self.msg_queue.get(timeout=0.5)
        return super().get_msg(block=False)


class RequestorAE(AE):
    """Requests one association over an open `connection`, because pynetdicom hides connection errors."""

    def __init__(
        self, ae_title: str, connection: socket.socket, create_partial_file: PartialFileFactory | None
    ) -> None:
        configure_pynetdicom()
        super().__init__(ae_title)
        self._connection = connection
        self._create_partial_file = create_partial_file

    def _create_socket(self, assoc: Association, *_: Any) -> StreamingSocket:
        return StreamingSocket(assoc, self._connection, self._create_partial_file)


class _AssociationFactory(RequestHandler):
    def handle(self) -> None:
        self.association = self._create_association()


class AssociationServer(ThreadedAssociationServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, *arguments: Any, **options: Any) -> None:
        configure_pynetdicom()
        super().__init__(*arguments, **options)

    def create_association(self, connection: socket.socket, peer_address: tuple[Any, ...]) -> Association:
        return _AssociationFactory(connection, peer_address, self).association

    def service_actions(self) -> None:
        """Do nothing. pynetdicom collects garbage here, which stalls every transfer."""

    def shutdown(self) -> None:
        self.ae._servers.append(self)  # the base class removes it from this list
        super().shutdown()
