"""The schema, the audit chain and the notifications, on both databases."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, select, text
from sqlalchemy.exc import DBAPIError

from db import audit, notifications
from db.models import AuditEvent, Base
from db.states import IssueCode
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import SettingsError
from lymph_dicom.service.database import connect_database, open_database
from lymph_dicom.service.issues import count_issues, list_issues
from migrations import schema
from tests.support.environment import find_free_port, wait_until
from tests.support.golden_service import extract_data_directory


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request, tmp_path):
    url = request.getfixturevalue("postgres").create_database() if request.param == "postgresql" else None
    return Settings(data_dir=tmp_path, database_url=url)


@pytest.fixture
def database(settings):
    with closing(open_database(settings, upgrade=True)) as database:
        yield database


def record_test_event(database, actor="ada", patient_id=None, **details):
    with database.begin_write_transaction() as session:
        audit.record_event(session, actor, audit.AuditAction.STARTED, patient_id=patient_id, details=details)


def list_events(database):
    with database.open_read_session() as session:
        return session.scalars(select(AuditEvent).order_by(AuditEvent.id)).all()


def test_migrations_match_models_and_are_idempotent(database):
    record_test_event(database)
    schema.upgrade_schema(database)

    with database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []
    assert len(list_events(database)) == 1


def read_rows(database, tables):
    with database.engine.connect() as connection:
        return {
            table.name: connection.execute(table.select().order_by(*table.primary_key)).all()
            for table in tables
        }


def test_upgrade_of_released_database_keeps_rows_and_derives_issue_codes(settings):
    url = settings.database_url and settings.database_url.get_secret_value()
    extract_data_directory(settings.data_dir, url)
    with closing(connect_database(settings)) as database:
        with database.engine.begin() as connection:
            (metadata := MetaData()).reflect(connection, only=lambda name, _: name != "alembic_version")
            connection.execute(text("UPDATE slides SET message = 'More arrived after its' WHERE id = 1"))
            connection.execute(text("UPDATE runs SET state = 'failed' WHERE slide_id = 2"))
        released_rows = read_rows(database, metadata.tables.values())
        schema.upgrade_schema(database)

        assert read_rows(database, metadata.tables.values()) == released_rows
        with database.open_read_session() as session:
            assert compare_metadata(MigrationContext.configure(session.connection()), Base.metadata) == []
            assert {(issue.code, issue.slide_id) for issue in list_issues(session)} == {
                (IssueCode.CHANGED_AFTER_VERIFICATION, 1),
                (IssueCode.RUN_FAILED, 2),
                (IssueCode.ROI_SLIDE_MISSING, None),
            }
            assert count_issues(session) == 3
            assert [issue.code for issue in list_issues(session, slide_ids=[2])] == [IssueCode.RUN_FAILED]


def test_open_database_rejects_later_schema(settings, database):
    with database.begin_write_transaction() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))

    with pytest.raises(SettingsError, match=r"later release.*9999"):
        open_database(settings, upgrade=True)


def test_audit_concurrent_writers_form_one_chain(database):
    hostile_text = "Zoë\0\ud800'); --"
    with ThreadPoolExecutor(8) as writers:
        list(
            writers.map(
                lambda index: record_test_event(
                    database, hostile_text, patient_id=hostile_text, text=hostile_text, share=index / 7
                ),
                range(40),
            )
        )

    chain = list_events(database)
    assert [event.id for event in chain] == list(range(1, 41))
    assert [event.previous_hash for event in chain] == [
        audit.GENESIS.hash,
        *(event.hash for event in chain[:-1]),
    ]
    assert all(event.hash == audit.compute_event_hash(event) for event in chain)
    assert database.audit_head.read() == (40, chain[-1].hash)


def test_audit_rolled_back_event_is_not_stored(database):
    record_test_event(database)
    with pytest.raises(ZeroDivisionError), database.begin_write_transaction() as session:
        audit.record_event(session, "ada", audit.AuditAction.STARTED)
        raise ZeroDivisionError

    assert (len(list_events(database)), database.audit_head.read().id) == (1, 1)


@pytest.mark.parametrize("change", ["UPDATE audit_events SET actor = 'eve'", "DELETE FROM audit_events"])
def test_audit_events_reject_update_and_delete(database, change):
    record_test_event(database)
    with pytest.raises(DBAPIError, match="append-only"), database.begin_write_transaction() as session:
        session.execute(text(change))


def test_audit_deleted_newest_event_leaves_gap(database):
    record_test_event(database)
    record_test_event(database)
    trigger = "audit_events_no_delete" if database.is_sqlite else "audit_events_append_only ON audit_events"
    with database.begin_write_transaction() as session:
        session.execute(text(f"DROP TRIGGER {trigger}"))
        session.execute(text("DELETE FROM audit_events WHERE id = 2"))
    record_test_event(database)

    assert [event.id for event in list_events(database)] == [1, 3]


def test_notification_from_other_connection_is_received(settings, database):
    database.notify_service()  # with nobody listening, it neither fails nor waits
    received_notifications, stop_event = [], threading.Event()
    with ThreadPoolExecutor(1) as thread, closing(open_database(settings)) as other:
        thread.submit(
            notifications.listen_for_notifications,
            database.engine,
            database.data_directory,
            lambda: received_notifications.append(1),
            stop_event,
        )
        wait_until(lambda: len(received_notifications) == 1)
        other.notify_service()
        wait_until(lambda: len(received_notifications) == 2, 5)
        stop_event.set()
        other.notify_service()


def test_open_database_rejects_empty_directory_without_creating_it(tmp_path):
    with pytest.raises(SettingsError, match="holds no lymph-dicom data"):
        open_database(Settings(data_dir=tmp_path / "mistyped"))
    assert not (tmp_path / "mistyped").exists()


def test_open_database_unreachable_server_error_omits_password(tmp_path, postgres):
    url = f"postgresql://lymph:hunter2@127.0.0.1:{find_free_port()}/lymph"
    with pytest.raises(SettingsError, match="Connection refused") as error:
        open_database(Settings(data_dir=tmp_path, database_url=url), upgrade=True)
    assert "hunter2" not in str(error.value)
