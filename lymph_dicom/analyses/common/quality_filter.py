"""Exclusion of regions that fail a quality check from the slide's vote."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lymph_dicom.analyses.common.regions import Indices
from lymph_dicom.roi.types import Region
from lymph_dicom.segmentation.tiling import THREAD_COUNT
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.tissue.quality import check_region_quality


class RegionQualityFilter:
    """Failed regions do not vote. If all fail, they are all measured and `slide_reason` is set."""

    def __init__(self, slide: SlideReader, regions: Sequence[Region]) -> None:
        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            self.reasons = list(
                pool.map(partial(check_region_quality, slide), [region.shape_um for region in regions])
            )
        all_failed = all(self.reasons)
        self.voting_indices = [index for index, reason in enumerate(self.reasons) if all_failed or not reason]
        self.slide_reason = self.reasons[0] if all_failed else None
        labels = [region.label for region, reason in zip(regions, self.reasons, strict=True) if reason]
        note = f"Left out of the slide's vote for failing a quality check: {', '.join(labels)}."
        self.notes = [note] if labels and not all_failed else []

    def get_voting_mask(self, indices_by_region: Sequence[Indices], object_count: int) -> NDArray[np.bool_]:
        """Return, for each object, whether a voting region contains it."""
        voting_mask = np.zeros(object_count, bool)
        voting_mask[np.concatenate([indices_by_region[index] for index in self.voting_indices])] = True
        return voting_mask
