"""Flat records of a result's summary, for tables that cover many results."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from lymph_dicom.utils.files import CSV_ENCODING, open_atomic_writer
from lymph_dicom.utils.text import escape_control_characters, escape_spreadsheet_formula

ROW_BATCH_SIZE = 1000

Record = dict[str, Any]


def flatten_summary(summary: Mapping[str, Any]) -> Record:
    """Return the slide-level figures and caveats of `summary`, which `AnalysisResult.to_dict` built."""
    return {
        "borderline": summary["borderline"],
        "species": summary["parameters"].get("species"),
        "regions": len(summary["regions"]),
        "fields_chosen_automatically": summary["fields_chosen_automatically"],
        "notes": " ".join(summary["notes"]),
        **_flatten_figures(summary, summary["quantities"]),
        # Summaries of release 0.1.0 lack these keys.
        "count_vote": summary.get("count_vote"),
        "hot_spot_verdict": next((hot_spot["verdict"] for hot_spot in summary.get("hot_spots") or ()), None),
        "mitotic_count": (summary.get("mitoses") or {}).get("count"),
        "mitotic_area_mm2": (summary.get("mitoses") or {}).get("area_mm2"),
    }


def flatten_regions(summary: Mapping[str, Any]) -> list[Record]:
    """Return one record per region of `summary`."""
    return [
        {"region": number, "region_label": region["label"], "region_origin": region["origin"]}
        | {key: region[key] for key in ("verdict", "reason", "provisional", "borderline")}
        | _flatten_figures(region, summary["quantities"])
        for number, region in enumerate(summary["regions"], start=1)
    ]


def _flatten_figures(finding: Mapping[str, Any], quantity_keys: Iterable[str]) -> Record:
    counts = {f"count_{name}": object_count for name, object_count in finding["counts"].items()}
    return {key: finding.get(key) for key in quantity_keys} | counts


def list_columns(records: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the union of the keys of `records`, in order of first occurrence."""
    return list({column: None for record in records for column in record})


def format_csv_cell(value: object) -> object:
    """Convert `value` to a cell that a spreadsheet or terminal cannot interpret as a command."""
    if isinstance(value, str):
        return escape_spreadsheet_formula(value if value.isprintable() else escape_control_characters(value))
    if isinstance(value, dict):
        return json.dumps(value)
    return value.isoformat() if isinstance(value, datetime) else value


def write_csv(columns: Sequence[str], rows: Iterable[Iterable[object]], file: TextIO) -> None:
    """Stream the header `columns` and `rows` to `file`."""
    csv.writer(file).writerow(map(format_csv_cell, columns))
    remaining_rows = iter(rows)
    while batch := list(islice(remaining_rows, ROW_BATCH_SIZE)):
        text = StringIO()
        csv.writer(text).writerows(zip(*map(_format_column, zip(*batch, strict=True)), strict=True))
        file.write(text.getvalue())


def _format_column(values: Sequence[object]) -> Iterable[object]:
    """Format each distinct text once, because most columns repeat a few values."""
    value_types = set(map(type, values)) - {type(None)}
    if value_types <= {bool, int, float}:
        return values
    if value_types == {str}:
        return map({value: format_csv_cell(value) for value in set(values)}.__getitem__, values)
    return map(format_csv_cell, values)


def write_records(path: Path, records: Sequence[Record]) -> None:
    """Write `records` to `path` atomically, with the byte order mark that Excel needs for UTF-8."""
    columns, text = list_columns(records), StringIO()
    write_csv(columns, (map(record.get, columns) for record in records), text)
    with open_atomic_writer(path) as file:
        file.write(text.getvalue().encode(CSV_ENCODING))
