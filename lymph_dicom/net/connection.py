"""Opens every outgoing socket of the service, and enforces a deadline on each exchange."""

import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from lymph_dicom.config.destination import Destination
from lymph_dicom.net.errors import PeerError, PeerUnavailableError
from storescp.settings import TlsSettings
from storescp.transport import shutdown_socket

MIN_BYTES_PER_S = 1e6


class PeerConnection:
    """One thread's TCP or TLS connections to `destination`. Only `abort_connection` is thread-safe."""

    def __init__(self, destination: Destination, own_ae_title: str) -> None:
        self.destination = destination
        self.own_ae_title = own_ae_title
        self.is_aborted = False
        self._socket: socket.socket | None = None

    @contextmanager
    def open_socket(self, host: str, port: int, tls: TlsSettings | None) -> Iterator[socket.socket]:
        """Yield a socket that is connected to `host` and `port`, or raise PeerUnavailableError."""
        try:
            try:
                self._socket = socket.create_connection((host, port), self.destination.timeout_s)
                if tls:
                    self._socket = tls.create_client_context().wrap_socket(self._socket, server_hostname=host)
            except ssl.SSLError as error:
                message = f"TLS with {host}:{port} failed ({error}). Check the certificates on both sides."
                raise PeerUnavailableError(message, code="tls") from error
            except (OSError, UnicodeError) as error:
                cause = getattr(error, "strerror", None) or error
                message = (
                    f"Cannot connect to {host}:{port} ({cause}). Check the address, and that the peer runs."
                )
                raise PeerUnavailableError(message, code="connect") from error
            if self.is_aborted:
                raise PeerUnavailableError("The service is stopping.", code="stopping")
            yield self._socket
        finally:
            if self._socket:
                self._socket.close()

    @contextmanager
    def enforce_deadline(
        self, size_bytes: float = 0, error_type: type[PeerError] = PeerError
    ) -> Iterator[None]:
        """Raise `error_type` if the connection is lost or the block exceeds its deadline.

        The deadline is `timeout_s` plus the transfer time of `size_bytes`. Unlike a socket timeout, it also
        applies to a peer that sends one byte at a time.
        """
        timeout_s = self.destination.timeout_s
        deadline_s = timeout_s + size_bytes / MIN_BYTES_PER_S
        has_expired = threading.Event()

        def expire_deadline() -> None:
            has_expired.set()
            self._shutdown_socket()

        timer = threading.Timer(deadline_s, expire_deadline)
        timer.daemon = True
        timer.start()
        try:
            yield
            if has_expired.is_set():  # the block took the shutdown for the end of the response
                raise TimeoutError
        except Exception as error:
            if has_expired.is_set() or isinstance(error, TimeoutError):
                message = (
                    f"No response in time (timeout_s={timeout_s:g}). Check the peer, or increase timeout_s."
                )
                raise error_type(message, code="timeout") from error
            if isinstance(
                error, OSError | RuntimeError
            ):  # pynetdicom raises the latter on a lost association
                message = f"The connection was lost ({error}). Check the destination's log."
                raise error_type(message, code="disconnected") from error
            raise
        finally:
            timer.cancel()

    def abort_connection(self) -> None:
        """Interrupt the current exchange, and make every later one fail."""
        self.is_aborted = True
        self._shutdown_socket()

    def _shutdown_socket(self) -> None:
        if self._socket:
            shutdown_socket(self._socket)
