"""The coordinate systems and geometric types that slides, regions and results share.

A name ending in `_um` is in image micrometers: from the top-left corner of the finest level, x to
the right and y down. A name ending in `_px` is in continuous pixels, where the first pixel's center
is (0.5, 0.5). A name ending in `_mm` is in the DICOM slide coordinate system.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.floating]  # (n, 2): x, y
Rgb = NDArray[np.uint8]  # (height, width, 3)


@dataclass(frozen=True)
class PixelBox:
    """A rectangle of whole pixels, on a grid whose origin is the image's top-left corner."""

    left: int
    top: int
    width: int
    height: int

    @classmethod
    def from_bounds(cls, bounds_um: Sequence[float], mpp: float) -> PixelBox:
        """Return the smallest box on the `mpp` grid that contains `bounds_um` (left, top, right, bottom)."""
        # Rounding first keeps an edge that lies on the grid from gaining a pixel.
        bounds_px = np.round(np.asarray(bounds_um) / mpp, 6)
        left, top = np.floor(bounds_px[:2])
        right, bottom = np.ceil(bounds_px[2:])
        return cls(int(left), int(top), int(right - left), int(bottom - top))

    @property
    def right(self) -> int:
        return self.left + self.width

    @property
    def bottom(self) -> int:
        return self.top + self.height

    def to_bounds_um(self, mpp: float) -> tuple[float, float, float, float]:
        return self.left * mpp, self.top * mpp, self.right * mpp, self.bottom * mpp

    def add_margin(self, margin: int) -> PixelBox:
        return PixelBox(
            self.left - margin, self.top - margin, self.width + 2 * margin, self.height + 2 * margin
        )


@dataclass(frozen=True, eq=False)
class Outlines:
    """Many polygons in two arrays, because a region can contain a million nuclei.

    Polygon i is `points_um[starts[i]:starts[i + 1]]`. It has no holes, its first point is not
    repeated, and it follows the object's true edge, not the centers of its outermost pixels.
    """

    points_um: Points
    starts: NDArray[np.int64]

    @classmethod
    def from_polygons(cls, polygons_um: Sequence[Points]) -> Outlines:
        points_um = np.concatenate([np.empty((0, 2)), *polygons_um], dtype=np.float32)
        return cls(points_um, _compute_starts([len(polygon) for polygon in polygons_um]))

    @classmethod
    def from_parts(cls, parts: Sequence[Outlines]) -> Outlines:
        parts = [cls.from_polygons([]), *parts]
        return cls(
            np.concatenate([part.points_um for part in parts]),
            _compute_starts(np.concatenate([part.lengths for part in parts])),
        )

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.starts)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __iter__(self) -> Iterator[Points]:
        return (self.points_um[start:end] for start, end in pairwise(self.starts.tolist()))

    def filter_by_mask(self, mask: NDArray[np.bool_]) -> Outlines:
        return Outlines(self.points_um[np.repeat(mask, self.lengths)], _compute_starts(self.lengths[mask]))


def _compute_starts(lengths: Sequence[int] | NDArray[np.int64]) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
