import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.segmentation.measurement import measure_nuclei


def measure_labels(labels, mpp=0.25):
    image = PixelBox(0, 0, *labels.shape[::-1])
    return measure_nuclei(labels.astype(np.int32), image, mpp, image)


@pytest.mark.parametrize("radius_px", [7, 12, 25])
def test_measure_nuclei_recovers_disc_geometry(radius_px):
    y, x = np.mgrid[:80, :80] + 0.5
    labels = (np.hypot(x - 40.3, y - 35.6) < radius_px).astype(np.int32)
    disc = measure_nuclei(labels, PixelBox(1000, 2000, 80, 80), 0.25, PixelBox(0, 0, 5000, 5000))
    assert disc.area_um2 == pytest.approx([labels.sum() / 16])
    assert disc.diameter_um == pytest.approx([radius_px / 2], rel=0.015)
    assert disc.centroid_um[0] == pytest.approx([1040.3 / 4, 2035.6 / 4], abs=0.04)
    assert shapely.Polygon(*disc.outlines).area == pytest.approx(disc.area_um2[0], rel=0.02)
    assert disc.circularity[0] > 0.93


def test_measure_nuclei_marks_only_image_edge_as_cut():
    labels = np.zeros((40, 40), np.int32)
    labels[10:25, :15], labels[10:25, 25:] = 1, 2
    image = PixelBox(0, 0, 100, 100)
    assert measure_nuclei(labels, PixelBox(0, 30, 40, 40), 0.25, image).cut_by_edge.tolist() == [True, False]
    assert measure_nuclei(labels, PixelBox(60, 30, 40, 40), 0.25, image).cut_by_edge.tolist() == [False, True]


def test_measure_nuclei_fills_holes_and_drops_debris():
    labels = np.zeros((40, 40), np.int32)
    labels[5:25, 5:25], labels[10:20, 10:20], labels[30:33, 30:33] = 1, 0, 2
    assert measure_labels(labels).area_um2.tolist() == [25]


def test_measure_nuclei_gives_line_low_circularity():
    labels = np.eye(100, dtype=np.int32)
    assert measure_labels(labels).circularity[0] < 0.52


@given(arrays(np.int32, (6, 6), elements=st.integers(0, 9)))
def test_measure_nuclei_is_independent_of_touching_and_enclosing_labels(cells):
    labels = cells.repeat(8, axis=0).repeat(8, axis=1)
    separate = [measure_labels(labels == label) for label in np.unique(labels[labels > 0])]
    assert measure_labels(labels).area_um2.tolist() == [nuclei.area_um2[0] for nuclei in separate]
