"""Pixels, micrometers and slide millimeters, checked against highdicom's own transformers."""

import numpy as np
import pytest
from highdicom.spatial import ImageToReferenceTransformer
from hypothesis import given
from hypothesis import strategies as st

from lymph_dicom.errors import SlideError
from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.slides.factory import open_slide
from tests.support.slides import (
    ORIENTATIONS,
    downsample_by_two,
    make_oriented_dataset,
    make_tiled_dataset,
    make_tissue,
    save_datasets,
)

NANOMETER_MM = 1e-6


def make_rotation(angle):
    return np.cos(angle), np.sin(angle), 0, -np.sin(angle), np.cos(angle), 0


def convert_with_highdicom(dataset, points_px):
    return ImageToReferenceTransformer.for_image(dataset, for_total_pixel_matrix=True)(points_px)[:, :2]


@given(
    orientation=st.sampled_from(ORIENTATIONS) | st.floats(0, 6.28).map(make_rotation),
    origin_mm=st.tuples(st.floats(-80, 80), st.floats(-80, 80)),
    mpp=st.tuples(st.floats(0.2, 0.39), st.floats(0.2, 0.39)),
    points_px=st.lists(st.tuples(st.floats(-100, 2e5), st.floats(-100, 2e5)), min_size=1, max_size=5).map(
        np.array
    ),
)
def test_convert_px_to_mm_matches_highdicom_and_round_trips(
    tmp_path_factory, orientation, origin_mm, mpp, points_px
):
    dataset = make_tiled_dataset(
        make_tissue()[:8, :12], mpp, orientation=orientation, origin_mm=origin_mm, tile_size=16
    )
    level = open_slide([save_datasets(tmp_path_factory.mktemp("slide"), dataset)]).levels[0]
    points_mm = level.convert_um_to_mm(level.convert_px_to_um(points_px))
    np.testing.assert_allclose(
        points_mm, convert_with_highdicom(dataset, points_px), atol=NANOMETER_MM, rtol=0
    )
    np.testing.assert_allclose(
        level.convert_um_to_px(level.convert_mm_to_um(points_mm)), points_px, atol=1e-6
    )
    np.testing.assert_allclose(
        level.convert_um_to_mm(level.convert_px_to_um([[0.5, 0.5]]))[0], origin_mm, atol=NANOMETER_MM
    )


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_convert_mm_to_um_finds_same_tissue_in_every_orientation(tmp_path, orientation):
    slide = open_slide(
        [save_datasets(tmp_path, make_oriented_dataset(make_tissue(), 0.25, orientation, center_mm=(-3, 12)))]
    )
    for column, row in [(0, 0), (419, 0), (33, 271)]:
        point_mm = -3 + (column - 209.5) / 4000, 12 + (row - 149.5) / 4000
        left, top = (slide.levels[0].convert_mm_to_um([point_mm])[0] // 0.25).astype(int)
        assert (slide.read_region(PixelBox(left, top, 1, 1), 0.25)[0, 0] == make_tissue()[row, column]).all()


def test_convert_mm_to_um_without_orientation_raises(tmp_path):
    level = open_slide(
        [save_datasets(tmp_path, make_tiled_dataset(make_tissue(), ImageOrientationSlide=None))]
    ).levels[0]
    with pytest.raises(SlideError, match="ImageOrientationSlide"):
        level.convert_mm_to_um([[0, 0]])


def test_convert_um_to_mm_empty_origin_is_zero(tmp_path):
    level = open_slide(
        [save_datasets(tmp_path, make_tiled_dataset(make_tissue(), TotalPixelMatrixOriginSequence=[]))]
    ).levels[0]
    np.testing.assert_allclose(level.convert_um_to_mm([[0.125, 0.125]]), [[0, 0]], atol=NANOMETER_MM)


def test_read_region_padded_level_with_own_origin_is_aligned(tmp_path):
    base = make_tiled_dataset(make_tissue(), 0.25, origin_mm=(20, 40))
    padded = np.pad(downsample_by_two(make_tissue()), [(10, 60), (30, 50), (0, 0)])
    origin_mm = convert_with_highdicom(base, np.array([[-60 + 1, -20 + 1]]))[0]
    half = make_tiled_dataset(padded, 0.5, like=base, origin_mm=tuple(origin_mm))
    slide = open_slide([save_datasets(tmp_path, base, half)])
    level = slide.select_level(0.5)
    assert level.width == 290
    expected = np.pad(downsample_by_two(make_tissue()), [(5, 5), (5, 5), (0, 0)], constant_values=255)
    assert np.array_equal(slide.read_region(PixelBox(-5, -5, 220, 160), 0.5), expected)
    points_px = np.array([[3.0, 77.0]])
    np.testing.assert_allclose(
        level.convert_um_to_mm(level.convert_px_to_um(points_px)), convert_with_highdicom(half, points_px)
    )


def test_convert_mm_to_um_uses_frame_of_reference_of_level(tmp_path):
    base = make_tiled_dataset(make_tissue(), 0.25, origin_mm=(20, 40))
    half = make_tiled_dataset(
        downsample_by_two(make_tissue()), 0.5, like=base, origin_mm=(1, 2), FrameOfReferenceUID="2.25.1"
    )
    level = open_slide([save_datasets(tmp_path, base, half)]).select_level(0.5)
    np.testing.assert_allclose(
        level.convert_mm_to_um(convert_with_highdicom(half, np.array([[10.0, 20.0]]))), [[5, 10]]
    )


@pytest.mark.parametrize(
    "attributes",
    [
        {"mpp": 0.4},
        {"mpp": 5},
        {"origin_mm": (9, 9)},
        {"orientation": (1, 0, 0, 0, 1, 0)},
        {"BitsAllocated": 16},
    ],
    ids=str,
)
def test_open_slide_misaligned_coarser_level_is_skipped(tmp_path, attributes):
    base = make_tiled_dataset(make_tissue())
    slide = open_slide(
        [
            save_datasets(
                tmp_path,
                base,
                make_tiled_dataset(
                    255 - downsample_by_two(make_tissue()), like=base, **{"mpp": 0.5} | attributes
                ),
            )
        ]
    )
    assert len(slide.levels) == 1
