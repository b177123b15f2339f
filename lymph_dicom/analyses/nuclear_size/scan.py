"""One pass over the tiles of an area: segmentation, quality check, tissue check and mitosis scores."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import shapely

from lymph_dicom.analyses.base import ProgressCallback
from lymph_dicom.geometry.grid import CellGrid, sum_neighbors
from lymph_dicom.geometry.types import PixelBox, Points, Rgb
from lymph_dicom.reasons import Reason
from lymph_dicom.result import ExcludedArea
from lymph_dicom.roi.polygons import extract_polygons
from lymph_dicom.segmentation.base import Segmenter
from lymph_dicom.segmentation.mitoses import MitosisClassifier
from lymph_dicom.segmentation.nuclei import Nuclei
from lymph_dicom.segmentation.tiling import Tile, scan_tiles, split_bounds
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.tissue.lymphoid import CELL_UM, LymphoidClassifier, compute_nucleus_features
from lymph_dicom.tissue.tile_quality import assess_tile

MAX_QUALITY_BLOCK_UM = 66  # a tile passes or fails in blocks of at most this side length


@dataclass(frozen=True, eq=False)
class _TileScores:
    failed_blocks: list[tuple[shapely.Geometry, Reason]]
    lymphoid_logits: np.ndarray  # rows of (x_um, y_um, logit), for the tissue cells that contain a nucleus
    mitosis_scores: np.ndarray  # rows of (x_um, y_um, score), for the nuclei with a positive score


@dataclass(eq=False)
class SlideScan:
    """The accumulated findings of the tiles scanned so far. A classifier that is None is not applied."""

    slide: SlideReader
    segmenter: Segmenter
    lymphoid_classifier: LymphoidClassifier | None
    mitosis_classifier: MitosisClassifier | None
    _tile_scores: list[_TileScores] = field(default_factory=list)

    def scan_area(self, area_um: shapely.Geometry, progress: ProgressCallback) -> Nuclei:
        """Return the nuclei in `area_um`, and record the scores of its tiles."""
        nuclei, tile_scores = scan_tiles(self.slide, area_um, self.segmenter, self._score_tile, progress)
        self._tile_scores += tile_scores
        return nuclei

    @property
    def mitosis_scores(self) -> np.ndarray:
        """Rows of (x_um, y_um, score) for the nuclei that the classifier accepted."""
        return np.concatenate([np.empty((0, 3)), *(tile.mitosis_scores for tile in self._tile_scores)])

    def list_failed_areas(self) -> list[ExcludedArea]:
        """Merge the blocks that failed the quality check, including empty ones, by reason code."""
        shapes_um, reasons = defaultdict(list), {}
        for tile in self._tile_scores:
            for shape_um, reason in tile.failed_blocks:
                shapes_um[reason.code].append(shape_um)
                reasons[reason.code] = reason
        areas = [
            ExcludedArea(extract_polygons(shapely.union_all(shapes_um[code])), reasons[code])
            for code in reasons
        ]
        return [area for area in areas if not area.shape_um.is_empty]

    def find_other_tissue(self, grid: CellGrid, pooling_radius: int, max_logit: float) -> shapely.Geometry:
        """Return the cells of `grid` whose mean logit within `pooling_radius` cells is below `max_logit`."""
        logits = np.concatenate([np.empty((0, 3)), *(tile.lymphoid_logits for tile in self._tile_scores)])
        return grid.to_shape(
            sum_neighbors(grid.sum_points(logits[:, :2], logits[:, 2] - max_logit), pooling_radius) < -1e-6
        )

    def _score_tile(self, tile: Tile, pixels: Rgb, nuclei: Nuclei, all_nuclei: Nuclei) -> _TileScores:
        mpp = self.segmenter.mpp
        quality, failed_blocks = assess_tile(pixels, mpp), []
        is_usable = np.ones(len(nuclei), bool)
        for bounds_um in split_bounds(tile.core_um.bounds, MAX_QUALITY_BLOCK_UM):
            if reason := quality.check_block(*_to_tile_bounds(tile, bounds_um, mpp)):
                block_um = extract_polygons(tile.core_um & shapely.box(*bounds_um))
                failed_blocks.append((block_um, reason))
                is_usable &= ~shapely.intersects_xy(block_um, nuclei.centroid_um)
        centroids_um = nuclei.centroid_um[is_usable]
        return _TileScores(
            failed_blocks,
            self._score_tissue(tile, pixels, centroids_um, all_nuclei),
            self._score_mitoses(tile, pixels, centroids_um),
        )

    def _score_tissue(self, tile: Tile, pixels: Rgb, centroids_um: Points, all_nuclei: Nuclei) -> np.ndarray:
        if not (self.lymphoid_classifier and len(centroids_um)):
            return np.empty((0, 3))
        mpp = self.segmenter.mpp
        # A core that is narrower than a cell is scored together with the tile's margin.
        low_um, high_um = np.reshape(tile.core_um.bounds, (2, 2))
        padding_um = np.maximum(CELL_UM - (high_um - low_um), 0) / 2
        left, top, right, bottom = _to_tile_bounds(tile, [*low_um - padding_um, *high_um + padding_um], mpp)
        ranges_um = np.add([(top, bottom), (left, right)], [[tile.box.top], [tile.box.left]]) * mpp
        logits = self.lymphoid_classifier.score_cells(
            pixels[top:bottom, left:right],
            mpp,
            all_nuclei.centroid_um - ranges_um[::-1, 0],
            compute_nucleus_features(all_nuclei.area_um2, all_nuclei.circularity),
        )
        counts, y_edges, x_edges = np.histogram2d(
            centroids_um[:, 1], centroids_um[:, 0], logits.shape, ranges_um
        )
        rows, columns = np.nonzero(counts)
        x_um, y_um = ((edges[:-1] + edges[1:]) / 2 for edges in (x_edges, y_edges))
        return np.column_stack([x_um[columns], y_um[rows], logits[rows, columns]])

    def _score_mitoses(self, tile: Tile, pixels: Rgb, centroids_um: Points) -> np.ndarray:
        if not (self.mitosis_classifier and len(centroids_um)):
            return np.empty((0, 3))
        centroids_px = centroids_um / self.segmenter.mpp - (tile.box.left, tile.box.top)
        scores = self.mitosis_classifier.score_nuclei(pixels, centroids_px)
        return np.column_stack([centroids_um, scores])[scores > 0]


def _to_tile_bounds(tile: Tile, bounds_um: Sequence[float], mpp: float) -> list[int]:
    """Convert (left, top, right, bottom) to indices into the tile's pixels that span at least one."""
    box, outer = PixelBox.from_bounds(bounds_um, mpp), tile.box
    left, top = np.clip(
        [box.left - outer.left, box.top - outer.top], 0, [outer.width - 1, outer.height - 1]
    ).tolist()
    return [left, top, min(box.right - outer.left, outer.width), min(box.bottom - outer.top, outer.height)]
