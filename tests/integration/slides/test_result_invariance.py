"""Real tissue gives the same counts and the same SEG position in every encoding."""

import json
from dataclasses import dataclass

import cv2
import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread
from shapely import Polygon

from lymph_dicom.api import analyze, write_outputs
from lymph_dicom.roi.types import Region
from lymph_dicom.roi.writer import build_roi_report
from lymph_dicom.slides.factory import open_slide
from tests.support.slide_encodings import LOSSLESS_ENCODINGS, write_encoded_slide
from tests.support.slides import ORIENTATIONS, make_oriented_dataset, make_tiled_dataset, save_datasets

MPP = 0.2527
ROI_SHARES = np.array([(0.04, 0.06), (0.9, 0.03), (0.98, 0.8), (0.5, 0.97), (0.03, 0.9)])
# The slide coordinates of the first pixel's center, and the steps in x and in y.
UPRIGHT = np.zeros(2), np.array([[0, -MPP], [-MPP, 0]]) / 1000


@dataclass
class Outcome:
    counts: dict
    mask: np.ndarray  # the SEG's nuclei, on the image's own pixels


def analyze_directory(directory, side_px, placement=UPRIGHT):
    first_mm, steps_mm = placement
    with open_slide([directory]) as slide:
        region = Region(
            Polygon(slide.levels[0].convert_mm_to_um(first_mm + side_px * ROI_SHARES @ steps_mm)), "tumour"
        )
        build_roi_report(slide, [region]).save_as(roi := directory / "roi.dcm")
        result = analyze(slide, roi)
        write_outputs(result, directory / "output", outputs=["seg"], slide=slide)
    counts, seg = result.to_dict()["counts"], dcmread(directory / "output/seg.dcm")
    mask = np.zeros((side_px, side_px), bool)
    columns, rows = np.round((get_seg_points_mm(seg) - first_mm) @ np.linalg.inv(steps_mm)).astype(int).T
    mask[rows, columns] = True
    return Outcome(counts, mask)


def get_seg_points_mm(seg):
    """Return each set pixel's position from the SEG's origin, orientation and spacing, as viewers do."""
    spacing_mm = seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing
    steps_mm = np.reshape(seg.ImageOrientationSlide, (2, 3))[:, :2] * np.array(spacing_mm)[::-1, None]
    origin = seg.TotalPixelMatrixOriginSequence[0]
    positions = [groups.PlanePositionSlideSequence[0] for groups in seg.PerFrameFunctionalGroupsSequence]
    corners = np.array(
        [
            (position.ColumnPositionInTotalImagePixelMatrix, position.RowPositionInTotalImagePixelMatrix)
            for position in positions
        ]
    )
    frames, rows, columns = np.nonzero(seg.pixel_array)
    points_px = corners[frames] - 1 + np.column_stack([columns, rows])
    return points_px @ steps_mm + (
        origin.XOffsetInSlideCoordinateSystem,
        origin.YOffsetInSlideCoordinateSystem,
    )


def assert_same_counts(counts, expected, tolerance=0.02):
    total = sum(expected.values())
    assert total > 1000
    assert sum(counts.values()) == pytest.approx(total, rel=tolerance)
    assert counts == pytest.approx(expected, abs=tolerance * total)


def assert_similar(actual, expected):
    assert_same_counts(actual.counts, expected.counts)

    def compute_dice(shift):
        moved = np.roll(actual.mask, shift, axis=(0, 1))
        return 2 * (moved & expected.mask).sum() / (moved.sum() + expected.mask.sum())

    assert compute_dice((0, 0)) > max(0.9, *map(compute_dice, [(0, 1), (1, 0), (0, -1), (-1, 0)]))


@pytest.fixture(scope="module")
def pixels(data):
    """Return four fields in a square, about as many nuclei as a pathologist's region has."""
    paths = sorted(data.glob("nuclei/monuseg/images/*.png"))[:4]
    fields = [np.asarray(Image.open(path).convert("RGB")) for path in paths]
    return np.vstack([np.hstack(fields[:2]), np.hstack(fields[2:])])


@pytest.fixture(scope="module")
def expected(pixels, tmp_path_factory):
    return analyze_directory(
        save_datasets(tmp_path_factory.mktemp("whole"), make_tiled_dataset(pixels, MPP)), len(pixels)
    )


@pytest.fixture(scope="module")
def expected_in_corner(pixels, tmp_path_factory):
    return analyze_directory(
        save_datasets(tmp_path_factory.mktemp("corner"), make_tiled_dataset(pixels[:300, :300], MPP)), 300
    )


@pytest.mark.parametrize("encoding", LOSSLESS_ENCODINGS)
def test_analyze_lossless_encoding_gives_identical_result(tmp_path, pixels, expected_in_corner, encoding):
    actual = analyze_directory(write_encoded_slide(tmp_path, encoding, pixels[:300, :300], MPP), 300)
    assert sum(actual.counts.values()) > 20
    assert actual.counts == expected_in_corner.counts
    assert np.array_equal(actual.mask, expected_in_corner.mask)


# The other lossy encodings contain the same frames as one of these.
@pytest.mark.parametrize("encoding", ["JPEG", "says YBR, holds RGB"])
def test_analyze_lossy_encoding_gives_similar_result(tmp_path, pixels, expected, encoding):
    assert_similar(
        analyze_directory(write_encoded_slide(tmp_path, encoding, pixels, MPP), len(pixels)), expected
    )


@pytest.mark.parametrize("orientation", ORIENTATIONS, ids=str)
def test_analyze_any_orientation_gives_similar_result(tmp_path, pixels, expected, orientation):
    save_datasets(tmp_path, make_oriented_dataset(pixels, MPP, orientation, center_mm=(-3, 12)))
    placement = np.array([-3, 12]) - (len(pixels) - 1) * MPP / 2000, np.eye(2) * MPP / 1000
    assert_similar(analyze_directory(tmp_path, len(pixels), placement), expected)


def test_analyze_anisotropic_pixels_give_similar_result(tmp_path, pixels, expected):
    stretched = cv2.resize(pixels, None, fx=1, fy=1.25, interpolation=cv2.INTER_LANCZOS4)
    # The first row's centre lies a tenth of a pixel higher.
    save_datasets(
        tmp_path, make_tiled_dataset(stretched, (MPP, 0.8 * MPP), origin_mm=tuple((0, -0.1) @ UPRIGHT[1]))
    )
    assert_similar(analyze_directory(tmp_path, len(pixels)), expected)


def test_analyze_converted_slide_matches_source(data, tmp_path):
    outline = [[700, 700], [1700, 700], [1700, 2700], [700, 2700], [700, 700]]
    feature = {"type": "Feature", "properties": {}, "geometry": {"type": "Polygon", "coordinates": [outline]}}
    (roi := tmp_path / "roi.geojson").write_text(json.dumps(feature))

    def count_nuclei(name):
        return analyze(data / "slides" / name, roi).to_dict()["counts"]

    # The converter compressed the tiles a second time, and halved their chroma. That adds 6% nuclei.
    converted, source = (
        count_nuclei("dicom/wsi2dcm-cmu1-pyramid"),
        count_nuclei("vendor/cmu-1-small-region.svs"),
    )
    assert_same_counts(converted, source, tolerance=0.08)
