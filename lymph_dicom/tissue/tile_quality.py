"""Maps blur, folds and stains other than H&E in the pixels of one tile.

Every check uses a sliding window over the tile, so its result does not depend on any region's size.
docs/validation.md gives the error rates of the thresholds.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from lymph_dicom.geometry.types import Rgb
from lymph_dicom.reasons import Reason, ReasonCode
from lymph_dicom.tissue.features import DETAIL_MPP, Mask, compute_optical_density, is_stained

Plane = NDArray[Any]  # float32; OpenCV's annotations do not preserve the dtype

CELL_UM = 8
MAX_BLOCK_FAILURE_FRACTION = 0.25
COLOR_SAMPLE_COUNT = 4  # along a cell's side: about 2 µm/px, since JPEG subsamples the chroma
MIN_TEXTURE = 6  # edge strength that makes a colorless cell tissue

FOCUS_WINDOW_CELLS = 5
# Edge strength at each pyramid level over that at the next. The ratios depend little on stain depth or
# nuclear size, so no class is favored. The coarser ones detect heavy blur, where noise resembles detail.
MIN_EDGE_RATIOS = (0.36, 0.45, 0.45)
MIN_EDGE_STRENGTH = 1.2  # at the second level; weaker edges are sensor noise

STAIN_WINDOW_CELLS = 9
# Optical density to eosin concentration, for the stain vectors of Ruifrok and Johnston 2001. The result
# is 0 for any mixture of hematoxylin and DAB.
EOSIN_WEIGHTS = np.array([[-1.005, 1.132, -0.475]], np.float32)
MIN_EOSIN_RATIO = 0.05  # of the density in green
MIN_EOSIN_VARIATION = 0.12  # of the standard deviation in green
MIN_PINK_FRACTION = 0.02
MAX_BROWN_FRACTION = 0.12
MAX_NUCLEAR_REDDENING = 0.025

MIN_FOLD_RATIO = 1.5  # of the tile's median; two layers of tissue have twice the density of one
MIN_FOLD_GAP_DENSITY = 0.4  # in green, between the nuclei


class TileIssue(IntEnum):
    NONE = 0
    BLURRED = 1
    FOLDED = 2
    DAB = 3
    NO_EOSIN = 4
    SWAPPED_CHANNELS = 5


_NOT_HE = "the stain does not look like H&E"
REASONS = {
    TileIssue.BLURRED: Reason(ReasonCode.BLURRED, "the tissue is blurred"),
    TileIssue.FOLDED: Reason(ReasonCode.FOLDED, "the tissue is folded"),
    TileIssue.DAB: Reason(ReasonCode.WRONG_STAIN, f"{_NOT_HE}: it is brown, as with DAB"),
    TileIssue.NO_EOSIN: Reason(ReasonCode.WRONG_STAIN, f"{_NOT_HE}: it lacks eosin"),
    TileIssue.SWAPPED_CHANNELS: Reason(
        ReasonCode.WRONG_STAIN, f"{_NOT_HE}: its nuclei are red, as when red and blue are swapped"
    ),
}


@dataclass(frozen=True, eq=False)
class TileQuality:
    """One value for each cell of about CELL_UM, in a grid that covers the tile exactly."""

    issues: NDArray[np.uint8]  # TileIssue values
    tissue_mask: Mask
    cell_size_px: tuple[float, float]  # width, height

    def count_issues(self, selection: Mask | tuple[slice, slice]) -> NDArray[np.integer]:
        """Count the tissue cells in `selection` by TileIssue."""
        return np.bincount(self.issues[selection][self.tissue_mask[selection]], minlength=len(TileIssue))

    def find_failed_boxes(self, bounds_px: NDArray[np.floating]) -> Mask:
        """Mark the rows (left, top, right, bottom) of `bounds_px` that `check_block` rejects for an issue."""
        cells = bounds_px / np.tile(self.cell_size_px, 2)
        cells = np.hstack([cells[:, :2] + 1e-6, np.ceil(cells[:, 2:] - 1e-6)])
        left, top, right, bottom = cells.clip(0, np.tile(self.issues.shape[::-1], 2)).astype(int).T
        excess = self.tissue_mask * ((self.issues > 0) - MAX_BLOCK_FAILURE_FRACTION)
        sums = cv2.integral(excess)
        return sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left] > 0

    def check_block(self, left: int, top: int, right: int, bottom: int) -> Reason | None:
        """Return the reason to exclude the block with these pixel bounds from the vote, if any."""
        start = (np.array([left, top]) / self.cell_size_px + 1e-6).astype(int)
        stop = np.ceil(np.array([right, bottom]) / self.cell_size_px - 1e-6).astype(int)
        counts = self.count_issues(np.s_[start[1] : stop[1], start[0] : stop[0]])
        if not counts.any():
            return Reason(ReasonCode.NO_TISSUE, "there is no tissue")
        return select_reason(counts, MAX_BLOCK_FAILURE_FRACTION)


def select_reason(issue_counts: NDArray[np.integer], max_failure_fraction: float) -> Reason | None:
    """Return the most frequent issue's reason if over `max_failure_fraction` of the cells have an issue."""
    if issue_counts[1:].sum() <= max_failure_fraction * issue_counts.sum():
        return None
    return REASONS[TileIssue(1 + int(issue_counts[1:].argmax()))]


