"""Compares the data directory with the database, and records again the files that a restore left out."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath

from sqlalchemy import select

from db.database import Database
from db.models import Instance, PendingRemoval, Run
from db.queries.search import stream_rows
from lymph_dicom import PRODUCT_NAME
from lymph_dicom.analyses.base import ProgressCallback
from lymph_dicom.config.settings import Settings


@dataclass(frozen=True)
class FileAudit:
    """The differences between the data directory and the database, as relative paths."""

    missing_files: list[str]  # recorded, but absent or of another size
    unrecorded_files: list[str]  # received instances, oldest first
    unrecorded_results: list[str]  # output directories of runs that the database does not know


@dataclass
class RecoveryReport:
    """The outcome of `recover_files`."""

    recovered_count: int = 0
    errors: dict[str, str] = field(default_factory=dict)  # by relative path


def audit_files(database: Database) -> FileAudit:
    """Compare instances/ and results/ with the database. A running service causes no false reports."""
    directory = database.data_directory
    # Listed before the rows are read. The write transaction waits for a file that is being committed.
    paths = {directory.to_relative_path(path) for path in directory.instances.glob("*/*.dcm")}
    result_paths = {directory.to_relative_path(path) for path in directory.results.glob("*/*/")}
    with database.begin_write_transaction():
        pass
    missing_files = []
    with database.open_read_session() as session:
        removed_paths = set(session.scalars(select(PendingRemoval.path)))
        query = select(Instance.path, Instance.size_bytes).filter_by(purged_at=None)
        for path, size_bytes in stream_rows(session, query):
            paths.discard(path)
            result_paths.discard(path.rpartition("/")[0])
            if not directory.has_file(path, size_bytes):
                missing_files.append(path)
        lease_tokens = set(session.scalars(select(Run.lease_token)))
    return FileAudit(
        missing_files,
        sorted(paths - removed_paths, key=lambda path: (directory.root / path).stat().st_mtime_ns),
        sorted(path for path in result_paths - removed_paths if PurePosixPath(path).name not in lease_tokens),
    )


def recover_files(
    database: Database, settings: Settings, relative_paths: list[str], actor: str, progress: ProgressCallback
) -> RecoveryReport:
    """Store the unrecorded `relative_paths` as if `actor` had sent them, for the service to analyze."""
    from storescp.errors import StoreError  # pynetdicom is slow to import
    from storescp.storage import InstanceStore, Sender

    store, report = InstanceStore(database, settings, PRODUCT_NAME, database.notify_service), RecoveryReport()
    for completed_count, relative_path in enumerate(relative_paths, start=1):
        path = database.data_directory.root / relative_path
        inode = path.stat().st_ino
        try:
            store.store_path(path, Sender(actor, "db recover"))
        except StoreError as error:
            report.errors[relative_path] = str(error)
        else:
            report.recovered_count += 1
            if path.stat().st_ino == inode:  # The store did not replace it, so it has a copy at another path.
                path.unlink()
        progress(completed_count, len(relative_paths))
    return report
