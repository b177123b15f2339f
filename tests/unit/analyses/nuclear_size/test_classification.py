import numpy as np
import pytest

from lymph_dicom.analyses.nuclear_size import classification
from lymph_dicom.analyses.nuclear_size.profile import BUILT_IN_PROFILES, VoteRule
from lymph_dicom.analyses.nuclear_size.summary import (
    AREA_SHARES,
    MEDIAN,
    SHARES,
    add_region_disagreement,
    build_finding,
)
from lymph_dicom.geometry.types import Outlines
from lymph_dicom.reasons import Reason, ReasonCode
from lymph_dicom.segmentation.nuclei import Nuclei

DOG = BUILT_IN_PROFILES["default"].species["dog"]


def make_finding(*groups, thresholds=DOG, rule=VoteRule.COUNT, reason=None):
    """Each group is (count, diameter in µm)."""
    diameters = np.concatenate([np.full(count, float(um)) for count, um in groups])
    return build_finding(diameters, len(diameters), 1e6, thresholds, rule, reason)


@pytest.mark.parametrize(
    ("profile", "species", "cut_offs_um"),
    [
        ("default", "dog", (3.312, 5.0508, 6.21, 12.42)),
        ("default", "cat", (3.336, 5.0874, 6.255, 12.51)),
        ("who", "dog", (3.312, 6.21, 8.28, 12.42)),
    ],
)
def test_classify_diameters_changes_class_at_each_cut_off(profile, species, cut_offs_um):
    either_side = np.add.outer(cut_offs_um, [-0.001, 0.001]).ravel()
    classes = classification.classify_diameters(either_side, BUILT_IN_PROFILES[profile].species[species])
    assert classes.tolist() == [classification.EXCLUDED, 0, 0, 1, 1, 2, 2, classification.EXCLUDED]


def test_classify_diameters_assigns_boundary_to_larger_class():
    assert classification.classify_diameters(np.array(DOG.cut_offs_um), DOG).tolist() == [0, 1, 2, 2]


def test_get_exclusion_reasons_names_each_cause():
    diameters = np.array([5, 5, 5, 5, 3, 13])
    nuclei = Nuclei(
        Outlines.from_polygons([np.zeros((3, 2))] * 6),
        centroid_um=np.zeros((6, 2)),
        area_um2=np.pi * diameters**2 / 4,
        circularity=np.array([0.9, 0.51, 0.5, 0.9, 0.9, 0.9]),
        cut_by_edge=np.array([0, 0, 0, 1, 0, 0], bool),
    )
    reasons = ["", "", "not round", "cut by the edge", "too small", "too large"]
    assert classification.get_exclusion_reasons(nuclei, DOG).tolist() == reasons
    assert classification.classify_nuclei(nuclei, DOG).tolist() == [0, 0, 3, 3, 3, 3]


def test_count_vote_ignores_excluded_nuclei():
    finding = make_finding((20, 4), (20, 5.6), (60, 8), (500, 2))
    assert finding.headline == "Large (provisional)"
    assert finding.counts == {"small": 20, "intermediate": 20, "large": 60, "excluded": 500}
    assert finding.measurements[MEDIAN] == 8
    assert [finding.measurements[share] for share in SHARES] == [20, 20, 60]


@pytest.mark.parametrize(
    ("groups", "reason"),
    [
        ([(49, 8)], ReasonCode.TOO_FEW_OBJECTS),
        ([(0, 8)], ReasonCode.TOO_FEW_OBJECTS),
        ([(40, 4), (40, 8)], ReasonCode.TIE),
        ([(40, 4), (30, 5.6), (35, 8)], ReasonCode.MIXED_SIZES),
        ([(100, 4), (30, 8), (70, 14)], ReasonCode.OVERSIZE_NUCLEI),
    ],
)
def test_count_vote_with_weak_evidence_is_indeterminate(groups, reason):
    finding = make_finding(*groups)
    assert finding.verdict == "indeterminate"
    assert finding.reason_code == reason
    assert finding.reason in finding.headline


def test_count_vote_ignores_oversize_nuclei_that_cannot_overturn_it():
    assert make_finding((100, 4), (30, 8), (69, 14)).verdict == "small"
    assert make_finding((30, 4), (100, 8), (500, 14)).verdict == "large"


def test_count_vote_with_fitted_cut_offs_skips_median_check():
    finding = make_finding((40, 4), (30, 5.6), (35, 8), thresholds=DOG.model_copy(update={"fitted": True}))
    assert (finding.headline, finding.provisional) == ("Small", False)


@pytest.mark.parametrize(
    ("diameter_um", "borderline"), [(5.9, False), (5.95, True), (6.5, True), (6.6, False)]
)
def test_build_finding_is_borderline_within_five_percent_of_cut_off(diameter_um, borderline):
    finding = make_finding((100, diameter_um))
    assert finding.borderline is borderline
    assert ("borderline" in finding.headline) is borderline


def test_build_finding_with_reason_retains_measurements():
    finding = make_finding((100, 8), reason=Reason(ReasonCode.BLURRED, "blurred"))
    assert (finding.verdict, finding.reason, finding.measurements[MEDIAN]) == ("indeterminate", "blurred", 8)


def test_add_region_disagreement_names_largest_class_only_on_disagreement():
    small, large, empty = make_finding((900, 4)), make_finding((100, 8)), make_finding((3, 8))
    assert add_region_disagreement(small, [small, large]).headline.endswith("largest class: large")
    assert add_region_disagreement(small, [small, empty]) == small


def test_area_vote_is_large_when_lymphocytes_outnumber_large_nuclei():
    finding = make_finding((150, 4), (100, 8), rule=VoteRule.AREA)
    assert (finding.verdict, finding.count_vote, finding.borderline) == ("large", "small", False)
    assert [finding.measurements[share] for share in AREA_SHARES] == pytest.approx([300 / 11, 0, 800 / 11])


def test_area_vote_is_small_when_large_nuclei_are_scattered():
    finding = make_finding((950, 4), (50, 8), rule=VoteRule.AREA)
    assert (finding.verdict, finding.borderline) == ("small", False)


def test_area_vote_is_borderline_when_larger_classes_cover_most_area():
    finding = make_finding((250, 4), (96, 5.6), (47, 8), rule=VoteRule.AREA)
    assert (finding.verdict, finding.borderline) == ("small", True)


def test_area_vote_weights_oversize_nuclei_by_area():
    assert make_finding((100, 4), (9, 14), rule=VoteRule.AREA).reason_code == ReasonCode.OVERSIZE_NUCLEI
    assert make_finding((100, 4), (8, 14), rule=VoteRule.AREA).verdict == "small"
