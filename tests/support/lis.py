"""An LIS for tests, built on hl7apy, which shares no code with the python-hl7 that the product uses."""

import re
import threading
from contextlib import contextmanager

from hl7apy.mllp import AbstractHandler, MLLPServer
from hl7apy.parser import parse_message

ESCAPES = {"F": "|", "S": "^", "T": "&", "R": "~", "E": "\\"}


class Lis:
    """Keeps each received message in `texts`, and answers with `response`, an ACK after its MSH segment."""

    def __init__(self):
        self.texts = []
        self.response = "MSA|AA|{control_id}"
        self.address = None

    def parse_messages(self):
        """Return the messages, after checking them against the ORU_R01 definition of their HL7 version."""
        messages = [parse_message(text) for text in self.texts]
        for message in messages:
            assert message.name == "ORU_R01"
            message.validate()
        return messages


class _Handler(AbstractHandler):
    def __init__(self, text, lis):
        super().__init__(text)
        self._lis = lis

    def reply(self):
        control_id = parse_message(self.incoming_message, find_groups=False).msh.msh_10.value
        response = self._lis.response.format(control_id=control_id)
        self._lis.texts.append(self.incoming_message)
        return f"\x0bMSH|^~\\&|LIS||||20270101||ACK^R01^ACK|1|P|2.5.1\r{response}\r\x1c\r"


@contextmanager
def run_lis(tls_context=None):
    lis = Lis()
    with MLLPServer("127.0.0.1", 0, {"ORU^R01^ORU_R01": (_Handler, lis)}, timeout=120) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        lis.address = f"mllp://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield lis
        server.shutdown()


def list_segments(text, name):
    return [segment for segment in parse_message(text, find_groups=False).children if segment.name == name]


def get_field(text, name):
    """Return the encoded value of a field such as "OBR_25", in the first segment of its type."""
    return read_field(list_segments(text, name[:3])[0], name)


def read_field(segment, name):
    return "".join(field.to_er7() for field in getattr(segment, name))


def read_observations(text):
    """Return the OBX values by code, with ":" and the sub-ID appended where there is one."""
    observations = {}
    for segment in list_segments(text, "OBX"):
        key = ":".join(
            filter(None, [read_field(segment, "OBX_3").partition("^")[0], read_field(segment, "OBX_4")])
        )
        observations[key] = read_field(segment, "OBX_5")
    return observations


def decode_escapes(value):
    """Decode the escape sequences of HL7 v2.5.1, section 2.7."""
    return re.sub(
        r"\\(\w+)\\", lambda match: ESCAPES.get(match[1]) or bytes.fromhex(match[1][1:]).decode(), value
    )
