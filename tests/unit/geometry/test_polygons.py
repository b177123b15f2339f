import numpy as np
import shapely
from hypothesis import given
from hypothesis import strategies as st

from lymph_dicom.geometry.polygons import rasterize_polygons


def render_polygons(*polygons):
    starts = np.cumsum([0, *map(len, polygons)])
    return rasterize_polygons(
        np.concatenate(polygons, dtype=float), starts, np.arange(len(polygons)) + 1, 40, 30
    )


@given(st.integers(0, 10_000))
def test_rasterize_polygons_pixel_takes_last_polygon_containing_its_center(seed):
    random = np.random.default_rng(seed)
    angles = np.linspace(0, 2 * np.pi, 11, endpoint=False)
    rays = np.column_stack([np.cos(angles), np.sin(angles)])
    stars = [random.uniform(-10, 50, 2) + rays * random.uniform(1, 25, (11, 1)) for _ in range(4)]
    y, x = np.mgrid[:30, :40] + 0.5
    expected = np.zeros((30, 40))
    for value, star in enumerate(stars, 1):
        expected[shapely.contains_xy(shapely.Polygon(star), x, y)] = value

    assert (render_polygons(*stars) == expected).all()


def test_rasterize_polygons_pixel_aligned_square_has_exact_area():
    image = render_polygons([(2, 3), (12, 3), (12, 8), (2, 8)])

    assert image[3:8, 2:12].all() and image.sum() == 50


def test_rasterize_polygons_adjacent_squares_leave_no_gap():
    square = np.array([(0.5, 0.5), (10.5, 0.5), (10.5, 10.5), (0.5, 10.5)])

    assert np.bincount(render_polygons(square, square + np.array([10, 0])).ravel())[1:].tolist() == [100, 100]
