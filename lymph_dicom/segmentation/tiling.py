"""Segmentation of an area of any size in overlapping tiles, with each nucleus reported once."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import cv2
import numpy as np
import shapely

from lymph_dicom.geometry.types import PixelBox, Points, Rgb
from lymph_dicom.inference.runtime import CPU_COUNT
from lymph_dicom.roi.polygons import extract_polygons
from lymph_dicom.segmentation.base import SIZE_STEP_PX, Segmenter
from lymph_dicom.segmentation.measurement import measure_nuclei
from lymph_dicom.segmentation.nuclei import Nuclei
from lymph_dicom.segmentation.postprocessing import Labels
from lymph_dicom.slides.base import SlideReader

CORE_PX = 1056  # the maximum side length of a tile without its margin; larger tiles save no time
MARGIN_PX = 64  # fits the largest nucleus and the context that the default network uses
GRID_PX = 16  # the network's largest stride: aligned to it, the output does not depend on the ROI
SEAM_TOLERANCE_UM = 1.0  # the maximum distance between two tiles' centroids for the same nucleus
THREAD_COUNT = min(CPU_COUNT + 1, 32)  # while the network processes tiles, others are read and measured

Inspection = TypeVar("Inspection")


@dataclass(frozen=True)
class Tile:
    core_um: shapely.Geometry  # the part of the area whose nuclei this tile reports
    box: PixelBox


def find_nuclei(
    slide: SlideReader,
    area_um: shapely.Geometry,
    segmenter: Segmenter,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> Nuclei:
    """Return the nuclei whose centroids lie in `area_um`."""
    return scan_tiles(slide, area_um, segmenter, lambda *_: None, progress)[0]


def scan_tiles(
    slide: SlideReader,
    area_um: shapely.Geometry,
    segmenter: Segmenter,
    inspect_tile: Callable[[Tile, Rgb, Nuclei, Nuclei], Inspection],
    progress: Callable[[int, int], None],
) -> tuple[Nuclei, list[Inspection]]:
    """Return the nuclei whose centroids lie in `area_um`, and the result of `inspect_tile` for each tile.

    `inspect_tile` is called in worker threads, so that no pixel is read twice. It gets the tile, its
    pixels, the nuclei of its core, and all the nuclei in those pixels.
    """
    mpp = segmenter.mpp
    width_um, height_um = slide.size_um
    image_box = PixelBox(0, 0, max(1, round(width_um / mpp)), max(1, round(height_um / mpp)))
    tiles = list(_split_area(area_um, mpp, image_box))

    def segment_tile(tile: Tile) -> tuple[Nuclei, np.ndarray, Inspection]:
        pixels = slide.read_region(tile.box, mpp)
        all_nuclei = measure_nuclei(label_pixels(pixels, segmenter), tile.box, mpp, image_box)
        outer_um, inner_um = (
            tile.core_um.buffer(factor * SEAM_TOLERANCE_UM, quad_segs=2) for factor in (1, -2)
        )
        shapely.prepare([outer_um, inner_um])
        nuclei = all_nuclei.filter_by_mask(shapely.intersects_xy(outer_um, all_nuclei.centroid_um))
        return (
            nuclei,
            ~shapely.intersects_xy(inner_um, nuclei.centroid_um),
            inspect_tile(tile, pixels, nuclei, all_nuclei),
        )

    parts = [measure_nuclei(np.zeros((1, 1), np.int32), image_box, mpp, image_box)]
    seam_masks, inspections = [np.zeros(0, bool)], []
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        for nuclei, on_seam, inspection in pool.map(segment_tile, tiles):
            parts.append(nuclei)
            seam_masks.append(on_seam)
            inspections.append(inspection)
            progress(len(inspections), len(tiles))
    # Only a nucleus near the border of its tile's core can lie outside the area or be a duplicate.
    centroids_um = np.concatenate([part.centroid_um for part in parts])
    seam_indices = np.flatnonzero(np.concatenate(seam_masks))
    shapely.prepare(area_um)
    included = np.ones(len(centroids_um), bool)
    included[seam_indices] = shapely.intersects_xy(area_um, centroids_um[seam_indices])
    included[_find_duplicates(centroids_um, seam_indices[included[seam_indices]])] = False
    for index, mask in enumerate(
        np.split(included, np.cumsum([len(part) for part in parts[:-1]], dtype=int))
    ):
        parts[index] = parts[index].filter_by_mask(mask)
    return Nuclei.concatenate(parts), inspections


def label_pixels(pixels: Rgb, segmenter: Segmenter) -> Labels:
    """Segment `pixels` of any size, at the segmenter's resolution."""
    height, width = pixels.shape[:2]
    padded = cv2.copyMakeBorder(
        pixels, 0, -height % SIZE_STEP_PX, 0, -width % SIZE_STEP_PX, cv2.BORDER_REFLECT
    )
    return segmenter.label_nuclei(np.asarray(padded, np.uint8))[:height, :width]


