"""Automatic field selection on synthetic sections with known artifacts."""

from itertools import combinations

import cv2
import numpy as np
import pytest
import shapely

from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.demo.slide_writer import write_slide
from lymph_dicom.errors import RegionError
from lymph_dicom.reasons import ReasonCode
from lymph_dicom.result import AUTOMATIC_FIELDS_NOTE
from lymph_dicom.roi.field_sampling import select_fields
from lymph_dicom.roi.types import RegionOrigin
from lymph_dicom.slides.factory import open_slide
from lymph_dicom.slides.image_reader import ImageReader
from lymph_dicom.tissue import detection
from lymph_dicom.tissue.quality import check_region_quality
from tests.support.roi import BlankSlide, RepeatingSlide

MPP, CELL_COUNT = 0.5, 14  # a cell is one field: 512 pixels
SMALL, LARGE = draw_phantom(512, MPP, 4.5), draw_phantom(512, MPP, 9)
SECTION = shapely.box(256, 256, 3328, 3328)


def make_section(tile):
    pixels = np.full((CELL_COUNT * 512, CELL_COUNT * 512, 3), 244, np.uint8)
    pixels[512:-512, 512:-512] = np.tile(tile, (CELL_COUNT - 2, CELL_COUNT - 2, 1))
    return pixels


def get_window(pixels, shape_um):
    left, top, right, bottom = (int(side / MPP) for side in shape_um.bounds)
    return pixels[top:bottom, left:right]


def select_field_shapes(pixels, **options):
    return [region.shape_um for region in select_fields(ImageReader(pixels, MPP), **options).regions]


def test_select_fields_returns_small_image_whole():
    (region,) = select_fields(ImageReader(SMALL.pixels, MPP)).regions
    assert (region.origin, region.shape_um.bounds) == (RegionOrigin.WHOLE_IMAGE, (0, 0, 256, 256))


def test_select_fields_is_dispersed_interior_and_deterministic():
    slide = ImageReader(make_section(SMALL.pixels), MPP)
    selection = select_fields(slide)
    shapes = [region.shape_um for region in selection.regions]
    assert [(region.origin, region.shape_um.area) for region in selection.regions] == [
        (RegionOrigin.AUTOMATIC, 256**2)
    ] * 10
    assert all(SECTION.buffer(-200).covers(shape) for shape in shapes)
    assert min(a.distance(b) for a, b in combinations(shapes, 2)) >= 256
    assert selection.notes == (AUTOMATIC_FIELDS_NOTE,)
    assert select_fields(slide) == selection


@pytest.mark.parametrize("probed", [False, True])
def test_select_fields_avoids_folds_ink_blur_and_stroma(monkeypatch, probed):
    if probed:
        monkeypatch.setattr(detection, "MAX_OVERVIEW_PIXELS", 0)
    pixels = make_section(SMALL.pixels)
    fold, ink = shapely.box(1600, 256, 1750, 2560), shapely.box(256, 1500, 3328, 1800)
    blur, stroma = shapely.box(256, 2560, 3328, 3328), shapely.box(256, 256, 1024, 1280)
    get_window(pixels, fold)[:] = get_window(pixels, fold).astype(np.uint16) ** 2 // 244
    get_window(pixels, ink)[:] //= np.array([4, 2, 1], np.uint8)
    get_window(pixels, blur)[:] = cv2.GaussianBlur(get_window(pixels, blur), (0, 0), 3)
    sparse = np.where((SMALL.labels % 10 != 0)[..., None], np.uint8([215, 150, 205]), SMALL.pixels)
    get_window(pixels, stroma)[:] = np.tile(sparse, (4, 3, 1))
    selected = select_field_shapes(pixels)
    assert len(selected) == 10
    assert [(shapely.union_all(selected) & artifact).area for artifact in (fold, ink, blur, stroma)] == [
        0
    ] * 4


def test_select_fields_includes_large_pale_nuclei():
    pixels, large = make_section(SMALL.pixels), shapely.box(1792, 256, 3328, 3328)
    paler = (244 * (LARGE.pixels / 244) ** 0.75).astype(np.uint8)
    get_window(pixels, large)[:] = np.tile(paler, (12, 6, 1))
    assert 4 <= sum(large.covers(shape) for shape in select_field_shapes(pixels)) <= 6


def test_select_fields_stays_within_area():
    pixels, tumour = make_section(SMALL.pixels), shapely.Point(1500, 1500).buffer(800)
    assert [tumour.buffer(17).covers(shape) for shape in select_field_shapes(pixels, within_um=tumour)] == [
        True
    ] * 10
    with pytest.raises(RegionError):
        select_field_shapes(pixels, within_um=shapely.Point(1500, 1500).buffer(100))


def test_select_fields_on_blurred_section_returns_fields_that_fail_quality_check():
    slide = ImageReader(make_section(cv2.GaussianBlur(SMALL.pixels, (0, 0), 4)), MPP)
    reasons = [check_region_quality(slide, region.shape_um) for region in select_fields(slide).regions]
    assert [reason.code for reason in reasons] == [ReasonCode.BLURRED] * 10


def test_select_fields_finds_fragment_on_huge_slide_without_pyramid(tmp_path):
    fragment = np.tile(draw_phantom(512, 0.25, 6).pixels, (4, 4, 1))
    write_slide(
        tmp_path / "slide.dcm", fragment, 0.25, matrix_size=(100_000, 100_000), offset_px=(61_440, 30_720)
    )
    with open_slide([tmp_path]) as slide:
        selection = select_fields(slide)
    assert shapely.union_all([region.shape_um for region in selection.regions]).equals(
        shapely.box(15_360, 7_680, 15_872, 8_192)
    )
    assert "4" in selection.notes[1]


def test_select_fields_reads_little_of_slide_without_pyramid():
    slide = RepeatingSlide(SMALL.pixels, 100_000)
    assert len(select_fields(slide).regions) == 10
    assert slide.pixels_read < 100_000**2 / 100


def test_select_fields_without_tissue_raises_region_error():
    with pytest.raises(RegionError, match=r"\.svs"):
        select_fields(BlankSlide(8000, 8000))
