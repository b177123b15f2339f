"""Follicles, fields, blocks and grades, each against geometry or the paper's own numbers."""

import cv2
import numpy as np
import pytest
import shapely

from lymph_dicom.analyses.common.patches import build_rectangle_polygons
from lymph_dicom.analyses.follicular_grade.classifier import NeighborClassifier, compute_histograms
from lymph_dicom.analyses.follicular_grade.detection import FIELD_UM, find_follicles, select_high_power_fields
from lymph_dicom.analyses.follicular_grade.grading import add_who_grade, classify_risk, get_field_classes
from lymph_dicom.analyses.follicular_grade.parameters import parse_counts
from lymph_dicom.analyses.morphometry.parameters import parse_markers
from lymph_dicom.analyses.registry import ANALYSES
from lymph_dicom.errors import SettingsError
from lymph_dicom.slides.image_reader import ImageReader
from tests.support import environment
from tests.support.tissue_examples import FOLLICLES, MPP, make_cd20_section, make_lymph_node

RISKS = get_field_classes("Centroblast")


@pytest.fixture(scope="module")
def node():
    return ImageReader(make_lymph_node(), MPP)


def test_find_follicles_with_rotated_cd20_matches_geometry(node):
    follicles, _ = find_follicles(node, ImageReader(make_cd20_section(), 4))

    expected = shapely.union_all([shapely.Point(center).buffer(radius) for center, radius in FOLLICLES])
    assert (follicles & expected).area / (follicles | expected).area > 0.9


def test_find_follicles_ignores_dark_counterstain(node):
    follicles, _ = find_follicles(node, ImageReader(make_cd20_section(follicle_color=(70, 80, 170)), 4))

    assert follicles.is_empty


def test_high_power_fields_are_disjoint_and_inside_follicles():
    ring = shapely.Point(0, 0).buffer(1500) - shapely.Point(0, 0).buffer(330)
    area = (
        ring
        | shapely.Point(0, 0).buffer(300)
        | shapely.Point(3000, 0).buffer(225)
        | shapely.Point(5000, 0).buffer(190)
    )

    centers_um = select_high_power_fields(area)

    fields = build_rectangle_polygons(centers_um, *FIELD_UM)
    assert shapely.area(fields) == pytest.approx(0.159e6)
    assert (shapely.area(fields & area) > 0.75 * 0.159e6).all()
    assert shapely.union_all(fields).area == pytest.approx(len(fields) * 0.159e6)
    assert len(fields) > 25
    assert centers_um[:, 0].max() == pytest.approx(
        3000
    )  # a microscope's round field holds one; less does not


def test_compute_histograms_matches_opencv():
    pixels = np.random.default_rng(0).integers(0, 256, (128, 192, 3), np.uint8)

    expected = cv2.calcHist([pixels[64:, 64:128]], [0, 1, 2], None, [4, 4, 4], [0, 256] * 3)
    assert compute_histograms(pixels, 64)[4] == pytest.approx(expected.ravel() / 64**2)


def test_neighbor_classifier_matches_scikit_learn():
    environment.require_package("sklearn")
    from sklearn.neighbors import KNeighborsClassifier

    examples, blocks = np.split(np.random.default_rng(0).dirichlet(np.ones(64), 450), [400])
    labels = np.arange(400) % 2

    expected = KNeighborsClassifier(49).fit(examples, labels).predict_proba(blocks)
    assert NeighborClassifier(examples, labels).predict_probabilities(blocks, 49) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("blocks", "verdict"),
    [
        ([115], "low risk"),
        ([116], "high risk"),
        ([693, 0], "low risk"),
        ([116, 116, 0], "high risk"),
        ([], "indeterminate"),
    ],
)
def test_classify_risk_needs_over_115_blocks_in_most_fields(blocks, verdict):
    assert classify_risk(RISKS, np.array(blocks), 115).verdict == verdict


def test_classify_risk_for_other_class_names_no_risk():
    assert classify_risk(get_field_classes("atypical"), np.array([600]), 115).verdict == "rich in atypical"


@pytest.mark.parametrize(
    ("total", "grade", "borderline"),
    [
        (0, 1, False),
        (50, 1, False),
        (54, 2, True),
        (60, 2, False),
        (150, 2, False),
        (151, 3, True),
        (400, 3, False),
    ],
)
def test_who_grade_follows_entered_counts(total, grade, borderline):
    finding = add_who_grade(classify_risk(RISKS, np.array([693]), 115), [total, *[0] * 9])

    assert (finding.verdict, finding.borderline) == (f"grade {grade}", borderline)
    assert ("the image disagrees" in finding.headline) == (grade < 3)


def test_parsers_accept_common_spellings():
    assert parse_counts(" 3, 5;2 8") == (3, 5, 2, 8)
    assert parse_markers(["cd8 = Positive", "CD56-"]) == {"CD8": True, "CD56": False}


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: parse_counts("3,5.5"), "whole numbers"),
        (lambda: parse_counts("3,-1"), "whole numbers"),
        (lambda: parse_markers(["CD8"]), "CD8=positive"),
        (lambda: parse_markers(["CD8=weak"]), "CD8=positive"),
        (lambda: parse_markers(["CD8+", "cd8=neg"]), "both"),
        (
            lambda: ANALYSES["follicular-grade"].parse_parameters({"centroblast_counts": [3] * 9}),
            "10 fields, not of 9",
        ),
        (lambda: ANALYSES["follicular-grade"].parse_parameters({"centroblast_counts": [-1] * 10}), "from 0"),
        (
            lambda: ANALYSES["nuclear-size"].parse_parameters({"centroblast_counts": [3] * 10}),
            "only follicular-grade",
        ),
        (lambda: ANALYSES["round-cell"].parse_parameters({"markers": {"CD8": True}}), "only morphometry"),
        (lambda: ANALYSES["morphometry"].parse_parameters({"markers": {"CD3": True}}), "no marker 'CD3'"),
        (lambda: ANALYSES["morphometry"].validate_companion(), "only follicular-grade"),
    ],
)
def test_invalid_or_unused_parameters_raise(attempt, message):
    with pytest.raises(SettingsError, match=message):
        attempt()
