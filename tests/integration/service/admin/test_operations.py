"""Backup, restore, upgrade and `doctor`, and work done with no service running, on both databases."""

import shutil
import stat
import subprocess

import pytest
from pydicom.uid import Comprehensive3DSRStorage
from sqlalchemy import text

from lymph_dicom.demo.mock_pacs import MockPacs
from lymph_dicom.service.jobs.verification import verify_verdict
from tests.support.admin import AdminCli, fill_database
from tests.support.environment import find_free_port, require_executable, wait_until
from tests.support.servers import Redis
from tests.support.service import ServiceProcess, list_received_datasets, make_phantom_slide, make_roi_report


@pytest.fixture
def filled_admin(tmp_path, create_database_settings):
    admin = AdminCli(data_dir=tmp_path / "data", **create_database_settings())
    with admin.open_database(create=True) as database:
        fill_database(database, 2)
    return admin


def run_doctor(admin, *options, status=0):
    return {
        row["check"]: row["outcome"] for row in admin.run_json("doctor", *options, status=status)["checks"]
    }


def test_restore_backup_of_running_service_resumes_in_new_directory(tmp_path, create_database_settings, pacs):
    image, backup, old, new = (
        make_phantom_slide(),
        tmp_path / "backup",
        create_database_settings(),
        create_database_settings(),
    )
    with ServiceProcess(tmp_path / "old", pacs=pacs.address, **old) as service:
        service.send(image, make_roi_report(image))
        service.wait_until_idle()
        admin = AdminCli(data_dir=service.data_dir, **old)
        assert admin.run_json("status")["serving"]
        cases = admin.run_json("cases")
        admin("users", "add", "Leaver")
        admin("db", "backup", backup)
        admin("users", "revoke", "Leaver")
        assert "exists" in admin.run_failing("db", "backup", backup)
        assert "Another `serve`" in admin.run_failing("db", "restore", backup)
    wait_until(lambda: not admin.run_json("status")["serving"])
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600

    admin = AdminCli(data_dir=tmp_path / "new/data", pacs=pacs.address, **new)
    assert admin.run_json("db", "restore", backup) == {
        "missing_files": 6,
        "unrecorded_files": 0,
        "revoked_users": ["Leaver"],
    }
    assert admin.run_json("users", "list")[0]["revoked_at"]
    assert run_doctor(admin, "--files", status=1)["files"] == "failed"
    for name in ("instances", "results", "rois"):
        shutil.copytree(service.data_dir / name, tmp_path / "new/data" / name, dirs_exist_ok=True)
    shutil.rmtree(service.data_dir)
    assert set(run_doctor(admin, "--files").values()) == {"ok"}
    assert admin.run_json("cases") == cases

    # With no service, the command analyses and delivers.
    assert (
        admin.run_json("reprocess", image.AccessionNumber, "--profile", "who")["slides"][0]["after"]
        == "intermediate"
    )
    assert len(list_received_datasets(pacs, image)) == 8

    with ServiceProcess(tmp_path / "new", pacs=pacs.address, **new) as service:
        service.send(new_image := make_phantom_slide(), make_roi_report(new_image))
        service.wait_until_idle()
    assert [(row["slide"], row["verdict"]) for row in admin.run_json("cases")] == [
        (2, "large"),
        (1, "intermediate"),
    ]
    assert admin.run_json("audit", "verify")["ok"]
    with (
        admin.open_database() as database,
        pytest.raises(Exception, match="append-only"),
        database.begin_write_transaction() as session,
    ):
        session.execute(text("DELETE FROM audit_events"))


def test_restore_keeps_existing_database_and_reports_lost_events(
    filled_admin, tmp_path, create_database_settings
):
    filled_admin("db", "backup", backup := tmp_path / "backup")
    filled_admin("show", "A-1")
    assert "already contains a database" in filled_admin.run_failing("db", "restore", backup)

    for path in (tmp_path / "data").glob("lymph-dicom.sqlite*"):
        path.unlink()
    admin = AdminCli(data_dir=tmp_path / "data", **create_database_settings())
    (tmp_path / "other").write_text("not a backup")
    assert "backup. Specify" in admin.run_failing("db", "restore", tmp_path / "other")
    (tmp_path / "cut").write_bytes(backup.read_bytes()[:-600])
    admin("db", "restore", tmp_path / "cut", status=1)

    admin("db", "restore", backup)
    assert admin.run_json("audit", "verify", status=1)["faults"] == [
        "Events 19 to 20 are missing, before a restore from a backup."
    ]
    assert admin.run_json("audit", "verify", "--from-event", 21)["events"] == 1


def test_upgrade_is_idempotent_and_rejects_newer_schema(tmp_path, create_database_settings):
    admin = AdminCli(data_dir=tmp_path / "data", **create_database_settings())
    assert "Created an empty one" in admin("db", "upgrade").stdout
    assert "up to date" in admin("db", "upgrade").stdout
    with admin.open_database() as database, database.begin_write_transaction() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    assert "later release" in admin.run_failing("db", "upgrade")
    admin("db", "backup", tmp_path / "backup")
    assert (tmp_path / "backup").stat().st_size


