"""The reader for TIFF files that OpenSlide misreads or reads only in part.

OpenSlide ignores OME metadata, sub-IFD pyramids, channels on separate pages and all but one focal plane.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from tifffile import TiffFile

from lymph_dicom.geometry.types import PixelBox, Rgb
from lymph_dicom.slides.base import Level
from lymph_dicom.slides.focus import (
    MAX_FOCUS_SENSITIVE_MPP,
    FocalStack,
    PatchGrid,
    format_plane_note,
    sample_indices,
)
from lymph_dicom.slides.icc import resolve_icc_profile
from lymph_dicom.slides.resampling import PyramidReader
from lymph_dicom.slides.tiff.image import TiffImage
from lymph_dicom.slides.tiff.layout import TiffLayout
from lymph_dicom.slides.tiff.metadata import read_tiff_mpp
from lymph_dicom.slides.validation import (
    MAX_FOCAL_PLANES,
    MAX_TILE_SIDE_PX,
    RETILE_HINT,
    Mpp,
    resolve_mpp,
    validate_dimensions,
    validate_limit,
    validate_untiled_size,
    validate_white_level,
)

_WHITE_LEVEL_SAMPLE_SIZE = 24


@dataclass(frozen=True)
class TiffLevel(Level):
    image: TiffImage = field(repr=False)


class TiffReader(PyramidReader[TiffLevel]):
    """Reads the image of `tiff` that `layout` describes, and closes `tiff`.

    For a vendor format, `properties` and `vendor_mpp` are OpenSlide's.
    """

    def __init__(
        self,
        tiff: TiffFile,
        layout: TiffLayout,
        mpp: float | None,
        properties: Mapping[str, str],
        vendor_mpp: Mpp | None = None,
    ) -> None:
        self.name, self.override_mpp, self.properties, self._tiff = tiff.filename, mpp, properties, tiff
        planes = layout.levels[0]
        _validate_image(self.name, planes)
        header_mpp, header_notes = (vendor_mpp, []) if vendor_mpp else read_tiff_mpp(tiff, planes[0].page)
        (mpp_x, mpp_y), notes = resolve_mpp(self.name, header_mpp, mpp)
        self.icc_profile, icc_notes = resolve_icc_profile(planes[0].page.iccprofile)
        plane_index, plane_notes = _select_plane(planes, layout.declares_planes)
        self.notes = [*(notes or header_notes), *icc_notes, *plane_notes]
        if layout.other_image_count:
            self.notes.append(
                f"The file has {layout.other_image_count + 1} images; only the largest was read."
            )
        self.levels = []
        for factor, images in zip(layout.downsamples, layout.levels, strict=True):
            has_all_planes = len(images) == len(planes)
            if has_all_planes or mpp_x * factor > MAX_FOCUS_SENSITIVE_MPP:
                image = images[plane_index if has_all_planes else 0]
                self.levels.append(
                    TiffLevel(image.width, image.height, mpp_x * factor, mpp_y * factor, image)
                )

    def close(self) -> None:
        for level in self.levels:
            level.image.close()
        self._tiff.close()

    def _get_tile_size(self, level: TiffLevel) -> tuple[int, int]:
        return level.image.tile_width, level.image.tile_height

    def _read_level(self, level: TiffLevel, box: PixelBox) -> Rgb:
        return level.image.read(box)


def _validate_image(file_name: str, planes: list[TiffImage]) -> None:
    image = planes[0]
    validate_dimensions(file_name, image.width, image.height)
    validate_limit(file_name, "focal planes", len(planes), MAX_FOCAL_PLANES, "Export fewer planes.")
    if image.page.is_tiled:
        tile_side_px = max(image.tile_width, image.tile_height)
        validate_limit(file_name, "pixels along a tile", tile_side_px, MAX_TILE_SIDE_PX, RETILE_HINT)
    else:
        validate_untiled_size(file_name, image.width, image.height)
    if image.significant_bits == 16:
        grid = _build_patch_grid(image)
        boxes = map(grid.get_box, sample_indices(grid.patch_count, _WHITE_LEVEL_SAMPLE_SIZE))
        validate_white_level(file_name, np.array([image.read(box).max() for box in boxes]))


def _select_plane(planes: list[TiffImage], is_declared: bool) -> tuple[int, list[str]]:
    if len(planes) == 1:
        return 0, []
    grid = _build_patch_grid(planes[0])

    def read_patch(plane: int, index: int) -> Rgb:
        for other in planes:
            if other is not planes[plane]:
                other.close()  # the tile caches of 100 planes would take gigabytes
        return planes[plane].read(grid.get_box(index))

    stack = FocalStack(len(planes), grid.patch_count, read_patch)
    if not (is_declared or stack.has_same_content()):
        return 0, [f"The file has {len(planes)} different images; only the first was read."]
    index = stack.select_sharpest_plane()
    return index, [format_plane_note(len(planes), index)]


def _build_patch_grid(image: TiffImage) -> PatchGrid:
    return PatchGrid(PixelBox(0, 0, image.width, image.height))
