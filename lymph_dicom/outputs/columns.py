"""Columns of detected objects as Python values, in batches, for the CSV and GeoJSON writers."""

from collections.abc import Iterator

import numpy as np

from lymph_dicom.geometry.polygons import Indices
from lymph_dicom.result import Detections

OBJECT_BATCH_SIZE = 1000  # bounds the memory that Python values take


def iter_batches(objects: Detections) -> Iterator[Indices]:
    """Yield the indices of `objects` in consecutive batches."""
    object_count = len(objects.outlines)
    for start in range(0, object_count, OBJECT_BATCH_SIZE):
        yield np.arange(start, min(start + OBJECT_BATCH_SIZE, object_count))


def round_values(values: np.ndarray) -> list[float | None]:
    """Round `values` to four decimals. A value that is not finite becomes None."""
    rounded = values.astype(np.float64).round(4).astype(object)
    rounded[~np.isfinite(values)] = None
    return rounded.tolist()


def list_exclusions(objects: Detections, indices: Indices) -> list[str]:
    """Return the exclusion reason of each object at `indices`, or "" if it is included."""
    return [""] * len(indices) if objects.exclusion is None else objects.exclusion[indices].tolist()
