"""`delete` on the data directory that release 0.1.0 wrote, on both databases."""

import sqlite3
from contextlib import closing

import pytest

from db.models import Base
from tests.support.admin import AdminCli, run_until_killed
from tests.support.environment import wait_until
from tests.support.golden_service import extract_data_directory
from tests.support.service import ServiceProcess, make_phantom_slide, make_roi_report

REASON = "--reason", "Request of the owner"
sqlite_only = pytest.mark.parametrize("create_database_settings", [dict], ids=["SQLite"])


@pytest.fixture
def admin(tmp_path, create_database_settings):
    admin = AdminCli(**extract_data_directory(tmp_path / "data", **create_database_settings()))
    admin("db", "upgrade")
    return admin


def list_identifiers(admin, slide_id):
    (slide,) = admin.run_json("show", "--slide", slide_id)
    instances = [*slide["instances"], *(output for run in slide["runs"] for output in run["outputs"])]
    identifiers = [slide[key] for key in ("patient_id", "accession", "label", "study_uid")]
    identifiers.append(slide["patient_name"].split("^")[-1])
    return identifiers + [
        instance[key] for instance in instances for key in ("sop_instance_uid", "series_uid")
    ]


def find_identifiers(admin, identifiers):
    """Return those of `identifiers` that occur in the bytes of any file, or in any row."""
    contents = [path.read_bytes() for path in admin.settings["data_dir"].rglob("*") if path.is_file()]
    with admin.open_database() as database, database.open_read_session() as session:
        contents += [
            repr(session.execute(table.select()).all()).encode() for table in Base.metadata.tables.values()
        ]
    return [value for value in identifiers if any(value.encode() in content for content in contents)]


@pytest.mark.parametrize("selection", [("--slide", 1), ("--patient", "synthetic^golden1")])
def test_delete_leaves_no_identifier_and_chain_verifies(admin, selection):
    erased, retained = list_identifiers(admin, 1), list_identifiers(admin, 2)
    other_events, head = (
        admin.run_json("audit", "--patient", "GOLDEN-P2"),
        admin.run_json("audit", "verify")["head"],
    )
    preview = admin.run_json("delete", *selection, *REASON, "--dry-run")
    assert (find_identifiers(admin, erased), admin.run_json("audit", "verify")["head"]) == (erased, head)

    report = admin.run_json("delete", *selection, *REASON)

    assert report == preview | {"dry_run": False}
    assert ([result["run"] for result in report["results"]], len(report["remove_by_hand"])) == ([1, 2], 3)
    assert (find_identifiers(admin, erased), find_identifiers(admin, retained)) == ([], retained)
    assert admin.run_json("audit", "--patient", "GOLDEN-P2") == other_events
    assert admin.run_json("audit", "verify", "--head", head)["redacted"] >= 12
    (event,) = admin.run_json("audit", "--action", "deleted")
    assert (event["actor"], event["slide_id"], event["details"]["reason"]) == ("ada", 1, REASON[1])
    assert ([row["slide"] for row in admin.run_json("cases")], admin.run_json("status")["slides"]) == ([2], 1)
    assert {check["check"]: check["outcome"] for check in admin.run_json("doctor", "--files")["checks"]}[
        "files"
    ] == "ok"
    with pytest.raises(Exception, match="append-only"):
        admin.execute_sql("UPDATE audit_events SET actor = 'other'")


def test_delete_every_patient_removes_all_files(admin):
    for patient in ("GOLDEN-P3", "GOLDEN-P2", "GOLDEN-P1"):
        admin("delete", "--patient", patient, *REASON)
    data_directory = admin.settings["data_dir"]
    assert [path for path in data_directory.glob("*/**/*") if path.is_file()] == []
    assert find_identifiers(admin, ["GOLDEN", "Golden", "Synthetic"]) == []
    status = admin.run_json("status")
    assert (status["undelivered"], status["unmatched_rois"]["count"]) == ([], 0)
    assert admin.run_json("audit", "verify")["ok"]


@sqlite_only
def test_delete_previous_patient_of_corrected_slide_keeps_slide(admin):
    identity = "--patient-id", "NEW", "--patient-name", "New^Name", "--accession", "A-NEW"
    admin("correct", "--slide", 1, *identity, "--reason", "Swapped", "--no-wait")
    admin("delete", "--patient", "GOLDEN-P1", *REASON)
    assert find_identifiers(admin, ["GOLDEN-P1", "GOLDEN-A1", "Golden1"]) == []
    assert len(admin.run_json("show", "NEW")[0]["instances"]) == 2
    admin("delete", "--slide", 1, *REASON)
    assert admin.run_json("audit", "verify")["ok"]


@sqlite_only
def test_verify_reports_changes_that_delete_did_not_make(admin):
    admin.execute_sql("DROP TRIGGER audit_events_no_update")
    admin.execute_sql("UPDATE audit_events SET actor = 'altered before' WHERE id = 2")
    admin("delete", "--slide", 1, *REASON)
    admin.execute_sql("UPDATE audit_events SET actor = 'altered after' WHERE id = 3")
    admin.execute_sql(
        "UPDATE audit_events SET patient_id = NULL, accession = NULL, details = '{}' WHERE id = 4"
    )
    assert admin.run_json("audit", "verify", status=1)["faults"] == [
        f"Event {n} was altered." for n in (2, 3, 4)
    ]


@sqlite_only
@pytest.mark.parametrize("function_name", ["_remove_path", "_compact_database"])
def test_delete_killed_after_commit_is_completed_by_service(admin, tmp_path, function_name):
    erased = list_identifiers(admin, 2)
    # An open connection keeps the write-ahead log, as a running service does.
    with closing(sqlite3.connect(tmp_path / "data/lymph-dicom.sqlite")) as connection:
        connection.execute("SELECT count(*) FROM slides").fetchall()
        target = f"lymph_dicom.service.corrections.removal.{function_name}"
        run_until_killed(admin, target, "delete", "--slide", 2, *REASON)
        assert connection.execute("SELECT count(*) FROM pending_removals").fetchall() != [(0,)]

        with ServiceProcess(tmp_path, outputs=["sr"]) as service:
            service.send(image := make_phantom_slide(0.5), make_roi_report(image))
            service.wait_until_idle()
            wait_until(
                lambda: connection.execute("SELECT count(*) FROM pending_removals").fetchall() == [(0,)]
            )
            assert service.find_slide(image).id == 3
    assert find_identifiers(admin, erased) == []


@sqlite_only
@pytest.mark.parametrize(
    ("options", "status"),
    [
        (REASON, 2),
        (("--slide", 1), 2),
        (("--slide", 1, "--patient", "GOLDEN-P1", *REASON), 2),
        (("--slide", 1, "--slide", 9, *REASON), 1),
        (("--patient", "GOLDEN-*", *REASON), 1),
        (("--patient", "absent", *REASON), 1),
        (("--slide", 1, "--reason", "The owner of golden1 asked"), 1),
    ],
)
def test_delete_invalid_selection_or_reason_erases_nothing(admin, options, status):
    admin("delete", *options, status=status)
    assert len(admin.run_json("cases")) == 2


def test_delete_name_of_two_patients_is_rejected(admin):
    admin.execute_sql("UPDATE cases SET patient_name = 'Bella'")
    assert "--slide" in admin.run_failing("delete", "--patient", "Bella", *REASON)
