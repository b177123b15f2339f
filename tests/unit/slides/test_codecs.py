"""A malformed stream is decoded if, and only if, no pixel is lost."""

import imagecodecs
import numpy as np
import pytest
from pydicom import uid

from lymph_dicom.demo.slide_writer import encode_tile
from lymph_dicom.slides import codecs
from tests.support.slides import JPEG, make_tissue

SIZE = 64, 64
FORMATS = {
    "JPEG": (lambda tile: encode_tile(tile, JPEG), codecs.decode_jpeg),
    "JPEG lossless": (
        lambda tile: imagecodecs.jpeg8_encode(tile, lossless=True, outcolorspace="RGB"),
        codecs.decode_jpeg,
    ),
    "JPEG 2000": (lambda tile: encode_tile(tile, uid.JPEG2000Lossless), codecs.decode_jpeg_2000),
    "JPEG-LS": (lambda tile: encode_tile(tile, uid.JPEGLSLossless), codecs.decode_jpeg_ls),
    "JPEG XL": (lambda tile: imagecodecs.jpegxl_encode(tile, lossless=True, effort=1), codecs.decode_jpeg_xl),
}


def encode_sample(format_name):
    return bytes(FORMATS[format_name][0](np.ascontiguousarray(make_tissue()[:64, :64])))


@pytest.mark.parametrize(
    "modify",
    [
        lambda stream: stream[:-2] + bytes(40) + stream[-2:],
        lambda stream: stream.replace(b"\xff\xdb", b"\x01\x02\x03\xff\xdb", 1),
        lambda stream: stream.replace(b"JFIF\0\x01", b"JFIF\0\x07"),
        lambda stream: stream.replace(b"\x03\x11\0\x3f\0", b"\x03\x11\0\0\0"),
    ],
    ids=["padding before the end", "stray header bytes", "unknown JFIF version", "zero scan parameters"],
)
def test_decode_jpeg_harmless_deviation_returns_same_pixels(modify):
    stream = encode_sample("JPEG")
    assert modify(stream) != stream
    assert np.array_equal(codecs.decode_jpeg(modify(stream), SIZE), codecs.decode_jpeg(stream, SIZE))


@pytest.mark.parametrize(
    "ending", [b"", b"\0", b"\xff\xd9" + b"trailing bytes" * 9], ids=["none", "padded", "trailer"]
)
@pytest.mark.parametrize("format_name", ["JPEG", "JPEG lossless", "JPEG 2000", "JPEG-LS"])
def test_decode_missing_or_early_end_marker_returns_same_pixels(format_name, ending):
    stream, decode = encode_sample(format_name), FORMATS[format_name][1]
    assert np.array_equal(decode(stream.rstrip(b"\0")[:-2] + ending, SIZE), decode(stream, SIZE))


@pytest.mark.parametrize(
    ("format_name", "ending"),
    [
        (name, ending)
        for name in FORMATS
        for ending in ("none", "end marker", "zeros")
        if (name, ending) != ("JPEG XL", "zeros")  # zeros are valid data, and the format has no end marker
    ],
)
def test_decode_truncated_stream_raises(format_name, ending):
    ending = {"none": b"", "end marker": b"\xff\xd9", "zeros": bytes(20_000)}[ending]
    stream = encode_sample(format_name)
    with pytest.raises(codecs.DECODE_ERRORS):
        FORMATS[format_name][1](stream[: len(stream) * 3 // 4] + ending, SIZE)


@pytest.mark.parametrize("format_name", FORMATS)
def test_decode_oversized_stream_raises(format_name):
    with pytest.raises(codecs.DECODE_ERRORS):
        FORMATS[format_name][1](encode_sample(format_name), (32, 64))
