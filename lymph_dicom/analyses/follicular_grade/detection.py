"""Detects follicles on the CD20 slide, and selects the high-power fields inside them."""

import math
from itertools import product

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from lymph_dicom.analyses.common.patches import compute_overlap_um2, convert_mask_to_polygons
from lymph_dicom.analyses.follicular_grade.registration import compute_saturation, register_sections
from lymph_dicom.geometry.types import PixelBox, Points, Rgb
from lymph_dicom.roi.polygons import Area, extract_polygons
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.tissue.features import BLUE, GREEN, RED

FIELD_MM2, FIELD_ASPECT = 0.159, 2165 / 1365
FIELD_UM = 1000 * math.sqrt(FIELD_MM2 * FIELD_ASPECT), 1000 * math.sqrt(FIELD_MM2 / FIELD_ASPECT)
MIN_FOLLICLE_OVERLAP_UM2 = 0.75 * FIELD_MM2 * 1e6  # of one field
WINDOW_UM = 92  # 400 pixels at 40x
DEFAULT_THRESHOLD = 0.5
MAX_BACKGROUND_SATURATION = 0.04
MIN_EXPLAINED_VARIANCE = 0.75  # splitting a single Gaussian mode explains 0.64
OVERVIEW_PX, OVERVIEW_MPP_RANGE = 1200, (2.0, 18.4)  # the upper limit is the paper's 0.5x


def find_follicles(slide: SlideReader, cd20_slide: SlideReader) -> tuple[Area, float]:
    """Return the follicles' area on the H&E `slide`, and the registration's agreement."""
    mpp = float(np.clip(max(*slide.size_um, *cd20_slide.size_um) / OVERVIEW_PX, *OVERVIEW_MPP_RANGE))
    box = PixelBox.from_bounds((0, 0, *slide.size_um), mpp)
    cd20_pixels = cd20_slide.read_region(PixelBox.from_bounds((0, 0, *cd20_slide.size_um), mpp), mpp)
    registration = register_sections(slide.read_region(box, mpp), cd20_pixels)
    mask = _compute_follicle_mask(registration.warp_image(cd20_pixels, (box.height, box.width)), mpp)
    follicles_um = convert_mask_to_polygons(mask, box, mpp) & shapely.box(0, 0, *slide.size_um)
    return extract_polygons(follicles_um), registration.agreement


def _compute_follicle_mask(cd20_pixels: Rgb, mpp: float) -> NDArray[np.bool_]:
    """Mark the pixels whose window has a high mean saturation and the brown color of DAB."""
    window = (round(WINDOW_UM / mpp) | 1,) * 2
    saturation = np.asarray(cv2.blur(compute_saturation(cd20_pixels), window), np.float32)
    color = np.asarray(cv2.blur(cd20_pixels, window), int)
    brown = (color[..., RED] > color[..., GREEN]) & (color[..., GREEN] >= color[..., BLUE])
    # Windows that overlap the background would form a third mode.
    tissue = cv2.erode((saturation > MAX_BACKGROUND_SATURATION).view(np.uint8), np.ones(window, np.uint8))
    return brown & (saturation > _compute_threshold(saturation[tissue.view(bool)]))


def _compute_threshold(saturations: NDArray[np.float32]) -> float:
    """Return Otsu's threshold if `saturations` is bimodal, else DEFAULT_THRESHOLD."""
    if not len(saturations):
        return DEFAULT_THRESHOLD
    threshold = (cv2.threshold((saturations * 255).astype(np.uint8), 0, 1, cv2.THRESH_OTSU)[0] + 1) / 255
    modes = saturations[saturations > threshold], saturations[saturations <= threshold]
    within_variance = sum(mode.var() * len(mode) for mode in modes if len(mode)) / len(saturations)
    is_bimodal = within_variance < (1 - MIN_EXPLAINED_VARIANCE) * saturations.var()
    return threshold if is_bimodal else DEFAULT_THRESHOLD


def select_high_power_fields(area_um: Area) -> Points:
    """Return the centers of disjoint fields that lie mostly in `area_um`. Each polygon has its own grid."""
    selected_um = np.empty((0, 2))
    for polygon in sorted(shapely.get_parts(area_um), key=lambda polygon: -polygon.area):
        if polygon.area <= MIN_FOLLICLE_OVERLAP_UM2:
            break
        shapely.prepare(polygon)
        centers_um = max(
            (_find_grid_fields(polygon, offset) for offset in product((0, 0.5), repeat=2)), key=len
        )
        overlaps = ((abs(centers_um[:, None] - selected_um) / FIELD_UM).max(axis=2) < 1).any(axis=1)
        selected_um = np.concatenate([selected_um, centers_um[~overlaps]])
    return selected_um


def _find_grid_fields(polygon: shapely.Polygon, offset: tuple[float, ...]) -> Points:
    """Use the grid that is centered on `polygon` and then shifted by `offset` fields."""
    low, high = np.reshape(polygon.bounds, (2, 2))
    radius = np.ceil((high - low) / FIELD_UM / 2).astype(int)
    steps = np.indices(2 * radius[::-1] + 1).reshape(2, -1).T[:, ::-1] - radius + offset
    centers_um = (low + high) / 2 + steps * FIELD_UM
    centers_um = centers_um[shapely.contains_xy(polygon, centers_um)]
    return centers_um[compute_overlap_um2(polygon, centers_um, *FIELD_UM) > MIN_FOLLICLE_OVERLAP_UM2]
