"""Removes files after the transaction that released them. The queue is a table, so it survives a kill."""

import shutil

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from db.database import Database
from db.models import Instance, PendingRemoval
from db.queries.filters import split_into_batches
from db.storage import fsync_paths
from lymph_dicom.errors import TransientError


def queue_removal(session: Session, relative_path: str) -> None:
    """Queue the removal of a file or directory of the data directory."""
    if relative_path:
        session.add(PendingRemoval(path=relative_path))


def queue_compaction(session: Session) -> None:
    """Queue a rewrite of the database, whose free pages and write-ahead log retain deleted rows."""
    session.add(PendingRemoval(path=None))


def finish_removals(database: Database) -> None:
    """Execute the queued removals and compaction. Any process may call this at any time."""
    with database.open_read_session() as session:
        removals = session.scalars(select(PendingRemoval)).all()
    if not removals:
        return
    for batch in split_into_batches([removal.path for removal in removals if removal.path]):
        # The write lock excludes the listener, which stores an instance that is sent again at the same path.
        with database.begin_write_transaction() as session:
            query = select(Instance.path).where(Instance.path.in_(batch), Instance.purged_at.is_(None))
            for relative_path in set(batch) - set(session.scalars(query)):
                _remove_path(database, relative_path)
    if any(removal.path is None for removal in removals):
        _compact_database(database)
    with database.begin_write_transaction() as session:
        for removal_ids in split_into_batches([removal.id for removal in removals]):
            session.execute(delete(PendingRemoval).where(PendingRemoval.id.in_(removal_ids)))


def _remove_path(database: Database, relative_path: str) -> None:
    path = database.data_directory.root / relative_path
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()
    else:
        return
    fsync_paths(path.parent)


def _compact_database(database: Database) -> None:
    with database.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.exec_driver_sql("VACUUM")
        if database.is_sqlite and connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar():
            raise TransientError(
                "The records are deleted, but an open reader keeps them in SQLite's write-ahead log. "
                "Close it; the service or the next `delete` completes the erasure."
            )
