"""Decoding of stored frames to RGB, with correct colors even if PhotometricInterpretation is wrong."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels import as_pixel_options, get_decoder

from lymph_dicom.geometry.types import Rgb
from lymph_dicom.slides import codecs
from lymph_dicom.slides.color_space import (
    ColorSpaceHint,
    detect_jpeg_2000_color_space,
    detect_jpeg_color_space,
    score_ycbcr_evidence,
)
from lymph_dicom.slides.dicom.frames import FrameReader
from lymph_dicom.slides.errors import (
    RESEND_HINT,
    AmbiguousSlideError,
    CorruptSlideError,
    UnsupportedFormatError,
)
from lymph_dicom.slides.focus import sample_indices

_JPEG = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_JPEG_2000 = uid.JPEG2000TransferSyntaxes
_JPEG_XL = tuple(uid.UID(f"1.2.840.10008.1.2.4.{number}") for number in (110, 111, 112))
_NATIVE = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)
_SAMPLE_DECODERS = {
    **dict.fromkeys((uid.JPEGLossless, uid.JPEGLosslessSV1), codecs.decode_jpeg),
    **dict.fromkeys(_JPEG_2000, codecs.decode_jpeg_2000),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, codecs.decode_jpeg_ls),
    **dict.fromkeys(_JPEG_XL, codecs.decode_jpeg_xl),
}
DECODABLE_TRANSFER_SYNTAXES = (*_JPEG, *_SAMPLE_DECODERS, uid.RLELossless, *_NATIVE)

_COLOR_PHOTOMETRICS = ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT", "XYB")
_COLOR_SAMPLE_SIZE = 5
_MIN_EVIDENCE = 0.3


class TileDecoder:
    """Decodes the frames of one instance."""

    def __init__(self, frames: FrameReader) -> None:
        self._frames, self._syntax, self._file_name = frames, frames.syntax, frames.path.name
        header = frames.header
        self._width, self._height = header.Columns, header.Rows
        self._photometric = str(header.get("PhotometricInterpretation"))
        # A JPEG XL decoder returns RGB, although converters label such frames YBR_FULL.
        self._header_is_ycbcr = (
            self._photometric in ("YBR_FULL", "YBR_FULL_422") and self._syntax not in _JPEG_XL
        )
        self._evidence_by_marker: dict[bool | None, list[float]] = {}
        if header.get("SamplesPerPixel") == 1:
            raise UnsupportedFormatError(
                f"{self._file_name} is a grayscale image ({self._photometric}). Specify a color scan."
            )
        if self._photometric not in _COLOR_PHOTOMETRICS or header.get("BitsAllocated") != 8:
            raise UnsupportedFormatError(
                f"{self._file_name} has {header.get('BitsAllocated')}-bit {self._photometric} pixels, which "
                "are not supported. Export it with 8-bit RGB or YBR pixels."
            )
        if self._syntax not in DECODABLE_TRANSFER_SYNTAXES:
            raise UnsupportedFormatError(
                f"{self._file_name} is stored as {self._syntax.name}, which is not supported. "
                "Export it as JPEG baseline, JPEG 2000, JPEG-LS, JPEG XL or uncompressed."
            )

    def decode_tile(self, index: int) -> Rgb:
        """Decode the frame with the zero-based `index`. An edge tile may be cropped."""
        frame = self._frames.read(index)
        try:
            return self._decode_frame(frame, self._is_ycbcr(frame))
        except codecs.DECODE_ERRORS as error:
            raise CorruptSlideError(
                f"{self._file_name} is damaged: frame {index + 1} cannot be decoded ({error}). {RESEND_HINT}"
            ) from error

    def _is_ycbcr(self, frame: bytes) -> bool:
        """Decide for each frame: converters mislabel copied tiles, and mix in tiles that they encode."""
        is_certain, marker = self._detect_color_space(frame)
        if is_certain or marker == self._header_is_ycbcr:
            return bool(marker)
        if marker not in self._evidence_by_marker:
            self._evidence_by_marker[marker] = list(self._sample_evidence(marker))
        evidence = np.mean(self._evidence_by_marker[marker] or self._score_frame(frame))
        if abs(evidence) > _MIN_EVIDENCE:
            return bool(evidence > 0)
        if marker is None:
            return self._header_is_ycbcr
        raise AmbiguousSlideError(
            f"The color space of {self._file_name} is uncertain: its frames contradict the header's "
            f"{self._photometric}. Export it again with the correct PhotometricInterpretation."
        )

    def _detect_color_space(self, frame: bytes) -> ColorSpaceHint:
        if self._syntax in _JPEG:
            return detect_jpeg_color_space(frame)
        if self._syntax in _JPEG_2000:
            return detect_jpeg_2000_color_space(frame)
        return ColorSpaceHint(True, self._header_is_ycbcr)

    def _sample_evidence(self, marker: bool | None) -> Iterator[float]:
        """Score a fixed sample of the frames with `marker`, so that the colors do not depend on the ROI."""
        for index in sample_indices(self._frames.count, _COLOR_SAMPLE_SIZE):
            # A corrupt frame is an error only if a region needs it.
            with suppress(CorruptSlideError, *codecs.DECODE_ERRORS):
                if self._detect_color_space(frame := self._frames.read(index)) == (False, marker):
                    yield self._score_frame(frame)

    def _score_frame(self, frame: bytes) -> float:
        return score_ycbcr_evidence(self._decode_frame(frame, is_ycbcr=False))

    def _decode_frame(self, frame: bytes, is_ycbcr: bool) -> Rgb:
        max_size = self._width, self._height
        if self._syntax in _JPEG:
            return codecs.decode_jpeg(frame, max_size, is_ycbcr)
        decode = _SAMPLE_DECODERS.get(self._syntax)
        samples = decode(frame, max_size) if decode else self._decode_with_pydicom(frame)
        return codecs.convert_ycbcr_to_rgb(samples) if is_ycbcr else samples

    def _decode_with_pydicom(self, frame: bytes) -> Rgb:
        options: Any = as_pixel_options(self._frames.header, number_of_frames=1, pixel_keyword="PixelData")
        options.setdefault("planar_configuration", 0)
        pixel_data = frame if self._syntax in _NATIVE else encapsulate([frame])
        return get_decoder(self._syntax).as_array(pixel_data, raw=True, **options)[0]
