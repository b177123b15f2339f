"""Renders a slide and the objects of a result on one regular pyramid for the review page.

The viewer library fails on undersized tiles, trusts a wrong photometric interpretation and draws a SEG at
one level only. Rendering through the analysis's reader shows the pixels that were measured.
"""

import base64
import math
from functools import lru_cache
from pathlib import Path
from threading import Lock

import cv2
import numpy as np
import simplejpeg

from lymph_dicom.geometry.polygons import compute_bounds_um, rasterize_polygons, take_outlines
from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.outputs.serialization import load_result
from lymph_dicom.result import AnalysisResult
from lymph_dicom.slides.dicom.instances import read_instance_header
from lymph_dicom.slides.dicom.reader import DicomReader

TILE_PX = 512
JPEG_QUALITY = 92
MAX_DOWNSAMPLING = 16  # of the coarsest stored level; beyond it, one tile would decode a whole slide
MAX_OUTLINES_PER_TILE = 40_000  # beyond this, an object covers a few pixels and is drawn as a point
CROP_SIDE_UM = 28
CROP_SIDE_PX = 160

_result_cache_lock = Lock()


@lru_cache(maxsize=8)  # a reader holds its last decoded tiles, and no open file
def open_images(files: tuple[tuple[Path, int], ...], mpp: float | None, name: str) -> DicomReader:
    """`files` has each path with its size, because a purged file can return with other frame offsets."""
    return DicomReader([read_instance_header(path) for path, _ in files], mpp, name)


def compute_level_mpps(slide: DicomReader) -> list[float]:
    """Return the µm/px of each rendered level, finest first. Each is twice the one before."""
    mpps = [slide.levels[0].mpp_x]
    while max(slide.size_um) / mpps[-1] > TILE_PX and mpps[-1] < MAX_DOWNSAMPLING * slide.levels[-1].mpp_x:
        mpps.append(2 * mpps[-1])
    return mpps


def find_tile(slide: DicomReader, level: int, index: int) -> tuple[PixelBox, float] | None:
    """Return the box and µm/px of a tile. `index` is in row-major order, from 0."""
    mpps = compute_level_mpps(slide)
    if level >= len(mpps):
        return None
    column_count, row_count = (math.ceil(side_um / mpps[level] / TILE_PX) for side_um in slide.size_um)
    row, column = divmod(index, column_count)
    box = PixelBox(column * TILE_PX, row * TILE_PX, TILE_PX, TILE_PX)
    return (box, mpps[level]) if row < row_count else None


def render_slide_tile(slide: DicomReader, box: PixelBox, mpp: float) -> bytes:
    pixels = np.ascontiguousarray(slide.tolerate_corruption().read_region(box, mpp))
    return simplejpeg.encode_jpeg(pixels, JPEG_QUALITY, colorsubsampling="444")


def render_crop(slide: DicomReader, center_um: tuple[float, float]) -> bytes:
    """Return a JPEG of the square of CROP_SIDE_UM around `center_um`."""
    mpp = CROP_SIDE_UM / CROP_SIDE_PX
    left, top = (round(value_um / mpp - CROP_SIDE_PX / 2) for value_um in center_um)
    return render_slide_tile(slide, PixelBox(left, top, CROP_SIDE_PX, CROP_SIDE_PX), mpp)


class ResultRenderer:
    """Draws from the saved outlines. A SEG would merge touching nuclei of one class."""

    def __init__(self, result: AnalysisResult) -> None:
        self.result = result
        self._min_um, self._max_um = compute_bounds_um(result.objects.outlines)

    def render_tile(self, box: PixelBox, mpp: float) -> bytes:
        """Return one byte per pixel: 0 outside, 2n - 1 inside an object of category n, and 2n on its edge."""
        objects, padded_box = self.result.objects, box.add_margin(1)
        origin_px, side_px = np.array([padded_box.left, padded_box.top]), padded_box.width
        is_visible = (self._max_um > origin_px * mpp) & (self._min_um < (origin_px + side_px) * mpp)
        indices = np.flatnonzero(is_visible.all(axis=1))
        labels = np.arange(1, len(indices) + 1, dtype=np.int32)
        if len(indices) > MAX_OUTLINES_PER_TILE:
            label_image = np.zeros((side_px, side_px), np.int32)
            columns, rows = (
                (objects.centroid_um[indices] / mpp - origin_px).astype(int).clip(0, side_px - 1).T
            )
            label_image[rows, columns] = labels
        else:
            outlines = take_outlines(objects.outlines, indices)
            points_px = outlines.points_um.astype(float) / mpp - origin_px
            label_image = rasterize_polygons(points_px, outlines.starts, labels, side_px, side_px)
        kernel = np.ones((3, 3), np.uint8)
        is_interior = cv2.morphologyEx(label_image.astype(np.float32), cv2.MORPH_GRADIENT, kernel) == 0
        edge_values = np.append(0, 2 * (objects.category[indices].astype(int) + 1)).astype(np.uint8)
        return (edge_values[label_image] - (is_interior & (label_image > 0)))[1:-1, 1:-1].tobytes()

    def render_size_map(self) -> dict[str, object] | None:
        """Return the attributes of an SVG image, in µm, with each cell in the color of its size class."""
        if not (size_map := self.result.size_map):
            return None
        colors = {category.name: category.colour for category in self.result.objects.categories}
        # OpenCV's order is BGRA. Category -1, a cell without a value, selects the transparent last entry.
        palette = [(*colors[name][::-1], 255) for name in self.result.method.classes] + [(0, 0, 0, 0)]
        _, png = cv2.imencode(".png", np.array(palette, np.uint8)[size_map.category])
        row_count, column_count = size_map.category.shape
        return {
            "href": f"data:image/png;base64,{base64.b64encode(png.tobytes()).decode()}",
            "x": float(size_map.origin_um[0]),
            "y": float(size_map.origin_um[1]),
            "width": column_count * size_map.cell_um,
            "height": row_count * size_map.cell_um,
        }


def open_result(path: Path) -> ResultRenderer:
    """Return the cached renderer of the result.npz at `path`. Concurrent requests load it once."""
    with _result_cache_lock:
        return _load_renderer(path)


@lru_cache(maxsize=4)
def _load_renderer(path: Path) -> ResultRenderer:
    return ResultRenderer(load_result(path))
