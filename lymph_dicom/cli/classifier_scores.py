"""Prints the report of `train` or `evaluate` for a trained analysis."""

from collections.abc import Mapping
from typing import Any

from lymph_dicom.cli.output import print_table
from lymph_dicom.utils.text import escape_control_characters


def print_scores(report: Mapping[str, Any]) -> None:
    classes = report["classes"]
    by_unit = {unit: report[f"by_{unit}"] for unit in ("case", "image") if f"by_{unit}" in report}
    print(f"{report['analysis']}, on {report['cases']:,} held-out cases")
    print_table(
        ["By", "Count", "AUC", "95% interval", "Accuracy", *(f"F1, {name}" for name in classes)],
        [
            (
                unit,
                metrics["count"],
                _format_score(metrics["auc"]),
                " to ".join(map(_format_score, metrics["auc_95_interval"])),
                *map(_format_score, [metrics["accuracy"], *metrics["f1"].values()]),
            )
            for unit, metrics in by_unit.items()
        ],
    )
    if report["comparisons"]:
        print_table(
            ["Compared with", "By", "Count", "Its AUC", "Its accuracy", "This model's AUC", "DeLong's p"],
            [
                (
                    name,
                    unit.removeprefix("by_"),
                    metrics["count"],
                    *(_format_score(metrics[key]) for key in ("auc", "accuracy", "auc_of_this_model")),
                    f"{metrics['p']:.2g}",
                )
                for name, units in report["comparisons"].items()
                for unit, metrics in units.items()
            ],
        )
    if "gain" in report:
        _print_features(report)
    if ious := report.get("tissue_iou"):
        print_table(
            ["Tissue", "Intersection over union"], [(name, _format_score(iou)) for name, iou in ious.items()]
        )
    for note in report["notes"]:
        print(escape_control_characters(note))
    if pictures := report.get("pictures"):
        print(f"Pictures: {', '.join(pictures)}")


def _print_features(report: Mapping[str, Any]) -> None:
    tests = {test["feature"]: (f"{test['f']:.2f}", f"{test['p']:.2g}") for test in report["f_tests"]}
    gains = report["gain"]
    print_table(
        ["Feature", "Share of gain", "F", "p"],
        [(name, f"{gains.get(name, 0):.1%}", *tests.get(name, ())) for name in gains | tests],
    )


def _format_score(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"
