"""Outlines, areas and shapes of the nuclei in a label image.

This replaces scikit-image's regionprops, which takes over ten times as long for the same measurements.
"""

from collections import defaultdict
from itertools import compress

import cv2
import numpy as np
from numpy.typing import NDArray

from lymph_dicom.geometry.polygons import compute_next_indices, concatenate_ranges, take_outlines
from lymph_dicom.geometry.types import Outlines, PixelBox, Points
from lymph_dicom.segmentation.nuclei import Nuclei
from lymph_dicom.segmentation.postprocessing import Labels

MIN_AREA_UM2 = 2.0  # a smaller object is debris, and is not even counted as excluded
_FERET_ANGLES = np.linspace(0, np.pi, 24, endpoint=False, dtype=np.float32)


def measure_nuclei(labels: Labels, box: PixelBox, mpp: float, image_box: PixelBox) -> Nuclei:
    """Measure `labels`, which cover `box`. A nucleus is its label's largest component, with holes filled."""
    traced, contour_labels = _trace_contours(labels)  # through the centers of the boundary pixels
    contour_area_px = _compute_moments(traced)[0]
    by_label = np.lexsort([-contour_area_px, contour_labels])
    largest = by_label[np.diff(contour_labels[by_label], prepend=0) > 0]
    # Pick's theorem gives the number of pixels on and inside a contour.
    area_px = contour_area_px + traced.lengths / 2 + 1
    selected = largest[area_px[largest] * mpp**2 >= MIN_AREA_UM2]
    traced, area_px = take_outlines(traced, selected), area_px[selected]

    origin_px = np.array([box.left, box.top])
    x, y = traced.points_um[:, 0] + box.left, traced.points_um[:, 1] + box.top
    is_on_edge = (x <= 0) | (y <= 0) | (x >= image_box.right - 1) | (y >= image_box.bottom - 1)
    outlines = _expand_to_pixel_edges(traced)
    outline_area_px, centroid_px = _compute_moments(outlines)
    return Nuclei(
        outlines=Outlines(((outlines.points_um + origin_px) * mpp).astype(np.float32), outlines.starts),
        centroid_um=(centroid_px + origin_px) * mpp,
        area_um2=area_px * mpp**2,
        circularity=_compute_circularity(outlines, outline_area_px),
        cut_by_edge=np.logical_or.reduceat(is_on_edge, traced.starts[:-1]),
    )


def _trace_contours(labels: Labels) -> tuple[Outlines, NDArray[np.integer]]:
    """Return the outer contour of every connected component, and its label.

    Labels that do not touch are traced in one call. A call for each nucleus would hold the GIL for
    most of the time, and serialize the threads.
    """
    group_by_label = _group_separate_labels(labels)
    group_image = group_by_label.take(labels)
    contours: list[np.ndarray] = []
    for group in range(1, group_by_label.max() + 1):
        # Unlike RETR_EXTERNAL, this mode also finds a component that lies in a hole of another.
        parts, hierarchy = cv2.findContours(
            (group_image == group).view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE
        )
        if parts:
            contours += compress(parts, (hierarchy[0, :, 3] < 0).tolist())
    points_px = np.concatenate([np.empty((0, 1, 2), np.int32), *contours])[:, 0]
    starts = np.cumsum([0, *map(len, contours)])
    x, y = points_px[starts[:-1]].T
    return Outlines(points_px.astype(np.float32), starts), labels[y, x]


def _group_separate_labels(labels: Labels) -> NDArray[np.uint8]:
    """Color the adjacency graph greedily. Return each label's group, with 0 for the background."""
    padded = np.pad(labels, 1).astype(np.float32)  # OpenCV does not dilate int32
    # Of two labels that touch, the lower one has pixels whose neighborhood maximum is higher.
    indices = np.flatnonzero((cv2.dilate(padded, np.ones((3, 3))) > padded) & (padded > 0))
    offsets = np.add.outer(np.arange(-1, 2) * padded.shape[1], np.arange(-1, 2)).reshape(-1, 1)
    lower, higher = (padded.take(positions).astype(np.int64) for positions in (indices, indices + offsets))
    label_count = int(labels.max()) + 1
    edges = np.unique((higher * label_count + lower)[higher > lower])
    groups, neighbor_groups = [0, *[1] * (label_count - 1)], defaultdict(set)
    for label, neighbor in np.column_stack(np.divmod(edges, label_count)).tolist():
        neighbor_groups[label].add(groups[neighbor])
        while groups[label] in neighbor_groups[label]:
            groups[label] += 1
    return np.array(groups, np.uint8)


def _compute_moments(outlines: Outlines) -> tuple[NDArray[np.floating], Points]:
    """Return each polygon's area and centroid by the shoelace formula."""
    x, y = np.array(outlines.points_um.T, np.float64, order="C")
    next_indices, starts = compute_next_indices(outlines.starts), outlines.starts[:-1]
    next_x, next_y = x[next_indices], y[next_indices]
    cross = x * next_y - next_x * y
    double_area, *sums = (
        np.add.reduceat(terms, starts) for terms in (cross, cross * (x + next_x), cross * (y + next_y))
    )
    return abs(double_area) / 2, np.column_stack(sums) / np.where(double_area, 3 * double_area, 1)[:, None]


def _expand_to_pixel_edges(traced: Outlines) -> Outlines:
    """Offset each contour to the outer edge of its pixels, smooth it, and retain every second point."""
    point_counts = (traced.lengths + 1) // 2
    starts, lengths = (np.repeat(column, point_counts) for column in (traced.starts[:-1], traced.lengths))
    positions = 2 * concatenate_ranges(np.zeros_like(point_counts), point_counts)
    previous, current, following = (
        traced.points_um.take(starts + (positions + step) % lengths, axis=0) for step in (-1, 0, 1)
    )
    tangents = following - previous
    normals = tangents[:, ::-1] * [-1, 1] / np.maximum(np.hypot(*tangents.T), 1)[:, None]
    points_px = (previous + 2 * current + following) / 4 + 0.52 * normals + 0.5
    return Outlines(points_px.astype(np.float32), np.append(0, np.cumsum(point_counts)))


def _compute_circularity(outlines: Outlines, area_px: NDArray[np.floating]) -> NDArray[np.floating]:
    hull_area_px = np.array([cv2.contourArea(cv2.convexHull(outline)) for outline in outlines])
    # Not a matrix product: BLAS threads busy-wait afterwards, and take a core from the network.
    (x, y), starts = outlines.points_um.T.copy(), outlines.starts[:-1]
    projections = (x * np.cos(angle) + y * np.sin(angle) for angle in _FERET_ANGLES)
    widths_px = [
        np.maximum.reduceat(values, starts) - np.minimum.reduceat(values, starts) for values in projections
    ]
    feret_px = np.max(widths_px, axis=0)
    return (area_px / hull_area_px + area_px / (np.pi / 4 * feret_px**2)) / 2
