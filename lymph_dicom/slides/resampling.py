"""Resampling of a slide's stored levels to a requested grid.

Each output pixel depends only on its own position, so its value is the same in every box that contains it.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray

from lymph_dicom.geometry.types import PixelBox, Rgb
from lymph_dicom.slides.base import Level, SlideReader
from lymph_dicom.slides.errors import CorruptSlideError
from lymph_dicom.slides.icc import convert_to_srgb

# A level may be this much coarser than requested: "40x" ranges from 0.22 to 0.27 µm/px.
LEVEL_TOLERANCE = 1.1

_BLOCK_SIZE_PX = 2048  # bounds the working memory of a read at any size and scale
_SUBPIXEL_STEPS = 32  # sample positions are rounded to 1/32 px, which is exact in any box

LevelT = TypeVar("LevelT", bound=Level)
ReadBlock = Callable[[PixelBox], Rgb | None]  # returns None for a block that is all background


class PyramidReader(SlideReader, Generic[LevelT]):
    """Implements `read_region` for any format that can read a box of a stored level."""

    levels: Sequence[LevelT]

    @abstractmethod
    def _read_level(self, level: LevelT, box: PixelBox) -> Rgb | None:
        """Return a new array with the pixels of `box`, which lies inside `level`, or None if it has none."""

    def _get_tile_size(self, level: LevelT) -> tuple[int, int]:
        """Return the width and height of the tiles of `level`, the unit in which corruption is located."""
        return 256, 256

    def _list_pyramids(self) -> Sequence[Sequence[LevelT]]:
        """Return the stored levels of each scanned area."""
        return [self.levels]

    @property
    def area_bounds_um(self) -> list[tuple[float, float, float, float]]:
        return [pyramid[0].compute_bounds_um() for pyramid in self._list_pyramids()]

    def select_level(self, mpp: float) -> LevelT:
        """Return the coarsest level within LEVEL_TOLERANCE of `mpp` or finer, or else the base level."""
        return list_sufficient_levels(self.levels, mpp)[-1]

    def read_region(self, box: PixelBox, mpp: float) -> Rgb:
        pixels = None
        for pyramid in self._list_pyramids():
            # A coarser level may be padded beyond the base level.
            if clipped_box := intersect_boxes(box, _compute_level_box(pyramid[0], mpp)):
                blocks = split_box(clipped_box, _BLOCK_SIZE_PX, _BLOCK_SIZE_PX)
                pixels = assemble_blocks(box, blocks, partial(self._read_pyramid, pyramid, mpp), pixels)
        return create_background(box) if pixels is None else pixels

    def _read_pyramid(self, pyramid: Sequence[LevelT], mpp: float, box: PixelBox) -> Rgb | None:
        """Read `box` from the coarsest sufficient level of `pyramid` that is intact there."""
        base_level, *coarser_levels = list_sufficient_levels(pyramid, mpp)
        for level in reversed(coarser_levels):
            with suppress(CorruptSlideError):
                pixels = _resample_block(partial(self._read_level, level), level, mpp, box)
                break
        else:
            pixels = _resample_block(partial(self._read_base_level, base_level), base_level, mpp, box)
        return None if pixels is None else convert_to_srgb(pixels, self.icc_profile)

    def _read_base_level(self, level: LevelT, box: PixelBox) -> Rgb | None:
        try:
            return self._read_level(level, box)
        except CorruptSlideError:
            if not self._tolerance:
                raise
        tiles = iter_grid_tiles(box, *self._get_tile_size(level))
        return assemble_blocks(box, tiles, partial(self._read_or_skip_tile, level))

    def _read_or_skip_tile(self, level: LevelT, tile: PixelBox) -> Rgb | None:
        width, height = min(tile.width, level.width - tile.left), min(tile.height, level.height - tile.top)
        tile = PixelBox(tile.left, tile.top, width, height)
        try:
            return self._read_level(level, tile)
        except CorruptSlideError:
            if self._tolerance and self._tolerance.skip_tile(level, tile):
                return None
            raise


def list_sufficient_levels(levels: Sequence[LevelT], mpp: float) -> list[LevelT]:
    """Return the first of `levels`, and the others that are within LEVEL_TOLERANCE of `mpp` or finer."""
    max_mpp = mpp * LEVEL_TOLERANCE
    return [levels[0], *(level for level in levels[1:] if max(level.mpp_x, level.mpp_y) <= max_mpp)]


def _compute_level_box(level: Level, mpp: float) -> PixelBox:
    """Return the pixels on the grid of `mpp` whose centers lie in `level`; at least one."""
    left, top, right, bottom = (math.ceil(edge_um / mpp - 0.5) for edge_um in level.compute_bounds_um())
    return PixelBox(left, top, max(1, right - left), max(1, bottom - top))


def create_background(box: PixelBox) -> Rgb:
    """Return a white image of the size of `box`."""
    return np.full((box.height, box.width, 3), 255, np.uint8)


def intersect_boxes(box: PixelBox, other: PixelBox) -> PixelBox | None:
    """Return the intersection of `box` and `other`, or None if it is empty."""
    left, top = max(box.left, other.left), max(box.top, other.top)
    right, bottom = min(box.right, other.right), min(box.bottom, other.bottom)
    return PixelBox(left, top, right - left, bottom - top) if right > left and bottom > top else None


def copy_pixels(target: Rgb, box: PixelBox, source: Rgb, left: int, top: int) -> None:
    """Copy `source`, whose top-left corner is at (`left`, `top`), into `target`, which covers `box`."""
    if part := intersect_boxes(box, PixelBox(left, top, source.shape[1], source.shape[0])):
        target[part.top - box.top : part.bottom - box.top, part.left - box.left : part.right - box.left] = (
            source[part.top - top : part.bottom - top, part.left - left : part.right - left]
        )


def split_box(box: PixelBox, width: int, height: int) -> Iterator[PixelBox]:
    """Yield blocks of at most `width` × `height` pixels that partition `box`, in row-major order."""
    for top in range(box.top, box.bottom, height):
        for left in range(box.left, box.right, width):
            yield PixelBox(left, top, min(width, box.right - left), min(height, box.bottom - top))


def iter_grid_tiles(box: PixelBox, width: int, height: int) -> Iterator[PixelBox]:
    """Yield the whole tiles of a `width` × `height` grid that intersect `box`, in row-major order."""
    for top in range(box.top - box.top % height, box.bottom, height):
        for left in range(box.left - box.left % width, box.right, width):
            yield PixelBox(left, top, width, height)


def assemble_blocks(
    box: PixelBox, blocks: Iterable[PixelBox], read_block: ReadBlock, pixels: Rgb | None = None
) -> Rgb | None:
    """Return `box` with `blocks` drawn over `pixels`, or None if all of it is background."""
    for block in blocks:
        if (block_pixels := read_block(block)) is None:
            continue
        if block == box:
            return block_pixels
        if pixels is None:
            pixels = create_background(box)
        copy_pixels(pixels, box, block_pixels, block.left, block.top)
    return pixels


class _AxisSampling:
    """Sample positions along one axis. Stored pixels are binned by `factor`, then interpolated."""

    def __init__(self, start: int, length: int, mpp: float, level_mpp: float, offset_um: float, size: int):
        self.factor = min(max(1, int(mpp / level_mpp + 0.02)), _BLOCK_SIZE_PX)
        binned_mpp = level_mpp * self.factor
        step = mpp / binned_mpp
        # The anti-aliasing filter. Below a step of 1.15, its blur is a larger error than the aliasing.
        self.sigma = min(0.4 * math.sqrt(step**2 - 1), 8) if step > 1.15 else 0.0
        self.radius = math.ceil(3 * self.sigma)
        self._last_index = math.ceil(size / self.factor) - 1
        centers = ((np.arange(start, start + length) + 0.5) * mpp - offset_um) / binned_mpp - 0.5
        self._centers = np.clip(np.round(centers * _SUBPIXEL_STEPS) / _SUBPIXEL_STEPS, 0, self._last_index)
        is_on_grid = np.array_equal(self._centers, int(self._centers[0]) + np.arange(length))
        self.is_aligned = is_on_grid and not self.sigma

    def get_span(self, needs_interpolation: bool) -> tuple[int, int]:
        """Return the index of the first required binned pixel, and the number required."""
        margin = self.radius + 2 if needs_interpolation else 0
        start = max(0, int(self._centers[0]) - margin)
        return start, min(self._last_index, int(self._centers[-1]) + margin) + 1 - start

    def get_positions(self, start: int) -> NDArray[np.float32]:
        """Return the sample positions relative to the binned pixel `start`."""
        return (self._centers - start).astype(np.float32)


def _resample_block(read_block: ReadBlock, level: Level, mpp: float, box: PixelBox) -> Rgb | None:
    x = _AxisSampling(box.left, box.width, mpp, level.mpp_x, level.offset_um[0], level.width)
    y = _AxisSampling(box.top, box.height, mpp, level.mpp_y, level.offset_um[1], level.height)
    needs_interpolation = not (x.is_aligned and y.is_aligned)
    (left, width), (top, height) = x.get_span(needs_interpolation), y.get_span(needs_interpolation)
    binned_box = PixelBox(left, top, width, height)
    if x.factor == y.factor == 1:
        pixels = read_block(binned_box)
    else:
        blocks = split_box(binned_box, _BLOCK_SIZE_PX // x.factor, _BLOCK_SIZE_PX // y.factor)
        pixels = assemble_blocks(
            binned_box, blocks, partial(_read_binned, read_block, level, x.factor, y.factor)
        )
    if pixels is None or not needs_interpolation:
        return pixels
    if x.sigma or y.sigma:
        kernel_size = 2 * x.radius + 1, 2 * y.radius + 1
        cv2.GaussianBlur(pixels, kernel_size, x.sigma, pixels, y.sigma, cv2.BORDER_REPLICATE)
    columns, rows = np.meshgrid(x.get_positions(left), y.get_positions(top))
    return np.asarray(cv2.remap(pixels, columns, rows, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE))


def _read_binned(
    read_block: ReadBlock, level: Level, factor_x: int, factor_y: int, box: PixelBox
) -> Rgb | None:
    """Return `box` on a grid whose pixels each average `factor_x` × `factor_y` pixels of `level`."""
    left, right = box.left * factor_x, box.right * factor_x
    top, bottom = box.top * factor_y, box.bottom * factor_y
    stored_box = PixelBox(left, top, min(right, level.width) - left, min(bottom, level.height) - top)
    if (pixels := read_block(stored_box)) is None:
        return None
    padding = 0, bottom - stored_box.bottom, 0, right - stored_box.right
    padded = cv2.copyMakeBorder(pixels, *padding, cv2.BORDER_REPLICATE)
    return np.asarray(cv2.resize(padded, (box.width, box.height), interpolation=cv2.INTER_AREA))
