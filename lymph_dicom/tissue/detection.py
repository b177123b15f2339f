"""Tissue detection at low resolution, on a grid of square cells that covers the whole slide."""

from dataclasses import dataclass
from math import ceil

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from lymph_dicom.geometry.grid import CellGrid
from lymph_dicom.geometry.types import PixelBox, Rgb
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.tissue.features import GREEN, RED, Density, Mask, compute_optical_density, is_stained

FIELD_UM = 256  # the side length of a cell: 1,024 pixels at 40x
OVERVIEW_MPP = 16
FIELD_PX = FIELD_UM // OVERVIEW_MPP
# The tissue border, or an artifact, lowers the score of a cell within this distance.
BORDER_MARGIN_PX, ARTIFACT_MARGIN_PX = 10, 3
OUTLINE_CELL_UM, MIN_CELL_FRACTION, MIN_FRAGMENT_CELL_COUNT = 64, 0.25, 4

MAX_OVERVIEW_PIXELS = 256e6  # to decode; if the coarsest level is larger, the slide is sampled instead
MIN_PROBE_COUNT, MAX_PROBE_COUNT, SUFFICIENT_HIT_COUNT = 500, 10_000, 60

MIN_DARK_DENSITY = 0.4  # gray of this density is not background
FOLD_RADIUS_PX = 25  # of the neighborhood that a fold is compared with; a wider fold is not detected
FOLD_DENSITY_RATIO = 1.45  # two layers of tissue have twice the density of one


@dataclass(frozen=True, eq=False)
class TissueGrid:
    """One row for each inspected cell."""

    cells: NDArray[np.integer]  # (n, 2): column, row
    tissue_fraction: NDArray[np.floating]
    neighborhood_fraction: NDArray[np.floating]  # of tissue in the cell and its margin
    artifact_fraction: NDArray[np.floating]  # under ink or in a fold
    hematoxylin: NDArray[np.floating]  # the density in red, which eosin hardly absorbs


def detect_tissue(slide: SlideReader) -> TissueGrid:
    """Inspect every cell, or a random sample of cells if the slide has no level small enough to read."""
    column_count, row_count = (ceil(side_um / FIELD_UM) for side_um in slide.size_um)
    if not _has_overview(slide):
        return _probe_cells(slide, column_count, row_count)
    tissue, artifacts, hematoxylin = _read_maps(
        slide, PixelBox(0, 0, column_count * FIELD_PX, row_count * FIELD_PX)
    )
    return TissueGrid(
        cells=np.indices((row_count, column_count)).reshape(2, -1)[::-1].T,
        tissue_fraction=_average_cells(tissue),
        neighborhood_fraction=_average_cells(tissue, BORDER_MARGIN_PX),
        artifact_fraction=_average_cells(artifacts, ARTIFACT_MARGIN_PX),
        hematoxylin=_average_cells(hematoxylin),
    )


