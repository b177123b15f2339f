"""The DICOMweb client: STOW-RS, QIDO-RS and WADO-RS.

It uses http.client, which streams, follows no redirect, and reads no proxy or .netrc from the environment.
"""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse
from itertools import chain
from urllib.parse import quote, urlencode, urlsplit
from uuid import uuid4

from pydicom.tag import Tag
from python_multipart import MultipartParser
from python_multipart.exceptions import MultipartParseError

from lymph_dicom.config.destination import Destination
from lymph_dicom.net.base import ASSUMED_SERIES_BYTES, FindFunction, OutgoingFile, QueryLevel, StoreFunction
from lymph_dicom.net.connection import PeerConnection
from lymph_dicom.net.errors import (
    DUPLICATE_INSTANCE,
    DUPLICATE_REJECTION_NOTE,
    PeerError,
    PeerMessage,
    PeerRejectedError,
    PeerUnavailableError,
    check_status_code,
)
from storescp.errors import StoreError
from storescp.pdu import MAX_MESSAGE_BYTES
from storescp.settings import TlsSettings
from storescp.spool import PartialFile
from storescp.storage import InstanceStore, Sender

DICOM_JSON = "application/dicom+json"
DICOM_MULTIPART = 'multipart/related; type="application/dicom"'
WADO_SENDER_NAME = "WADO-RS"
AZURE_ALREADY_STORED, AZURE_BEING_CREATED = 0xB00E, 0xB00F
ALREADY_STORED_REASONS = (DUPLICATE_INSTANCE, DUPLICATE_REJECTION_NOTE, AZURE_ALREADY_STORED)
CHUNK_SIZE = 1 << 20
MAX_PAGE_COUNT = 1000
UNESCAPED_CHARACTERS = "/*?:@"  # RFC 3986 allows these in a query
QUERY_PATHS: dict[QueryLevel, str] = {
    "STUDY": "studies",
    "SERIES": "studies/{StudyInstanceUID}/series",
    "IMAGE": "studies/{StudyInstanceUID}/series/{SeriesInstanceUID}/instances",
}


