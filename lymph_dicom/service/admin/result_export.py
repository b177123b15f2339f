"""Exports results and per-nucleus measurements as rows."""

import csv
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, Self, TextIO

from sqlalchemy import Row

from db.audit import AuditAction, record_event
from db.database import Database
from db.queries import records
from db.queries.search import SlideFilter
from lymph_dicom.errors import LymphDicomError, NotFoundError
from lymph_dicom.outputs.records import Record, flatten_regions, flatten_summary
from lymph_dicom.utils.files import CSV_ENCODING

OBJECT_TABLE_NAMES = ("nuclei.csv", "tissue.csv")
RUN_KEYS = ("slide", "run", "accession", "patient_id", "analysis")


def record_export(
    database: Database, actor: str, export_type: str, slide_filter: SlideFilter, run_count: int
) -> None:
    """Audit that `actor` exported `run_count` runs, selected by `slide_filter`."""
    with database.begin_write_transaction() as session:
        record_event(
            session,
            actor,
            AuditAction.EXPORTED,
            patient_id=slide_filter.patient,
            accession=slide_filter.accession,
            details={"what": export_type, "count": run_count, "filter": slide_filter.to_dict()},
        )


def validate_empty_directory(directory: Path) -> None:
    """Raise LymphDicomError unless `directory` is absent or empty."""
    if directory.exists() and not (directory.is_dir() and not any(directory.iterdir())):
        raise LymphDicomError(f"{directory} already exists. Pass a new or empty directory to --out.")


@dataclass(frozen=True)
class ResultExport:
    """A fixed set of runs. Results are immutable, so the set can be iterated more than once."""

    database: Database
    run_ids: Sequence[int]
    skipped_slide_count: int  # slides that match but have no current result

    @classmethod
    def from_filter(cls, database: Database, slide_filter: SlideFilter, include_superseded: bool) -> Self:
        """Select the current runs that match `slide_filter`; with `include_superseded`, all finished runs."""
        with database.open_read_session() as session:
            run_ids = records.list_result_run_ids(session, slide_filter, include_superseded)
        return cls(database, [run_id for run_id in run_ids if run_id], run_ids.count(None))

    def iter_results(self) -> Iterator[Record]:
        """Yield a record per run. `verdict` is the reviewer's if verified; `measured_verdict` never is."""
        for row in self._iter_rows():
            record = row._asdict()
            summary = record.pop("summary")
            del record["output_directory"]
            yield {**record, "measured_verdict": summary["verdict"], **flatten_summary(summary)}

    def iter_regions(self) -> Iterator[Record]:
        """Yield a record per region. Its `verdict` is measured; `slide_verdict` may be a reviewer's."""
        for row in self._iter_rows():
            run = {key: getattr(row, key) for key in RUN_KEYS} | {"slide_verdict": row.verdict}
            run |= {"verified_by": row.verified_by, "verified_comment": row.verified_comment}
            notes = {"notes": " ".join(row.summary["notes"])}
            yield from (run | region | notes for region in flatten_regions(row.summary))

    def iter_geojson_writers(self) -> Iterator[tuple[str, Callable[[BinaryIO], None]]]:
        """Yield a file name per run, and a function that writes its regions and objects as GeoJSON."""
        from lymph_dicom.outputs.geojson import write_geojson  # NumPy and Shapely are slow to import
        from lymph_dicom.outputs.serialization import load_result
        from lymph_dicom.service.jobs.messages import RESULT_FILE_NAME

        for row in self._iter_rows():
            result = load_result(self.database.data_directory.root / row.output_directory / RESULT_FILE_NAME)
            yield f"slide-{row.slide}-run-{row.run}.geojson", partial(write_geojson, result)

    def iter_object_tables(self) -> Iterator[tuple[Record, csv.DictReader]]:
        """Yield each run's RUN_KEYS and its table of nuclei, whose cells are already escaped."""
        for row in self._iter_rows():
            with self._open_object_table(row) as file:
                yield {key: getattr(row, key) for key in RUN_KEYS}, csv.DictReader(file)

    def list_object_columns(self) -> list[str]:
        """Return RUN_KEYS and the union of the tables' columns."""
        columns = {
            column: None for _, table in self.iter_object_tables() for column in table.fieldnames or ()
        }
        return [*RUN_KEYS, *columns]

    def _iter_rows(self) -> Iterator[Row]:
        with self.database.open_read_session() as session:
            yield from records.iter_results(session, self.run_ids)

    def _open_object_table(self, row: Row) -> TextIO:
        directory = self.database.data_directory.root / row.output_directory
        if not (path := next(filter(Path.exists, map(directory.joinpath, OBJECT_TABLE_NAMES)), None)):
            raise NotFoundError(
                f"The measurements of slide {row.slide}, run {row.run} are missing from {directory}. "
                "Restore them from a backup, or reprocess the slide."
            )
        return path.open(encoding=CSV_ENCODING, newline="")
