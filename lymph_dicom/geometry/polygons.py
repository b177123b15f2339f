"""Vectorized selection, bounding and rasterization of many polygons."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from lymph_dicom.geometry.types import Outlines, Points

Indices = NDArray[np.integer]
Value = TypeVar("Value", bound=np.integer)

RUN_BATCH_SIZE = 100_000  # horizontal pixel runs; bounds the memory of the index array


def concatenate_ranges(starts: Indices, lengths: Indices) -> Indices:
    """Return the concatenation of range(start, start + length) for each pair of `starts` and `lengths`."""
    values = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    values += np.arange(len(values))
    return values


def take_outlines(outlines: Outlines, indices: Indices) -> Outlines:
    """Return the `outlines` at `indices`. Unlike `filter_by_mask`, the cost follows the output size."""
    starts = outlines.starts[indices]
    lengths = outlines.starts[indices + 1] - starts
    points_um = outlines.points_um.take(concatenate_ranges(starts, lengths), axis=0)
    return Outlines(points_um, np.concatenate([[0], np.cumsum(lengths)]))


def compute_bounds_um(outlines: Outlines) -> tuple[Points, Points]:
    """Return the minimum and the maximum (x, y) of each of `outlines`."""
    points_um, starts = outlines.points_um, outlines.starts[:-1]
    minima, maxima = (
        np.column_stack([reduction.reduceat(axis, starts) for axis in points_um.T])
        for reduction in (np.minimum, np.maximum)
    )
    return minima, maxima


def compute_next_indices(starts: Indices) -> Indices:
    """Return the index of each vertex's successor in its polygon, for polygons that begin at `starts`."""
    next_indices = np.arange(1, starts[-1] + 1)
    next_indices[starts[1:] - 1] = starts[:-1]
    return next_indices


def rasterize_polygons(
    points_px: Points, starts: Indices, values: NDArray[Value], width: int, height: int
) -> NDArray[Value]:
    """Return an image whose pixels have the value of the last polygon that contains their center, or 0.

    OpenCV and Pillow also fill each pixel that an edge touches, which enlarges a nucleus by about 10%.
    """
    x, y = points_px[:, 0] - 0.5, points_px[:, 1] - 0.5
    next_indices = compute_next_indices(starts)
    row_below = np.ceil(y).clip(0, height).astype(np.int64)
    rows_crossed = np.abs(row_below[next_indices] - row_below)
    edge = np.repeat(np.arange(len(x)), rows_crossed)
    row = concatenate_ranges(np.minimum(row_below, row_below[next_indices]), rows_crossed)
    x0, y0, end = x[edge], y[edge], next_indices[edge]
    column = np.ceil(x0 + (row - y0) * (x[end] - x0) / (y[end] - y0)).clip(0, width).astype(np.int64)

    # Sorted by polygon, row and column, the crossings pair up into runs of interior pixels.
    polygon = np.repeat(np.arange(len(starts) - 1), np.diff(starts))[edge]
    stride = width + 1
    crossings = np.sort((polygon * height + row) * stride + column)
    lengths = crossings[1::2] - crossings[::2]
    run_polygon, run_starts = np.divmod(crossings[::2], height * stride)

    image = np.zeros(height * stride, values.dtype)
    for batch_start in range(0, len(lengths), RUN_BATCH_SIZE):
        runs = slice(batch_start, batch_start + RUN_BATCH_SIZE)
        image[concatenate_ranges(run_starts[runs], lengths[runs])] = np.repeat(
            values[run_polygon[runs]], lengths[runs]
        )
    return image.reshape(height, stride)[:, :width]
