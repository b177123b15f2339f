"""`audit verify`, against direct changes to the table, on both databases."""

import pytest
from sqlalchemy import text

from db import audit
from db.models import AuditEvent
from tests.support.admin import AdminCli, fill_database

LAST_EVENT_ID = 18


@pytest.fixture
def admin(tmp_path, create_database_settings):
    admin = AdminCli(data_dir=tmp_path, **create_database_settings())
    with admin.open_database(create=True) as database:
        fill_database(database, 2)
        with database.begin_write_transaction() as session:
            on_table = "" if database.is_sqlite else " ON audit_events"
            for trigger in ["no_update", "no_delete"] if database.is_sqlite else ["append_only"]:
                session.execute(text(f"DROP TRIGGER audit_events_{trigger}{on_table}"))
    return admin


def list_errors(admin, *options):
    return admin.run_json("audit", "verify", *options, status=1)["faults"]


def rewrite_events(admin, first_id, last_id=LAST_EVENT_ID):
    """Alter event `first_id`, and recompute the hashes up to `last_id`."""
    admin.execute_sql(f"UPDATE audit_events SET actor = 'someone else' WHERE id = {first_id}")
    with admin.open_database() as database, database.begin_write_transaction() as session:
        previous = session.get_one(AuditEvent, first_id - 1)
        for event_id in range(first_id, last_id + 1):
            event = session.get_one(AuditEvent, event_id)
            event.previous_hash = previous.hash
            event.hash, previous = audit.compute_event_hash(event), event


def test_verify_untouched_log_is_intact(admin):
    assert admin.run_json("audit", "verify")["events"] == LAST_EVENT_ID
    assert "intact" in admin("audit", "verify").stdout


def test_verify_altered_column_is_reported(admin):
    columns = ["actor", "action", "patient_id", "accession", "verdict", "model", "slide_id", "run_id"]
    changes = [f"{column} = '99'" for column in columns] + ["at = '2020-01-01 00:00:00'", "details = '{}'"]
    for event_id, change in enumerate(changes, start=1):
        admin.execute_sql(f"UPDATE audit_events SET {change} WHERE id = {event_id}")
    assert list_errors(admin) == [f"Event {event_id} was altered." for event_id in range(1, 11)]


@pytest.mark.parametrize("create_database_settings", [dict], ids=["SQLite"])  # PostgreSQL refuses such values
def test_verify_undecodable_event_is_reported(admin):
    admin.execute_sql("UPDATE audit_events SET details = 'not JSON' WHERE id = 3")
    admin.execute_sql("UPDATE audit_events SET at = 'noon' WHERE id = 9")
    assert list_errors(admin) == ["Event 3 was altered.", "Event 9 was altered."]


def test_verify_gap_is_reported_unless_from_event_skips_it(admin):
    admin.execute_sql("DELETE FROM audit_events WHERE id IN (1, 5, 6)")
    assert list_errors(admin) == ["Event 1 is missing.", "Events 5 to 6 are missing."]
    assert list_errors(admin, "--from-event", 6) == ["Event 6 is missing."]
    assert admin.run_json("audit", "verify", "--from-event", 7)["events"] == LAST_EVENT_ID - 6
    assert "no event 99" in list_errors(admin, "--from-event", 99)[0]


def test_verify_removed_last_event_is_reported_after_appends(admin):
    admin.execute_sql(f"DELETE FROM audit_events WHERE id = {LAST_EVENT_ID}")
    assert list_errors(admin) == [f"Event {LAST_EVENT_ID} is missing from the end of the log."]
    admin("show", "A-1")
    assert list_errors(admin) == [f"Event {LAST_EVENT_ID} is missing."]


def test_verify_empty_log_or_missing_head_is_reported(admin, tmp_path):
    head = (tmp_path / "audit.head").rename(tmp_path / "elsewhere")
    assert "audit.head is missing" in list_errors(admin)[0]
    head.rename(tmp_path / "audit.head")
    admin.execute_sql("DELETE FROM audit_events")
    assert list_errors(admin) == [f"Events 1 to {LAST_EVENT_ID} are missing from the end of the log."]


def test_verify_recomputed_hashes_are_reported(admin, tmp_path):
    earlier_head = admin.run_json("audit", "verify")["head"]
    rewrite_events(admin, 4, 4)
    assert list_errors(admin) == ["Event 5 does not follow from event 4: one of them was replaced."]
    rewrite_events(admin, 4)
    assert "audit.head" in list_errors(admin)[0]

    (tmp_path / "audit.head").unlink()
    admin("show", "A-1")
    assert "--head" in list_errors(admin, "--head", earlier_head)[0]


def test_verify_options_before_subcommand_are_rejected(admin, tmp_path):
    assert "after `verify`" in admin.run_failing(
        "audit", "--data-dir", tmp_path / "other", "verify", status=2
    )
