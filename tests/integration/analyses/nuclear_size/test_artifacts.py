"""Synthetic artifacts on a mosaic of real reactive lymph node never change its class."""

import numpy as np
import pytest
import shapely

import lymph_dicom
from lymph_dicom.demo.slide_writer import write_slide
from lymph_dicom.reasons import ReasonCode
from lymph_dicom.roi.types import Region
from lymph_dicom.slides.image_reader import ImageReader, read_image
from tests.support.artifacts import add_fold, blur_pixels, replace_eosin
from tests.support.tissue_examples import MOSAIC_MPP, make_specimen_description


@pytest.fixture(scope="module")
def pixels(data):
    tiles = [read_image(data / f"labelled/lymph-node/reactive-{number:03}.jpg") for number in range(61, 70)]
    return np.vstack([np.hstack(tiles[start : start + 3]) for start in (0, 3, 6)])


def analyze_pixels(pixels, rois=()):
    return lymph_dicom.analyze(
        ImageReader(np.ascontiguousarray(pixels), MOSAIC_MPP), rois, parameters={"lymphoid": True}
    )


@pytest.mark.parametrize(
    ("apply_artifact", "code"),
    [
        (lambda pixels: blur_pixels(pixels, 1.5, MOSAIC_MPP), ReasonCode.BLURRED),
        (lambda pixels: replace_eosin(pixels, 1), ReasonCode.WRONG_STAIN),
    ],
)
def test_analyze_excludes_degraded_half(pixels, apply_artifact, code):
    result = analyze_pixels(np.hstack([pixels[:, :336], apply_artifact(pixels)[:, 336:]]))

    voting_um = result.objects.centroid_um[result.objects.exclusion == ""]
    assert result.verdict == analyze_pixels(pixels).verdict == "small"
    assert voting_um[:, 0].max() < 336 * MOSAIC_MPP + 10
    assert code in [area.reason.code for area in result.excluded_areas]


def test_analyze_excludes_fold(pixels):
    result = analyze_pixels(add_fold(pixels, slice(360, 470)))

    (fold,) = (area for area in result.excluded_areas if area.reason.code == ReasonCode.FOLDED)
    assert result.verdict == "small"
    assert shapely.contains_xy(fold.shape_um, [50, 150, 250], 415 * MOSAIC_MPP).sum() >= 2


def test_analyze_detects_blur_in_169_small_squares(pixels):
    corners_um = 10 + 22 * np.indices((13, 13)).reshape(2, -1).T
    squares = [Region(shapely.box(*corner, *corner + 15), str(corner)) for corner in corners_um]

    assert analyze_pixels(pixels, squares).verdict == "small"
    assert (
        analyze_pixels(blur_pixels(pixels, 1.5, MOSAIC_MPP), squares).finding.reason_code
        == ReasonCode.BLURRED
    )


@pytest.mark.parametrize("dab_strength", [0, 1])
def test_analyze_gives_no_class_without_eosin(pixels, dab_strength):
    finding = analyze_pixels(replace_eosin(pixels, dab_strength)).finding

    assert (finding.verdict, finding.reason_code) == ("indeterminate", ReasonCode.WRONG_STAIN)


@pytest.mark.parametrize("analysis", ["nuclear-size", "morphometry"])
@pytest.mark.parametrize("stain", ["CD20", "Ki-67", "H&E"])
def test_analyze_believes_stain_in_header(pixels, tmp_path, analysis, stain):
    description = make_specimen_description(stain)
    write_slide(
        tmp_path / "slide.dcm", pixels[:224, :224], MOSAIC_MPP, SpecimenDescriptionSequence=description
    )

    finding = lymph_dicom.analyze(tmp_path / "slide.dcm", analysis=analysis).finding

    assert (finding.reason_code == ReasonCode.WRONG_STAIN) == (stain != "H&E")