def _split_area(area_um: shapely.Geometry, mpp: float, image_box: PixelBox) -> Iterator[Tile]:
    for part_um in _cluster_parts(area_um, MARGIN_PX * mpp):
        boxes_um = shapely.box(*np.transpose(split_bounds(part_um.bounds, CORE_PX * mpp)))
        shapely.prepare(part_um)
        for box_um in boxes_um[shapely.intersects(part_um, boxes_um)]:
            core_um = box_um if part_um.contains(box_um) else extract_polygons(part_um & box_um)
            if core_um.area:
                yield Tile(core_um, _add_margin(PixelBox.from_bounds(core_um.bounds, mpp), image_box))


def split_bounds(bounds_um: Sequence[float], max_side_um: float) -> list[tuple[float, float, float, float]]:
    """Divide (left, top, right, bottom) into equal boxes, in row-major order."""
    left, top, right, bottom = bounds_um
    x_edges, y_edges = (
        np.linspace(start, end, int(np.ceil((end - start) / max_side_um)) + 1).tolist()
        for start, end in ((left, right), (top, bottom))
    )
    return [(x0, y0, x1, y1) for y0, y1 in pairwise(y_edges) for x0, x1 in pairwise(x_edges)]


def _cluster_parts(area_um: shapely.Geometry, margin_um: float) -> list[shapely.Geometry]:
    """Group the polygons of `area_um` whose margins overlap, which are cheaper to segment together."""
    parts_um = [part_um for part_um in shapely.get_parts(area_um) if part_um.area]
    if not parts_um:
        return []
    envelopes_um = shapely.buffer(shapely.envelope(parts_um), margin_um, join_style="mitre")
    clusters = shapely.STRtree(shapely.get_parts(shapely.disjoint_subset_union_all(envelopes_um)))
    part_indices, cluster_indices = clusters.query(shapely.point_on_surface(parts_um), "intersects")
    order = np.argsort(cluster_indices, kind="stable")
    return list(shapely.multipolygons(np.take(parts_um, part_indices[order]), indices=cluster_indices[order]))


def _add_margin(core: PixelBox, image_box: PixelBox) -> PixelBox:
    box = core.add_margin(MARGIN_PX)
    left, top = (max(0, start - start % GRID_PX) for start in (box.left, box.top))
    width, height = (size + -size % SIZE_STEP_PX for size in (box.right - left, box.bottom - top))
    return PixelBox(left, top, min(width, image_box.right - left), min(height, image_box.bottom - top))


def _find_duplicates(centroids_um: Points, seam_indices: np.ndarray) -> np.ndarray:
    """Return the higher index of each pair of detections of the same nucleus on a seam."""
    centroids = shapely.points(centroids_um[seam_indices])
    first, second = shapely.STRtree(centroids).query(centroids, "dwithin", SEAM_TOLERANCE_UM)
    return seam_indices[second[second > first]]
