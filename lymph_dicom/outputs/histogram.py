"""Histogram bins and axis ticks, shared by the picture, the report and the review page."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lymph_dicom.result import Detections, Histogram

BIN_COUNT = 46


@dataclass(frozen=True, eq=False)
class HistogramBins:
    low: float
    high: float
    counts: NDArray[np.integer]  # (category, bin); a value outside [low, high] counts in the nearest bin


def compute_histogram(objects: Detections, histogram: Histogram) -> HistogramBins:
    """Bin `histogram.quantity` by category, over a range that spans the cut-offs."""
    values = objects.measurements[histogram.quantity]
    is_finite = np.isfinite(values)
    anchors = histogram.cut_offs if len(histogram.cut_offs) > 1 else [*histogram.cut_offs, *values[is_finite]]
    minimum, maximum = float(min(anchors, default=0)), float(max(anchors, default=1))
    margin = 0.25 * (maximum - minimum) or abs(maximum) or 1
    low, high = minimum - margin if minimum < 0 else max(minimum - margin, 0), maximum + 0.3 * margin
    bin_indices = ((values[is_finite] - low) / (high - low) * BIN_COUNT).clip(0, BIN_COUNT - 1).astype(int)
    counts = np.zeros((len(objects.categories), BIN_COUNT), int)
    np.add.at(counts, (objects.category[is_finite], bin_indices), 1)
    return HistogramBins(low, high, counts)


def compute_ticks(low: float, high: float, max_count: int) -> list[float]:
    """Return about `max_count` or fewer round values between `low` and `high`."""
    step = round_down_length((high - low) / max_count * 2.5)
    return [index * step for index in range(int(np.ceil(low / step)), int(high // step) + 1)]


def round_down_length(length: float) -> float:
    """Round `length` down to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** np.floor(np.log10(length))
    return float(max(factor * power for factor in (1, 2, 5) if factor * power <= length * 1.000001))