def assess_tile(pixels: Rgb, mpp: float, region_mask: Mask | None = None) -> TileQuality:
    """Map the issues of `pixels`, which have `mpp` µm/px and no padding.

    With a `region_mask` of the same size, only the cells that touch it count as tissue.
    """
    size_px = np.array(pixels.shape[1::-1])
    column_count, row_count = np.maximum(1, np.round(size_px * mpp / CELL_UM)).astype(int).tolist()
    if mpp < DETAIL_MPP:
        pixels = _resize_area(pixels, *np.ceil(size_px * mpp / DETAIL_MPP).astype(int).tolist())
    grid = _Grid(column_count, row_count)
    edge_energies = _measure_edge_energies(pixels, grid)
    densities = compute_optical_density(
        _resize_area(pixels, COLOR_SAMPLE_COUNT * column_count, COLOR_SAMPLE_COUNT * row_count)
    )
    tissue_mask = is_stained(grid.reduce_to_cells(densities)) | (edge_energies[..., 1] > MIN_TEXTURE**2)
    if region_mask is not None:
        tissue_mask &= grid.reduce_to_cells(region_mask) > 0

    issues = np.zeros(tissue_mask.shape, np.uint8)
    if tissue_mask.any():
        # Later entries take precedence: blur also mixes the colors, and DAB also resembles a fold.
        for issue, mask in (
            (TileIssue.FOLDED, _detect_folds(densities, tissue_mask, grid)),
            *_detect_stain_issues(densities, tissue_mask, grid).items(),
            (TileIssue.BLURRED, _detect_blur(edge_energies)),
        ):
            # A window passes if part of it is good, so failures are extended by a window's radius.
            confirmed = cv2.medianBlur(mask.view(np.uint8), 3) * tissue_mask
            issues[cv2.dilate(confirmed, np.ones((FOCUS_WINDOW_CELLS,) * 2, np.uint8)) > 0] = issue
    return TileQuality(issues, tissue_mask, (size_px[0] / column_count, size_px[1] / row_count))


@dataclass(frozen=True)
class _Grid:
    column_count: int
    row_count: int

    def reduce_to_cells(self, values: NDArray[np.generic]) -> Plane:
        return _resize_area(values.astype(np.float32, copy=False), self.column_count, self.row_count)


def _resize_area(values: np.ndarray, width: int, height: int) -> np.ndarray:
    return cv2.resize(values, (width, height), interpolation=cv2.INTER_AREA)


def _measure_edge_energies(pixels: Rgb, grid: _Grid) -> Plane:
    """Return the mean squared Laplacian of each cell, with one channel for each pyramid level."""
    gray = cv2.GaussianBlur(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32), (5, 5), 0.7)
    energies = []
    for _ in range(len(MIN_EDGE_RATIOS) + 1):
        energies.append(grid.reduce_to_cells(np.square(cv2.Laplacian(gray, -1))))
        gray = cv2.pyrDown(gray)
    return np.dstack(energies)


