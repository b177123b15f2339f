"""Media types, Accept headers, resource URLs and multipart responses."""

from collections.abc import Iterable, Iterator
from email.message import Message
from uuid import uuid4

from fastapi import Request
from pydicom import uid

from db.models import Instance

DICOM_JSON = "application/dicom+json"
OCTET_STREAM = "application/octet-stream"
ANY_SYNTAX = "*"

_FRAME_MEDIA_TYPES = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, "image/jpeg"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "image/jls"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "image/jp2"),
    **dict.fromkeys((uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K), "image/jphc"),
    uid.RLELossless: "image/dicom-rle",
}

Part = tuple[str, Iterable[bytes]]  # content type and content


def build_resource_url(request: Request, instance: Instance, depth: int = 3) -> str:
    """Return the URL of the study (`depth` 1), the series (2) or `instance` itself (3)."""
    segments = (
        f"studies/{instance.study_uid}",
        f"series/{instance.series_uid}",
        f"instances/{instance.sop_instance_uid}",
    )
    base_url = request.base_url
    # Python's dicomweb-client omits the port from Host, and would then send its token to port 80.
    if not (base_url.port or request.state.is_proxied or "Sec-Fetch-Site" in request.headers):
        base_url = base_url.replace(port=request.scope["server"][1])
    return "/".join([f"{base_url}dicomweb", *segments[:depth]])


def get_frame_media_type(transfer_syntax: str) -> str:
    return _FRAME_MEDIA_TYPES.get(uid.UID(transfer_syntax), OCTET_STREAM)


def parse_accept_header(request: Request) -> Iterator[tuple[str, str | None]]:
    """Yield the part type and the transfer syntax, if any, of each media range in Accept."""
    for media_range in (request.headers.get("Accept") or "*/*").split(","):
        header = Message()
        header["Content-Type"] = media_range
        parameters = dict(header.get_params() or ())
        default_type = header.get_content_type().replace("multipart/related", "*/*")
        yield parameters.get("type", default_type), parameters.get("transfer-syntax")


def build_multipart(part_type: str, parts: Iterable[Part]) -> tuple[str, Iterator[bytes]]:
    """Return the content type and the lazily generated body of a multipart/related response."""
    boundary = uuid4().hex

    def generate_body() -> Iterator[bytes]:
        for content_type, chunks in parts:
            yield f"--{boundary}\r\nContent-Type: {content_type}\r\n\r\n".encode()
            yield from chunks
            yield b"\r\n"
        yield f"--{boundary}--".encode()

    return f'multipart/related; type="{part_type}"; boundary={boundary}', generate_body()
