from types import SimpleNamespace

import numpy as np

from lymph_dicom.geometry.types import Outlines, PixelBox
from lymph_dicom.web.tile_renderer import TILE_PX, ResultRenderer


def render_squares(corners_um, side_um, mpp):
    """Return the first tile of squares of category 1 whose top-left corners are `corners_um`."""
    offsets_um = side_um * np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    points_um = (corners_um[:, None] + offsets_um).reshape(-1, 2)
    objects = SimpleNamespace(
        outlines=Outlines(points_um, 4 * np.arange(len(corners_um) + 1)),
        centroid_um=corners_um + side_um / 2,
        category=np.ones(len(corners_um), int),
    )
    tile = ResultRenderer(SimpleNamespace(objects=objects)).render_tile(PixelBox(0, 0, TILE_PX, TILE_PX), mpp)
    return np.frombuffer(tile, np.uint8).reshape(TILE_PX, TILE_PX)


def test_render_tile_outlines_touching_objects_separately():
    tile = render_squares(np.array([(10.0, 10.0), (20.0, 10.0)]), 10, 1)
    assert tile[15, 9:31].tolist() == [0, 4, *[3] * 8, 4, 4, *[3] * 8, 4, 0]


def test_render_tile_without_objects_is_empty():
    assert not render_squares(np.empty((0, 2)), 10, 1).any()


def test_render_tile_draws_many_small_objects_as_points():
    corners_um = 32.0 * np.argwhere(np.ones((250, 250)))
    tile = render_squares(corners_um, 4, 16)
    assert np.count_nonzero(tile) == len(corners_um) and tile[0:500:2, 0:500:2].all()
