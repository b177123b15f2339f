"""Detection of a running service from any process, container or host that shares its data."""

import os

from sqlalchemy import text

from db.database import Database
from db.notifications import CHANNEL, PIPE_NAME


def is_service_running(database: Database) -> bool:
    """Look for a notification listener. Testing the service lock could block a service that is starting."""
    if database.is_sqlite:
        try:
            os.close(os.open(database.data_directory.root / PIPE_NAME, os.O_WRONLY | os.O_NONBLOCK))
        except OSError:
            return False
        return True
    sql = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND query = :query"
    with database.open_read_session() as session:
        return bool(session.scalar(text(sql), {"query": f"LISTEN {CHANNEL}"}))
