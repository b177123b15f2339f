"""The wording that the validation PDF and the command's output share."""

from collections.abc import Mapping
from typing import Any

OVERALL_STATISTICS = {
    "accuracy": "Accuracy, of classified images",
    "accuracy_with_indeterminate": "Accuracy, indeterminate counted as wrong",
    "indeterminate_rate": "Indeterminate rate",
    "undercall_rate": "Intermediate or large called smaller",
    "weighted_kappa": "Weighted kappa, quadratic",
    "linear_weighted_kappa": "Weighted kappa, linear",
}
STATISTIC_HEADINGS = ("Statistic", "Estimate", "95% interval", "Cases")


def list_statistic_rows(report: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """Return a row with the columns STATISTIC_HEADINGS for each statistic of `report`."""
    entries = [
        (label, report[key], ".2f" if key.endswith("kappa") else ".1%")
        for key, label in OVERALL_STATISTICS.items()
    ]
    for key in ("sensitivity", "specificity"):
        entries += [
            (f"{key.capitalize()}, {name}", estimate, ".1%") for name, estimate in report[key].items()
        ]
    return [
        (
            label,
            "undefined" if estimate["value"] is None else format(estimate["value"], number_format),
            " to ".join(format(bound, number_format) for bound in estimate["interval"] or ()),
            str(estimate["cases"]),
        )
        for label, estimate, number_format in entries
    ]
