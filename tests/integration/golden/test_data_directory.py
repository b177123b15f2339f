"""The administration commands on a data directory that release 0.1.0 wrote."""

import json

import pytest
import shapely

from lymph_dicom.demo.mock_pacs import MockPacs
from tests.support.admin import AdminCli
from tests.support.golden_service import EVENT_COUNT, GOLDEN_DIRECTORY, extract_data_directory
from tests.support.servers import Postgres

RELEASED_KEYS = json.loads((GOLDEN_DIRECTORY / "json-keys.json").read_text())
RUN_OPTIONS = {"mpp": 0.52, "species": "cat", "roi_labels": ["Tumour"], "classify_without_roi": True}


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["SQLite", "PostgreSQL"])
def admin(request, tmp_path):
    url = request.getfixturevalue("postgres").create_database() if request.param == "PostgreSQL" else None
    admin = AdminCli(**extract_data_directory(tmp_path / "data", url))
    assert admin.run_json("db", "upgrade")["before"] == "0001"
    return admin


def iter_key_paths(value, prefix=""):
    if isinstance(value, dict):
        for key, child in value.items():
            yield prefix + key
            yield from iter_key_paths(child, f"{prefix}{key}.")
    elif isinstance(value, list):
        for child in value:
            yield from iter_key_paths(child, prefix)


def test_upgrade_keeps_slides_runs_and_users(admin):
    assert [(row["accession"], row["state"], row["verdict"]) for row in admin.run_json("cases")] == [
        ("GOLDEN-A2", "to review", "small"),
        ("GOLDEN-A1", "verified", "intermediate"),
    ]
    (slide,) = admin.run_json("show", "Synthetic^Golden1")
    assert [(run["verdict"], run["verified_by"], run["verified_comment"]) for run in slide["runs"]] == [
        ("large", None, None),
        ("intermediate", "Reviewer^Test", "Synthetic comment on Golden1."),
    ]
    assert "overruling large" in admin("show", "GOLDEN-A1").stdout
    assert [user["name"] for user in admin.run_json("users", "list")] == ["Reviewer^Test"]
    assert admin.run_json("status")["unmatched_rois"]["count"] == 1
    checks = {check["check"]: check["outcome"] for check in admin.run_json("doctor", "--files")["checks"]}
    assert checks["files"] == "ok"


def test_export_reads_released_results(admin):
    results = admin.run_json("export", "results")
    assert [(row["verdict"], row["measured_verdict"], row["median_diameter_um"]) for row in results] == [
        ("intermediate", "large", 7.67899),
        ("small", "small", 4.45585),
    ]
    nucleus_classes = [row["class"] for row in admin.run_csv("export", "nuclei", "GOLDEN-A1")]
    assert nucleus_classes.count("large") == results[0]["count_large"] == 97


def test_audit_chain_verifies_before_and_after_new_events(admin):
    report = admin.run_json("audit", "verify")
    assert report["events"] >= EVENT_COUNT
    admin("show", "GOLDEN-A1")
    assert admin.run_json("audit", "verify", "--head", report["head"])["events"] == report["events"] + 1


def test_reprocess_inherits_released_run_options(admin):
    (outcome,) = admin.run_json("reprocess", "GOLDEN-A2")["slides"]
    assert (outcome["state"], outcome["after"], outcome["profile"]) == ("done", "small", "who")
    *_, previous_run, new_run = admin.run_json("show", "GOLDEN-A2")[0]["runs"]
    assert {name: new_run["options"][name] for name in RUN_OPTIONS} == RUN_OPTIONS
    assert new_run["summary"]["area_mm2"] == pytest.approx(previous_run["summary"]["area_mm2"])


def test_resend_sends_pending_deliveries(admin, tmp_path):
    deliveries = admin.run_json("show", "GOLDEN-A2")[0]["deliveries"]
    pending_uids = [row["sop_instance_uid"] for row in deliveries if row["state"] == "pending"]
    assert len(pending_uids) == 2
    with MockPacs(tmp_path / "pacs") as pacs:
        admin("resend", "--failed", "--pacs", pacs.address)
    assert sorted(dataset.SOPInstanceUID for dataset in pacs.read_datasets()) == sorted(pending_uids)
    assert admin.run_json("status")["undelivered"] == []


def test_json_output_keeps_released_keys(admin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    missing_keys = {
        command: set(expected_keys) - set(iter_key_paths(admin.run_json(*command.split())))
        for command, expected_keys in RELEASED_KEYS.items()
    }
    assert {command: keys for command, keys in missing_keys.items() if keys} == {}


def test_export_regions_geojson_and_comment_of_released_results(admin, tmp_path):
    result = admin.run_json("export", "results", "GOLDEN-A1")[0]
    (region,) = admin.run_csv("export", "regions", "GOLDEN-A1")
    assert result["verified_comment"] == region["verified_comment"] == "Synthetic comment on Golden1."
    assert (region["verdict"], region["slide_verdict"], region["count_large"]) == (
        "large",
        "intermediate",
        "97",
    )

    admin("export", "geojson", "GOLDEN-A1", "--out", tmp_path / "geojson")
    collection = json.loads((tmp_path / "geojson/slide-1-run-2.geojson").read_text())
    annotation, *detections = collection["features"]
    assert shapely.geometry.shape(annotation["geometry"]).bounds == pytest.approx((8, 8, 248, 248), abs=0.1)
    assert [feature["properties"]["classification"]["name"] for feature in detections].count("large") == 97
    assert "Reviewer" in " ".join(collection["notes"])
