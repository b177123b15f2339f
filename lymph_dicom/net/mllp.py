"""Sends HL7 v2 messages over MLLP, and checks their acknowledgments.

python-hl7's MLLPClient is not used, because it has neither TLS nor a deadline for the whole exchange.
"""

import socket
from contextlib import AbstractContextManager, suppress
from urllib.parse import urlsplit

import hl7

from lymph_dicom.net.connection import PeerConnection
from lymph_dicom.net.errors import PeerError, PeerRejectedError

START_BLOCK, END_BLOCK = b"\x0b", b"\x1c\r"
MAX_ACK_BYTES = 1 << 20
ACCEPT_CODES = ("AA", "CA")
# The receiver cannot process the message at present, whatever its content (HL7 v2.5.1, 2.9.2 and 2.9.3).
RETRY_CODES = ("AR", "CE")
# Unsupported message type, event, processing ID or version (HL7 table 0357). A retry cannot succeed.
UNSUPPORTED_CONDITIONS = ("200", "201", "202", "203")


def check_connection(connection: PeerConnection) -> None:
    """Connect and disconnect. MLLP has no message that a receiver is sure to ignore."""
    with _open_socket(connection):
        pass


def send_message(connection: PeerConnection, message: hl7.Message) -> None:
    """Send `message` on a new connection, and raise PeerError unless the receiver accepts it."""
    content = START_BLOCK + str(message).encode() + END_BLOCK
    with _open_socket(connection) as peer_socket, connection.enforce_deadline(len(content)):
        peer_socket.sendall(content)
        response = b""
        while END_BLOCK not in response and len(response) < MAX_ACK_BYTES:
            if not (chunk := peer_socket.recv(1 << 16)):
                raise ConnectionError("no acknowledgment")
            response += chunk
    block = response.partition(END_BLOCK)[0].partition(START_BLOCK)[2]
    _check_acknowledgment(block.decode(errors="replace"), message["MSH.F10"])


def _open_socket(connection: PeerConnection) -> AbstractContextManager[socket.socket]:
    url = urlsplit(connection.destination.address)
    assert url.hostname and url.port
    return connection.open_socket(url.hostname, url.port, connection.destination.tls)


def _check_acknowledgment(text: str, control_id: str) -> None:
    code = _get_field(text, "MSA.F1")
    if code in ACCEPT_CODES and _get_field(text, "MSA.F2") == control_id:
        return
    if code not in ("AE", "CR", *RETRY_CODES):
        message = f"The response is not an HL7 acknowledgment of message {control_id}. Check the address."
        raise PeerRejectedError(message, code="invalid-response")
    is_retried = code in RETRY_CODES and _get_field(text, "ERR.F3") not in UNSUPPORTED_CONDITIONS
    comments = (_get_field(text, key) for key in ("MSA.F3", "ERR.F3.R1.C2", "ERR.F7", "ERR.F8"))
    raise (PeerError if is_retried else PeerRejectedError)(
        f"The destination answered message {control_id} with {code}. Check its log.",
        code=f"ack-{code}",
        error_comment="; ".join(filter(None, comments)),
    )


def _get_field(text: str, key: str) -> str:
    """Return the value at `key` in the message `text`, or "" if it is absent or `text` is malformed."""
    with suppress(hl7.HL7Exception, LookupError, ValueError, AssertionError):
        return str(hl7.parse(text)[key])
    return ""
