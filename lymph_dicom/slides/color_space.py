"""Detection of whether a compressed frame contains RGB or YCbCr, from its markers and its samples."""

from typing import NamedTuple

import cv2
import numpy as np

from lymph_dicom.geometry.types import Rgb
from lymph_dicom.slides.codecs import JPEG_FRAME_MARKERS, iter_jpeg_segments

_JFIF, _ADOBE = 0xE0, 0xEE
# Dark, dense H&E scores as low as -0.5 when stored as YCbCr, and no higher than -0.65 as RGB.
_DECISION_BOUNDARY = -0.55


class ColorSpaceHint(NamedTuple):
    is_certain: bool  # the structure of the codestream allows no other color space
    is_ycbcr: bool | None  # None if the codestream has no marker for it


def score_ycbcr_evidence(samples: Rgb) -> float:
    """Return a score above 0 if `samples` look like YCbCr, and below 0 for RGB. About ±1 is unambiguous.

    In brightfield the background is neutral, and tissue varies far more in brightness than in hue. The
    wrong interpretation therefore shows both more chroma and more chroma variance.
    """

    def measure_chroma(chroma: np.ndarray) -> float:
        signed = chroma.reshape(-1, 2) - 128.0
        return float((np.sqrt((signed**2).mean()) + 1) * (np.sqrt(signed.var(axis=0).mean()) + 1))

    samples = np.ascontiguousarray(samples[::2, ::2])
    converted = np.asarray(cv2.cvtColor(samples, cv2.COLOR_RGB2YCrCb))
    ratio = measure_chroma(converted[..., 1:]) / measure_chroma(samples[..., 1:])
    return float(np.log(ratio)) - _DECISION_BOUNDARY


def detect_jpeg_color_space(frame: bytes) -> ColorSpaceHint:
    """Return what the segments of the JPEG `frame` indicate."""
    segments = {marker: frame[start + 4 : end] for marker, start, end in iter_jpeg_segments(frame)}
    components = b"".join(segments.get(marker, b"")[6:] for marker in JPEG_FRAME_MARKERS)
    if len(set(components[1::3])) > 1:
        return ColorSpaceHint(True, True)  # only chroma is ever subsampled
    if _ADOBE in segments:
        return ColorSpaceHint(False, segments[_ADOBE][-1] != 0)
    if components[0::3] == b"RGB":
        return ColorSpaceHint(False, False)
    return ColorSpaceHint(False, True if _JFIF in segments else None)


def detect_jpeg_2000_color_space(frame: bytes) -> ColorSpaceHint:
    """Describe `frame` as Pillow decodes it: with any component transform or subsampled YCbCr converted."""
    siz_offset = frame.index(b"\xff\x4f\xff\x51") + 2
    components = frame[siz_offset + 40 : siz_offset + 49]
    has_component_transform = frame[frame.index(b"\xff\x52\x00", siz_offset + 49) + 8]
    if has_component_transform or max(components[1::3] + components[2::3]) > 1:
        return ColorSpaceHint(True, False)
    return ColorSpaceHint(False, None)
