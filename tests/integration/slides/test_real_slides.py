"""Files and headers that other people's scanners and converters wrote."""

import json
import subprocess
from pathlib import Path

import numpy as np
import openslide
import pytest
from PIL import Image
from pydicom import Dataset, dcmread

from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.slides.color_space import score_ycbcr_evidence
from lymph_dicom.slides.dicom.instances import (
    group_slides,
    list_complete_levels,
    parse_instance_header,
    read_instance_header,
)
from lymph_dicom.slides.errors import (
    AmbiguousSlideError,
    LowResolutionError,
    NotASlideError,
    PixelSpacingError,
    UnsupportedFormatError,
)
from lymph_dicom.slides.factory import open_slide
from lymph_dicom.slides.validation import validate_resolution
from tests.support import environment
from tests.support.slides import (
    blur_pixels,
    make_tiled_dataset,
    make_tissue,
    measure_difference,
    read_base_level,
    to_ycbcr,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")

SKIN = "slides/vendor/cmu-1-small-region.svs"
SKIN_MM = "1.10778", "1.480533"


@pytest.fixture(scope="module")
def skin(data):
    return read_base_level(data / SKIN)


def assert_matches_source(path, skin, loss, mpp=None):
    """Compare the slide at `path` with `skin`, at full size and at an eighth of it."""
    with open_slide([path], mpp) as slide:
        assert slide.size_um == pytest.approx((2220 * 0.499, 2967 * 0.499))
        assert measure_difference(slide.read_region(PixelBox(0, 0, 2220, 2967), 0.499), skin) <= loss
        coarse = slide.read_region(PixelBox(0, 0, 277, 370), 8 * 0.499)
        expected = np.asarray(Image.fromarray(skin[:2960, :2216]).reduce(8))
        # Blurred, since some converters downsample by decimation.
        assert np.abs(blur_pixels(coarse) - blur_pixels(expected).astype(int)).mean() < 3


def test_open_slide_aperio_returns_he_colors(data, skin):
    with open_slide([data / SKIN]) as slide:
        validate_resolution(slide, 0.6)
    red, green, blue = skin[900:1400, 900:1400].mean(axis=(0, 1))
    assert green + 15 < min(red, blue)


def test_open_slide_mislabeled_wsi2dcm_pyramid_matches_source(data, skin):
    directory = data / "slides/dicom/wsi2dcm-cmu1-pyramid"
    assert_matches_source(directory, skin, loss=15)
    assert len({level.frame_of_reference_uid for level in open_slide([directory]).levels}) == 12


def test_open_slide_three_transfer_syntaxes_match(data):
    jpeg, jpeg_2000, raw = (
        read_base_level(data / f"slides/dicom/wsi2dcm-syntaxes/{name}.dicom")
        for name in ("jpeg", "jpeg2000", "raw")
    )
    assert np.array_equal(jpeg_2000, raw)
    assert measure_difference(jpeg, raw) < 10


def test_open_slide_philips_jpeg_2000_matches_pydicom(data):
    path = data / "slides/dicom/philips/example-jpeg-2000.dcm"
    assert np.array_equal(read_base_level(path)[512:1024, 512:1024], dcmread(path).pixel_array[4])


@pytest.mark.parametrize(
    ("name", "error_type", "value"),
    [
        ("dicom/wsi2dcm-syntaxes/jpeg.dicom", LowResolutionError, r"16\.78 µm/px"),
        ("dicom/philips", LowResolutionError, " 8 µm/px"),
        ("dicom/fo-dicom", PixelSpacingError, "mpp"),
        ("dicom/pathml", AmbiguousSlideError, "TILED_FULL"),
        ("dicom/google", AmbiguousSlideError, "2 slides"),
        ("dicom/google/multi_frame_jpeg_camelyon_challenge_image.dcm", LowResolutionError, r"28\.97"),
        ("dicom/google/test_raw_dicom.dcm", PixelSpacingError, "100 µm/px"),
        ("dicom/google/test_dicom_matrix.dcm", NotASlideError, "label"),
        ("dicom/google/wsi_private_tags.dcm", NotASlideError, "label"),
        ("dicom/google/test_slide_coordinates.dcm", NotASlideError, "Microscopic"),
        ("dicom/highdicom/sm_image_grayscale.dcm", UnsupportedFormatError, "MONOCHROME"),
        ("dicom/highdicom/sm_image_grayscale_reversed.dcm", UnsupportedFormatError, "MONOCHROME"),
        ("vendor/tcga-cr-7395-01a-01-ts1.svs", PixelSpacingError, "mpp"),
        ("vendor/N2_BB_563479_1.ndpi", PixelSpacingError, "1000 µm/px"),
    ],
)
def test_open_slide_unmeasurable_slide_raises(data, name, error_type, value):
    with pytest.raises(error_type, match=value):
        validate_resolution(open_slide([data / "slides" / name]), 0.6)


@pytest.mark.parametrize(
    "name", ["vendor/tcga-cr-7395-01a-01-ts1.svs", "vendor/N2_BB_563479_1.ndpi", "dicom/fo-dicom"]
)
def test_open_slide_with_mpp_reads_whole_image(data, name):
    with open_slide([data / "slides" / name], 0.5) as slide:
        assert slide.read_region(PixelBox.from_bounds((0, 0, *slide.size_um), 8), 8).std() > 5


@pytest.mark.parametrize("name", ["", "_control", "_dots", "_numbers", "_jpegls", "_jpegls_nobot"])
def test_open_slide_highdicom_samples_match_highdicom(data, name):
    import highdicom

    path = data / f"slides/dicom/highdicom/sm_image{name}.dcm"
    expected = highdicom.imread(path).get_total_pixel_matrix(dtype=np.uint8, apply_icc_profile=False)
    assert np.array_equal(read_base_level(path), expected)


def test_open_slide_rgb_jpeg_matches_openslide(data):
    path = data / "slides/dicom/openslide-python/boxes_0.dcm"
    expected = openslide.OpenSlide(path).read_region((0, 0), 0, (16, 16)).convert("RGB")
    assert np.array_equal(read_base_level(path), expected)


def test_score_ycbcr_evidence_real_tissue_is_never_misclassified(data):
    paths = sorted(data.glob("nuclei/*/images/*"))[2::9]
    assert len(paths) > 50
    for path in paths:
        tile = np.asarray(Image.open(path).convert("RGB"))[-240:, -240:]
        assert score_ycbcr_evidence(tile) < 0.3 and score_ycbcr_evidence(to_ycbcr(tile)) > -0.3, path


def convert_with_orthanc(data, directory, *options):
    command = [
        environment.require_executable("OrthancWSIDicomizer"),
        "--folder",
        directory,
        *options,
        data / SKIN,
    ]
    subprocess.run(command, check=True, capture_output=True)
    return directory


def test_open_slide_orthanc_concatenation_matches_source(data, skin, tmp_path):
    # Orthanc 1.1 takes the width along the slide's x, which runs down the image.
    size = "--imaged-width", SKIN_MM[1], "--imaged-height", SKIN_MM[0]
    convert_with_orthanc(data, tmp_path, *size, "--pyramid", "1", "--smooth", "1", "--max-size", "1")
    assert_matches_source(tmp_path, skin, loss=1)
    *early, _ = list_complete_levels(map(read_instance_header, tmp_path.iterdir()))[0]
    assert early and not list_complete_levels(early)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "15 × 15 mm"),
        (("--imaged-width", SKIN_MM[0], "--imaged-height", SKIN_MM[1]), r"swapped.* 0\.499 µm/px"),
    ],
)
def test_open_slide_orthanc_wrong_spacing_requires_mpp(data, skin, tmp_path, options, message):
    with pytest.raises(PixelSpacingError, match=message):
        open_slide([convert_with_orthanc(data, tmp_path, *options)])
    assert_matches_source(tmp_path, skin, loss=0, mpp=0.499)


