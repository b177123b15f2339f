"""The size rule: which nuclei are included, and which class they vote for."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lymph_dicom.analyses.nuclear_size.profile import SizeThresholds, VoteRule
from lymph_dicom.reasons import Reason, ReasonCode
from lymph_dicom.result import INDETERMINATE
from lymph_dicom.segmentation.nuclei import Nuclei

CLASSES = ("small", "intermediate", "large")
EXCLUDED = len(CLASSES)  # the category index after the classes
MIN_CIRCULARITY = 0.5
MIN_NUCLEUS_COUNT = 50
BORDERLINE_SCALE_CHANGE = 0.05
TOO_SMALL, TOO_LARGE = "too small", "too large"  # stored values of Detections.exclusion

Diameters = NDArray[np.floating]


@dataclass(frozen=True)
class Vote:
    verdict: str
    reason: Reason | None = None  # why the verdict is INDETERMINATE

    @classmethod
    def from_reason(cls, code: ReasonCode, text: str) -> "Vote":
        return cls(INDETERMINATE, Reason(code, text))


def is_measurable(nuclei: Nuclei) -> NDArray[np.bool_]:
    """Mark the nuclei that are complete, and circular enough to be a single nucleus."""
    return ~nuclei.cut_by_edge & (nuclei.circularity > MIN_CIRCULARITY)


def classify_diameters(diameters_um: Diameters, thresholds: SizeThresholds) -> NDArray[np.integer]:
    """Return an index into CLASSES for each diameter, or EXCLUDED outside the size limits."""
    min_um, *boundaries_um, max_um = thresholds.cut_offs_um
    in_range = (diameters_um >= min_um) & (diameters_um <= max_um)
    return np.where(in_range, np.digitize(diameters_um, boundaries_um), EXCLUDED)


def classify_nuclei(nuclei: Nuclei, thresholds: SizeThresholds) -> NDArray[np.integer]:
    return np.where(is_measurable(nuclei), classify_diameters(nuclei.diameter_um, thresholds), EXCLUDED)


def get_exclusion_reasons(nuclei: Nuclei, thresholds: SizeThresholds) -> NDArray[np.str_]:
    """Return why each nucleus is excluded, or "" for an included one."""
    conditions = {
        "": classify_nuclei(nuclei, thresholds) != EXCLUDED,
        "cut by the edge": nuclei.cut_by_edge,
        "not round": ~is_measurable(nuclei),
        TOO_SMALL: nuclei.diameter_um < thresholds.cut_offs_um[0],
    }
    return np.select(list(conditions.values()), list(conditions), TOO_LARGE)


def get_vote_weights(diameters_um: Diameters, rule: VoteRule) -> NDArray[np.floating]:
    """Return the weight of each nucleus in the vote.

    A count is dominated by reactive lymphocytes, and by the caps of large nuclei that the section grazed.
    A class's fraction of the sectioned area estimates its fraction of the nuclear volume (Delesse's
    principle), and is what a pathologist sees.
    """
    return diameters_um**2 if rule == VoteRule.AREA else np.ones(len(diameters_um))


def sum_votes(diameters_um: Diameters, thresholds: SizeThresholds, rule: VoteRule) -> NDArray[np.floating]:
    """Return the total weight of each of CLASSES."""
    classes = classify_diameters(diameters_um, thresholds)
    return np.bincount(classes, get_vote_weights(diameters_um, rule), minlength=EXCLUDED)[:EXCLUDED].astype(
        float
    )


def compute_vote(diameters_um: Diameters, thresholds: SizeThresholds, rule: VoteRule) -> Vote:
    """Return the class with the most weight among the measurable nuclei with these diameters."""
    included_count = np.count_nonzero(classify_diameters(diameters_um, thresholds) != EXCLUDED)
    if included_count < MIN_NUCLEUS_COUNT:
        text = f"too few nuclei ({included_count}; a class needs {MIN_NUCLEUS_COUNT})"
        return Vote.from_reason(ReasonCode.TOO_FEW_OBJECTS, text)
    totals = sum_votes(diameters_um, thresholds, rule)
    winners = [CLASSES[index] for index in np.flatnonzero(totals == totals.max())]
    if len(winners) > 1:
        return Vote.from_reason(ReasonCode.TIE, f"a tie between {' and '.join(winners)}")
    # Excluding very large nuclei would let the small lymphocytes among them decide the vote.
    oversize_um = diameters_um[diameters_um > thresholds.cut_offs_um[-1]]
    if winners[0] != CLASSES[-1] and totals[-1] + get_vote_weights(oversize_um, rule).sum() >= totals.max():
        text = f"{len(oversize_um)} nuclei exceed the size limit, enough to overturn the vote"
        return Vote.from_reason(ReasonCode.OVERSIZE_NUCLEI, text)
    if (
        rule == VoteRule.COUNT
        and not thresholds.fitted
        and (median := _get_median_class(totals)) != winners[0]
    ):
        text = f"mixed sizes ({winners[0]} is the most frequent, but the median is {median})"
        return Vote.from_reason(ReasonCode.MIXED_SIZES, text)
    return Vote(winners[0])


def is_borderline(diameters_um: Diameters, thresholds: SizeThresholds, rule: VoteRule) -> bool:
    """Return whether the verdict changes with a scale error of ±BORDERLINE_SCALE_CHANGE.

    An area vote is also borderline if most of the area belongs to larger classes than the winner.
    """
    factors = (1 - BORDERLINE_SCALE_CHANGE, 1, 1 + BORDERLINE_SCALE_CHANGE)
    verdicts = {compute_vote(diameters_um * factor, thresholds, rule).verdict for factor in factors}
    if rule == VoteRule.AREA and verdicts == {CLASSES[0]}:
        return _get_median_class(sum_votes(diameters_um, thresholds, rule)) != CLASSES[0]
    return len(verdicts) > 1


def _get_median_class(totals: NDArray[np.floating]) -> str:
    return CLASSES[np.searchsorted(np.cumsum(totals), totals.sum() / 2)]