class DicomWebClient:
    """Implements PacsClient."""

    def __init__(self, connection: PeerConnection) -> None:
        self._connection = connection

    def check_connection(self) -> None:
        self._fetch_page("studies?StudyInstanceUID=2.25.0")

    @contextmanager
    def open_store_session(self, files: Sequence[OutgoingFile]) -> Iterator[StoreFunction]:
        yield self._store_file

    def _store_file(self, file: OutgoingFile) -> PeerMessage:
        boundary = uuid4().hex
        prefix = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode()
        suffix = f"\r\n--{boundary}--\r\n".encode()
        size_bytes = len(prefix) + file.size_bytes + len(suffix)
        headers = {
            "Content-Type": f"{DICOM_MULTIPART}; boundary={boundary}",
            "Content-Length": str(size_bytes),
            "Accept": DICOM_JSON,
        }
        with file.path.open("rb") as stream:
            body = chain([prefix], iter(partial(stream.read, CHUNK_SIZE), b""), [suffix])
            with self._send_request("studies", headers, body, size_bytes) as response:
                content = _read_json(response)
        return _check_store_response(response.status, content, file.sop_instance_uid)

    @contextmanager
    def open_query_session(self) -> Iterator[FindFunction]:
        yield self._find_matches

    def _find_matches(self, level: QueryLevel, keys: Mapping[str, str]) -> list[dict[str, str]]:
        """Run the query. The result can include further matches if a value needs percent-encoding."""
        matches = self._fetch_all_pages(level, keys)
        # Orthanc 1.10 does not decode percent-escapes, and so silently matches nothing.
        wildcard_keys = {
            name: re.sub(r"(%\w\w)+", "*", quote(value, UNESCAPED_CHARACTERS)) for name, value in keys.items()
        }
        return matches if matches or wildcard_keys == keys else self._fetch_all_pages(level, wildcard_keys)

    def _fetch_all_pages(self, level: QueryLevel, keys: Mapping[str, str]) -> list[dict[str, str]]:
        path = QUERY_PATHS[level]
        parameters = [
            (keyword, value) if value else ("includefield", Tag(keyword).json_key)
            for keyword, value in keys.items()
            if f"{{{keyword}}}" not in path
        ]
        url = f"{path.format_map(keys)}?{urlencode(parameters, safe=UNESCAPED_CHARACTERS, quote_via=quote)}"
        matches: list[dict[str, str]] = []
        for _ in range(MAX_PAGE_COUNT):
            page = [
                {keyword: "".join(map(str, _get_values(match, keyword))) for keyword in keys}
                for match in self._fetch_page(f"{url}&offset={len(matches)}")
            ]
            if not page or page[0] in matches:  # some servers ignore the offset
                break
            matches += page
        return matches

    def _fetch_page(self, url: str) -> list[dict]:
        with self._send_request(url, {"Accept": DICOM_JSON}) as response:
            if response.status == HTTPStatus.NO_CONTENT:
                return []
            matches = _read_json(response)
        if response.status != HTTPStatus.OK or not isinstance(matches, list):
            message = f"The QIDO-RS response (HTTP {response.status}) is not DICOM JSON. Check the URL."
            raise PeerRejectedError(message, code="invalid-response")
        return matches

    def retrieve_series(self, study_uid: str, series_uid: str, instance_store: InstanceStore) -> None:
        sender = Sender(WADO_SENDER_NAME, self._connection.destination.address)
        open_files: list[PartialFile] = []

        def write_part(data: bytes, start: int, end: int) -> None:
            open_files[-1].write(memoryview(data)[start:end])
            if open_files[-1].exceeds_abort_limit:
                raise PeerRejectedError("A retrieved instance is far over max_instance_gb.", code="too-large")

        def store_part() -> None:
            with suppress(
                StoreError
            ):  # it is logged and audited, and the caller detects the missing instance
                instance_store.store_file(open_files.pop(), sender)

        path = f"studies/{study_uid}/series/{series_uid}"
        headers = {"Accept": f"{DICOM_MULTIPART}; transfer-syntax=*"}
        with self._send_request(path, headers, size_bytes=ASSUMED_SERIES_BYTES) as response:
            boundary = response.headers.get_boundary()
            if response.status not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT) or not boundary:
                message = (
                    f"The WADO-RS response (HTTP {response.status}) has no DICOM. Check the server's log."
                )
                raise PeerRejectedError(message, code="invalid-response")
            parser = MultipartParser(
                boundary,
                {
                    "on_part_begin": lambda: open_files.append(instance_store.create_partial_file()),
                    "on_part_data": write_part,
                    "on_part_end": store_part,
                },
            )
            try:
                while chunk := response.read1(CHUNK_SIZE):
                    parser.write(chunk)
            except MultipartParseError as error:
                message = "The WADO-RS response is not a valid multipart message. Check the server's log."
                raise PeerError(message, code="invalid-response") from error
            finally:
                for partial_file in open_files:
                    partial_file.discard_file()

    @contextmanager
    def _send_request(
        self, path: str, headers: dict[str, str], body: Iterable[bytes] | None = None, size_bytes: float = 0
    ) -> Iterator[HTTPResponse]:
        """GET `path`, or POST `body` to it. Raises PeerError for a status that concerns the whole server."""
        destination = self._connection.destination
        url = urlsplit(destination.address)
        tls = (destination.tls or TlsSettings()) if url.scheme == "https" else None
        assert url.hostname
        with self._connection.open_socket(url.hostname, url.port or (443 if tls else 80), tls) as peer_socket:
            client = HTTPConnection(url.hostname)
            client.sock, client.auto_open = peer_socket, 0
            headers = {"Host": url.netloc, **headers, **_build_authorization(destination)}
            with self._connection.enforce_deadline(size_bytes):
                try:
                    with suppress(BrokenPipeError, ConnectionResetError):  # an early response gives the cause
                        client.request(
                            "POST" if body else "GET", f"{url.path.rstrip('/')}/{path}", body, headers
                        )
                    peer_socket.settimeout(None)  # a PACS sends nothing while it works; the deadline applies
                    with client.getresponse() as response:
                        _check_http_status(response.status)
                        yield response
                except HTTPException as error:
                    message = "The response is truncated or is not HTTP. Check the URL."
                    raise PeerError(message, code="invalid-response") from error


