"""Opens the data directory and its database, for the service and for the administration commands."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy.exc import DBAPIError

from db.database import Database
from db.storage import DataDirectory
from lymph_dicom.config.logging import format_database_error
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import SettingsError, require_extra
from migrations import schema


def connect_database(settings: Settings) -> Database:
    """Return the database of `settings` with no schema check. The first query creates SQLite's file."""
    url = settings.database_url.get_secret_value() if settings.database_url else None
    if url:
        require_extra("cluster", "psycopg")
    return Database(DataDirectory(settings.data_dir), url)


def open_database(settings: Settings, *, upgrade: bool = False) -> Database:
    """Return the database of `settings` at the current schema. Only `upgrade` creates or changes anything."""
    database = connect_database(settings)
    data_directory = database.data_directory
    if upgrade:
        data_directory.create_directories()
    elif not (data_directory.sqlite_path if database.is_sqlite else data_directory.instances).exists():
        raise SettingsError(
            f"{data_directory.root} holds no lymph-dicom data. Give the service's --data-dir or --config, "
            "or start it once with `lymph-dicom serve`."
        )
    try:
        _ensure_current_schema(database, upgrade)
    except DBAPIError as error:
        hint = data_directory.sqlite_path if database.is_sqlite else "database_url, and that the server runs"
        raise SettingsError(
            f"Cannot open the database: {format_database_error(error)}. Check {hint}."
        ) from error
    return database


def _ensure_current_schema(database: Database, upgrade: bool) -> None:
    revision, revisions = schema.get_current_revision(database), schema.list_revisions()
    if revision == revisions[-1]:
        return
    if revision is not None and revision not in revisions:
        raise SettingsError(f"A later release wrote this database (schema {revision}). Upgrade lymph-dicom.")
    if not upgrade:
        raise SettingsError(
            f"The database schema is out of date ({revision}, expected {revisions[-1]}). "
            "Run `lymph-dicom db upgrade`."
        )
    schema.upgrade_schema(database)


@contextmanager
def acquire_service_lock(data_directory: DataDirectory) -> Iterator[None]:
    """Lock `data_directory` for one `serve`. The kernel releases the lock however the process ends."""
    data_directory.create_directories()
    descriptor = os.open(data_directory.root / "serve.lock", os.O_RDWR | os.O_CREAT, 0o600)
    with os.fdopen(descriptor, "r+") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SettingsError(
                f"Another `serve` (process {lock_file.read().strip()}) is using {data_directory.root}. "
                "Stop it, or give this one its own --data-dir."
            ) from None
        lock_file.truncate()
        print(os.getpid(), file=lock_file, flush=True)
        yield
