"""Maps tissue classes, and finds the patches that contain only one class."""

from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from lymph_dicom.analyses.base import ProgressCallback
from lymph_dicom.analyses.common.patches import build_rectangle_polygons, convert_mask_to_polygons
from lymph_dicom.geometry.types import PixelBox, Points
from lymph_dicom.inference.runtime import Network
from lymph_dicom.roi.polygons import Area, extract_polygons
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.slides.resampling import split_box

BACKGROUND, TUMOUR = "background", "tumour"  # the first tissue class and the last
MAX_TISSUE_INTENSITY = 235  # a pixel that is brighter in every channel is background


@dataclass(frozen=True, eq=False)
class TissueMap:
    labels: NDArray[np.uint8]  # indices into the model's tissue classes
    box: PixelBox
    mpp: float
    within_um: Area

    def extract_area(self, label: int) -> Area:
        return extract_polygons(
            convert_mask_to_polygons(self.labels == label, self.box, self.mpp) & self.within_um
        )

    def find_pure_patches(self, label: int, patch_um: float) -> Points:
        """Return the centers of the grid squares of side `patch_um` that contain only `label`."""
        side_px = patch_um / self.mpp
        rows, columns = (
            np.round(np.arange(0, length_px + 0.5, side_px)).astype(int) for length_px in self.labels.shape
        )
        if min(len(rows), len(columns)) < 2:
            return np.empty((0, 2))
        mask = self.labels[: rows[-1], : columns[-1]] == label
        pure_mask = np.logical_and.reduceat(np.logical_and.reduceat(mask, rows[:-1]), columns[:-1], axis=1)
        corner_um = np.array([self.box.left, self.box.top]) * self.mpp
        centers_um = corner_um + (np.argwhere(pure_mask)[:, ::-1] + 0.5) * patch_um
        # The map may extend one pixel beyond the area.
        return centers_um[
            shapely.covers(
                self.within_um.buffer(self.mpp), build_rectangle_polygons(centers_um, patch_um, patch_um)
            )
        ]


def map_tissue(
    slide: SlideReader,
    within_um: Area,
    network: Network,
    mpp: float,
    tile_px: int,
    progress: ProgressCallback,
) -> TissueMap:
    """Segment `within_um` in overlapping tiles, keeping each tile's core, which has full context."""
    box, margin = PixelBox.from_bounds(within_um.bounds, mpp), tile_px // 16
    core_px = tile_px - 2 * margin
    labels = np.zeros((box.height, box.width), np.uint8)
    cores = [
        core
        for core in split_box(box, core_px, core_px)
        if within_um.intersects(shapely.box(*core.to_bounds_um(mpp)))
    ]
    for completed_count, core in enumerate(cores, start=1):
        pixels = slide.read_region(PixelBox(core.left, core.top, core_px, core_px).add_margin(margin), mpp)
        if pixels.min() <= MAX_TISSUE_INTENSITY:
            logits = network(pixels[None])[0, :, margin : margin + core.height, margin : margin + core.width]
            top, left = core.top - box.top, core.left - box.left
            labels[top : top + core.height, left : left + core.width] = logits.argmax(axis=0)
        progress(completed_count, len(cores))
    return TissueMap(labels, box, mpp, within_um)