def _build_authorization(destination: Destination) -> dict[str, str]:
    if destination.token:
        return {"Authorization": f"Bearer {destination.token.get_secret_value()}"}
    if destination.password:
        credentials = f"{destination.username}:{destination.password.get_secret_value()}"
        return {"Authorization": f"Basic {base64.b64encode(credentials.encode()).decode()}"}
    return {}


def _check_http_status(status: int) -> None:
    code, prefix = f"http-{status}", f"The destination answered with HTTP {status}."
    if 300 <= status < 400:
        raise PeerUnavailableError(f"{prefix} Redirects are not followed: set the final URL.", code=code)
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        raise PeerUnavailableError(f"{prefix} Check the username and password, or the token.", code=code)
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
        raise PeerUnavailableError(f"{prefix} Check that the URL is its DICOMweb root.", code=code)
    if status >= 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS):
        raise PeerError(f"{prefix} Check its log.", code=code)


def _check_store_response(status: int, content: object, sop_instance_uid: str) -> PeerMessage:
    """Raise PeerError unless the STOW-RS response says that `sop_instance_uid` is stored."""
    if failed_items := _get_values(content, "FailedSOPSequence"):
        return _check_failure_reason(next(iter(_get_values(failed_items[0], "FailureReason")), None))
    if status not in (HTTPStatus.OK, HTTPStatus.ACCEPTED):
        message = f"The destination rejected the instance with HTTP {status}. Check its log."
        raise PeerRejectedError(message, code=f"http-{status}")
    # The sign-in page of a proxy also answers with 200.
    stored_items = _get_values(content, "ReferencedSOPSequence")
    if not any(sop_instance_uid in _get_values(item, "ReferencedSOPInstanceUID") for item in stored_items):
        message = "The response does not list the instance as stored. Check the URL and the server's log."
        raise PeerRejectedError(message, code="invalid-response")
    return PeerMessage()


def _check_failure_reason(reason: object) -> PeerMessage:
    """Raise PeerError unless `reason` means that the instance is already stored."""
    if not isinstance(reason, int) or not 0 < reason <= 0xFFFF:
        raise PeerRejectedError("The destination lists the instance as failed. Check its log.", code="failed")
    code = f"0x{reason:04X}"
    if reason in ALREADY_STORED_REASONS:
        return PeerMessage(f"The destination already has the instance (status {code}).")
    if reason == AZURE_BEING_CREATED:  # by another request, which may yet fail
        raise PeerError(f"The destination is still creating the instance (status {code}).", code=code)
    check_status_code(reason)
    # A C-STORE warning means stored, but not so in the Failed SOP Sequence.
    message = f"The destination lists the instance as failed, with status {code}. Check its log."
    raise PeerRejectedError(message, code=code)


def _get_values(attributes: object, keyword: str) -> list:
    """Return the values of `keyword` in a DICOM JSON object, or [] if `attributes` has another shape."""
    attribute = attributes.get(Tag(keyword).json_key) if isinstance(attributes, dict) else None
    values = attribute.get("Value") if isinstance(attribute, dict) else None
    return values if isinstance(values, list) else []


def _read_json(response: HTTPResponse) -> object:
    try:
        return json.loads(response.read(MAX_MESSAGE_BYTES))
    except (ValueError, RecursionError):
        return None
