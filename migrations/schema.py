"""Creates and upgrades the database. `python -m migrations.schema MESSAGE` generates the next revision.

Alembic is imported only to change a schema: every command checks the revision, and must start quickly.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection, create_engine, inspect, text

from db.database import Database

if TYPE_CHECKING:
    from alembic.config import Config

SCRIPT_DIRECTORY = Path(__file__).parent


def list_revisions() -> list[str]:
    """Return the schema revisions of this release, oldest first."""
    return sorted(script.name[:4] for script in SCRIPT_DIRECTORY.glob("versions/[0-9]*.py"))


def get_current_revision(database: Database) -> str | None:
    with database.engine.connect() as connection:
        if not inspect(connection).has_table("alembic_version"):
            return None
        return connection.scalar(text("SELECT version_num FROM alembic_version"))


def upgrade_schema(database: Database) -> None:
    """Upgrade `database` in one transaction, so that an interrupted upgrade changes nothing."""
    from alembic import command

    with database.begin_write_transaction() as session:
        command.upgrade(_build_config(session.connection()), "head")


def generate_revision(message: str) -> None:
    from alembic import command

    with create_engine("sqlite://").begin() as connection:
        config = _build_config(connection)
        command.upgrade(config, "head")
        command.revision(config, message, autogenerate=True, rev_id=f"{len(list_revisions()) + 1:04}")


def _build_config(connection: Connection) -> "Config":
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(SCRIPT_DIRECTORY).replace("%", "%%"))
    return config


if __name__ == "__main__":
    generate_revision(sys.argv[1])
