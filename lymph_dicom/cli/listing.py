"""Prints records as a paginated table, or streams them as JSON or CSV."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from lymph_dicom.cli.options import make_id_option
from lymph_dicom.cli.output import JsonFlag, print_table
from lymph_dicom.outputs.records import write_csv
from lymph_dicom.utils.text import escape_control_characters

if TYPE_CHECKING:
    from sqlalchemy import Select
    from sqlalchemy.orm import Session

DEFAULT_PAGE_SIZE = 50
MAX_WRAPPED_ROW_COUNT = 200  # Rich's layout is too slow for a long table.

Record = Mapping[str, Any]
Columns = Mapping[str, str | Callable[[Record], object]]  # heading -> record key, or a cell function


def format_local_time(timestamp: datetime) -> str:
    """Format `timestamp` in the local time zone, to the second."""
    return f"{timestamp.astimezone():%Y-%m-%d %H:%M:%S}"


def format_count(item_count: int, noun: str) -> str:
    """Format `item_count` with `noun` in the singular or plural."""
    return f"{item_count:,} {noun}{'' if item_count == 1 else 's'}"


def print_records(columns: Columns, records: Iterable[Record]) -> None:
    """Print `records` as a table. Prints nothing if there are none."""
    rows = [[_get_cell(record, column) for column in columns.values()] for record in records]
    if len(rows) > MAX_WRAPPED_ROW_COUNT:
        _print_unwrapped([list(columns), *rows])
    elif rows:
        print_table(list(columns), rows)


def _print_unwrapped(rows: Sequence[Sequence[object]]) -> None:
    format_cell = cache(lambda cell: "" if cell is None else escape_control_characters(str(cell)))
    lines = [list(map(format_cell, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print("\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines))


def _get_cell(record: Record, column: str | Callable[[Record], object]) -> object:
    value = column(record) if callable(column) else record[column]
    return format_local_time(value) if isinstance(value, datetime) else value


def _to_json_string(value: object) -> str:
    return value.isoformat() if isinstance(value, datetime) else str(value)


def print_document(value: object) -> None:
    """Print `value` as indented JSON, with ISO 8601 timestamps."""
    print(json.dumps(value, indent=2, default=_to_json_string))


def write_json(records: Iterable[Record], file: TextIO) -> None:
    """Stream `records` to `file` as a JSON array with one record per line."""
    encode, separator = json.JSONEncoder(default=_to_json_string).encode, "["
    for record in records:
        file.write(f"{separator}\n{encode(record)}")
        separator = ","
    file.write("[]\n" if separator == "[" else "\n]\n")


@dataclass(frozen=True)
class ListingOptions:
    """Options for pagination and the output format."""

    limit: Annotated[
        int | None,
        make_id_option("--limit", f"Rows per page [default: {DEFAULT_PAGE_SIZE}; all in JSON and CSV]."),
    ] = None
    page: Annotated[int | None, make_id_option("--page", "The page number; page 1 is the newest.")] = None
    as_json: JsonFlag = False
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False

    def __post_init__(self) -> None:
        if self.as_json and self.as_csv:
            raise typer.BadParameter("pass --json or --csv, not both.")

    def print_query(self, session: "Session", query: "Select", columns: Columns, plural_noun: str) -> None:
        """Print the rows of `query`. The table shows `columns`; JSON and CSV have every selected column."""
        from db.queries.search import stream_rows

        is_table, page = not (self.as_json or self.as_csv), self.page or 1
        limit = self.limit or (DEFAULT_PAGE_SIZE if is_table or self.page else 0)
        keys, has_next_page = list(query.selected_columns.keys()), False
        rows: Iterable[Sequence[Any]] = stream_rows(session, query)
        if limit:
            rows = list(stream_rows(session, query.limit(limit + 1).offset((page - 1) * limit)))
            rows, has_next_page = rows[:limit], len(rows) > limit
        records = (dict(zip(keys, row, strict=True)) for row in rows)
        if self.as_json:
            write_json(records, sys.stdout)
        elif self.as_csv:
            write_csv(keys, rows, sys.stdout)
        elif rows:
            print_records(columns, records)
        else:
            print(f"No {plural_noun} match." if page == 1 else f"There is no page {page}.")
        if has_next_page:
            typer.echo(
                f"Page {page}, newest first. For more {plural_noun}, pass --page {page + 1}, "
                "or --csv or --json without --limit.",
                err=not is_table,
            )
