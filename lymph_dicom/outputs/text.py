"""Sentences about a result that all outputs share."""

from enum import StrEnum

from lymph_dicom.outputs.mitoses import find_mitotic_count
from lymph_dicom.result import (
    INDETERMINATE,
    REVIEWER_VERDICTS,
    WITHHELD,
    AnalysisResult,
    Finding,
    RunInfo,
    Verification,
)
from lymph_dicom.utils.text import escape_control_characters, format_person_name

MAX_KEY_COUNTS = 6
NOT_APPLICABLE_NOTE = "By the pathologist's verdict, the algorithm's classes do not apply to this slide."


class ReviewAction(StrEnum):
    """How a pathologist's verdict relates to the algorithm's."""

    CONFIRMED = "confirmed"
    OVERRULED = "overruled"
    CLASSIFIED = "classified"  # the algorithm gave no class, so there was nothing to overrule


def get_review_action(algorithm_verdict: str, verified_verdict: str) -> ReviewAction:
    """Compare a pathologist's `verified_verdict` with `algorithm_verdict`."""
    if verified_verdict == algorithm_verdict:
        return ReviewAction.CONFIRMED
    return (
        ReviewAction.CLASSIFIED if algorithm_verdict in (WITHHELD, INDETERMINATE) else ReviewAction.OVERRULED
    )


def is_superseded(result: AnalysisResult, finding: Finding) -> bool:
    """Return whether `finding` was withheld for want of a pathologist's verdict that `result` now has."""
    return finding.verdict == WITHHELD and result.run.verification is not None


def get_headline(result: AnalysisResult, finding: Finding) -> str:
    """Return the headline to report for `finding`, which belongs to `result`."""
    return (
        "Measured, with no class from the algorithm" if is_superseded(result, finding) else finding.headline
    )


def list_statement_lines(result: AnalysisResult) -> list[str]:
    """Return the verdict, the mitotic count and all caveats, one sentence or note per item."""
    lines = [f"{result.method.title}: {get_headline(result, result.finding)}."]
    if verification := result.run.verification:
        lines.insert(0, f"{format_review(result, verification)}: {verification.verdict}.")
        if verification.verdict in REVIEWER_VERDICTS:
            lines.insert(1, NOT_APPLICABLE_NOTE)
    if mitotic_count := find_mitotic_count(result):
        lines.append(mitotic_count.format_sentence())
    return [*lines, *result.caveats]


def format_review(result: AnalysisResult, verification: Verification) -> str:
    """Return the action and its author, such as "Confirmed by Eva Novak"."""
    action = get_review_action(result.finding.verdict, verification.verdict)
    return f"{action.capitalize()} by {format_person_name(verification.observer)}"


def format_run_name(run: RunInfo) -> str:
    """Return the number of `run` and of its predecessor, such as "run 2 replaces run 1"."""
    replaces = f" replaces run {run.predecessor.run_number}" if run.predecessor else ""
    return f"run {run.number}{replaces}"


def format_key_figures(result: AnalysisResult) -> str:
    """Return the figures shown beside the verdict: the first measurement and the included categories."""
    finding = result.finding
    figures = [
        f"{quantity.label}: {quantity.format_value(value)}"
        for quantity, value in finding.measurements.items()
    ][:1]
    excluded_names = {category.name for category in result.objects.categories if category.excluded}
    counts = {name: count for name, count in finding.counts.items() if name not in excluded_names}
    total = sum(counts.values())
    if result.objects.kind == "nucleus":
        figures.append(f"{total:,} nuclei kept")
        if total:
            figures.append(
                "by count "
                + ", ".join(f"{100 * count / total:.1f}% {name}" for name, count in counts.items())
            )
    else:
        figures += [f"{name}: {count:,}" for name, count in counts.items() if count][:MAX_KEY_COUNTS]
    if finding.count_vote:
        figures.append(f"count vote: {finding.count_vote}")
    return " · ".join(figures)


def truncate_text(text: str, max_length: int) -> str:
    """Limit `text` to `max_length` characters, ending in an ellipsis if it is longer."""
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def truncate_dicom_text(text: str, max_bytes: int = 64) -> str:
    """Return `text` as one DICOM value of at most `max_bytes`. A backslash would start a second value."""
    encoded = escape_control_characters(text).replace("\\", "/").encode()
    if len(encoded) <= max_bytes:
        return encoded.decode()
    return encoded[: max_bytes - 2].decode(errors="ignore") + ".."
