"""The assignment of a TIFF file's pages to levels, focal planes and color channels."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from tifffile import PHOTOMETRIC, SAMPLEFORMAT, TIFF, TiffFile

from lymph_dicom.slides.errors import UnsupportedFormatError, build_grayscale_error
from lymph_dicom.slides.formats import EXPORT_HINT
from lymph_dicom.slides.tiff.image import TiffImage
from lymph_dicom.slides.tiff.metadata import find_ome_pixels, get_channel_order

_ASSOCIATED_IMAGE_NAME = re.compile("label|macro|overview|thumbnail|preview", re.IGNORECASE)
_SUPPORTED_PHOTOMETRICS = (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.MINISBLACK)


@dataclass(frozen=True)
class TiffLayout:
    levels: list[list[TiffImage]]  # finest first, each with its focal planes in stored order
    downsamples: list[float]
    declares_planes: bool  # the metadata says that the base level's pages are focal planes
    other_image_count: int  # further tissue images of an OME-TIFF


def read_layout(tiff: TiffFile, size_px: tuple[int, int] | None = None) -> TiffLayout | None:
    """Return the layout of the largest image in `tiff`, or of the one with about `size_px` (width, height).

    Returns None if there is no such image, or if it has a palette, CMYK or another unsupported color model.
    """
    tissue_series = [series for series in tiff.series if not _ASSOCIATED_IMAGE_NAME.search(series.name)]
    candidates = [
        series
        for series in tissue_series or tiff.series
        if size_px is None or np.allclose(_get_size_px(series), size_px, atol=2, rtol=0)
    ]
    # Pages without metadata may be unrelated images, of which a viewer shows the first.
    is_plain = tiff.series[0].kind != "ome" and not any(series.keyframe.is_tiled for series in candidates)
    base = max(
        candidates[:1] if is_plain else candidates,
        key=lambda series: np.prod(_get_size_px(series)),
        default=None,
    )
    if base is None or base.keyframe.photometric not in _SUPPORTED_PHOTOMETRICS:
        return None
    ome_pixels = find_ome_pixels(tiff, _get_size_px(base))
    levels = {1.0: _list_planes(base, ome_pixels)}
    # tifffile does not link the levels of a file that has no metadata if they are 8 or more times apart.
    for level in (
        level for series in ([base] if ome_pixels is not None else tiff.series) for level in series.levels
    ):
        is_level = any(level is other for other in base.levels) or level.keyframe.is_tiled
        if is_level and level.keyframe.samplesperpixel == base.keyframe.samplesperpixel:
            downsample = compute_downsample(_get_size_px(base), _get_size_px(level))
            if downsample and downsample not in levels and level.keyframe.dtype == base.keyframe.dtype:
                levels[downsample] = _list_planes(level, ome_pixels)
    downsamples = sorted(levels)
    other_image_count = len(candidates) - 1 if ome_pixels is not None else 0
    return TiffLayout(
        [levels[factor] for factor in downsamples], downsamples, "Z" in base.axes, other_image_count
    )


def compute_downsample(base_size_px: tuple[int, int], size_px: tuple[int, int]) -> float | None:
    """Return the factor above 1 between two sizes, or None if their aspect ratios differ."""
    ratio = max(base_size_px) / max(size_px)
    # Level sizes are rounded, but scanners downsample by an integer, which is usually a power of two.
    for factor in (2 ** round(np.log2(ratio)), round(ratio), ratio):
        if factor > 1 and np.allclose(np.divide(base_size_px, factor), size_px, atol=1, rtol=0):
            return float(factor)
    return None


def _get_size_px(series: Any) -> tuple[int, int]:
    return series.keyframe.imagewidth, series.keyframe.imagelength


def _list_planes(series: Any, ome_pixels: Any) -> list[TiffImage]:
    page, file_name = series.keyframe, series.keyframe.parent.filename
    has_decoder = page.compression in TIFF.DECOMPRESSORS
    if not has_decoder or page.sampleformat != SAMPLEFORMAT.UINT or not 8 <= page.bitspersample <= 16:
        raise UnsupportedFormatError(
            f"{file_name} has {page.dtype} samples with compression {int(page.compression)}, which is not "
            f"supported. {EXPORT_HINT}"
        )
    # The indices of the pages, with one axis for each dimension that lies outside a page.
    indices = np.arange(len(series.pages)).reshape(series.shape[: len(series.shape) - len(page.shape)])
    if page.samplesperpixel >= 3:
        page_groups = indices.reshape(-1, 1)
    else:
        channel_axes = [
            axis for axis, size in enumerate(indices.shape) if size == 3 and series.axes[axis] not in "ZT"
        ]
        if not channel_axes or page.samplesperpixel != 1:
            raise build_grayscale_error(file_name)
        page_groups = np.moveaxis(indices, channel_axes[-1], -1).reshape(-1, 3)[
            :, get_channel_order(ome_pixels)
        ]
    significant_bits = int(ome_pixels.get("SignificantBits", 0)) if ome_pixels is not None else 0
    return [
        TiffImage([series.pages[index] for index in group], depth_index, significant_bits)
        for group in page_groups.tolist()
        for depth_index in range(page.imagedepth)
    ]
