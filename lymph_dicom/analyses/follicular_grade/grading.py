"""The rules for a slide's risk class and for its WHO grade."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lymph_dicom.analyses.common.voting import BORDERLINE_MARGIN, format_headline
from lymph_dicom.reasons import Reason, ReasonCode
from lymph_dicom.result import Finding, Quantity

GRADES = ("grade 1", "grade 2", "grade 3")
GRADE_LIMITS = (5, 15)  # the maximum mean centroblast count of grades 1 and 2
LOW_RISK, HIGH_RISK = "low risk", "high risk"
HIGH_FIELDS = Quantity("high_fields_percent", "Fields over the threshold", "%")
MEAN_BLOCKS = Quantity("mean_counted_blocks", "Mean counted blocks a field", "ratio")
MEAN_CENTROBLASTS = Quantity("mean_centroblasts", "Mean entered centroblast count", "ratio")


def is_centroblast(class_name: str) -> bool:
    return bool(re.fullmatch(r"centroblasts?|cb", class_name, re.IGNORECASE))


def get_field_classes(counted_class: str) -> tuple[str, str]:
    """Return the names of the low and the high class. Only centroblast counts imply risk."""
    if is_centroblast(counted_class):
        return LOW_RISK, HIGH_RISK
    return f"poor in {counted_class}", f"rich in {counted_class}"


def classify_risk(
    classes: tuple[str, str], block_counts: NDArray[np.integer], max_block_count: float
) -> Finding:
    """Return the high class if over half of the fields' `block_counts` exceed `max_block_count`."""
    field_count, high_count = len(block_counts), int((block_counts > max_block_count).sum())
    verdict = classes[high_count > field_count / 2]
    finding = Finding(verdict, "", {classes[0]: field_count - high_count, classes[1]: high_count}, {})
    if not field_count:
        text = "no field of 0.159 mm² lies more than 75% in a follicle"
        return finding.to_indeterminate(Reason(ReasonCode.TOO_FEW_OBJECTS, text))
    borderline = abs(2 * high_count / field_count - 1) < BORDERLINE_MARGIN
    return replace(
        finding,
        headline=format_headline(
            verdict, f"{high_count:,} of {field_count:,} fields {classes[1]}", borderline
        ),
        measurements={HIGH_FIELDS: 100 * high_count / field_count, MEAN_BLOCKS: float(block_counts.mean())},
        borderline=borderline,
    )


def add_who_grade(image_finding: Finding, centroblast_counts: Sequence[int]) -> Finding:
    """Make the grade of `centroblast_counts` the verdict, and keep `image_finding` in the headline."""
    mean_count = sum(centroblast_counts) / len(centroblast_counts)
    grade = GRADES[sum(mean_count > limit for limit in GRADE_LIMITS)]
    disagrees = image_finding.verdict == (LOW_RISK if grade == GRADES[-1] else HIGH_RISK)
    headline = f"WHO {grade}, from the entered counts (mean {mean_count:.1f})"
    if image_finding.reason_code != ReasonCode.NO_MODEL:
        image_headline = image_finding.headline[:1].lower() + image_finding.headline[1:]
        headline += f"; {'the image disagrees' if disagrees else 'from the image'}: {image_headline}"
    return replace(
        image_finding,
        verdict=grade,
        headline=headline,
        measurements={**image_finding.measurements, MEAN_CENTROBLASTS: mean_count},
        reason="",
        reason_code=None,
        borderline=any(limit < mean_count < limit + 1 for limit in GRADE_LIMITS),
    )
