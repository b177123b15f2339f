"""Deterministic selection of the tissue or fields to analyze on a slide that has no ROI."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from lymph_dicom.errors import RegionError
from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.roi.polygons import extract_polygons
from lymph_dicom.roi.types import Region, RegionOrigin, RegionSelection
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.tissue import features
from lymph_dicom.tissue.detection import (
    FIELD_UM,
    TissueGrid,
    detect_tissue,
    detect_tissue_area,
    measure_neighborhood,
)
from lymph_dicom.tissue.features import DETAIL_MPP, GREEN, RED

FIELD_COUNT = 10
CANDIDATE_COUNT = 40
MAX_WHOLE_IMAGE_MM2 = 2
MIN_TISSUE_FRACTION, SOLID_TISSUE_FRACTION, MAX_ARTIFACT_FRACTION = 0.2, 0.9, 0.02
# The cellularity score saturates at this fraction of the best candidates' nuclear area. Otherwise small,
# dark, crowded lymphocytes would always outscore the pale large cells that matter most.
CELLULARITY_SATURATION = 0.7
MIN_CELLULARITY = 0.3
MAX_OVERHANG_UM = 12  # how far a field may extend outside `within_um`
EOSIN_RED_TO_GREEN = 0.2  # the ratio of eosin's densities in these channels
MIN_THRESHOLD_RATIO = 0.65  # of a field's nuclear threshold to the slide's, so that stroma is not split


@dataclass(frozen=True, eq=False)
class _Candidate:
    cell: NDArray[np.integer]
    tissue_fraction: float
    neighborhood_fraction: float
    artifact_fraction: float
    sharpness: float
    hematoxylin: NDArray[np.uint8]  # at each tissue pixel


def select_fields(slide: SlideReader, within_um: shapely.Geometry | None = None) -> RegionSelection:
    """Select a small image whole, and otherwise FIELD_COUNT fields, inside `within_um` if it is given."""
    image_um = shapely.union_all([shapely.box(*bounds_um) for bounds_um in slide.area_bounds_um])
    if within_um is None and image_um.area <= MAX_WHOLE_IMAGE_MM2 * 1e6:
        region = Region(image_um, "Whole image", RegionOrigin.WHOLE_IMAGE)
        return RegionSelection((region,), ("No ROI was given, so the whole image was analyzed.",))

    candidates = [_inspect_cell(slide, cell) for cell in _select_candidates(detect_tissue(slide), within_um)]
    candidates = [candidate for candidate in candidates if candidate.tissue_fraction >= MIN_TISSUE_FRACTION]
    if not candidates and within_um is not None:
        raise RegionError(
            f"No field of {FIELD_UM} µm fits the tissue in the area given. Draw an ROI instead."
        )
    if not candidates:
        raise _build_no_tissue_error(slide)
    row_major_cells = sorted(_select_best_cells(candidates).tolist(), key=lambda cell: cell[::-1])
    regions = tuple(
        Region(
            shapely.box(*_get_bounds_um(np.array(cell))) & image_um, f"Field {number}", RegionOrigin.AUTOMATIC
        )
        for number, cell in enumerate(row_major_cells, start=1)
    )
    notes = ["The fields were chosen automatically, not by a pathologist."]
    if len(regions) < FIELD_COUNT:
        notes.append(f"Only {len(regions)} of the usual {FIELD_COUNT} fields had usable tissue.")
    return RegionSelection(regions, tuple(notes))


def select_tissue(slide: SlideReader) -> RegionSelection:
    """Select a small image whole, and otherwise all of its tissue as one region."""
    if shapely.box(0, 0, *slide.size_um).area <= MAX_WHOLE_IMAGE_MM2 * 1e6:
        return select_fields(slide)
    tissue_um = extract_polygons(detect_tissue_area(slide))
    if tissue_um.is_empty:
        raise _build_no_tissue_error(slide)
    return RegionSelection((Region(tissue_um, "Tissue", RegionOrigin.AUTOMATIC),))


def _build_no_tissue_error(slide: SlideReader) -> RegionError:
    return RegionError(
        f"No tissue was found on {slide.name}. "
        "Check the scan; if it contains a small or very pale section, draw an ROI around it."
    )


def _select_candidates(grid: TissueGrid, within_um: shapely.Geometry | None) -> NDArray[np.integer]:
    indices = np.flatnonzero(grid.tissue_fraction >= MIN_TISSUE_FRACTION)
    if within_um is not None:
        boxes_um = shapely.box(*np.hstack([grid.cells[indices], grid.cells[indices] + 1]).T * FIELD_UM)
        shapely.prepare(within_um)
        indices = indices[shapely.covers(within_um, shapely.buffer(boxes_um, -MAX_OVERHANG_UM))]
    if (is_clean := grid.artifact_fraction[indices] <= MAX_ARTIFACT_FRACTION).any():
        indices = indices[is_clean]
    if not len(indices):
        return grid.cells[indices]
    scores = _score_cellularity(grid.hematoxylin[indices]) ** 2 * grid.neighborhood_fraction[indices] ** 8
    return _select_dispersed_cells(grid.cells[indices], scores, CANDIDATE_COUNT)


def _inspect_cell(slide: SlideReader, cell: NDArray[np.integer]) -> _Candidate:
    pixels = slide.read_region(PixelBox.from_bounds(_get_bounds_um(cell), DETAIL_MPP), DETAIL_MPP)
    tissue = features.compute_tissue_mask(pixels)
    # The worst quadrant counts, since a scanner loses focus in single stripes or tiles.
    halves = (slice(None, len(pixels) // 2), slice(len(pixels) // 2, None))
    quadrants = [
        (rows, columns) for rows in halves for columns in halves if tissue[rows, columns].mean() > 0.1
    ]
    sharpness = min((features.compute_sharpness(pixels[part], tissue[part]) for part in quadrants), default=0)
    densities = features.sample_optical_densities(pixels, tissue)
    hematoxylin = (densities[:, RED] - EOSIN_RED_TO_GREEN * densities[:, GREEN]) * 100
    return _Candidate(
        cell,
        float(tissue.mean()),
        *measure_neighborhood(slide, cell),
        sharpness,
        hematoxylin.clip(0, 255).astype(np.uint8),
    )


def _select_best_cells(candidates: Sequence[_Candidate]) -> NDArray[np.integer]:
    """Fields with artifacts or blur are used only if there are no others; the quality check reports them."""
    candidates = [
        item for item in candidates if item.artifact_fraction <= MAX_ARTIFACT_FRACTION
    ] or candidates
    candidates = [item for item in candidates if item.sharpness >= 1] or candidates
    slide_threshold = _compute_otsu_threshold(np.concatenate([item.hematoxylin for item in candidates]))
    cellularity = _score_cellularity(
        np.array(
            [_measure_nuclear_fraction(item, MIN_THRESHOLD_RATIO * slide_threshold) for item in candidates]
        )
    )
    solidity = np.array(
        [min(item.tissue_fraction / SOLID_TISSUE_FRACTION, item.neighborhood_fraction) for item in candidates]
    )
    focus = np.minimum([item.sharpness / 1.2 for item in candidates], 1)
    scores = (cellularity * focus) ** 3 * solidity**8
    # Return fewer fields rather than add stroma.
    is_cellular = cellularity >= min(MIN_CELLULARITY, cellularity.max())
    cells = np.array([item.cell for item in candidates])
    return _select_dispersed_cells(cells[is_cellular], scores[is_cellular], FIELD_COUNT)


def _measure_nuclear_fraction(candidate: _Candidate, min_threshold: float) -> float:
    """Return the fraction of the area that nuclei cover. A count would favor small cells."""
    threshold = max(_compute_otsu_threshold(candidate.hematoxylin), min_threshold)
    return candidate.tissue_fraction * float((candidate.hematoxylin > threshold).mean())


def _compute_otsu_threshold(values: NDArray[np.uint8]) -> float:
    return cv2.threshold(values, 0, 1, cv2.THRESH_OTSU)[0]


def _score_cellularity(values: NDArray[np.floating]) -> NDArray[np.floating]:
    """Scale `values` to [0, 1] relative to the third highest, so that one outlier has no effect."""
    return np.minimum(values / (CELLULARITY_SATURATION * np.sort(values)[-3:][0] + 1e-6), 1)


def _select_dispersed_cells(
    cells: NDArray[np.integer], scores: NDArray[np.floating], max_count: int
) -> NDArray[np.integer]:
    """Select cells greedily by score times the square root of the distance to the selected cells."""
    scores = scores + 1e-12
    selected = [int(scores.argmax())]
    distances = np.full(len(cells), np.inf)
    while len(selected) < min(max_count, len(cells)):
        distances = np.minimum(distances, np.linalg.norm(cells - cells[selected[-1]], axis=1))
        selected.append(int((scores * np.sqrt(distances)).argmax()))
    return cells[selected]


def _get_bounds_um(cell: NDArray[np.integer]) -> list[float]:
    return (np.concatenate([cell, cell + 1]) * float(FIELD_UM)).tolist()
