"""WADO-RS. Instances are sent as stored; only the frames of a slide can be decoded."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi import Path as PathParameter
from fastapi.responses import StreamingResponse
from pydicom.uid import ExplicitVRLittleEndian

from db.models import Instance
from db.queries import studies
from lymph_dicom.slides.dicom.frames import FrameReader
from lymph_dicom.web.dependencies import CurrentContext, CurrentUser
from lymph_dicom.web.dicomweb.media_types import (
    ANY_SYNTAX,
    DICOM_JSON,
    OCTET_STREAM,
    build_multipart,
    build_resource_url,
    get_frame_media_type,
    parse_accept_header,
)
from lymph_dicom.web.dicomweb.metadata import read_bulk_value, read_metadata_json

STUDY_PATH = "/studies/{study_uid}"
SERIES_PATH = STUDY_PATH + "/series/{series_uid}"
INSTANCE_PATH = SERIES_PATH + "/instances/{sop_instance_uid}"
FILE_CHUNK_BYTES = 2**20
MAX_FRAMES_PER_REQUEST = 256  # the response is built in memory

router = APIRouter()


@lru_cache(maxsize=64)  # each reader holds its frame offsets
def _open_frame_reader(path: Path, _size_bytes: int) -> FrameReader:
    """The size is in the cache key because a purged file can return from an archive with other offsets."""
    return FrameReader(path)


def _get_requested_instances(request: Request, context: CurrentContext, user: CurrentUser) -> list[Instance]:
    """Return the instances that the URL path names, and audit the access."""
    uids = {name: value for name, value in request.path_params.items() if name.endswith("_uid")}
    with context.database.open_read_session() as session:
        instances = list(studies.list_instances_by_uids(session, **uids))
    if not instances:
        raise HTTPException(404, "No stored instance has these UIDs. It may have been purged.")
    data_directory = context.database.data_directory
    if not all(data_directory.has_file(instance.path, instance.size_bytes) for instance in instances):
        raise HTTPException(404, "A stored file is missing or modified. Run `lymph-dicom doctor --files`.")
    for slide_id in {instance.slide_id for instance in instances if instance.slide_id}:
        context.access_log.record_view(user.name, slide_id, "DICOMweb")
    return instances


RequestedInstances = Annotated[Sequence[Instance], Depends(_get_requested_instances)]


@router.get(INSTANCE_PATH + "/frames/{frame_numbers}")
def retrieve_frames(
    request: Request,
    context: CurrentContext,
    instances: RequestedInstances,
    frame_numbers: Annotated[str, PathParameter(pattern=r"^[0-9]{1,9}(,[0-9]{1,9})*$")],
) -> Response:
    indices = [int(number) - 1 for number in frame_numbers.split(",")]
    if len(indices) > MAX_FRAMES_PER_REQUEST:
        raise HTTPException(400, f"Request at most {MAX_FRAMES_PER_REQUEST} frames, not {len(indices)}.")
    reader = _open_frame_reader(context.data_root / instances[0].path, instances[0].size_bytes)
    if not 0 <= min(indices) <= max(indices) < reader.count:
        raise HTTPException(404, f"This instance has frames 1 to {reader.count}.")
    is_compressed = get_frame_media_type(reader.syntax) != OCTET_STREAM
    stored_syntax = reader.syntax if is_compressed else ExplicitVRLittleEndian
    part_type, syntax = _negotiate_frame_encoding(request, stored_syntax)
    frames = map(reader.read, indices) if syntax == stored_syntax else _decode_frames(reader, indices)
    parts = [(f"{part_type}; transfer-syntax={syntax}", [frame]) for frame in frames]
    content_type, body = build_multipart(part_type, parts)
    return Response(b"".join(body), media_type=content_type)


def _negotiate_frame_encoding(request: Request, stored_syntax: str) -> tuple[str, str]:
    """Return the media type and the transfer syntax of the response."""
    accepted_types, stored_type = list(parse_accept_header(request)), get_frame_media_type(stored_syntax)
    for part_type, syntax in accepted_types:
        if syntax in (None, ANY_SYNTAX, stored_syntax) and fnmatch(stored_type, part_type):
            return stored_type, stored_syntax
        if syntax in (ANY_SYNTAX, stored_syntax) and part_type == OCTET_STREAM:
            return OCTET_STREAM, stored_syntax
    if {(OCTET_STREAM, None), (OCTET_STREAM, ExplicitVRLittleEndian)} & {*accepted_types}:
        return OCTET_STREAM, ExplicitVRLittleEndian
    raise HTTPException(406, f"These frames are {stored_type} in {stored_syntax}. Request transfer-syntax=*.")


def _decode_frames(reader: FrameReader, indices: Sequence[int]) -> Iterator[bytes]:
    """Yield RGB frames. An undersized edge tile is padded with white."""
    # Imported here so that a service that only receives never loads OpenCV.
    from lymph_dicom.slides.dicom.decoder import TileDecoder

    for tile in map(TileDecoder(reader).decode_tile, indices):
        padding = (0, reader.header.Rows - tile.shape[0]), (0, reader.header.Columns - tile.shape[1]), (0, 0)
        yield np.pad(tile, padding, constant_values=255).tobytes()


@router.get(STUDY_PATH + "/metadata")
@router.get(SERIES_PATH + "/metadata")
@router.get(INSTANCE_PATH + "/metadata")
def retrieve_metadata(request: Request, context: CurrentContext, instances: RequestedInstances) -> Response:
    documents = (
        read_metadata_json(context.data_root / instance.path, build_resource_url(request, instance))
        for instance in instances
    )
    return Response(b"[%s]" % b",".join(documents), media_type=DICOM_JSON)


@router.get(INSTANCE_PATH + "/bulkdata/{element_path:path}")
def retrieve_bulk_data(context: CurrentContext, instances: RequestedInstances, element_path: str) -> Response:
    value = read_bulk_value(context.data_root / instances[0].path, element_path.split("/"))
    if value is None:
        raise HTTPException(404, "There is no such binary value. Use a BulkDataURI from the metadata.")
    content_type, body = build_multipart(OCTET_STREAM, [(OCTET_STREAM, [value])])
    return Response(b"".join(body), media_type=content_type)


@router.get(STUDY_PATH)
@router.get(SERIES_PATH)
@router.get(INSTANCE_PATH)
def retrieve_instances(request: Request, context: CurrentContext, instances: RequestedInstances) -> Response:
    accepted_syntaxes = {
        syntax or ANY_SYNTAX
        for part_type, syntax in parse_accept_header(request)
        if fnmatch("application/dicom", part_type)
    }
    stored_syntaxes = {instance.transfer_syntax_uid for instance in instances}
    if ANY_SYNTAX not in accepted_syntaxes and not stored_syntaxes <= accepted_syntaxes:
        raise HTTPException(
            406, "Instances are not transcoded. Request application/dicom, transfer-syntax=*."
        )
    parts = [
        (
            f"application/dicom; transfer-syntax={instance.transfer_syntax_uid}",
            _read_chunks(context.data_root / instance.path),
        )
        for instance in instances
    ]
    content_type, body = build_multipart("application/dicom", parts)
    return StreamingResponse(body, media_type=content_type)


def _read_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, FILE_CHUNK_BYTES), b"")
