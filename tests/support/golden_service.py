"""A synthetic data directory that release 0.1.0 wrote (schema 0001), without its PNG and PDF previews.

Slide 1 (GOLDEN-P1): run 1 is "large"; Reviewer^Test overruled it to "intermediate" in run 2.
Slide 2 (GOLDEN-P2): run 2 was reprocessed with options, and its SEG and SR are pending for "pacs".
GOLDEN-P3 has an unmatched ROI. The audit log has 27 events.
"""

import tarfile
from pathlib import Path

import sqlalchemy
from alembic import command
from alembic.config import Config

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "data/golden/service"
MIGRATIONS_DIRECTORY = Path(__file__).parents[2] / "migrations"
REVIEWER_TOKEN = "dd22b830077ebbfb5024ecad7d78edb68503635dcb4c22e170aeae9915a37876"
EVENT_COUNT = 27


def extract_data_directory(data_directory, database_url=None):
    """Extract the golden data directory at schema 0001, and return the settings that open it.

    With `database_url`, its rows are moved into that empty PostgreSQL database.
    """
    with tarfile.open(GOLDEN_DIRECTORY / "data-directory-0001.tar.xz") as archive:
        archive.extractall(data_directory, filter="data")
    data_directory.chmod(0o700)
    if not database_url:
        return {"data_dir": data_directory}
    sqlite_path = data_directory / "lymph-dicom.sqlite"
    _copy_rows_to_postgresql(sqlite_path, database_url)
    sqlite_path.unlink()
    return {"data_dir": data_directory, "database_url": database_url}


def _copy_rows_to_postgresql(sqlite_path, database_url):
    source_engine, target_engine = (
        sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
        for url in (f"sqlite:///{sqlite_path}", database_url.replace("postgresql:", "postgresql+psycopg:"))
    )
    with source_engine.connect() as source, target_engine.begin() as target:
        config = Config(attributes={"connection": target})
        config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY))
        command.upgrade(config, "0001")
        # Slides and runs reference each other, so no insertion order satisfies the foreign keys.
        target.exec_driver_sql("SET LOCAL session_replication_role = replica")
        metadata = sqlalchemy.MetaData()
        metadata.reflect(source, only=lambda name, _: name != "alembic_version")
        for name, table in metadata.tables.items():
            if rows := [row._asdict() for row in source.execute(table.select())]:
                target.execute(table.insert(), rows)
            if "id" in table.columns:
                target.exec_driver_sql(
                    f"SELECT setval(pg_get_serial_sequence('{name}', 'id'), max(id)) FROM {name}"
                )
