"""Upgrades the database, backs it up to one file while the service runs, and restores such a file."""

import os
import shutil
import sqlite3
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from sqlalchemy import inspect

from db.audit import AuditAction, record_event
from db.database import Database
from db.queries import users
from db.storage import fsync_paths
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import LymphDicomError
from lymph_dicom.service.admin.recovery import FileAudit, audit_files
from lymph_dicom.service.database import acquire_service_lock, connect_database, open_database
from migrations import schema

SQLITE_MAGIC, PG_DUMP_MAGIC = b"SQLite format 3\0", b"PGDMP"


class RestoreReport(NamedTuple):
    """What the administrator must still repair after a restore."""

    files: FileAudit
    revoked_users: list[str]


def find_revision(database: Database) -> str | None:
    """Return the schema revision, or None if there is no database. Creates no SQLite file."""
    is_absent = database.is_sqlite and not database.data_directory.sqlite_path.exists()
    return None if is_absent else schema.get_current_revision(database)


def upgrade_database(settings: Settings, actor: str) -> tuple[str | None, str]:
    """Create or upgrade the schema, and return the revisions before and after."""
    with closing(connect_database(settings)) as database:
        before, after = find_revision(database), schema.list_revisions()[-1]
    if before != after:
        with (
            acquire_service_lock(database.data_directory),
            closing(open_database(settings, upgrade=True)) as database,
        ):
            _commit_event(database, actor, AuditAction.UPGRADED, {"before": before, "after": after})
    return before, after


def backup_database(settings: Settings, backup_path: Path, actor: str) -> None:
    """Copy the database, whatever its schema revision, to the new file `backup_path`."""
    if backup_path.exists():
        raise LymphDicomError(f"Backup file {backup_path} already exists. Specify a new file.")
    if not backup_path.parent.is_dir():
        raise LymphDicomError(f"Directory {backup_path.parent} does not exist. Create it first.")
    with closing(connect_database(settings)) as database:
        if not (revision := find_revision(database)):
            raise LymphDicomError(
                f"There is no database for {settings.data_dir}. Pass the service's --data-dir or --config."
            )
        with _create_atomically(backup_path) as partial_path:
            if database.is_sqlite:
                _copy_sqlite(database.data_directory.sqlite_path, partial_path)
            else:
                _run_postgresql_client(database, "pg_dump", "--format=custom", f"--file={partial_path}")
        if revision == schema.list_revisions()[-1]:
            _commit_event(database, actor, AuditAction.BACKED_UP, {"file": backup_path.absolute()})


def restore_database(settings: Settings, backup_path: Path, actor: str) -> RestoreReport:
    """Restore and upgrade `backup_path`. An existing database is never replaced."""
    with closing(connect_database(settings)) as database:
        engine_name, magic = ("SQLite", SQLITE_MAGIC) if database.is_sqlite else ("PostgreSQL", PG_DUMP_MAGIC)
        with backup_path.open("rb") as file:
            if file.read(len(magic)) != magic:
                raise LymphDicomError(
                    f"{backup_path} is not a {engine_name} backup. Specify a file that `db backup` wrote."
                )
        with acquire_service_lock(database.data_directory):
            (_restore_sqlite if database.is_sqlite else _restore_postgresql)(database, backup_path)
            with closing(open_database(settings, upgrade=True)) as restored:
                with restored.begin_write_transaction() as session:
                    record_event(
                        session, actor, AuditAction.RESTORED, details={"file": backup_path.absolute()}
                    )
                    # The backup does not record which tokens were revoked after it was made.
                    for user in (active_users := users.list_active_users(session)):
                        users.revoke_token(session, user, actor)
                return RestoreReport(audit_files(restored), [user.name for user in active_users])


def _restore_sqlite(database: Database, backup_path: Path) -> None:
    target_path = database.data_directory.sqlite_path
    # SQLite would replay a write-ahead log of the old database into the restored one.
    if existing_names := sorted(path.name for path in target_path.parent.glob(f"{target_path.name}*")):
        raise LymphDicomError(
            f"{target_path.parent} already contains a database. "
            f"Move {', '.join(existing_names)} to another directory first."
        )
    with _create_atomically(target_path) as partial_path:
        shutil.copyfile(backup_path, partial_path)
        _validate_sqlite_copy(partial_path, backup_path)


def _restore_postgresql(database: Database, backup_path: Path) -> None:
    if inspect(database.engine).get_table_names():
        raise LymphDicomError("database_url already contains a database with tables. Create an empty one.")
    options = "--single-transaction", "--no-owner", "--no-privileges"
    _run_postgresql_client(database, "pg_restore", *options, str(backup_path.absolute()))


def _copy_sqlite(source_path: Path, target_path: Path) -> None:
    """Write a consistent snapshot of `source_path` to `target_path` without blocking writers."""
    try:
        with closing(sqlite3.connect(source_path)) as connection:
            connection.execute("VACUUM INTO ?", [str(target_path.absolute())])
    except sqlite3.Error as error:
        raise LymphDicomError(f"Cannot back up {source_path}: {error}. Check the free disk space.") from error
    _validate_sqlite_copy(target_path, source_path)


def _validate_sqlite_copy(copy_path: Path, source_path: Path) -> None:
    try:
        with closing(sqlite3.connect(copy_path)) as connection:
            (status,) = connection.execute("PRAGMA quick_check(1)").fetchone()
            # SQLite reads the missing end of a truncated last page as zeros.
            if copy_path.stat().st_size % connection.execute("PRAGMA page_size").fetchone()[0]:
                status = "truncated file"
            connection.execute("SELECT 1 FROM alembic_version, audit_events LIMIT 1")
    except sqlite3.Error as error:
        status = str(error)
    if status != "ok":
        raise LymphDicomError(
            f"{source_path} is corrupt or is not a lymph-dicom database ({status}). Use an earlier backup."
        )


def _run_postgresql_client(database: Database, program: str, *arguments: str) -> None:
    if not shutil.which(program):
        raise LymphDicomError(f"{program} is not installed. Install the PostgreSQL client programs.")
    url = database.engine.url
    # Other users can read a process's arguments, so the password is passed in the environment.
    password = url.password or url.query.get("password")
    public_url = url._replace(drivername="postgresql", password=None).difference_update_query(["password"])
    process = subprocess.run(
        [program, "--no-password", f"--dbname={public_url}", *arguments],
        env=os.environ | ({"PGPASSWORD": str(password)} if password else {}),
        capture_output=True,
        text=True,
        errors="replace",
    )
    if process.returncode:
        raise LymphDicomError(f"{program} failed and changed nothing: {' '.join(process.stderr.split())}")


@contextmanager
def _create_atomically(path: Path) -> Iterator[Path]:
    """Yield a private temporary path for another program to write, and rename it to `path` on success."""
    partial_path = path.with_name(f".{uuid4().hex}.partial")
    partial_path.touch(0o600)
    try:
        yield partial_path
        fsync_paths(partial_path)
        partial_path.rename(path)
        fsync_paths(path.parent)
    finally:
        partial_path.unlink(missing_ok=True)


def _commit_event(database: Database, actor: str, action: AuditAction, details: Mapping[str, object]) -> None:
    with database.begin_write_transaction() as session:
        record_event(session, actor, action, details=details)
