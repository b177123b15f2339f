"""Complete segmentation of selected blocks of a sampled slide."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lymph_dicom.analyses.base import ProgressCallback
from lymph_dicom.analyses.nuclear_size.exclusion import Exclusions
from lymph_dicom.analyses.nuclear_size.nucleus_table import NucleusTable
from lymph_dicom.analyses.nuclear_size.sampling import BLOCK_UM, CELLS_PER_BLOCK, SamplingPlan
from lymph_dicom.analyses.nuclear_size.scan import SlideScan
from lymph_dicom.analyses.nuclear_size.size_map import compute_size_map
from lymph_dicom.geometry.grid import sum_neighbors
from lymph_dicom.result import MITOTIC_COUNT_AREA_MM2
from lymph_dicom.segmentation.nuclei import Nuclei

BlockIndices = NDArray[np.intp]  # flat indices into SamplingPlan.blocks

# The number of blocks that the search for hot spots may refine, which keeps the cost linear in the area.
REFINED_BLOCK_FRACTION, MIN_REFINED_BLOCK_COUNT = 0.04, 48
SEED_FRACTION = 0.25  # of that budget
MITOSIS_AREA_MM2 = 1.15 * MITOTIC_COUNT_AREA_MM2  # with a reserve for tiles that fail a check


def refine_samples(table: NucleusTable, scan: SlideScan, progress: ProgressCallback) -> NucleusTable:
    """Refine where nuclei are largest, then around the confirmed blocks, then where mitoses are densest."""
    plan = table.plan
    budget = max(MIN_REFINED_BLOCK_COUNT, REFINED_BLOCK_FRACTION * plan.area_um.area / BLOCK_UM**2)

    def refine_blocks(table: NucleusTable, indices: BlockIndices) -> NucleusTable:
        plan, added_um = table.plan.add_complete_blocks(indices)
        nuclei = Nuclei.concatenate([table.nuclei, scan.scan_area(added_um, progress)])
        return replace(table, nuclei=nuclei, plan=plan, exclusions=Exclusions.from_scan(scan, plan))

    mitosis_blocks = _select_mitosis_blocks(table, scan) if scan.mitosis_classifier else np.empty(0, np.intp)
    if len(seeds := _select_seed_blocks(plan, _rank_high_blocks(table), SEED_FRACTION * budget)):
        table = refine_blocks(table, seeds)
    neighbors = _select_neighbor_blocks(table.plan, _rank_high_blocks(table), budget)
    return refine_blocks(table, np.union1d(neighbors, mitosis_blocks))


def _rank_high_blocks(table: NucleusTable) -> BlockIndices:
    """Return the blocks with a cell above the slide's class, by decreasing diameter."""
    if table.slide_class is None:
        return np.empty(0, np.intp)
    size_map, (row_count, column_count) = compute_size_map(table), table.plan.blocks.shape
    diameters_um = np.where(size_map.category > table.slide_class, size_map.diameter_um, 0)
    peaks_um = diameters_um.reshape(row_count, CELLS_PER_BLOCK, column_count, CELLS_PER_BLOCK).max(
        axis=(1, 3)
    )
    return np.argsort(-peaks_um.ravel(), kind="stable")[: np.count_nonzero(peaks_um)]


def _select_seed_blocks(plan: SamplingPlan, ranked_indices: BlockIndices, max_count: float) -> BlockIndices:
    """Select blocks that are not adjacent, so that one wide area cannot use the whole budget."""
    seeds: list[int] = []
    is_near_seed = np.zeros(plan.blocks.shape, bool)
    for index in ranked_indices.tolist():
        if len(seeds) < max_count and not is_near_seed.flat[index]:
            seeds.append(index)
            is_near_seed[_get_neighborhood(plan, index, 2)] = True
    return np.array(seeds, np.intp)


def _select_neighbor_blocks(
    plan: SamplingPlan, ranked_indices: BlockIndices, max_count: float
) -> BlockIndices:
    """Select the neighbors of the blocks that remain high after their refinement."""
    is_selected = plan.complete_blocks.copy()
    for index in ranked_indices[plan.complete_blocks.flat[ranked_indices]].tolist():
        if is_selected.sum() < max_count:
            is_selected[_get_neighborhood(plan, index, 1)] = True
    return np.flatnonzero(is_selected)


def _select_mitosis_blocks(table: NucleusTable, scan: SlideScan) -> BlockIndices:
    """Select a compact MITOSIS_AREA_MM2 of usable blocks around the samples with the most mitoses."""
    blocks = table.plan.blocks
    is_usable = blocks.rasterize_shape(table.exclusions.subtract_from(table.plan.voting_um))
    # The small addend selects solid tissue where the counts are equal.
    counts = (blocks.sum_points(scan.mitosis_scores[:, :2]) + 1e-3) * is_usable
    scores = sum_neighbors(sum_neighbors(counts, 2), 2)  # a triangular kernel, about as wide as that area
    centers_um = blocks.centers_um
    distances_um = np.linalg.norm(centers_um[is_usable] - centers_um.reshape(-1, 2)[scores.argmax()], axis=1)
    block_count = round(MITOSIS_AREA_MM2 * 1e6 / BLOCK_UM**2)
    return np.flatnonzero(is_usable)[np.argsort(distances_um, kind="stable")[:block_count]]


def _get_neighborhood(plan: SamplingPlan, index: int, radius: int) -> tuple[slice, ...]:
    return tuple(
        slice(max(0, axis - radius), axis + radius + 1) for axis in divmod(index, plan.blocks.box.width)
    )