def detect_tissue_area(slide: SlideReader) -> shapely.Geometry:
    """Return all tissue as a union of grid cells in µm, without dust and with small gaps closed."""
    image_um = shapely.box(0, 0, *slide.size_um)
    if not _has_overview(slide):
        grid = CellGrid.from_shape(image_um, FIELD_UM)
        probes = [_read_probe(slide, column, row) for row, column in np.ndindex(grid.shape)]
        is_tissue = _is_tissue(compute_optical_density(np.reshape(probes, (-1, 4, 3)))).any(axis=1)
        return grid.to_shape(np.reshape(is_tissue, grid.shape)) & image_um
    grid = CellGrid.from_shape(image_um, OUTLINE_CELL_UM)
    pixels = slide.read_region(grid.split_cells(OUTLINE_CELL_UM // OVERVIEW_MPP).box, OVERVIEW_MPP)
    tissue = _is_tissue(compute_optical_density(pixels)).astype(np.float32)
    mask = (cv2.resize(tissue, grid.shape[::-1], interpolation=cv2.INTER_AREA) >= MIN_CELL_FRACTION).view(
        np.uint8
    )
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask)
    mask = mask * (statistics[:, cv2.CC_STAT_AREA] >= MIN_FRAGMENT_CELL_COUNT)[np.asarray(labels, np.intp)]
    closed = cv2.morphologyEx(np.pad(mask, 1), cv2.MORPH_CLOSE, np.ones((3, 3)))[1:-1, 1:-1]
    return grid.to_shape(closed > 0) & image_um


def measure_neighborhood(slide: SlideReader, cell: NDArray[np.integer]) -> tuple[float, float]:
    """Return the exact neighborhood and artifact fractions of `cell`, which a probe only estimates."""
    left, top = (cell * FIELD_PX).tolist()
    tissue, artifacts, _ = _read_maps(
        slide, PixelBox(left, top, FIELD_PX, FIELD_PX).add_margin(BORDER_MARGIN_PX)
    )
    window = slice(BORDER_MARGIN_PX - ARTIFACT_MARGIN_PX, ARTIFACT_MARGIN_PX - BORDER_MARGIN_PX)
    return float(tissue.mean()), float(artifacts[window, window].mean())


def _has_overview(slide: SlideReader) -> bool:
    """Return whether `slide` has a level that is small enough to decode completely."""
    pixel_counts = [level.width * level.height for level in slide.levels if level.mpp_x <= OVERVIEW_MPP]
    return min(pixel_counts, default=0) <= MAX_OVERVIEW_PIXELS


def _read_probe(slide: SlideReader, column: int, row: int) -> Rgb:
    # Offset from the cell's center, where four stored tiles meet.
    box = PixelBox(column * FIELD_PX + FIELD_PX // 2 + 1, row * FIELD_PX + FIELD_PX // 2 + 1, 2, 2)
    return slide.read_region(box, OVERVIEW_MPP)


def _read_maps(slide: SlideReader, box: PixelBox) -> tuple[Mask, Mask, NDArray[np.floating]]:
    """Return the tissue mask, the artifact mask and the hematoxylin density of `box`."""
    densities = compute_optical_density(slide.read_region(box, OVERVIEW_MPP))
    tissue = _is_tissue(densities)
    artifacts = _is_ink(densities) | _is_fold(densities, tissue)
    return tissue, artifacts, densities[..., RED] * ~artifacts


def _is_tissue(densities: Density) -> Mask:
    return is_stained(densities) | (densities[..., GREEN] > MIN_DARK_DENSITY)


def _is_ink(densities: Density) -> Mask:
    """Blue and green ink absorb red most; red, brown and black ink absorb blue as much as green."""
    red, green, blue = np.moveaxis(densities, -1, 0)
    return (np.maximum(red, green) > MIN_DARK_DENSITY) & ((red > 1.25 * green) | (blue > 0.9 * green))


def _is_fold(densities: Density, tissue: Mask) -> Mask:
    """A fold is denser than its neighborhood in both dyes; a lymphoid aggregate only in hematoxylin."""
    fold = tissue.copy()
    if not tissue.any():
        return fold
    red, green, blue = np.moveaxis(densities, -1, 0)
    window = slice(FOLD_RADIUS_PX, -FOLD_RADIUS_PX)
    for dye in (red + blue, green - red):
        # The background is filled with the median, or adjacent tissue would appear dense.
        levels = (np.where(tissue, dye, np.median(dye[tissue])) * 64).clip(1, 255).astype(np.uint8)
        medians = cv2.medianBlur(np.pad(levels, FOLD_RADIUS_PX, mode="symmetric"), 2 * FOLD_RADIUS_PX + 1)
        fold &= levels > FOLD_DENSITY_RATIO * medians[window, window]
    # Isolated dark pixels are vessels and cell clusters; a fold is a band.
    return cv2.medianBlur(fold.astype(np.uint8), 3).astype(bool)


def _average_cells(values: NDArray[np.floating] | Mask, margin_px: int = 0) -> NDArray[np.floating]:
    """Average `values` over each cell and its margin, with zeros outside the image."""
    side_px = FIELD_PX + 2 * margin_px
    means = cv2.blur(values.astype(np.float32), (side_px, side_px), borderType=cv2.BORDER_CONSTANT)
    return np.asarray(means[FIELD_PX // 2 :: FIELD_PX, FIELD_PX // 2 :: FIELD_PX], np.float32).ravel()


def _probe_cells(slide: SlideReader, column_count: int, row_count: int) -> TissueGrid:
    """Read a small probe from cells in a seeded random order, until enough of them contain tissue."""
    order = np.random.default_rng(0).permutation(column_count * row_count)[:MAX_PROBE_COUNT]
    cells = np.column_stack([order % column_count, order // column_count])
    probes: list[Rgb] = []
    hit_count = 0
    for column, row in cells.tolist():
        probes.append(_read_probe(slide, column, row))
        hit_count += bool(_is_tissue(compute_optical_density(probes[-1])).all())
        if len(probes) >= MIN_PROBE_COUNT and hit_count >= SUFFICIENT_HIT_COUNT:
            break
    densities = compute_optical_density(np.array(probes).reshape(-1, 4, 3))
    tissue, artifacts = _is_tissue(densities).mean(axis=1), _is_ink(densities).mean(axis=1)
    return TissueGrid(cells[: len(probes)], tissue, tissue, artifacts, densities[..., RED].mean(axis=1))
