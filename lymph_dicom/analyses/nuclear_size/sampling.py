"""The part of the tissue to segment, where it is too large to segment completely.

The tissue is divided into blocks, and a sample at the center of each is segmented. Only the samples
vote, so the verdict is unbiased. Selected blocks are then refined, that is, segmented completely.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import shapely
from numpy.typing import NDArray

from lymph_dicom.analyses.common.regions import merge_region_shapes
from lymph_dicom.geometry.grid import CellGrid
from lymph_dicom.roi.polygons import extract_polygons
from lymph_dicom.roi.types import Region, RegionOrigin

# A disc of diameter √2 × (BLOCK_UM + SAMPLE_UM) = 453 µm contains a whole sample wherever it lies.
BLOCK_UM = 256
CELLS_PER_BLOCK = 4
SAMPLE_UM = BLOCK_UM // CELLS_PER_BLOCK  # also the side length of a cell of the size map
MAX_COMPLETE_MM2 = 10  # automatically selected tissue above this area is sampled; an ROI never is


@dataclass(frozen=True, eq=False)
class SamplingPlan:
    area_um: shapely.Geometry  # the union of the regions
    voting_um: shapely.Geometry  # the samples, or all of `area_um`
    is_sampled: bool
    blocks: CellGrid
    complete_blocks: NDArray[np.bool_]  # the blocks that are segmented completely

    @classmethod
    def from_regions(cls, regions: Sequence[Region]) -> Self:
        area_um = voting_um = merge_region_shapes(regions)
        blocks = CellGrid.from_shape(area_um, BLOCK_UM)
        is_automatic = all(region.origin == RegionOrigin.AUTOMATIC for region in regions)
        if is_sampled := is_automatic and area_um.area > MAX_COMPLETE_MM2 * 1e6:
            centers_um = blocks.centers_um.reshape(-1, 2)
            samples_um = shapely.box(*np.hstack([centers_um - SAMPLE_UM / 2, centers_um + SAMPLE_UM / 2]).T)
            shapely.prepare(area_um)
            voting_um = extract_polygons(
                shapely.multipolygons(samples_um[shapely.intersects(area_um, samples_um)]) & area_um
            )
        return cls(area_um, voting_um, is_sampled, blocks, np.full(blocks.shape, not is_sampled))

    @property
    def cells(self) -> CellGrid:
        return self.blocks.split_cells(CELLS_PER_BLOCK)

    @property
    def complete_um(self) -> shapely.Geometry:
        """The area that is segmented without gaps."""
        if not self.is_sampled:
            return self.area_um
        return extract_polygons(self.area_um & self.blocks.to_shape(self.complete_blocks))

    def add_complete_blocks(self, indices: NDArray[np.intp]) -> tuple[Self, shapely.Geometry]:
        """Return the plan in which the blocks with flat `indices` are complete, and the added area."""
        complete_blocks = self.complete_blocks.copy()
        complete_blocks.flat[indices] = True
        added_um = extract_polygons(
            self.blocks.to_shape(complete_blocks & ~self.complete_blocks) & self.area_um
        )
        return replace(self, complete_blocks=complete_blocks), extract_polygons(added_um - self.voting_um)

    def list_notes(self) -> list[str]:
        if not self.is_sampled:
            return []
        return [
            f"The {self.area_um.area / 1e6:,.0f} mm² of tissue were sampled: a square of {SAMPLE_UM} µm "
            f"every {BLOCK_UM} µm, so that any focus of 0.5 mm contains one. The verdict and counts are "
            f"of the samples. {self.complete_um.area / 1e6:.1f} mm² with the largest nuclei or the most "
            "mitoses were segmented completely."
        ]
