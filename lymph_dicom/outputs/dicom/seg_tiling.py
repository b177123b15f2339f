"""Selection of a SEG's pixel grid, and rasterization of the objects into its tiles."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from lymph_dicom.geometry.polygons import (
    Indices,
    compute_bounds_um,
    concatenate_ranges,
    rasterize_polygons,
    take_outlines,
)
from lymph_dicom.geometry.types import Points
from lymph_dicom.result import AnalysisResult, Detections
from lymph_dicom.slides.dicom.reader import DicomLevel, DicomReader

MIN_MPP = 0.25  # outlines have no finer detail
# By kind of object. Regions that would cover more pixels are rasterized on a coarser grid.
MAX_PIXELS = {"nucleus": 2**30, "tissue": 2**26}
BLOCK_SIZE_PX = 1024  # the tiles of one block are rasterized together
THREAD_COUNT = min(os.cpu_count() or 1, 4)

Tile = tuple[int, int, int, NDArray[np.uint8]]  # segment number, top row, left column, packed bits


@dataclass(frozen=True)
class Grid:
    """The pixels of `level`, subsampled by `step` if the slide has no level that is coarse enough."""

    level: DicomLevel
    step: int = 1

    @property
    def size_px(self) -> tuple[int, int]:
        return -(-self.level.width // self.step), -(-self.level.height // self.step)

    @property
    def tile_px(self) -> tuple[int, int]:
        """The level's tile size, unless it is extreme or a 1-bit frame would end inside a 16-bit word."""
        width, height = self.level.tile_width, self.level.tile_height
        is_usable = (
            width * height % 16 == 0 and 64 <= min(width, height) <= max(width, height) <= BLOCK_SIZE_PX
        )
        return (width, height) if is_usable else (256, 256)

    def convert_um_to_px(self, points_um: Points) -> Points:
        return self.level.convert_um_to_px(points_um.astype(np.float64)) / self.step

    def convert_px_to_mm(self, points_px: Points) -> Points:
        return self.level.convert_um_to_mm(self.level.convert_px_to_um(points_px * self.step))


def choose_grid(result: AnalysisResult, slide: DicomReader) -> Grid:
    """Return the finest useful grid on which the regions of `result` stay within MAX_PIXELS."""
    area_um2 = min(sum(region.shape_um.area for region, _ in result.regions), np.prod(slide.size_um))
    min_mpp = np.sqrt(area_um2 / MAX_PIXELS[result.objects.kind])
    level = slide.select_level(max(MIN_MPP, min_mpp))
    if level.mpp_x < min_mpp:
        # A much coarser level, such as the top of a two-level pyramid, would lose the objects.
        level = next((other for other in slide.levels if min_mpp <= other.mpp_x <= 4 * min_mpp), level)
    return Grid(level, 2 ** max(0, int(np.ceil(np.log2(min_mpp / level.mpp_x)))))


def rasterize_tiles(objects: Detections, grid: Grid) -> Iterator[Tile]:
    """Yield each non-empty tile of each segment, in the same order for any number of threads."""
    block_px = np.array([BLOCK_SIZE_PX // length * length for length in grid.tile_px])
    blocks = _group_by_block(objects, grid, block_px)
    with ThreadPoolExecutor(THREAD_COUNT) as executor:  # NumPy releases the GIL for most of the work
        # Batches bound the tiles that wait in memory.
        while batch := list(islice(blocks, 8 * THREAD_COUNT)):
            for tiles in executor.map(
                lambda item: list(_rasterize_block(objects, grid, block_px, *item)), batch
            ):
                yield from tiles


def _rasterize_block(
    objects: Detections, grid: Grid, block_px: Indices, block: Indices, indices: Indices
) -> Iterator[Tile]:
    (tile_width, tile_height), (width, height) = grid.tile_px, grid.size_px
    outlines, segments = take_outlines(objects.outlines, indices), objects.category[indices] + 1
    corner_px = block * block_px
    points_px = grid.convert_um_to_px(outlines.points_um) - corner_px
    labels = rasterize_polygons(points_px, outlines.starts, segments.astype(np.uint8), *block_px)
    labels[height - corner_px[1] :] = labels[:, width - corner_px[0] :] = 0
    segment_numbers = np.unique(segments).tolist()
    for top in range(0, block_px[1], tile_height):
        for left in range(0, block_px[0], tile_width):
            tile = labels[top : top + tile_height, left : left + tile_width].ravel()
            for segment_number in segment_numbers if tile.max() else ():
                bits = np.packbits(tile == segment_number, bitorder="little")
                if bits.max():
                    yield segment_number, corner_px[1] + top, corner_px[0] + left, bits


def _group_by_block(objects: Detections, grid: Grid, block_px: Indices) -> Iterator[tuple[Indices, Indices]]:
    """Yield each block's (column, row) and the ascending indices of the objects whose bounds overlap it."""
    if not len(objects.outlines):
        return
    last_block = (np.array(grid.size_px) - 1) // block_px
    corner_blocks = [
        (grid.convert_um_to_px(corner_um) // block_px).clip(0, last_block).astype(np.int64)
        for corner_um in compute_bounds_um(objects.outlines)
    ]
    first_blocks = np.minimum(*corner_blocks)
    spans = np.maximum(*corner_blocks) - first_blocks + 1
    block_counts = spans.prod(axis=1)
    object_indices = np.repeat(np.arange(len(block_counts)), block_counts)
    offsets = concatenate_ranges(np.zeros_like(block_counts), block_counts)
    row_offsets, column_offsets = np.divmod(offsets, spans[object_indices, 0])
    blocks = first_blocks[object_indices] + np.column_stack([column_offsets, row_offsets])
    keys = blocks[:, 1] * (last_block[0] + 1) + blocks[:, 0]
    order = np.argsort(keys, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        yield blocks[group[0]], object_indices[group]
