"""The Finding for the nuclei of one region, or of the slide."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lymph_dicom.analyses.nuclear_size import classification
from lymph_dicom.analyses.nuclear_size.classification import CLASSES, EXCLUDED, Diameters, Vote
from lymph_dicom.analyses.nuclear_size.profile import SizeThresholds, VoteRule
from lymph_dicom.reasons import Reason
from lymph_dicom.result import INDETERMINATE, Finding, HotSpot, Quantity

MEDIAN = Quantity("median_diameter_um", "Median diameter", "um")
MEAN = Quantity("mean_diameter_um", "Mean diameter", "um")
STANDARD_DEVIATION = Quantity("sd_diameter_um", "Standard deviation of diameter", "um")
LOWER_QUARTILE = Quantity("q1_diameter_um", "Lower quartile of diameter", "um")
UPPER_QUARTILE = Quantity("q3_diameter_um", "Upper quartile of diameter", "um")
SHARES = [Quantity(f"{name}_percent", f"Share of {name} nuclei", "%") for name in CLASSES]
AREA_SHARES = [Quantity(f"{name}_area_percent", f"Area share of {name} nuclei", "%") for name in CLASSES]
EXCLUSION_RATE = Quantity("exclusion_percent", "Exclusion rate", "%")
AREA = Quantity("area_mm2", "Area analyzed", "mm2")
MIN_HEADLINE_EXCLUDED_FRACTION = 0.25


def build_finding(
    diameters_um: Diameters,
    detected_count: int,
    area_um2: float,
    thresholds: SizeThresholds,
    rule: VoteRule,
    indeterminate_reason: Reason | None = None,
) -> Finding:
    """Summarize `diameters_um`, those of the measurable nuclei among `detected_count`.

    With an `indeterminate_reason`, the finding has measurements but no class.
    """
    classes = classification.classify_diameters(diameters_um, thresholds)
    included_um = diameters_um[classes != EXCLUDED]
    counts = np.bincount(classes, minlength=EXCLUDED)[:EXCLUDED].tolist()

    measurements = {}
    if len(included_um):
        lower_quartile, median, upper_quartile = np.percentile(included_um, [25, 50, 75])
        areas = classification.sum_votes(included_um, thresholds, VoteRule.AREA)
        measurements = {
            MEDIAN: median,
            MEAN: included_um.mean(),
            STANDARD_DEVIATION: included_um.std(),
            LOWER_QUARTILE: lower_quartile,
            UPPER_QUARTILE: upper_quartile,
            **{share: 100 * count / len(included_um) for share, count in zip(SHARES, counts, strict=True)},
            **dict(zip(AREA_SHARES, 100 * areas / areas.sum(), strict=True)),
        }
    if detected_count:
        measurements[EXCLUSION_RATE] = 100 * (detected_count - len(included_um)) / detected_count
    measurements[AREA] = area_um2 / 1e6

    if indeterminate_reason:
        vote, borderline, count_vote = Vote(INDETERMINATE, indeterminate_reason), False, ""
    else:
        vote = classification.compute_vote(diameters_um, thresholds, rule)
        borderline = classification.is_borderline(diameters_um, thresholds, rule)
        count_vote = _find_most_frequent_class(counts)
    return Finding(
        verdict=vote.verdict,
        headline=_format_headline(vote, provisional=not thresholds.fitted, borderline=borderline),
        counts={**dict(zip(CLASSES, counts, strict=True)), "excluded": detected_count - len(included_um)},
        measurements={quantity: float(value) for quantity, value in measurements.items()},
        reason=vote.reason.text if vote.reason else "",
        reason_code=vote.reason.code if vote.reason else None,
        provisional=not thresholds.fitted,
        borderline=borderline,
        count_vote=count_vote,
    )


def add_region_disagreement(pooled: Finding, region_findings: Sequence[Finding]) -> Finding:
    """Name the largest class in the headline if regions disagree: pooling can hide a large-cell focus."""
    verdicts = {finding.verdict for finding in (pooled, *region_findings)}
    classes = [name for name in CLASSES if name in verdicts]
    if len(classes) > 1 or (classes and pooled.verdict == INDETERMINATE):
        return replace(pooled, headline=f"{pooled.headline}; regions disagree, largest class: {classes[-1]}")
    return pooled


def add_hot_spots(finding: Finding, hot_spots: Sequence[HotSpot]) -> Finding:
    """Name the first of `hot_spots` in the headline."""
    if not hot_spots:
        return finding
    first, other_count = hot_spots[0], len(hot_spots) - 1
    text = f"hot spot to review: {first.verdict}, {first.area_mm2:.2f} mm²"
    return replace(
        finding,
        headline=f"{finding.headline}; {text}" + (f" (and {other_count} more)" if other_count else ""),
    )


def add_excluded_fraction(finding: Finding, fraction: float) -> Finding:
    """State a large excluded `fraction` of the area in the headline: the class may not hold there."""
    if fraction < MIN_HEADLINE_EXCLUDED_FRACTION or finding.verdict == INDETERMINATE:
        return finding
    return replace(finding, headline=f"{finding.headline}; {fraction:.0%} of the area excluded")


def _find_most_frequent_class(counts: list[int]) -> str:
    is_decided = sum(counts) >= classification.MIN_NUCLEUS_COUNT and counts.count(max(counts)) == 1
    return CLASSES[counts.index(max(counts))] if is_decided else INDETERMINATE


def _format_headline(vote: Vote, *, provisional: bool, borderline: bool) -> str:
    qualifiers = ["provisional"] * provisional + ["borderline"] * borderline
    headline = vote.verdict.capitalize() + (f" ({', '.join(qualifiers)})" if qualifiers else "")
    return f"{headline}: {vote.reason.text}" if vote.reason else headline
