"""The mitotic count, and the search for the most active standard area."""

import cv2
import numpy as np
import shapely

from lymph_dicom.analyses.nuclear_size.nucleus_table import NucleusTable
from lymph_dicom.analyses.nuclear_size.scan import SlideScan
from lymph_dicom.geometry.grid import CellGrid
from lymph_dicom.geometry.types import Points
from lymph_dicom.result import MITOTIC_COUNT_AREA_MM2, Mitoses
from lymph_dicom.roi.polygons import Area, extract_polygons
from lymph_dicom.segmentation.mitoses import select_mitoses

CELL_UM = 64
MAX_CANDIDATE_COUNT = 400  # of centers that are compared exactly
BISECTION_STEP_COUNT = 24
_AREA_UM2 = MITOTIC_COUNT_AREA_MM2 * 1e6


def count_mitoses(table: NucleusTable, scan: SlideScan) -> Mitoses | None:
    """Return the candidates in the segmented tissue that passed every check, or None if there is none."""
    if not scan.mitosis_classifier or table.slide_reason:
        return None
    plan, usable_um = table.plan, table.exclusions.subtract_from(table.passed_um)
    complete_um = searched_um = usable_um
    if plan.is_sampled:
        complete_um = extract_polygons(usable_um & plan.complete_um)
        searched_um = extract_polygons(usable_um & plan.voting_um) | complete_um
    shapely.prepare(searched_um)
    rows = scan.mitosis_scores
    rows = rows[shapely.intersects_xy(searched_um, rows[:, :2])]
    rows = rows[select_mitoses(rows[:, :2], rows[:, 2])]
    rows = rows[np.argsort(-rows[:, 2], kind="stable")]
    return Mitoses(
        positions_um=rows[:, :2],
        probabilities=1 / (1 + np.exp(-rows[:, 2])),
        area_mm2=searched_um.area / 1e6,
        model_name=scan.mitosis_classifier.name,
        model_sha256=scan.mitosis_classifier.sha256,
        most_active_um=find_most_active_area(complete_um, rows[:, :2]),
    )


def find_most_active_area(searched_um: shapely.Geometry, positions_um: Points) -> Area | None:
    """Return the MITOTIC_COUNT_AREA_MM2 of `searched_um` that contains the most `positions_um`.

    It is the part of `searched_um` within a circle, which is larger where it includes gaps. A smaller
    `searched_um` gives None, because a count is never extrapolated.
    """
    if searched_um.area < _AREA_UM2:
        return None
    center = shapely.Point(_find_most_active_center(searched_um, positions_um))
    low_um, high_um = 0.0, 1.01 * center.hausdorff_distance(searched_um.envelope)
    for _ in range(BISECTION_STEP_COUNT):
        radius_um = (low_um + high_um) / 2
        if (searched_um & center.buffer(radius_um)).area < _AREA_UM2:
            low_um = radius_um
        else:
            high_um = radius_um
    return extract_polygons(searched_um & center.buffer(high_um))


def _find_most_active_center(searched_um: shapely.Geometry, positions_um: Points) -> Points:
    grid = CellGrid.from_shape(searched_um, CELL_UM)
    is_searched = grid.rasterize_shape(searched_um)
    if not is_searched.any():  # strips narrower than a cell
        return shapely.get_coordinates(searched_um.representative_point())[0]
    # Rank the centers by the count in a circle without gaps, then correct the best for their gaps.
    diameter = 2 * round(np.sqrt(_AREA_UM2 / np.pi) / CELL_UM) + 1
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter)).astype(float)
    # The small addend selects solid tissue where the counts are equal.
    scores = cv2.filter2D(
        grid.sum_points(positions_um) + 1e-4 * is_searched, -1, disc, borderType=cv2.BORDER_CONSTANT
    )
    centers_um = grid.centers_um[is_searched]
    candidates_um = centers_um[np.argsort(-scores[is_searched], kind="stable")[:MAX_CANDIDATE_COUNT]]
    cell_count = min(round(_AREA_UM2 / CELL_UM**2), len(centers_um) - 1)

    def count_positions(center_um: Points) -> int:
        radius_um = np.partition(np.hypot(*(centers_um - center_um).T), cell_count)[cell_count]
        return int((np.hypot(*(positions_um - center_um).T) <= radius_um).sum())

    return max(candidates_um, key=count_positions)
