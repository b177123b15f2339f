"""Measures the seven attributes of each nucleus."""

import cv2
import numpy as np
from numpy.typing import NDArray

from lymph_dicom.geometry.polygons import compute_next_indices
from lymph_dicom.geometry.types import Outlines, PixelBox
from lymph_dicom.result import Quantity
from lymph_dicom.slides.base import SlideReader

ATTRIBUTES = (
    Quantity("axis_ratio", "Axis ratio", "ratio"),
    Quantity("concentric_circularity", "Circularity", "ratio"),
    Quantity("entropy_bit", "Entropy", "bit"),
    Quantity("area_um2", "Area", "um2"),
    Quantity("irregularity_um2", "Irregularity", "um2"),
    Quantity("perimeter_um", "Perimeter", "um"),
    Quantity("orientation_deg", "Orientation", "deg"),
)
TILE_PX = 2400  # entropy is measured in tiles of this size
SUBPIXEL_BITS = 4

Column = NDArray[np.floating]


def measure_attributes(slide: SlideReader, outlines: Outlines, mpp: float) -> NDArray[np.floating]:
    """Return a row per outline and a column per entry of ATTRIBUTES. Entropy is measured at `mpp`."""
    if not len(outlines):
        return np.empty((0, len(ATTRIBUTES)))
    axis_ratio, circularity, *others = measure_shapes(outlines)
    return np.column_stack([axis_ratio, circularity, measure_entropies(slide, outlines, mpp), *others])


def measure_shapes(outlines: Outlines) -> tuple[Column, ...]:
    """Return every attribute except entropy, computed from the polygons."""
    first_indices, nucleus_indices = (
        outlines.starts[:-1],
        np.repeat(np.arange(len(outlines)), outlines.lengths),
    )
    next_indices = compute_next_indices(outlines.starts)

    def sum_edges(by_edge: Column) -> Column:
        return np.add.reduceat(by_edge, first_indices)

    # Points are complex numbers, relative to each nucleus's first point and then to its centroid.
    start = outlines.points_um.astype(float) @ np.array([1, 1j])
    start -= start[first_indices][nucleus_indices]
    twice_triangle = (start.conj() * start[next_indices]).imag
    start -= (sum_edges(twice_triangle * (start + start[next_indices])) / (3 * sum_edges(twice_triangle)))[
        nucleus_indices
    ]
    end = start[next_indices]
    twice_triangle = (start.conj() * end).imag
    area = abs(sum_edges(twice_triangle)) / 2

    # The second moments: their sum, and their difference as a vector at twice the long axis's angle.
    weight = twice_triangle / (6 * sum_edges(twice_triangle))[nucleus_indices]
    moment_sum = sum_edges(weight * (abs(start) ** 2 + abs(end) ** 2 + (start.conj() * end).real))
    moment_difference = sum_edges(weight * (start**2 + end**2 + start * end))
    axis_ratio = np.sqrt(
        (moment_sum + abs(moment_difference)) / np.maximum(moment_sum - abs(moment_difference), 1e-12)
    )
    orientation_deg = np.degrees(-np.angle(moment_difference) / 2) % 180  # counterclockwise, as displayed

    edge = end - start
    length = abs(edge)
    perimeter = sum_edges(length)
    nearest_fraction = np.clip(-(start.conj() * edge).real / np.maximum(length**2, 1e-12), 0, 1)
    inner_radius = np.minimum.reduceat(abs(start + nearest_fraction * edge), first_indices)
    # Weighting by edge length makes the result independent of the vertex count.
    radii = abs(start), abs(end)
    mean_radius = sum_edges(length * sum(radii) / 2) / perimeter
    irregularity = (
        sum_edges(length * sum((radius - mean_radius[nucleus_indices]) ** 2 for radius in radii) / 2)
        / perimeter
    )
    return axis_ratio, np.pi * inner_radius**2 / area, area, irregularity, perimeter, orientation_deg


def measure_entropies(slide: SlideReader, outlines: Outlines, mpp: float) -> Column:
    """Return the Shannon entropy of the 256 gray levels inside each outline."""
    tiles = outlines.points_um[outlines.starts[:-1]] // (TILE_PX * mpp)
    tile_indices = np.unique(tiles, axis=0, return_inverse=True)[1]
    bits = np.zeros(len(outlines))
    for tile in range(tile_indices.max() + 1):
        bits[tile_indices == tile] = _measure_tile_entropies(
            slide, outlines.filter_by_mask(tile_indices == tile), mpp
        )
    return bits


def _measure_tile_entropies(slide: SlideReader, outlines: Outlines, mpp: float) -> Column:
    box = PixelBox.from_bounds([*outlines.points_um.min(axis=0), *outlines.points_um.max(axis=0)], mpp)
    gray = cv2.cvtColor(slide.read_region(box, mpp), cv2.COLOR_RGB2GRAY)
    label_image = np.zeros(gray.shape, np.int32)
    for label, outline_um in enumerate(outlines, start=1):
        outline_px = outline_um / mpp - (box.left + 0.5, box.top + 0.5)
        fixed_point = np.round(outline_px * 2**SUBPIXEL_BITS).astype(np.int32)
        cv2.fillPoly(label_image, [fixed_point], [label], shift=SUBPIXEL_BITS)
        # fillPoly includes every pixel that the outline touches, and half of those lie outside.
        cv2.polylines(label_image, [fixed_point], True, [0], shift=SUBPIXEL_BITS)
    foreground = label_image > 0
    counts = np.bincount(
        label_image[foreground] * 256 + gray[foreground], minlength=(len(outlines) + 1) * 256
    )
    counts = counts.reshape(-1, 256)[1:]
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    return (fractions * np.log2(1 / np.where(counts, fractions, 1))).sum(axis=1)
