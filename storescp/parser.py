"""Iterates over the elements of a DICOM file in constant memory.

pydicom is not used because it builds every per-frame item of a slide, and accepts truncated values.
"""

import os
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from pydicom.datadict import DicomDictionary
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32

from storescp.errors import MalformedDatasetError

PIXEL_DATA_TAG = 0x7FE00010
ITEM_TAG = 0xFFFEE000
DELIMITER_TAGS = (0xFFFEE00D, 0xFFFEE0DD)
UNDEFINED_LENGTH = 0xFFFFFFFF
MAX_DEPTH = 200

_LONG_VRS = frozenset(vr.encode() for vr in EXPLICIT_VR_LENGTH_32)
_SEQUENCE_TAGS = frozenset(tag for tag, entry in DicomDictionary.items() if entry[0] == "SQ")


class Element(NamedTuple):
    tag: int
    offset: int
    length: int
    parent_tags: tuple[int, ...]  # the enclosing elements of undefined length, outermost first


def iter_elements(file: BinaryIO, is_implicit_vr: bool, *, enter_sequences: bool) -> Iterator[Element]:
    """Yield the elements from the position of `file` to its end, or raise MalformedDatasetError.

    A sequence of defined length is yielded as one element unless `enter_sequences` is set.
    """
    start = position = file.tell()
    descriptor = file.fileno()
    file_size = os.fstat(descriptor).st_size
    parent_tags: tuple[int, ...] = ()
    parent_encodings: list[bool] = []
    while position < file_size:
        header = os.pread(descriptor, 12, position).ljust(12, b"\xff")
        group, element_number, length = struct.unpack_from("<HHL", header)
        tag, vr = group << 16 | element_number, header[4:6]
        if (tag == 0 and position > start) or len(parent_tags) > MAX_DEPTH:
            raise MalformedDatasetError(f"The data set is not valid DICOM from byte {position - start}")
        position += 8
        if is_implicit_vr or group == 0xFFFE:
            vr = b""
        elif vr in _LONG_VRS:
            (length,) = struct.unpack_from("<L", header, 8)
            position += 4
        elif vr.isupper():
            length >>= 16

        if tag in DELIMITER_TAGS:
            if parent_tags:
                parent_tags, is_implicit_vr = parent_tags[:-1], parent_encodings.pop()
        elif length == UNDEFINED_LENGTH:
            parent_tags += (tag,)
            parent_encodings.append(is_implicit_vr)
            is_implicit_vr = is_implicit_vr or vr == b"UN"
        elif position + length > file_size:
            position += length
        elif not (enter_sequences and _contains_elements(tag, parent_tags)):
            yield Element(tag, position, length, parent_tags)
            position += length
    if parent_tags or position > file_size:
        raise MalformedDatasetError("The data set is truncated inside an element")


def _contains_elements(tag: int, parent_tags: tuple[int, ...]) -> bool:
    return parent_tags[-1:] != (PIXEL_DATA_TAG,) if tag == ITEM_TAG else tag in _SEQUENCE_TAGS
