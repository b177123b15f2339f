"""The nuclei of a run, with the regions and checks that decide which of them vote."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import shapely
from numpy.typing import NDArray

from lymph_dicom.analyses.common.regions import Indices, find_first_regions, find_objects_by_region
from lymph_dicom.analyses.nuclear_size import classification
from lymph_dicom.analyses.nuclear_size.classification import EXCLUDED
from lymph_dicom.analyses.nuclear_size.exclusion import Exclusions
from lymph_dicom.analyses.nuclear_size.profile import SizeThresholds, VoteRule
from lymph_dicom.analyses.nuclear_size.sampling import SamplingPlan
from lymph_dicom.analyses.nuclear_size.summary import build_finding
from lymph_dicom.reasons import Reason
from lymph_dicom.result import Category, Detections, Finding, Quantity
from lymph_dicom.roi.types import Region
from lymph_dicom.segmentation.nuclei import Nuclei

# From the Okabe-Ito palette, which is color-blind safe and contrasts with pink and purple.
CATEGORIES = (
    Category("small", (86, 180, 233)),
    Category("intermediate", (240, 228, 66)),
    Category("large", (213, 94, 0)),
    Category("excluded", (150, 150, 150), excluded=True),
)
# In a sampled run, the nuclei that refinement added. Their vote would bias the verdict.
REFINED_CATEGORY = Category("hot spot", (0, 158, 115), excluded=True)
DIAMETER = Quantity("diameter_um", "Diameter", "um")
AREA = Quantity("area_um2", "Area", "um2")
CIRCULARITY = Quantity("circularity", "Circularity", "ratio")


@dataclass(frozen=True, eq=False)
class NucleusTable:
    """Nuclei in excluded tiles or in a failed region do not vote.

    A failed region still has measurements of all its nuclei, and so has the slide if every region failed.
    """

    nuclei: Nuclei
    voter_count: int  # the leading nuclei, which lie in `plan.voting_um`; the rest come from refinement
    regions: Sequence[Region]
    plan: SamplingPlan
    exclusions: Exclusions
    thresholds: SizeThresholds
    rule: VoteRule
    species_reason: Reason | None  # prevents a class, but excludes nothing

    @cached_property
    def region_reasons(self) -> list[Reason | None]:
        return [self.exclusions.check_area(shape_um) for shape_um in self._region_shapes_um]

    @property
    def slide_reason(self) -> Reason | None:
        """Why no region is usable, or None."""
        return self.region_reasons[0] if all(self.region_reasons) else None

    @cached_property
    def passed_um(self) -> shapely.Geometry:
        """The union of the regions that did not fail."""
        regions = zip(self.regions, self.region_reasons, strict=True)
        return shapely.union_all([region.shape_um for region, reason in regions if not reason])

    @cached_property
    def is_usable(self) -> NDArray[np.bool_]:
        """Whether each nucleus passed the checks of its tile and region. If none can, all are measured."""
        is_usable = np.full(len(self.nuclei), bool(self.slide_reason))
        for indices, reason in zip(self._indices_by_region, self.region_reasons, strict=True):
            if not reason:
                is_usable[indices] = self._exclusion_indices[indices] < 0
        return is_usable

    @cached_property
    def is_mapped(self) -> NDArray[np.bool_]:
        """Whether each nucleus contributes to the size map and to hot spots."""
        shapely.prepare(self.exclusions.uncertain_um)
        is_uncertain = shapely.intersects_xy(self.exclusions.uncertain_um, self.nuclei.centroid_um)
        return (self.is_usable | is_uncertain) & self._is_measurable

    @cached_property
    def slide_finding(self) -> Finding:
        """The pooled vote, in which a nucleus counts once however many regions contain it."""
        shape_um = self.plan.voting_um
        if not self.slide_reason:
            shape_um = (self.passed_um & shape_um) - self.exclusions.excluded_um
        return self._summarize_voters(
            np.arange(len(self.nuclei)), self.is_usable, shape_um, self.slide_reason
        )

    @property
    def slide_class(self) -> int | None:
        """The index of the class that a hot spot must exceed, or None if a check prevents any class."""
        if self.slide_reason or self.species_reason:
            return None
        diameters_um = self.nuclei.diameter_um[: self.voter_count][
            (self.is_usable & self._is_measurable)[: self.voter_count]
        ]
        totals = classification.sum_votes(diameters_um, self.thresholds, self.rule)
        return int(totals.argmax()) if totals.any() else None

    def summarize_regions(self) -> list[Finding]:
        findings = []
        is_in_passed_tile, is_any = self._exclusion_indices < 0, np.ones(len(self.nuclei), bool)
        for indices, shape_um, reason in zip(
            self._indices_by_region, self._region_shapes_um, self.region_reasons, strict=True
        ):
            if reason:
                findings.append(self._summarize_voters(indices, is_any, shape_um, reason))
            else:
                shape_um -= self.exclusions.excluded_um
                findings.append(self._summarize_voters(indices, is_in_passed_tile, shape_um, None))
        return findings

    def summarize_area(self, shape_um: shapely.Geometry) -> Finding:
        """Return the vote of all mapped nuclei in `shape_um`, including those from refinement.

        As in the size map, nuclei over the size limit count as large. Otherwise a focus of them would be
        indeterminate, and so raise no hot spot.
        """
        shapely.prepare(shape_um)
        (left, top, right, bottom), (x_um, y_um) = shape_um.bounds, self.nuclei.centroid_um.T
        indices = np.flatnonzero((x_um >= left) & (x_um <= right) & (y_um >= top) & (y_um <= bottom))
        indices = indices[shapely.intersects_xy(shape_um, x_um[indices], y_um[indices])]
        diameters_um = self.nuclei.diameter_um[indices[self.is_mapped[indices]]]
        thresholds = self.thresholds.model_copy(update={"cut_offs": (*self.thresholds.cut_offs[:-1], np.inf)})
        return build_finding(diameters_um, len(indices), shape_um.area, thresholds, self.rule)

    def filter_refined(self, shape_um: shapely.Geometry) -> Self:
        """Return a table without the nuclei that refinement added outside `shape_um`."""
        if self.voter_count == len(self.nuclei):
            return self
        shapely.prepare(shape_um)
        mask = np.ones(len(self.nuclei), bool)
        mask[self.voter_count :] = shapely.intersects_xy(
            shape_um, self.nuclei.centroid_um[self.voter_count :]
        )
        return replace(self, nuclei=self.nuclei.filter_by_mask(mask))

    def build_detections(self) -> Detections:
        nuclei = self.nuclei
        category = np.where(self.is_usable, classification.classify_nuclei(nuclei, self.thresholds), EXCLUDED)
        category[self.voter_count :] = len(CATEGORIES)
        # The last name is selected by the index -1.
        check_names = [
            *(area.reason.code.replace("_", " ") for area in self.exclusions.areas),
            "failed region",
        ]
        exclusion = np.where(
            self.is_usable,
            classification.get_exclusion_reasons(nuclei, self.thresholds),
            np.array(check_names)[self._exclusion_indices],
        )
        exclusion[self.voter_count :] = "not a sample"
        return Detections(
            kind="nucleus",
            categories=(*CATEGORIES, REFINED_CATEGORY) if self.plan.is_sampled else CATEGORIES,
            outlines=nuclei.outlines,
            centroid_um=nuclei.centroid_um,
            category=category,
            region=find_first_regions(self._indices_by_region, len(nuclei)),
            measurements={
                DIAMETER: nuclei.diameter_um,
                AREA: nuclei.area_um2,
                CIRCULARITY: nuclei.circularity,
            },
            exclusion=exclusion,
        )

    @cached_property
    def _is_measurable(self) -> NDArray[np.bool_]:
        return classification.is_measurable(self.nuclei)

    @cached_property
    def _indices_by_region(self) -> list[Indices]:
        return find_objects_by_region(self.regions, self.nuclei.centroid_um)

    @cached_property
    def _exclusion_indices(self) -> NDArray[np.int8]:
        return self.exclusions.locate_points(self.nuclei.centroid_um)

    @cached_property
    def _region_shapes_um(self) -> list[shapely.Geometry]:
        """The part of each region whose nuclei may vote."""
        shapes_um = [region.shape_um for region in self.regions]
        return (
            [shape_um & self.plan.voting_um for shape_um in shapes_um] if self.plan.is_sampled else shapes_um
        )

    def _summarize_voters(
        self,
        indices: Indices,
        is_usable: NDArray[np.bool_],
        shape_um: shapely.Geometry,
        reason: Reason | None,
    ) -> Finding:
        voters = indices[indices < self.voter_count]
        diameters_um = self.nuclei.diameter_um[voters[is_usable[voters] & self._is_measurable[voters]]]
        finding = build_finding(
            diameters_um,
            len(voters),
            shape_um.area,
            self.thresholds,
            self.rule,
            reason or self.species_reason,
        )
        if not self.plan.is_sampled:
            return finding
        return replace(finding, counts={**finding.counts, REFINED_CATEGORY.name: len(indices) - len(voters)})
