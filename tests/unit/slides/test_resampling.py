"""`read_region` preserves position and contrast, does not alias, and does not depend on the box."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.slides.factory import open_slide
from lymph_dicom.slides.image_reader import ImageReader
from tests.support.slide_encodings import write_encoded_slide
from tests.support.slides import (
    JPEG,
    downsample_by_two,
    make_tiled_dataset,
    make_tissue,
    measure_difference,
    save_datasets,
)

SCALES = [0.11, 0.125, 0.2431, 0.25, 0.2527, 0.31, 0.46, 0.499, 0.5, 0.77, 1.3]


def to_gray(values):
    return np.repeat(np.round(values).astype(np.uint8)[..., None], 3, axis=2)


def make_stripes(period_px):
    return to_gray(np.tile(128 + 100 * np.sin(2 * np.pi * np.arange(600) / period_px), (60, 1)))


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    return open_slide(
        [
            save_datasets(
                tmp_path_factory.mktemp("slide"), make_tiled_dataset(make_tissue(), (0.25, 0.27), syntax=JPEG)
            )
        ]
    )


@given(
    mpp=st.sampled_from(SCALES) | st.floats(0.1, 30),
    fractions=st.lists(st.floats(0, 0.99), min_size=4, max_size=4),
)
def test_read_region_any_sub_box_matches_full_read(slide, mpp, fractions):
    full_box = PixelBox.from_bounds((0, 0, *slide.size_um), mpp).add_margin(4)
    left, top = int(fractions[0] * full_box.width), int(fractions[1] * full_box.height)
    width, height = (
        1 + int(fractions[2] * (full_box.width - left)),
        1 + int(fractions[3] * (full_box.height - top)),
    )
    part = slide.read_region(PixelBox(full_box.left + left, full_box.top + top, width, height), mpp)
    assert np.array_equal(part, slide.read_region(full_box, mpp)[top : top + height, left : left + width])


@pytest.mark.parametrize("mpp", SCALES)
def test_read_region_far_from_origin_preserves_position_and_area(tmp_path, mpp):
    y, x = np.mgrid[:200, :200] + 0.5
    spot = to_gray(255 - 250 * np.exp(-((x - 100.3) ** 2 + (y - 99.6) ** 2) / (2 * 9**2)))
    save_datasets(
        tmp_path,
        make_tiled_dataset(spot, (0.25, 0.3), matrix_size=(100_000, 100_000), offset_px=(90_000, 70_000)),
    )
    center_um = np.array([90_100.3 * 0.25, 70_099.6 * 0.3])
    box = PixelBox.from_bounds((*center_um - 20, *center_um + 20), mpp)
    moments = cv2.moments(255 - open_slide([tmp_path]).read_region(box, mpp)[..., 0])
    centroid_px = np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5 + (box.left, box.top)
    assert np.abs(centroid_px * mpp - center_um).max() < 0.04 * max(mpp, 0.25)
    assert moments["m00"] * mpp**2 == pytest.approx((255 - spot[..., 0]).sum() * 0.25 * 0.3, rel=0.03)


@pytest.mark.parametrize("mpp", [0.46, 0.5, 0.77, 1.3])
def test_read_region_downsampling_does_not_alias(mpp):
    row = ImageReader(make_stripes(2.2), 0.25).read_region(PixelBox(5, 5, 100, 1), mpp)
    assert row.std() < 0.3 * make_stripes(2.2).std()


@pytest.mark.parametrize("mpp", [0.125, 0.2431, 0.2527, 0.28])
def test_read_region_resolvable_detail_keeps_contrast(mpp):
    row = ImageReader(make_stripes(4.3), 0.25).read_region(PixelBox(5, 5, 400, 1), mpp)
    assert row.std() == pytest.approx(make_stripes(4.3).std(), rel=0.06)


def test_read_region_anisotropic_pixels_become_square(tmp_path):
    stretched = cv2.resize(make_tissue(), (420, 400), interpolation=cv2.INTER_LANCZOS4)
    slide = open_slide([save_datasets(tmp_path, make_tiled_dataset(stretched, (0.25, 0.1875)))])
    assert measure_difference(slide.read_region(PixelBox(0, 0, 420, 300), 0.25), make_tissue()) < 2.5


@pytest.mark.parametrize("mpp", [0.1, 0.25, 0.35, 1])
def test_read_region_image_edge_is_sharp(mpp):
    side = round(21 / mpp)
    pixels = ImageReader(np.full((84, 84, 3), 40, np.uint8), 0.25).read_region(
        PixelBox(0, 0, side, side).add_margin(3), mpp
    )
    assert np.array_equal(pixels, to_gray(np.pad(np.full((side, side), 40), 3, constant_values=255)))


def test_read_region_outside_image_is_white(slide):
    assert (slide.read_region(PixelBox(-500, 10**7, 20, 10), 0.25) == np.full((10, 20, 3), 255)).all()


def test_select_level_returns_coarsest_sufficient_level(tmp_path):
    slide = open_slide([write_encoded_slide(tmp_path, "several series", make_tissue())])
    assert [slide.select_level(mpp).mpp_x for mpp in (0.1, 0.44, 0.47, 0.5, 9)] == [0.25, 0.25, 0.5, 0.5, 0.5]
    assert np.array_equal(slide.read_region(PixelBox(0, 0, 210, 150), 0.5), downsample_by_two(make_tissue()))


def test_read_region_across_blocks_has_no_seam():
    pixels = np.tile(make_tissue(), (1, 11, 1))
    slide = ImageReader(pixels, 0.25)
    assert np.array_equal(slide.read_region(PixelBox(0, 0, 4620, 300), 0.25), pixels)
    assert np.array_equal(slide.read_region(PixelBox(0, 0, 2310, 150), 0.5), downsample_by_two(pixels))


def test_read_region_returns_independent_copy(slide):
    for reader in (slide, ImageReader(make_tissue().copy(), 0.25)):
        reader.read_region(PixelBox(0, 0, 128, 128), 0.25)[:] = 0
        assert reader.read_region(PixelBox(0, 0, 128, 128), 0.25).min() > 0


def test_read_region_concurrent_reads_match_serial_reads(tmp_path):
    write_encoded_slide(tmp_path, "fragments, empty offset table", make_tissue())
    boxes = [PixelBox(7 * step, 5 * step, 90, 90) for step in range(48)]
    serial_reader, shared_reader = open_slide([tmp_path]), open_slide([tmp_path])
    with ThreadPoolExecutor(8) as pool:
        concurrent_pixels = list(pool.map(lambda box: shared_reader.read_region(box, 0.26), boxes))
    assert np.array_equal(concurrent_pixels, [serial_reader.read_region(box, 0.26) for box in boxes])
