"""Random access to the stored frames of a DICOM file."""

import os
import struct
from array import array
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from pydicom.encaps import generate_fragments
from pydicom.uid import UID, DeflatedExplicitVRLittleEndian, ExplicitVRBigEndian

from lymph_dicom.slides.dicom.header import (
    PIXEL_DATA,
    UNDEFINED_LENGTH,
    read_header,
    read_value_length,
    translate_read_errors,
)
from lymph_dicom.slides.errors import UnsupportedFormatError
from lymph_dicom.slides.validation import MAX_FRAME_BYTES, MAX_FRAMES, RETILE_HINT, validate_limit

_TRUNCATED = "the pixel data is truncated"
_ITEM_TAG, _DELIMITER_TAG = 0xE000FFFE, 0xE0DDFFFE
_ITEM_HEADER = struct.Struct("<II")  # tag, length
# JPEG and JPEG-LS; JPEG 2000; JPEG XL; the box containers of the last two.
_CODESTREAM_SIGNATURES = (b"\xff\xd8\xff", b"\xff\x4f\xff", b"\xff\x0a", b"\0\0\0\x0c")


class FrameReader:
    """Reads frames by index, from any thread. The first `read` builds the frame index, so reuse the object.

    The file is opened for each read, because one slide can have a thousand files.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offsets: NDArray[np.int64] | None = None  # the start of each frame, and the end of the last
        with translate_read_errors(path), path.open("rb") as file:
            self.header = read_header(file, path.name)
            self.syntax = UID(self.header.file_meta.TransferSyntaxUID)
            if self.syntax in (DeflatedExplicitVRLittleEndian, ExplicitVRBigEndian):
                raise UnsupportedFormatError(
                    f"{path.name} is stored as {self.syntax.name}, which is not supported. Export it as JPEG."
                )
            length = read_value_length(file, PIXEL_DATA, bool(self.header.original_encoding[0]))
            if length is None:
                raise EOFError("the file ends before its pixel data")
            self._start, self._length, self._file_size = file.tell(), length, os.fstat(file.fileno()).st_size
            self.count = int(self.header.get("NumberOfFrames") or 1)
            validate_limit(path.name, "frames", self.count, MAX_FRAMES, RETILE_HINT)
            # The offsets apply only to this file, so they would be wrong in any copy of the header.
            self._extended_table = self.header.get("ExtendedOffsetTable")
            for keyword in ("ExtendedOffsetTable", "ExtendedOffsetTableLengths"):
                self.header.pop(keyword, None)

    def read(self, index: int) -> bytes:
        """Return the stored bytes of the frame with the zero-based `index`."""
        if not 0 <= index < self.count:
            raise IndexError(f"{self.path.name} has no frame {index + 1}")
        is_encapsulated = self._length == UNDEFINED_LENGTH
        with translate_read_errors(self.path), self.path.open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size != self._file_size:
                raise ValueError("the file changed while it was being read")
            if self._offsets is None:
                self._offsets = (
                    self._index_fragments(file) if is_encapsulated else self._index_native_frames()
                )
            if index + 1 >= len(self._offsets):
                raise EOFError(_TRUNCATED)
            start, end = self._offsets[index : index + 2].tolist()
            validate_limit(self.path.name, "bytes in a frame", end - start, MAX_FRAME_BYTES, RETILE_HINT)
            data = _read_exactly(file, start, end - start)
            return b"".join(generate_fragments(data)) if is_encapsulated else data

    def _index_native_frames(self) -> NDArray[np.int64]:
        header = self.header
        sample_count = 2 if header.PhotometricInterpretation == "YBR_FULL_422" else header.SamplesPerPixel
        frame_size = header.Rows * header.Columns * sample_count * header.BitsAllocated // 8
        if not 0 <= self._length - frame_size * self.count <= 1:
            raise ValueError(f"the pixel data has {self._length:,} bytes, not {frame_size * self.count:,}")
        return self._start + np.arange(self.count + 1, dtype=np.int64) * frame_size

    def _index_fragments(self, file: BinaryIO) -> NDArray[np.int64]:
        """Return the offsets of the frames that can be located. A truncated file has fewer than `count`."""
        _, table_size = _ITEM_HEADER.unpack(_read_exactly(file, self._start, 8))
        first_offset = self._start + 8 + table_size
        table = np.frombuffer(self._extended_table or b"", "<i8")
        if table_size == 4 * self.count:
            table = np.frombuffer(_read_exactly(file, self._start + 8, table_size), "<u4").astype(np.int64)
        # A basic offset table overflows at 4 GB, and some writers fill it incorrectly.
        if len(table) == self.count and table[0] == 0 and (np.diff(table) > 0).all():
            last_offsets, _ = _scan_fragments(file, first_offset + int(table[-1]))
            if len(last_offsets) > 1:
                return np.append(first_offset + table, last_offsets[-1])
        offsets, is_terminated = _scan_fragments(file, first_offset)
        if len(offsets) > self.count + 1 or not is_terminated:
            # Several fragments may form one frame. Only the first of them starts with a signature.
            starts = [start for start in offsets[:-1] if _has_signature(file, start)]
            # If fragments are also missing, a corrupt frame cannot be told from a continuation.
            if len(starts) not in (0, len(offsets) - 1, self.count) and not is_terminated:
                raise EOFError(_TRUNCATED)
            offsets = array("q", [*starts, offsets[-1]]) if starts else offsets
        if len(offsets) > self.count + 1 or (is_terminated and len(offsets) <= self.count):
            raise ValueError(
                f"the file contains {len(offsets) - 1:,} frames, but NumberOfFrames is {self.count:,}"
            )
        return np.array(offsets, np.int64)


def _has_signature(file: BinaryIO, fragment_offset: int) -> bool:
    """Return whether the fragment starts a frame: it is empty, or starts like a codestream."""
    file.seek(fragment_offset + 4)
    data = file.read(8)
    return data.startswith(bytes(4)) or data.startswith(_CODESTREAM_SIGNATURES, 4)


def _read_exactly(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    data = file.read(size)
    if len(data) < size:
        raise EOFError(_TRUNCATED)
    return data


def _scan_fragments(file: BinaryIO, offset: int) -> tuple["array[int]", bool]:
    """Return the fragment boundaries from `offset` on, and whether they end in a sequence delimiter."""
    offsets = array("q")
    seek, read, unpack = file.seek, file.read, _ITEM_HEADER.unpack  # the loop runs once per frame
    for _ in range(2 * MAX_FRAMES):
        offsets.append(offset)
        seek(offset)
        if len(item_header := read(8)) < 8:
            return offsets, False
        tag, length = unpack(item_header)
        if tag != _ITEM_TAG:
            break
        offset += 8 + length
    return offsets, tag == _DELIMITER_TAG
