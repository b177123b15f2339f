"""The tiles that do not vote, and the rule for when too few remain to give a class."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import shapely
from numpy.typing import NDArray

from lymph_dicom.analyses.nuclear_size.sampling import CELLS_PER_BLOCK, SamplingPlan
from lymph_dicom.analyses.nuclear_size.scan import SlideScan
from lymph_dicom.geometry.types import Points
from lymph_dicom.reasons import Reason, ReasonCode
from lymph_dicom.result import ExcludedArea
from lymph_dicom.roi.polygons import extract_polygons
from lymph_dicom.tissue.quality import MIN_TISSUE_FRACTION, SUFFICIENT_TISSUE_UM2, check_header_stain

NOT_LYMPHOID = Reason(ReasonCode.NOT_LYMPHOID, "the tissue does not look lymphoid")
# The remainder votes if it is a minimum fraction of the tissue, or if it is large. Otherwise the least
# blurred tiles would give a blurred scan a class, and a lymphocyte aggregate would give a carcinoma one.
MIN_PASSED_FRACTION, MIN_LYMPHOID_FRACTION, SUFFICIENT_USABLE_MM2 = 0.2, 1 / 3, 1.0
# The tissue check tends to decline a focus of very large cells, with logits just below zero. Mapping such
# tissue lets it raise a hot spot, which is a smaller error than hiding it.
MIN_UNCERTAIN_LOGIT = -3.0


@dataclass(frozen=True)
class Exclusions:
    areas: tuple[ExcludedArea, ...]  # disjoint
    background_um: shapely.Geometry  # blocks that are nearly empty; their few nuclei still vote
    sampling_factor: float  # the area of tissue that a unit of voting area represents
    header_reason: Reason | None  # applies to every area
    uncertain_um: shapely.Geometry  # not lymphoid by a small margin: it does not vote, but it is mapped

    @classmethod
    def from_scan(cls, scan: SlideScan, plan: SamplingPlan) -> Self:
        failed_areas = scan.list_failed_areas()
        areas = [area for area in failed_areas if area.reason.code != ReasonCode.NO_TISSUE]
        background_um = shapely.union_all([area.shape_um for area in failed_areas if area not in areas])
        pooling_radius = CELLS_PER_BLOCK if plan.is_sampled else 1
        other_um = scan.find_other_tissue(plan.cells, pooling_radius, 0) & plan.area_um
        other_um = extract_polygons(other_um - shapely.union_all([area.shape_um for area in failed_areas]))
        if not other_um.is_empty:
            areas.append(ExcludedArea(other_um, NOT_LYMPHOID))
        return cls(
            tuple(areas),
            background_um,
            plan.area_um.area / max(plan.voting_um.area, 1e-9),
            check_header_stain(scan.slide),
            extract_polygons(
                other_um - scan.find_other_tissue(plan.cells, pooling_radius, MIN_UNCERTAIN_LOGIT)
            ),
        )

    @cached_property
    def excluded_um(self) -> shapely.Geometry:
        return shapely.union_all([area.shape_um for area in self.areas])

    def locate_points(self, points_um: Points) -> NDArray[np.int8]:
        """Return the index of the area that contains each point, or -1."""
        indices = np.full(len(points_um), -1, np.int8)
        for index, area in enumerate(self.areas):
            shapely.prepare(area.shape_um)
            indices[shapely.intersects_xy(area.shape_um, points_um)] = index
        return indices

    def subtract_from(self, shape_um: shapely.Geometry) -> shapely.Geometry:
        """Return the tissue in `shape_um` that passed every check."""
        return extract_polygons(shape_um - self.excluded_um - self.background_um)

    def check_area(self, shape_um: shapely.Geometry) -> Reason | None:
        """Return why too little of the scanned `shape_um` is usable for a class, or None."""
        if self.header_reason:
            return self.header_reason
        tissue_um2 = max(0, shape_um.area - (shape_um & self.background_um).area)
        if tissue_um2 < min(MIN_TISSUE_FRACTION * shape_um.area, SUFFICIENT_TISSUE_UM2):
            return Reason(ReasonCode.NO_TISSUE, "the region is nearly empty")
        excluded_um2 = {area.reason: (shape_um & area.shape_um).area for area in self.areas}
        other_um2 = excluded_um2.pop(NOT_LYMPHOID, 0)
        passed_um2 = tissue_um2 - sum(excluded_um2.values())
        if (passed_um2 - other_um2) * self.sampling_factor >= SUFFICIENT_USABLE_MM2 * 1e6:
            return None
        if passed_um2 < MIN_PASSED_FRACTION * tissue_um2:
            return max(excluded_um2, key=excluded_um2.__getitem__)
        return NOT_LYMPHOID if passed_um2 - other_um2 < MIN_LYMPHOID_FRACTION * passed_um2 else None

    def list_notes(self, scanned_um: shapely.Geometry) -> Iterator[str]:
        for area in self.areas:
            if fraction := (scanned_um & area.shape_um).area / scanned_um.area:
                yield f"Excluded from the vote: {100 * fraction:.3g}% of the area, where {area.reason.text}."
