"""CSV tables of a result."""

import csv
from io import TextIOWrapper
from typing import BinaryIO

import numpy as np

from lymph_dicom.outputs.columns import iter_batches, list_exclusions, round_values
from lymph_dicom.outputs.records import format_csv_cell
from lymph_dicom.outputs.text import list_statement_lines
from lymph_dicom.result import AnalysisResult
from lymph_dicom.utils.files import CSV_ENCODING


def write_object_csv(result: AnalysisResult, file: BinaryIO) -> None:
    """Write one row per object. The `notes` cell of the first row holds the verdict and its caveats."""
    objects = result.objects
    labels = np.array([format_csv_cell(region.label) for region, _ in result.regions], object)
    origins = np.array([region.origin.value for region, _ in result.regions], object)
    class_names = np.array([format_csv_cell(category.name) for category in objects.categories], object)
    keys = [format_csv_cell(quantity.key) for quantity in objects.measurements]
    numeric_columns = (*objects.centroid_um.T, *objects.measurements.values())
    notes = format_csv_cell(" ".join(list_statement_lines(result)))
    text_file = TextIOWrapper(file, CSV_ENCODING, newline="")
    writer = csv.writer(text_file)
    writer.writerow(
        [
            "id",
            "region",
            "region_origin",
            "class",
            "exclusion",
            "x_um",
            "y_um",
            *keys,
            "notes",
            "region_number",
        ]
    )
    for indices in iter_batches(objects):
        columns = [
            (indices + 1).tolist(),
            labels[objects.region[indices]],
            origins[objects.region[indices]],
            class_names[objects.category[indices]],
            list_exclusions(objects, indices),
            *(round_values(values[indices]) for values in numeric_columns),
            [notes if indices[0] == 0 else "", *[""] * (len(indices) - 1)],
            (objects.region[indices] + 1).tolist(),
        ]
        writer.writerows(zip(*columns, strict=True))
    text_file.detach()


def write_region_csv(result: AnalysisResult, file: BinaryIO) -> None:
    """Write one row per region. The `notes` cell of the first row holds the verdict and its caveats."""
    rows = [
        {
            "region_number": number,
            **{key: _format_cell(value) for key, value in row.items()},
            "provisional": finding.provisional,
            "borderline": finding.borderline,
            "count_vote": finding.count_vote,
        }
        for number, (row, (_, finding)) in enumerate(zip(result.region_table, result.regions, strict=True), 1)
    ]
    keys = list(dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row))
    rows[0]["notes"] = format_csv_cell(" ".join(list_statement_lines(result)))
    text_file = TextIOWrapper(file, CSV_ENCODING, newline="")
    csv.writer(text_file).writerow([*map(format_csv_cell, keys), "notes"])
    csv.DictWriter(text_file, [*keys, "notes"]).writerows(rows)
    text_file.detach()


def _format_cell(value: str | float) -> object:
    if isinstance(value, str):
        return format_csv_cell(value)
    return f"{value:.6g}" if isinstance(value, float | np.floating) else value