def _detect_blur(edge_energies: Plane) -> Mask:
    strengths = np.sqrt(np.abs(cv2.blur(edge_energies, (FOCUS_WINDOW_CELLS,) * 2)))
    lacks_detail = (strengths[..., :-1] < strengths[..., 1:] * MIN_EDGE_RATIOS).any(axis=-1)
    return lacks_detail | (strengths[..., 1] < MIN_EDGE_STRENGTH)


def _detect_folds(densities: Plane, tissue_mask: Mask, grid: _Grid) -> Mask:
    """Find bands that are denser than the tile in both dyes and also between the nuclei.

    A lymphoid aggregate is denser in hematoxylin only.
    """
    red, green, blue = cv2.split(densities)
    gaps = cv2.erode(green, np.ones((3, 3), np.uint8))
    cells = cv2.medianBlur(grid.reduce_to_cells(np.dstack([red + blue, green - red, gaps])), 3)
    limits = MIN_FOLD_RATIO * np.maximum(np.median(cells[tissue_mask], axis=0), 0.02)
    dense = (cells > limits).all(axis=-1) & (cells[..., 2] > MIN_FOLD_GAP_DENSITY)
    # Smaller dense spots are vessels and clumps of cells.
    return cv2.morphologyEx(dense.view(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8)).view(bool)


def _detect_stain_issues(densities: Plane, tissue_mask: Mask, grid: _Grid) -> dict[TileIssue, Mask]:
    red, green, blue = cv2.split(densities)
    eosin = cv2.transform(densities, EOSIN_WEIGHTS)

    def expand_cells(cells: NDArray[np.generic]) -> np.ndarray:
        return cells.repeat(COLOR_SAMPLE_COUNT, axis=0).repeat(COLOR_SAMPLE_COUNT, axis=1)

    def sum_windows(cells: Plane) -> Plane:
        return np.asarray(cv2.blur(cells * tissue_mask, (STAIN_WINDOW_CELLS,) * 2), np.float32)

    tissue_fraction = sum_windows(np.ones(tissue_mask.shape, np.float32)) + 1e-6

    def compute_mean(values: NDArray[np.generic]) -> Plane:
        return sum_windows(grid.reduce_to_cells(values)) / tissue_fraction

    def compute_std(values: Plane) -> Plane:
        return np.sqrt(np.maximum(compute_mean(values * values) - compute_mean(values) ** 2, 0))

    def compute_blueness(darkness: Plane, min_z_score: float) -> Plane:
        """Return the relative blueness of the pixels whose `darkness` exceeds `min_z_score`."""
        selected = darkness >= expand_cells(compute_mean(darkness) + min_z_score * compute_std(darkness))
        return compute_mean((red - blue) * selected) / (compute_mean((red + green + blue) * selected) + 1e-6)

    # Differences between channels do not depend on the exposure, which is low in camera images.
    pink = (green - red > 0.08) & (green > blue) & (green - red > 0.4 * (green - blue))
    brown = (blue - green > 0.03 + 0.15 * (green - red)) & (green > red)
    low_eosin = compute_mean(eosin) < MIN_EOSIN_RATIO * compute_mean(green)
    constant_eosin = compute_std(eosin) < MIN_EOSIN_VARIATION * compute_std(green)
    # In H&E the darkest pixels are the bluest. Blood is dark and red, but absorbs less red than nuclei do.
    pale_blueness = compute_blueness(-(red + blue), 0)
    red_nuclei = (compute_blueness(red + blue, 1.3) < pale_blueness - MAX_NUCLEAR_REDDENING) & (
        compute_blueness(red, 1.3) < pale_blueness
    )
    return {
        # Swapped channels affect the whole tile; local red nuclei are blood or pigment.
        TileIssue.SWAPPED_CHANNELS: np.full_like(red_nuclei, red_nuclei[tissue_mask].mean() > 0.5),
        TileIssue.NO_EOSIN: low_eosin & (constant_eosin | (compute_mean(pink) < MIN_PINK_FRACTION)),
        TileIssue.DAB: low_eosin & (compute_mean(brown) > MAX_BROWN_FRACTION),
    }
