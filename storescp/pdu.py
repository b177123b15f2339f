"""Reads the PDUs of a connection (PS3.8, 9.3), and streams the data set of each C-STORE to a file."""

import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import NoReturn

from pydicom.uid import UID
from pynetdicom.dsutils import create_file_meta, decode, encode_file_meta

from storescp.spool import PartialFile

MAX_PDU_BYTES = 1 << 20
MAX_MESSAGE_BYTES = 16 << 20  # for every message except the data set of a C-STORE
KEEPALIVE_INTERVAL_S = 0.1  # pynetdicom gets an empty fragment this often, which resets its idle timer
P_DATA, C_STORE_RQ, NO_DATA_SET = 0x04, 0x0001, 0x0101
IS_COMMAND, IS_LAST = 0b01, 0b10  # bits of the message control header
OVERLAPPING_REQUESTS = "overlapping requests (the sender must wait for each response)"

PartialFileFactory = Callable[[], PartialFile]


class PduReader:
    """Raises ConnectionError on a protocol violation. Without `create_partial_file`, a C-STORE is one."""

    def __init__(
        self,
        connection: socket.socket,
        get_context_syntax: Callable[[int], UID],
        create_partial_file: PartialFileFactory | None,
    ) -> None:
        self.partial_file: PartialFile | None = None  # set from a C-STORE's command until it is handled
        self.protocol_violation = ""  # why the reader ended the association; pynetdicom discards the error
        self._connection = connection
        self._get_context_syntax = get_context_syntax
        self._create_partial_file = create_partial_file
        self._last_instance_at = time.monotonic()
        self._is_streaming = False
        self._buffer = memoryview(bytearray(MAX_PDU_BYTES))
        self._unread = self._buffer[:0]
        self._remaining_pdu_bytes = 0
        self._message = bytearray()

    @property
    def has_unread_data(self) -> bool:
        return bool(self._unread)

    @property
    def idle_s(self) -> float:
        """The time for which no instance has been in transfer."""
        return 0 if self.partial_file else time.monotonic() - self._last_instance_at

    def close(self) -> None:
        if self.partial_file:
            self.partial_file.discard_file()
        # Free the buffer now: reference cycles keep an association alive until garbage collection.
        self._buffer = self._unread = memoryview(b"")

    @contextmanager
    def take_received_file(self) -> Iterator[PartialFile]:
        """Yield the file of the C-STORE that is being handled, then allow the next C-STORE."""
        if not self.partial_file or self._is_streaming:
            self._raise_violation("a C-STORE request without a data set")
        try:
            yield self.partial_file
        finally:
            self._last_instance_at, self.partial_file = time.monotonic(), None

    def read_pdu(self) -> bytes:
        """Return the next PDU. Each message fragment is its own PDU; those of an instance are empty."""
        keepalive_at = time.monotonic() + KEEPALIVE_INTERVAL_S
        while True:
            if not self._remaining_pdu_bytes:
                header = self._read_bytes(6)
                pdu_type, length = struct.unpack(">BxL", header)
                if pdu_type != P_DATA:
                    self._check_protocol(
                        1 <= pdu_type <= 7 and length <= MAX_PDU_BYTES, "an invalid PDU header"
                    )
                    return header + self._read_bytes(length)
                self._remaining_pdu_bytes = length
            length, context_id, control = struct.unpack(">LBB", self._read_bytes(6))
            self._remaining_pdu_bytes -= 4 + length
            self._check_protocol(length >= 2 and self._remaining_pdu_bytes >= 0, "a malformed PDU")
            if not self._is_streaming:
                body = self._read_fragment(length - 2, context_id, control)
                break
            self._stream_fragment(length - 2, control)
            if control & IS_LAST or time.monotonic() > keepalive_at:
                body = b""
                break
        return struct.pack(">BxLLBB", P_DATA, len(body) + 6, len(body) + 2, context_id, control) + body

    def _stream_fragment(self, length: int, control: int) -> None:
        assert self.partial_file
        self._check_protocol(not control & IS_COMMAND, OVERLAPPING_REQUESTS)
        self._check_protocol(
            not self.partial_file.exceeds_abort_limit, "an instance far over max_instance_gb"
        )
        for chunk in self._iter_chunks(length):
            self.partial_file.write(chunk)
        self._is_streaming = not control & IS_LAST

    def _read_fragment(self, length: int, context_id: int, control: int) -> bytes:
        self._check_protocol(len(self._message) + length <= MAX_MESSAGE_BYTES, "a message over 16 MiB")
        body = self._read_bytes(length)
        self._message += body
        if control & IS_LAST:
            if control & IS_COMMAND:
                self._handle_command(context_id)
            self._message.clear()
        return body

    def _handle_command(self, context_id: int) -> None:
        try:
            command = decode(BytesIO(self._message), True, True)
            if command.CommandField != C_STORE_RQ or command.CommandDataSetType == NO_DATA_SET:
                return
            file_meta = create_file_meta(
                sop_class_uid=command.AffectedSOPClassUID,
                sop_instance_uid=command.AffectedSOPInstanceUID,
                transfer_syntax=self._get_context_syntax(context_id),
            )
            file_header = bytes(128) + b"DICM" + encode_file_meta(file_meta)
        except Exception:
            self._raise_violation("a malformed command")
        self._check_protocol(not self.partial_file, OVERLAPPING_REQUESTS)
        if not self._create_partial_file:
            self._raise_violation("an unexpected C-STORE request")
        self.partial_file, self._is_streaming = self._create_partial_file(), True
        self.partial_file.write(file_header)

    def _check_protocol(self, condition: bool, violation: str) -> None:
        if not condition:
            self._raise_violation(violation)

    def _raise_violation(self, violation: str) -> NoReturn:
        self.protocol_violation = violation
        raise ConnectionError(violation)

    def _read_bytes(self, length: int) -> bytes:
        return b"".join([bytes(chunk) for chunk in self._iter_chunks(length)])

    def _iter_chunks(self, length: int) -> Iterator[memoryview]:
        while length:
            if not self._unread:
                self._unread = self._buffer[: self._connection.recv_into(self._buffer)]
                if not self._unread:
                    raise ConnectionError("the peer closed the connection")
                if hasattr(socket, "TCP_QUICKACK"):
                    # A peer that uses Nagle's algorithm would wait 40 ms per message for a delayed ACK.
                    self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            chunk, self._unread = self._unread[:length], self._unread[length:]
            length -= len(chunk)
            yield chunk
