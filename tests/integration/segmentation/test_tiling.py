import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import KDTree
from skimage.measure import label, regionprops

from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.segmentation import tiling
from lymph_dicom.segmentation.base import load_segmenter
from lymph_dicom.segmentation.tiling import find_nuclei
from lymph_dicom.slides.image_reader import ImageReader, read_image

PHANTOM = draw_phantom(700, 0.25, 6)
SILHOUETTES = ImageReader(np.dstack([np.where(PHANTOM.labels, 0, 255).astype(np.uint8)] * 3), 0.25)
CENTERS_UM = np.array([nucleus.centroid[::-1] for nucleus in regionprops(PHANTOM.labels)]) / 4 + 0.125


class ThresholdSegmenter:
    """Exact on silhouettes, so that any error is the tiling's."""

    mpp = 0.25

    def __init__(self):
        self.pixel_counts = []

    def label_nuclei(self, pixels):
        self.pixel_counts.append(pixels[..., 0].size)
        return label(pixels[..., 0] < 128, connectivity=1).astype(np.int32)


@settings(max_examples=25)
@given(
    st.integers(90, 800),
    st.lists(st.tuples(st.floats(0, 175), st.floats(0, 175), st.floats(0.1, 120)), min_size=1, max_size=4),
)
def test_find_nuclei_reports_each_nucleus_once_for_any_tiling(core_px, discs):
    area = shapely.union_all([shapely.Point(x, y).buffer(radius) for x, y, radius in discs])
    area &= shapely.box(0, 0, 175, 175)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "CORE_PX", core_px)
        nuclei = find_nuclei(SILHOUETTES, area, ThresholdSegmenter())
    _, nearest = KDTree(CENTERS_UM).query(nuclei.centroid_um)
    assert len(set(nearest)) == len(nuclei)
    assert set(np.flatnonzero(shapely.intersects_xy(area.buffer(-0.1), CENTERS_UM))) <= set(nearest)
    assert shapely.intersects_xy(area.buffer(0.1), CENTERS_UM[nearest]).all()
    assert nuclei.area_um2 == pytest.approx(np.bincount(PHANTOM.labels.ravel())[nearest + 1] / 16)


def test_find_nuclei_segments_only_near_area():
    segmenter = ThresholdSegmenter()
    find_nuclei(SILHOUETTES, shapely.box(5, 5, 15, 15) | shapely.box(150, 150, 160, 160), segmenter)
    assert sum(segmenter.pixel_counts) <= 2 * (2 * tiling.MARGIN_PX + 64) ** 2


def test_find_nuclei_on_real_tissue_is_independent_of_tile_size(data, monkeypatch):
    slide = ImageReader(read_image(min((data / "nuclei/monuseg/images").glob("*.png"))), 0.25)
    area, segmenter = shapely.box(0, 0, *slide.size_um), load_segmenter(None)
    whole = find_nuclei(slide, area, segmenter)
    monkeypatch.setattr(tiling, "CORE_PX", 260)
    tiled = find_nuclei(slide, area, segmenter)
    assert len(tiled) == pytest.approx(len(whole), rel=0.01)
    assert np.median(tiled.diameter_um) == pytest.approx(np.median(whole.diameter_um), rel=0.005)
    assert np.mean(KDTree(whole.centroid_um).query(tiled.centroid_um)[0] < 0.5) > 0.98
