"""The engine and transactions. Writers are serialized, so what one reads is valid until it commits."""

from collections.abc import Iterator
from contextlib import contextmanager
from sqlite3 import Connection as SqliteConnection

from sqlalchemy import URL, create_engine, event, make_url, text
from sqlalchemy.orm import Session

from db.audit import HeadFile, write_head_file
from db.notifications import send_notification
from db.storage import DataDirectory

LOCK_TIMEOUT_S = 60
# By default, libpq waits two hours for a server whose host is unreachable.
POSTGRESQL_TIMEOUTS = {
    "connect_timeout": 10,
    "keepalives_idle": 20,
    "keepalives_interval": 10,
    "tcp_user_timeout": 1000 * LOCK_TIMEOUT_S,
}
WRITER_LOCK_KEY = 0x6C796D7068  # arbitrary, but the same in every process


class Database:
    """A thread-safe handle. After its session ends, a row keeps the attributes that were loaded."""

    def __init__(self, data_directory: DataDirectory, url: str | None = None) -> None:
        self.data_directory = data_directory
        self.audit_head = HeadFile(data_directory.audit_head)
        engine_url = make_url(url) if url else URL.create("sqlite", database=str(data_directory.sqlite_path))
        self.is_sqlite = engine_url.get_backend_name() == "sqlite"
        if engine_url.drivername == "postgresql":
            engine_url = engine_url.set(drivername="postgresql+psycopg")
        self.engine = create_engine(
            engine_url,
            connect_args={"timeout": LOCK_TIMEOUT_S} if self.is_sqlite else POSTGRESQL_TIMEOUTS,
            pool_pre_ping=not self.is_sqlite,
            max_overflow=60,
            hide_parameters=True,  # or an error's message would put patient names in the log
        )
        if self.is_sqlite:
            event.listen(self.engine, "connect", _configure_sqlite)

    @contextmanager
    def open_read_session(self) -> Iterator[Session]:
        """Open a session that never waits for a writer and never commits."""
        with Session(self.engine) as session:
            yield session

    @contextmanager
    def begin_write_transaction(self) -> Iterator[Session]:
        """Commit durably unless the block raises. It blocks every other writer, so keep it short."""
        with Session(self.engine, expire_on_commit=False, info={"audit_head": self.audit_head}) as session:
            with session.begin():
                if self.is_sqlite:
                    session.execute(text("BEGIN IMMEDIATE"))
                else:
                    # A host that fails during a transaction must not block the other writers forever.
                    session.execute(
                        text(f"SET LOCAL idle_in_transaction_session_timeout = '{LOCK_TIMEOUT_S}s'")
                    )
                    session.execute(text(f"SELECT pg_advisory_xact_lock({WRITER_LOCK_KEY})"))
                yield session
            write_head_file(session)

    def notify_service(self) -> None:
        """Notify a running service, from any process, that a commit has created work for it."""
        send_notification(self.engine, self.data_directory)

    def close(self) -> None:
        self.engine.dispose()


def _configure_sqlite(connection: SqliteConnection, _: object) -> None:
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")
