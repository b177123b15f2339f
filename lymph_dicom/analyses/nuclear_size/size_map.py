"""The map of nuclear size, and the hot spots in it."""

import cv2
import numpy as np
from numpy.typing import NDArray

from lymph_dicom.analyses.nuclear_size import classification
from lymph_dicom.analyses.nuclear_size.classification import CLASSES, EXCLUDED
from lymph_dicom.analyses.nuclear_size.nucleus_table import NucleusTable
from lymph_dicom.analyses.nuclear_size.sampling import CELLS_PER_BLOCK
from lymph_dicom.analyses.nuclear_size.summary import MEAN
from lymph_dicom.geometry.grid import sum_neighbors
from lymph_dicom.result import HotSpot, SizeMap
from lymph_dicom.roi.polygons import extract_polygons

MIN_NEIGHBORHOOD_COUNT = 20  # nuclei in a cell and its eight neighbors; with fewer it has no value
# Smoothing rounds the corners of a focus, so this is below the 0.1 mm² that must be found.
MIN_HOT_SPOT_MM2 = 0.09
MIN_HOT_SPOT_NUCLEUS_COUNT = 150  # more than two samples contain, so that sampling noise raises none
# Where the whole slide lies on a class boundary, half of its area exceeds it by chance.
MIN_HOT_SPOT_DIAMETER_RATIO = 1.05


def compute_size_map(table: NucleusTable) -> SizeMap:
    """Apply the vote to the neighborhood of each cell."""
    plan, thresholds, rule = table.plan, table.thresholds, table.rule
    centroids_um, diameters_um = table.nuclei.centroid_um, table.nuclei.diameter_um
    classes = classification.classify_diameters(diameters_um, thresholds)
    # Nuclei over the size limit count as large here, so that a focus of them is not a hole in the map.
    classes[diameters_um > thresholds.cut_offs_um[-1]] = len(CLASSES) - 1
    included = table.is_mapped & (classes != EXCLUDED)
    centroids_um, diameters_um, classes = centroids_um[included], diameters_um[included], classes[included]
    grid, in_area = plan.cells, plan.cells.rasterize_shape(plan.area_um)

    def sum_cells(weights: NDArray[np.generic] | None) -> NDArray[np.floating]:
        """A sample has the area of one cell, and represents every cell of its block."""
        sums = grid.sum_points(centroids_um, weights)
        if not plan.is_sampled:
            return sums
        sample_sums = _expand_blocks(plan.blocks.sum_points(centroids_um, weights)) * in_area
        return np.where(_expand_blocks(plan.complete_blocks), sums, sample_sums)

    counts, weights = sum_cells(None), classification.get_vote_weights(diameters_um, rule)
    has_value = (counts > 0) & (sum_neighbors(counts, 1) >= MIN_NEIGHBORHOOD_COUNT)
    votes = [sum_neighbors(sum_cells(weights * (classes == index)), 1) for index in range(len(CLASSES))]
    squares, cubes = (sum_neighbors(sum_cells(diameters_um**power), 1) for power in (2, 3))
    return SizeMap(
        origin_um=grid.origin_um,
        cell_um=grid.cell_um,
        diameter_um=np.divide(cubes, squares, out=np.full(grid.shape, np.nan, np.float32), where=has_value),
        category=np.where(has_value, np.argmax(votes, axis=0), -1).astype(np.int8),
        sampled=plan.is_sampled,
    )


def find_hot_spots(table: NucleusTable, size_map: SizeMap) -> tuple[HotSpot, ...]:
    """Return the connected areas of `size_map` whose own vote exceeds the slide's class.

    The largest class is searched first, so that an intermediate margin cannot dilute a large focus.
    """
    plan, slide_class = table.plan, table.slide_class
    if slide_class is None:
        return ()
    hot_spots = []
    is_available = np.ones(size_map.category.shape, bool)
    min_diameter_um = MIN_HOT_SPOT_DIAMETER_RATIO * table.slide_finding.measurements[MEAN]
    for class_index in range(len(CLASSES) - 1, slide_class, -1):
        mask = (size_map.category >= class_index) & is_available
        _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
        areas_mm2 = statistics[1:, cv2.CC_STAT_AREA] * size_map.cell_um**2 / 1e6
        for label in 1 + np.flatnonzero(areas_mm2 >= MIN_HOT_SPOT_MM2):
            component = labels == label
            shape_um = extract_polygons(plan.cells.to_shape(component) & plan.area_um)
            if shape_um.area < MIN_HOT_SPOT_MM2 * 1e6:
                continue
            finding = table.summarize_area(shape_um)
            if (
                finding.verdict in CLASSES[slide_class + 1 :]
                and sum(finding.counts[name] for name in CLASSES) >= MIN_HOT_SPOT_NUCLEUS_COUNT
                and finding.measurements[MEAN] >= min_diameter_um
            ):
                hot_spots.append(HotSpot(shape_um, finding))
                # The smoothed margin of a hot spot is not a second hot spot.
                is_available &= sum_neighbors(component.astype(float), 2) < 0.5
    return tuple(
        sorted(hot_spots, key=lambda spot: (CLASSES.index(spot.verdict), spot.area_mm2), reverse=True)
    )


def _expand_blocks(values: NDArray[np.generic]) -> np.ndarray:
    return values.repeat(CELLS_PER_BLOCK, axis=0).repeat(CELLS_PER_BLOCK, axis=1)
