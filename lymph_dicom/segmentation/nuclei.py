"""Measured nuclei, as columns."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lymph_dicom.geometry.types import Outlines, Points


@dataclass(frozen=True, eq=False)
class Nuclei:
    outlines: Outlines
    centroid_um: Points
    area_um2: NDArray[np.floating]
    circularity: NDArray[np.floating]  # the mean of solidity and area / area of the Feret circle
    cut_by_edge: NDArray[np.bool_]  # by the image's edge, not by that of a region or a tile

    @classmethod
    def concatenate(cls, parts: Sequence["Nuclei"]) -> "Nuclei":
        columns = [np.concatenate([getattr(part, name) for part in parts]) for name in _COLUMNS]
        return cls(Outlines.from_parts([part.outlines for part in parts]), *columns)

    def filter_by_mask(self, mask: NDArray[np.bool_]) -> "Nuclei":
        return Nuclei(self.outlines.filter_by_mask(mask), *(getattr(self, name)[mask] for name in _COLUMNS))

    def __len__(self) -> int:
        return len(self.outlines)

    @cached_property
    def diameter_um(self) -> NDArray[np.floating]:
        """The diameter of the circle with the same area."""
        return 2 * np.sqrt(self.area_um2 / np.pi)


_COLUMNS = [field.name for field in fields(Nuclei)][1:]
