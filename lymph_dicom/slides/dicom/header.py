"""Reading of a DICOM header without parsing its per-frame groups, which can take longer than an analysis."""

import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pydicom import Dataset
from pydicom.dataelem import RawDataElement
from pydicom.errors import BytesLengthException, InvalidDicomError
from pydicom.filereader import read_dataset, read_partial, read_sequence_item
from pydicom.tag import Tag

from lymph_dicom.errors import SlideError
from lymph_dicom.slides.errors import RESEND_HINT, CorruptSlideError
from lymph_dicom.slides.validation import MAX_HEADER_BYTES, validate_limit

PER_FRAME_GROUPS = Tag("PerFrameFunctionalGroupsSequence")
PIXEL_DATA = Tag("PixelData")
UNDEFINED_LENGTH = 0xFFFFFFFF

# A sequence delimiter followed by a tag that is too high to occur inside the per-frame groups.
_END_OF_GROUPS = re.compile(rb"\xfe\xff\xdd\xe0\0\0\0\0(?=.[\x53-\x7f])", re.DOTALL)
_SEARCH_CHUNK_SIZE = 2**20
_PARSE_ERRORS = (
    InvalidDicomError, BytesLengthException, EOFError, struct.error, zlib.error, ValueError, TypeError,
    LookupError, AttributeError, NotImplementedError, OverflowError, RecursionError,
)  # fmt: skip


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert the exceptions that reading or parsing `path` can raise into SlideError."""
    try:
        yield
    except (OSError, *_PARSE_ERRORS) as error:
        if isinstance(error, OSError) and error.strerror:
            raise SlideError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
        raise CorruptSlideError(f"{path.name} is damaged: {error}. {RESEND_HINT}") from error


def read_header_summary(file: BinaryIO) -> Dataset:
    """Read the header of `file` up to and including the first item of the per-frame groups."""
    header = _read_until_groups(file)
    is_implicit_vr = bool(header.original_encoding[0])
    if read_value_length(file, PER_FRAME_GROUPS, is_implicit_vr):
        first_item = read_sequence_item(file, is_implicit_vr, True, header.original_character_set)
        header.PerFrameFunctionalGroupsSequence = [first_item] if first_item else []
    return header


def read_header(file: BinaryIO, file_name: str) -> Dataset:
    """Read the whole header and leave `file` at the pixel data. Per-frame groups are parsed on access."""
    header = _read_until_groups(file)
    is_implicit_vr = bool(header.original_encoding[0])
    if length := read_value_length(file, PER_FRAME_GROUPS, is_implicit_vr):
        start = file.tell()
        is_delimited = length == UNDEFINED_LENGTH
        if is_delimited:
            length = _measure_delimited_length(file)
        hint = "Export the slide as TILED_FULL."
        validate_limit(file_name, "bytes of frame positions", length, MAX_HEADER_BYTES, hint)
        file.seek(start)
        value = file.read(length)
        header[PER_FRAME_GROUPS] = RawDataElement(
            PER_FRAME_GROUPS, "SQ", length, value, 0, is_implicit_vr, True
        )
        file.seek(8 if is_delimited else 0, 1)
    header.update(read_dataset(file, is_implicit_vr, True, stop_when=lambda tag, *_: tag >= PIXEL_DATA))
    return header


def read_value_length(file: BinaryIO, tag: int, is_implicit_vr: bool) -> int | None:
    """If the next element is `tag`, which has a 32-bit length, advance to its value and return the length."""
    start = file.tell()
    prefix_size = 8 if is_implicit_vr else 12
    prefix = file.read(prefix_size)
    if len(prefix) == prefix_size and Tag(struct.unpack_from("<HH", prefix)) == tag:
        return int.from_bytes(prefix[-4:], "little")
    file.seek(start)
    return None


def _read_until_groups(file: BinaryIO) -> Dataset:
    return read_partial(file, stop_when=lambda tag, *_: tag >= PER_FRAME_GROUPS)


def _measure_delimited_length(file: BinaryIO) -> int:
    """Return the distance to the end of the per-frame groups, or a value above MAX_HEADER_BYTES."""
    start = file.tell()
    for offset in range(0, MAX_HEADER_BYTES + 1, _SEARCH_CHUNK_SIZE):
        file.seek(start + offset)
        if not (chunk := file.read(_SEARCH_CHUNK_SIZE + 16)):
            raise EOFError("the file ends within its header")
        if delimiter := _END_OF_GROUPS.search(chunk):
            return offset + delimiter.start()
    return offset + _SEARCH_CHUNK_SIZE
