"""The seven attributes and their moments, against geometry, scikit-image and SciPy."""

import numpy as np
import pytest
import shapely
from scipy import stats
from scipy.special import ellipe
from skimage.measure import shannon_entropy

from lymph_dicom.analyses.morphometry.field_features import FEATURES, MeasuredNuclei, compute_moments
from lymph_dicom.analyses.morphometry.nucleus_features import measure_entropies, measure_shapes
from lymph_dicom.geometry.types import Outlines
from lymph_dicom.segmentation.nuclei import Nuclei
from lymph_dicom.slides.image_reader import ImageReader


def make_ellipse(long_um, short_um, angle_deg=0, center_um=(9000, 7000), vertex_count=360):
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    # y runs down, so anticlockwise is a negative angle.
    points = (long_um * np.cos(angles) + 1j * short_um * np.sin(angles)) * np.exp(-1j * np.radians(angle_deg))
    return np.column_stack([points.real, points.imag]) + center_um


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("angle_deg", [10, 90, 135])
def test_measure_shapes_of_ellipse_matches_geometry(angle_deg, direction):
    outline = make_ellipse(5, 3, angle_deg)[::direction]
    ratio, circularity, area, irregularity, perimeter, orientation = measure_shapes(
        Outlines.from_polygons([make_ellipse(2, 2), outline])
    )

    ring = shapely.LinearRing(outline)
    evenly = shapely.get_coordinates(
        shapely.line_interpolate_point(ring, np.arange(2000) / 2000, normalized=True)
    )
    assert ratio == pytest.approx([1, 5 / 3], rel=2e-3)
    assert circularity == pytest.approx([1, 3 / 5], rel=2e-3)
    assert area == pytest.approx([4 * np.pi, 15 * np.pi], rel=2e-3)
    assert perimeter == pytest.approx([4 * np.pi, 4 * 5 * ellipe(1 - (3 / 5) ** 2)], rel=2e-3)
    assert irregularity == pytest.approx([0, np.linalg.norm(evenly - (9000, 7000), axis=1).var()], abs=2e-3)
    assert orientation[1] == pytest.approx(angle_deg, abs=0.1)


def test_measure_entropies_matches_scikit_image():
    gray = np.random.default_rng(0).integers(0, 256, (100, 3000), np.uint8)
    gray[:, :50], gray[20:60, 2910:2950] = 90, gray[20:60, 2910:2950] // 16
    boxes_px = [(10, 10, 40, 40), (2910, 20, 2950, 60), (100, 0, 200, 100)]
    outlines = Outlines.from_polygons(
        [np.array(shapely.box(*box).exterior.coords[:-1]) * 0.25 for box in boxes_px]
    )

    bits = measure_entropies(ImageReader(np.dstack([gray] * 3), 0.25), outlines, 0.25)

    assert bits == pytest.approx(
        [shannon_entropy(gray[y0:y1, x0:x1]) for x0, y0, x1, y1 in boxes_px], abs=0.02
    )


def test_compute_moments_matches_scipy():
    attributes = np.random.default_rng(1).gamma(2, size=(200, 7))

    expected = [
        attributes.mean(0),
        attributes.var(0),
        stats.skew(attributes),
        stats.kurtosis(attributes, fisher=False),
    ]
    assert compute_moments(attributes) == pytest.approx(np.column_stack(expected).ravel())
    assert len({feature.key for feature in FEATURES}) == 28
    assert np.isfinite(compute_moments(np.ones((30, 7)))).all()


def test_field_features_omit_sparse_fields_and_excluded_nuclei():
    columns = [  # how many, x, each attribute, area, circularity, cut by the edge
        (30, 100, 1, 20, 0.9, False),
        (300, 500, 3, 20, 0.9, False),
        (5, 900, 50, 20, 0.9, False),
        (10, 100, 50, 20, 0.9, True),
        (10, 100, 50, 20, 0.4, False),
        (10, 100, 50, 5, 0.9, False),
    ]
    counts, *by_group = zip(*columns, strict=True)
    x_um, values, *shape = (np.repeat(column, counts) for column in by_group)
    nuclei = Nuclei(Outlines.from_polygons([]), np.column_stack([x_um, np.full(len(x_um), 100)]), *shape)

    fields = MeasuredNuclei(nuclei, np.tile(values, (7, 1)).T).compute_field_features(
        shapely.box(0, 0, 1040, 346)
    )

    assert fields[:, 0].tolist() == [1, 3]