def test_resend_without_service_delivers_to_failed_and_new_destinations(tmp_path, pacs):
    image = make_phantom_slide()
    offline_pacs = MockPacs(tmp_path / "down", find_free_port())
    with ServiceProcess(tmp_path, pacs=offline_pacs.address) as service:
        service.send(image, make_roi_report(image))
        service.wait_for_run(image, "done")
        with service.database.begin_write_transaction() as session:
            session.execute(text("UPDATE deliveries SET state = 'failed'"))
    destinations = {"reports": {"address": pacs.address, "outputs": ["sr"]}}
    admin = AdminCli(data_dir=service.data_dir, pacs=offline_pacs.address, destinations=destinations)

    assert "Cannot connect" in admin.run_failing("resend", "--failed")
    with offline_pacs:
        admin("resend", "--failed")
    assert len(list_received_datasets(offline_pacs, image)) == 4
    assert admin.run_json("resend", "--failed") == {"deliveries": []}
    assert not list_received_datasets(pacs, image)

    admin("resend", "--all", "--to", "reports")
    assert [row.SOPClassUID for row in list_received_datasets(pacs, image)] == [Comprehensive3DSRStorage]
    assert "Choose from reports, pacs" in admin.run_failing("resend", "--all", "--to", "report")

    with admin.open_database() as database:
        verify_verdict(database, service.list_runs(image)[0].id, "Reader", "small")
    assert set(service.list_runs(image)[1].destinations) == {"pacs", "reports"}

    assert admin.run_json("reprocess", "--slide", 1, "--no-wait")["slides"][0]["state"] == "queued"
    assert admin.run_json("status")["queue"]["queued"] == 1


def test_doctor_with_failures_runs_all_checks_and_creates_nothing(tmp_path, pacs):
    closed_address = f"127.0.0.1:{find_free_port()}"
    destinations = {
        "up": pacs.address,
        "down": f"PACS@{closed_address}",
        "web": f"http://{closed_address}/dicom-web",
    }
    admin = AdminCli(
        data_dir=tmp_path / "typo", destinations=destinations, min_free_gb=1e9, profile="absent.json"
    )
    assert run_doctor(admin, status=1) == {
        "settings": "ok",
        "data folder": "warning",
        "database": "warning",
        "disk": "failed",
        "model for nuclear-size": "failed",
        "destination up": "ok",
        "destination down": "failed",
        "destination web": "failed",
    }
    assert list(tmp_path.iterdir()) == []
    assert "Did you mean 'port'" in AdminCli(prot=104).run_failing("doctor")


def test_doctor_checks_database_and_broker_without_printing_password(tmp_path, postgres):
    with Redis() as redis:
        outcomes = run_doctor(
            AdminCli(data_dir=tmp_path, database_url=postgres.create_database(), broker_url=redis.url)
        )
    assert (outcomes["database"], outcomes["broker"]) == ("warning", "ok")

    closed_address = f"lymph:hunter2@127.0.0.1:{find_free_port()}"
    admin = AdminCli(
        data_dir=tmp_path,
        database_url=f"postgresql://{closed_address}/lymph",
        broker_url=f"redis://{closed_address}/0",
    )
    output = admin.run_failing("doctor")
    assert (output.count("does not respond"), "hunter2" in output) == (2, False)
    assert "hunter2" not in admin.run_failing("db", "backup", tmp_path / "backup")


def test_cancel_deliveries_cancels_only_named_destination(filled_admin):
    with filled_admin.open_database() as database, database.begin_write_transaction() as session:
        session.execute(text("UPDATE deliveries SET state = 'pending'"))
        session.execute(text("UPDATE deliveries SET destination = 'old' WHERE id <= 2"))

    assert filled_admin.run_json("cancel-deliveries", "old") == {"cancelled": 2}
    assert {row["destination"] for row in filled_admin.run_json("status")["undelivered"]} == {"pacs"}
    assert len(filled_admin.run_json("audit", "--action", "deliveries-cancelled")) == 1
    assert "no undelivered" in filled_admin.run_failing("cancel-deliveries", "old")


def test_restore_reports_later_files_and_recover_analyzes_them(tmp_path):
    admin, image = AdminCli(data_dir=tmp_path / "data"), make_phantom_slide(0.5)
    with ServiceProcess(tmp_path, outputs=["sr"]) as service:
        admin("db", "backup", tmp_path / "backup")
        service.send(image, make_roi_report(image))
        service.wait_until_idle()
        assert run_doctor(admin, "--files")["files"] == "ok"
    for path in service.data_dir.glob("lymph-dicom.sqlite*"):
        path.unlink()

    assert admin.run_json("db", "restore", tmp_path / "backup")["unrecorded_files"] == 2
    assert run_doctor(admin, "--files", status=1)["files"] == "failed"
    assert admin.run_json("db", "recover", "--dry-run")["recovered"] == 0
    report = admin.run_json("db", "recover")
    assert (report["recovered"], len(report["unrecorded_results"])) == (2, 1)

    with ServiceProcess(tmp_path, outputs=["sr"]) as service:
        service.wait_until_idle()
    assert [(row["patient_id"], row["verdict"]) for row in admin.run_json("cases")] == [
        (image.PatientID, "large")
    ]
    assert run_doctor(admin, "--files")["files"] == "warning"


@pytest.mark.parametrize("tls_files", [(), ("certificate", "key"), ("certificate", "key", "ca")])
def test_health_follows_configured_port_and_tls(tmp_path, tls_files):
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=public.example -keyout key -out certificate"
    subprocess.run(
        [require_executable("openssl"), *request.split()], cwd=tmp_path, check=True, capture_output=True
    )
    (tmp_path / "ca").symlink_to("certificate")
    settings = {"http_port": find_free_port()}
    if tls_files:
        settings["http_tls"] = {name: str(tmp_path / name) for name in tls_files}
    admin = AdminCli(**settings)
    admin("health", status=1)
    with ServiceProcess(tmp_path, **settings) as service:
        wait_until(lambda: "review page is at" in service.log)
        assert admin("health").stdout == "ok\n"
