"""Cross-process notification of the service: NOTIFY on PostgreSQL, and a named pipe beside SQLite.

A notification has no payload and may be lost: the work itself is in the database.
"""

import os
import selectors
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from threading import Event

from sqlalchemy import Engine, text
from sqlalchemy.exc import DBAPIError

from db.storage import DataDirectory

CHANNEL = "lymph_dicom"
PIPE_NAME = "wake.pipe"
POLL_TIMEOUT_S = 10


def send_notification(engine: Engine, data_directory: DataDirectory) -> None:
    if engine.name == "sqlite":
        with suppress(OSError):  # no service is running, or the pipe is full
            pipe = os.open(data_directory.root / PIPE_NAME, os.O_WRONLY | os.O_NONBLOCK)
            with os.fdopen(pipe, "wb", buffering=0) as writer:
                writer.write(b".")
    else:
        with suppress(DBAPIError), engine.begin() as connection:
            connection.execute(text(f"NOTIFY {CHANNEL}"))


def listen_for_notifications(
    engine: Engine, data_directory: DataDirectory, on_notification: Callable[[], None], stop_event: Event
) -> None:
    """Call `on_notification` at the start, for any that were missed, and then on each notification."""
    with closing(
        _poll_pipe(data_directory) if engine.name == "sqlite" else _poll_postgresql(engine)
    ) as polls:
        for is_notified in polls:
            if stop_event.is_set():
                return
            if is_notified:
                on_notification()


def _poll_pipe(data_directory: DataDirectory) -> Generator[bool, None, None]:
    path = data_directory.root / PIPE_NAME
    path.unlink(missing_ok=True)
    os.mkfifo(path, 0o600)
    with path.open("r+b", buffering=0) as pipe, selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        yield True
        while True:
            yield bool(selector.select(POLL_TIMEOUT_S) and pipe.read(4096))


def _poll_postgresql(engine: Engine) -> Generator[bool, None, None]:
    with engine.connect() as pooled_connection:
        connection = pooled_connection.connection.driver_connection
        assert connection
        try:
            connection.autocommit = True
            connection.execute(f"LISTEN {CHANNEL}")
            yield True
            while True:
                yield bool(list(connection.notifies(timeout=POLL_TIMEOUT_S, stop_after=1)))
        except engine.dialect.loaded_dbapi.Error as error:
            raise DBAPIError(None, None, error) from error
        finally:
            pooled_connection.invalidate()  # it is still listening, so the pool must not reuse it
