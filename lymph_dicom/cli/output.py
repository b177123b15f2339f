"""Terminal output. Results go to standard output, and progress to standard error."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from lymph_dicom.utils.text import escape_control_characters

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str, allow_nan=False))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD)
    for row in rows:
        # Text prevents square brackets in a cell from being parsed as markup.
        table.add_row(*(Text("" if cell is None else escape_control_characters(str(cell))) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # one line per row, for grep
    console.print(table)


@contextmanager
def show_progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that takes the completed and the total step count."""
    if not sys.stderr.isatty():
        yield _create_progress_logger(description)
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(description, total=None)
        yield lambda completed, total: bar.update(task, completed=completed, total=total)


def _create_progress_logger(description: str) -> Callable[[int, int], None]:
    """Return a callback for a log file: it prints one line per minute, and none for a short task."""
    logged_at = time.monotonic()

    def log_progress(completed_count: int, total_count: int) -> None:
        nonlocal logged_at
        if time.monotonic() - logged_at > 60:
            logged_at = time.monotonic()
            print(f"{description}: {completed_count:,} of {total_count:,}", file=sys.stderr)

    return log_progress
