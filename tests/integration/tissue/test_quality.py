"""Clean H&E passes; blur, other stains, wrong colors and background do not."""

import csv

import numpy as np
import pytest
import shapely
from pydicom.uid import JPEGBaseline8Bit

from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.demo.slide_writer import write_slide
from lymph_dicom.reasons import ReasonCode
from lymph_dicom.slides.factory import open_slide
from lymph_dicom.slides.image_reader import ImageReader, read_image
from lymph_dicom.tissue.quality import check_region_quality
from tests.support import environment
from tests.support.artifacts import add_noise, blur_pixels, replace_eosin
from tests.support.roi import RepeatingSlide

TISSUE = draw_phantom(512, 0.5, 6).pixels


def check_pixels(pixels, mpp=0.5, shape_um=None):
    slide = ImageReader(np.ascontiguousarray(pixels), mpp)
    reason = check_region_quality(slide, shape_um or shapely.box(0, 0, *slide.size_um))
    return reason and reason.code


def read_images(manifest, step):
    path = environment.require_test_data() / manifest
    rows = list(csv.DictReader(path.read_text().splitlines()))[:: 1 if environment.SOAK else step]
    return [(read_image(path.parent / row["image"]), float(row["mpp"])) for row in rows]


@pytest.mark.parametrize("mpp", [0.17, 0.25, 0.46, 0.6])
@pytest.mark.parametrize("diameter_um", [4, 11])
def test_quality_check_passes_phantoms_at_any_size_and_mpp(tmp_path, mpp, diameter_um):
    write_slide(
        tmp_path / "slide.dcm", draw_phantom(400, mpp, diameter_um).pixels, mpp, syntax=JPEGBaseline8Bit
    )
    with open_slide([tmp_path]) as slide:
        assert check_region_quality(slide, shapely.box(0, 0, *slide.size_um)) is None


@pytest.mark.parametrize("sigma_um", [1, 2, 5])
def test_quality_check_detects_blur_despite_noise(sigma_um):
    assert check_pixels(blur_pixels(TISSUE, sigma_um)) == ReasonCode.BLURRED


@pytest.mark.parametrize("channels", [(1, 1, 1), (2, 1, 0), (1, 0, 2), (0, 2, 1), (1, 2, 0), (2, 0, 1)])
def test_quality_check_rejects_gray_and_swapped_channels(channels):
    assert check_pixels(TISSUE[..., channels]) == ReasonCode.WRONG_STAIN


@pytest.mark.parametrize("brightness", [255, 235, 150])
def test_quality_check_reports_no_tissue_at_any_brightness(brightness):
    assert check_pixels(add_noise(np.full_like(TISSUE, brightness))) == ReasonCode.NO_TISSUE


def test_quality_check_passes_loose_outline_around_biopsy():
    pixels = np.full((2048, 2048, 3), 245, np.uint8)
    pixels[700:1212, 700:1212] = TISSUE
    assert check_pixels(pixels) is None


def test_quality_check_ignores_pixels_outside_region():
    disc = np.hypot(*np.indices((512, 512)) - 255.5)[..., None] < 150
    inner = shapely.Point(128, 128).buffer(75)
    outer = shapely.box(0, 0, 256, 256) - inner
    for degraded in (blur_pixels(TISSUE, 2), TISSUE[..., ::-1], np.full_like(TISSUE, 245)):
        for intact, other, pixels in [
            (inner, outer, np.where(disc, TISSUE, degraded)),
            (outer, inner, np.where(disc, degraded, TISSUE)),
        ]:
            assert check_pixels(pixels, shape_um=intact) is None
            assert check_pixels(pixels, shape_um=other) is not None


def test_quality_check_reads_bounded_sample_of_huge_region():
    slide = RepeatingSlide(TISSUE, 50_000)
    assert check_region_quality(slide, shapely.Point(12_000, 12_000).buffer(11_000)) is None
    assert 0 < slide.pixels_read < 4e6


@pytest.mark.parametrize(
    ("manifest", "step", "min_pass_rate"),
    [
        ("labelled/lymph-node.csv", 10, 1),
        ("nuclei/test-monuseg.csv", 1, 1),
        ("nuclei/test-consep.csv", 1, 1),
        ("nuclei/train.csv", 10, 0.9),
        ("labelled/mitoses.csv", 40, 0.97),
    ],
)
def test_quality_check_passes_real_h_and_e(manifest, step, min_pass_rate):
    assert np.mean([check_pixels(*image) is None for image in read_images(manifest, step)]) >= min_pass_rate


def test_quality_check_passes_real_slide():
    with open_slide([environment.require_test_data() / "slides/vendor/cmu-1-small-region.svs"]) as slide:
        assert check_region_quality(slide, shapely.box(0, 0, *slide.size_um)) is None


def test_quality_check_rejects_degraded_lymph_nodes():
    for pixels, mpp in read_images("labelled/lymph-node.csv", 30)[:20]:
        assert check_pixels(blur_pixels(pixels, 1.5, mpp), mpp) == ReasonCode.BLURRED
        assert check_pixels(pixels[..., ::-1], mpp) == ReasonCode.WRONG_STAIN


@pytest.mark.parametrize("name", ["Izd2-29-041-w35_proSPC.jpg", "Rat-Kidney_PanCytokeratin.jpg"])
def test_quality_check_rejects_immunostains(name):
    assert (
        check_pixels(read_image(environment.require_test_data() / "registration" / name))
        == ReasonCode.WRONG_STAIN
    )


@pytest.mark.parametrize("side_um", [5, 15])
def test_quality_check_detects_blur_in_tiny_region(side_um):
    square_um = shapely.box(100, 100, 100 + side_um, 100 + side_um)
    assert check_pixels(blur_pixels(TISSUE, 1.5), shape_um=square_um) == ReasonCode.BLURRED
    assert check_pixels(TISSUE, shape_um=square_um) is None


@pytest.mark.parametrize("dab_strength", [0, 1, 2])
def test_quality_check_rejects_real_lymph_nodes_without_eosin(dab_strength):
    for pixels, mpp in read_images("labelled/lymph-node.csv", 60)[:10]:
        assert check_pixels(replace_eosin(pixels, dab_strength), mpp) == ReasonCode.WRONG_STAIN
