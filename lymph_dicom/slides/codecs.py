"""Decoders for compressed tiles. They accept a malformed stream only if no pixel is lost.

Each raises one of DECODE_ERRORS for a corrupt stream, or one that is larger than `max_size` (width, height).
"""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from typing import Any

import cv2
import numpy as np
import simplejpeg

from lymph_dicom.geometry.types import Rgb

DECODE_ERRORS = (OSError, ValueError, RuntimeError, SyntaxError, LookupError, struct.error)
JPEG_FRAME_MARKERS = (0xC0, 0xC1, 0xC2, 0xC3)
JPEG_START, END_MARKER = b"\xff\xd8", b"\xff\xd9"

_SEQUENTIAL_FRAME_MARKERS = {0xC0, 0xC1}
_FIRST_METADATA_MARKER, _START_OF_SCAN = 0xE0, 0xDA
_SEGMENT_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")

Size = tuple[int, int]


def iter_jpeg_segments(stream: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the marker, start and end of each segment up to the first scan header, skipping stray bytes."""
    if not stream.startswith(JPEG_START):
        raise ValueError("it is not a JPEG stream" if stream else "it is empty")
    marker, end = 0, 2
    while marker != _START_OF_SCAN:
        if not (match := _SEGMENT_MARKER.search(stream, end)):
            raise ValueError("it has no scan")
        marker, start = match[0][1], match.start()
        end = start + 2 + int.from_bytes(stream[start + 2 : start + 4])
        yield marker, start, end


def build_adobe_segment(is_ycbcr: bool) -> bytes:
    """Return the JPEG segment that declares YCbCr or RGB to a decoder."""
    return b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0" + bytes([is_ycbcr])


def decode_jpeg(stream: bytes, max_size: Size, is_ycbcr: bool = False) -> Rgb:
    """Decode `stream`, converting it from YCbCr only if `is_ycbcr`, whatever its markers say.

    libjpeg only warns about lost pixels, and fills them with gray, so every warning must be an error.
    The harmless causes of warnings are therefore removed first: metadata, stray bytes between segments,
    wrong scan parameters, padding and a missing end marker.
    """
    segments = list(iter_jpeg_segments(stream))
    parts = [stream[start:end] for marker, start, end in segments if marker < _FIRST_METADATA_MARKER]
    header = b"".join([JPEG_START, build_adobe_segment(is_ycbcr), *parts])
    if any(marker in _SEQUENTIAL_FRAME_MARKERS for marker, _, _ in segments):
        header = header[:-3] + b"\0\x3f\0"
    frame_start = next((start for marker, start, _ in segments if marker in JPEG_FRAME_MARKERS), len(stream))
    height, width = struct.unpack_from(">HH", stream, frame_start + 5)
    _validate_size(width, height, max_size)
    scan = stream[segments[-1][2] :]
    if END_MARKER in scan:
        with suppress(ValueError):
            return simplejpeg.decode_jpeg(header + scan, strict=True)
    # A run of zeros is padding or lost data. At most its first two bytes belong to an intact scan.
    scan = _remove_end_marker(scan)
    return simplejpeg.decode_jpeg(header + scan[: len(scan.rstrip(b"\0")) + 2] + END_MARKER, strict=True)


def decode_jpeg_2000(stream: bytes, max_size: Size) -> Rgb:
    """Decode `stream`. A component transform is inverted, and subsampled YCbCr is converted to RGB."""
    from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile

    image = Jpeg2KImageFile(BytesIO(_terminate_stream(stream)))
    _validate_size(*image.size, max_size)
    if image.mode != "RGB":
        raise ValueError(f"it has {image.mode} pixels")
    return np.asarray(image)


def decode_jpeg_ls(stream: bytes, max_size: Size) -> Rgb:
    import jpeg_ls

    height, width = struct.unpack_from(">HH", stream, stream.index(b"\xff\xf7\0\x11\x08") + 5)
    _validate_size(width, height, max_size)
    return jpeg_ls.jlsread(BytesIO(_terminate_stream(stream)))


def decode_jpeg_xl(stream: bytes, max_size: Size) -> Rgb:
    import imagecodecs

    # A fixed buffer makes an oversized stream fail before it is decoded.
    buffer: Any = bytearray(3 * max_size[0] * max_size[1])
    pixels = imagecodecs.jpegxl_decode(stream, out=buffer)
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
        raise ValueError(f"it has {pixels.dtype} samples of shape {pixels.shape}")
    _validate_size(pixels.shape[1], pixels.shape[0], max_size)
    return np.asarray(pixels, np.uint8)


def convert_ycbcr_to_rgb(samples: Rgb) -> Rgb:
    return np.asarray(cv2.cvtColor(samples[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB))


def _remove_end_marker(stream: bytes) -> bytes:
    return stream[: stream.rindex(END_MARKER)] if END_MARKER in stream else stream


def _terminate_stream(stream: bytes) -> bytes:
    """Return `stream` with an end marker as its last bytes. Decoders then detect missing data."""
    has_end_marker = stream.rfind(END_MARKER) > len(stream) // 2  # an earlier match is header data
    return (_remove_end_marker(stream) if has_end_marker else stream.rstrip(b"\0")) + END_MARKER


def _validate_size(width: int, height: int, max_size: Size) -> None:
    if width > max_size[0] or height > max_size[1]:
        raise ValueError(f"it has {width} × {height} pixels, not {max_size[0]} × {max_size[1]}")
