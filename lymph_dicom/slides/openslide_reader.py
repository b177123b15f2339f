"""The reader for scanner vendors' formats, which uses OpenSlide."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import openslide

from lymph_dicom.geometry.types import PixelBox, Rgb
from lymph_dicom.slides.base import Level
from lymph_dicom.slides.errors import RESEND_HINT, CorruptSlideError, UnsupportedFormatError
from lymph_dicom.slides.formats import EXPORT_HINT
from lymph_dicom.slides.icc import resolve_icc_profile
from lymph_dicom.slides.resampling import PyramidReader, assemble_blocks, iter_grid_tiles
from lymph_dicom.slides.validation import Mpp, resolve_mpp, validate_dimensions

_BLOCK_SIZE_PX = 256


class OpenSlideReader(PyramidReader[Level]):
    """Reads `path` through `handle`. `fallback` is a spacing and its notes, used if OpenSlide finds none."""

    def __init__(
        self,
        path: Path,
        handle: openslide.OpenSlide,
        mpp: float | None = None,
        fallback: tuple[Mpp | None, list[str]] = (None, []),
    ) -> None:
        self.name, self.override_mpp, self._path, self._handle = path.name, mpp, path, handle
        self.properties = dict(handle.properties)
        validate_dimensions(self.name, *handle.dimensions)
        vendor_mpp = get_property_mpp(self.properties)
        header_mpp, header_notes = (vendor_mpp, []) if vendor_mpp else fallback
        (mpp_x, mpp_y), notes = resolve_mpp(self.name, header_mpp, mpp)
        self.icc_profile, icc_notes = resolve_icc_profile(_read_icc_profile(handle))
        self.notes = [*(notes or header_notes), *icc_notes]
        self._downsamples = handle.level_downsamples
        self.levels = [self._build_level(index, mpp_x, mpp_y) for index in range(handle.level_count)]

    def close(self) -> None:
        self._handle.close()

    def _build_level(self, index: int, base_mpp_x: float, base_mpp_y: float) -> Level:
        base_width, base_height = self._handle.dimensions
        (width, height), factor = self._handle.level_dimensions[index], self._downsamples[index]
        # OpenSlide derives the factor from the rounded level sizes, but scanners downsample by an integer.
        if max(abs(base_width / round(factor) - width), abs(base_height / round(factor) - height)) <= 1:
            factor = round(factor)
        return Level(width, height, base_mpp_x * factor, base_mpp_y * factor)

    def _get_tile_size(self, level: Level) -> tuple[int, int]:
        keys = "openslide.level[0].tile-width", "openslide.level[0].tile-height"
        width, height = (int(self.properties.get(key, _BLOCK_SIZE_PX)) for key in keys)
        return width, height

    def _read_level(self, level: Level, box: PixelBox) -> Rgb | None:
        index = self.levels.index(level)
        if index == 0:
            return self._read_block(0, box)
        # OpenSlide's interpolation depends on where a read starts, so reads start on a fixed grid.
        blocks = iter_grid_tiles(box, _BLOCK_SIZE_PX, _BLOCK_SIZE_PX)
        return assemble_blocks(box, blocks, partial(self._read_block, index))

    def _read_block(self, level_index: int, box: PixelBox) -> Rgb:
        factor = self._downsamples[level_index]
        arguments = (round(box.left * factor), round(box.top * factor)), level_index, (box.width, box.height)
        try:
            image = self._handle.read_region(*arguments)
        except openslide.OpenSlideError:
            # After one corrupt tile, a handle fails every read. Only a new handle tests this block.
            try:
                image = (handle := openslide.OpenSlide(self._path)).read_region(*arguments)
            except openslide.OpenSlideError as error:
                raise CorruptSlideError(f"{self.name} is damaged: {error}. {RESEND_HINT}") from error
            self._handle = handle
        rgba = np.asarray(image)
        pixels = np.asarray(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), np.uint8)
        if rgba[..., 3].min() == 0:
            pixels[rgba[..., 3] == 0] = 255  # transparent pixels were not scanned
        return pixels


def open_handle(path: Path) -> openslide.OpenSlide:
    """Open `path` with OpenSlide, whose errors do not distinguish an unknown variant from a partial copy."""
    try:
        return openslide.OpenSlide(path)
    except openslide.OpenSlideError as error:
        raise UnsupportedFormatError(
            f"OpenSlide cannot open {path.name}: {error}. Check that it was copied in full, with any "
            f"companion directory. If so, this variant of the format is not supported. {EXPORT_HINT}"
        ) from error


def get_property_mpp(properties: Mapping[str, str]) -> Mpp | None:
    """Return the pixel spacing in OpenSlide's `properties`, or None."""
    try:
        return float(properties["openslide.mpp-x"]), float(properties["openslide.mpp-y"])
    except (KeyError, ValueError):
        return None


def get_scanned_box(properties: Mapping[str, str]) -> PixelBox:
    """Return the scanned part of the image that OpenSlide's `properties` describe."""
    defaults = {
        "x": "0",
        "y": "0",
        **{key: properties[f"openslide.level[0].{key}"] for key in ("width", "height")},
    }
    return PixelBox(
        *(int(properties.get(f"openslide.bounds-{key}", value)) for key, value in defaults.items())
    )


def _read_icc_profile(handle: openslide.OpenSlide) -> bytes | None:
    # `color_profile` raises on an invalid profile. An empty region carries the raw bytes.
    return handle.read_region((0, 0), 0, (0, 0)).info.get("icc_profile")