def test_open_slide_wsidicomizer_pyramid_matches_source(data, skin, tmp_path):
    command = [
        environment.require_executable("wsidicomizer"),
        "-i",
        data / SKIN,
        "-o",
        tmp_path / "out",
        "--add-missing-levels",
    ]
    subprocess.run(command, check=True, capture_output=True)
    assert_matches_source(tmp_path / "out", skin, loss=0)


def parse_json_headers(path):
    content = json.loads(
        path.read_text(), object_hook=lambda item: {k: v for k, v in item.items() if k != "BulkDataURI"}
    )
    if isinstance(content, dict):
        content = content.get("images") or content.get("test_data") or [content]
    return [
        parse_instance_header(Dataset.from_json(item.get("dicom_tags", item)), Path(path.name))
        for item in content
    ]


@pytest.mark.parametrize(
    ("pattern", "widths", "instances_per_level"),
    [
        ("dmv-idc/C3N-*", [47807, 11951, 2987], 1),
        ("dmv-idc/TCGA-*", [46336, 11584, 2896], 1),
        ("dmv-idc/HTA9*", [3875, 1937, 968], 3),  # a series for each channel
        ("ez-wsi/concatenation*", [8], 2),
        ("google-pipeline/[lpt]*", [53524 // 2**step for step in range(9)], 1),
    ],
)
def test_group_slides_real_headers_form_one_slide(data, pattern, widths, instances_per_level):
    (scan,) = group_slides(
        item for path in data.glob(f"headers/{pattern}") for item in parse_json_headers(path)
    )
    levels = list_complete_levels(scan)
    assert [level[0].width for level in levels] == widths
    assert {len(level) for level in levels} == {instances_per_level}


def test_list_complete_levels_real_partial_levels_are_omitted(data):
    levels = list_complete_levels(parse_json_headers(data / "headers/ez-wsi/sample_instances.json"))
    assert levels[0][0].width == 12352  # the three finer ones stop at 2,048 or 4,096 frames


@pytest.mark.parametrize(
    "options", [{}, {"syntax": "1.2.840.10008.1.2.4.50", "PatientSpeciesDescription": "dog"}]
)
def test_build_slide_dataset_passes_dciodvfy(tmp_path, options):
    make_tiled_dataset(make_tissue(), sparse=bool(options), **options).save_as(
        tmp_path / "slide.dcm", enforce_file_format=True
    )
    report = subprocess.run(
        [environment.require_executable("dciodvfy"), tmp_path / "slide.dcm"], capture_output=True, text=True
    )
    assert "VLWholeSlideMicroscopyImage" in report.stderr
    assert "Error" not in report.stderr
