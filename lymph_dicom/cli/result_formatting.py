"""Human-readable output of a result summary."""

from collections.abc import Mapping
from typing import Any

from lymph_dicom.cli.output import print_table
from lymph_dicom.utils.text import escape_control_characters


def print_summary(summary: Mapping[str, Any]) -> None:
    from lymph_dicom.result import Quantity

    quantities = [Quantity(key, **attributes) for key, attributes in summary["quantities"].items()]

    def format_measurement(quantity: Quantity, finding: Mapping[str, Any]) -> str:
        return "" if finding[quantity.key] is None else quantity.format_value(finding[quantity.key])

    print(f"{summary['title']}: {escape_control_characters(summary['headline'])}")
    if count_vote := summary.get("count_vote"):
        print(f"Count vote: {count_vote}")
    if len(summary["regions"]) > 1:
        first_quantities = quantities[:1]
        print_table(
            ["Region", "Verdict", *(quantity.label for quantity in first_quantities)],
            [
                (
                    region["label"],
                    region["headline"],
                    *(format_measurement(quantity, region) for quantity in first_quantities),
                )
                for region in summary["regions"]
            ],
        )
    counts = [(f"Count of {name}", f"{count:,}") for name, count in summary["counts"].items()]
    measurements = [
        (quantity.label, text) for quantity in quantities if (text := format_measurement(quantity, summary))
    ]
    print_table(["Slide", ""], [*measurements, *counts])
    if hot_spots := summary.get("hot_spots"):
        rows = [
            (spot["verdict"], f"{spot['area_mm2']:.2f}", "{:,.0f}, {:,.0f}".format(*spot["center_um"]))
            for spot in hot_spots
        ]
        print_table(["Hot spot", "Area (mm²)", "Center (µm)"], rows)
    if mitoses := summary.get("mitoses"):
        print(f"Candidate mitoses: {mitoses['count']:,} in {mitoses['area_mm2']:.2f} mm²")
    for note in summary["notes"]:
        print(escape_control_characters(note))
