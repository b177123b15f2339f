"""`reprocess`, `resend` and the exports, on synthetic slides that a real service analyzed."""

import json

import pytest

from lymph_dicom.service.jobs.verification import verify_verdict
from tests.support.admin import AdminCli
from tests.support.environment import wait_until
from tests.support.service import ServiceProcess, list_received_datasets, make_phantom_slide, make_roi_report


@pytest.fixture(scope="module")
def service(tmp_path_factory, pacs):
    skipped = [{"attributes": {"StudyDescription": "skip"}, "skip": True}]
    with ServiceProcess(tmp_path_factory.mktemp("reprocess"), pacs=pacs.address, routes=skipped) as service:
        yield service


@pytest.fixture
def admin(service):
    """The command line with only --data-dir, so without the service's destinations."""
    return AdminCli(data_dir=service.data_dir)


def analyze_phantom(service, **options):
    image = make_phantom_slide(**options)
    service.send(image, make_roi_report(image))
    service.wait_until_idle()
    return image


def list_outcomes(report):
    return [(row["state"], row["before"], row["after"], row["changed"]) for row in report["slides"]]


def test_reprocess_multiple_slides_skips_verified_and_reports_changes(service, admin, pacs):
    large, small, verified = (
        analyze_phantom(service, diameter_um=um, PatientID="SET") for um in (7.5, 4.2, 7.5)
    )
    analyze_phantom(service, PatientID="SET", StudyDescription="skip")
    verify_verdict(service.database, service.list_runs(verified)[0].id, "Reader", "large")
    service.wait_until_idle()
    events = len(service.list_events())

    planned = admin("reprocess", "--patient", "set", "--profile", "who", "--dry-run").stdout
    assert "4 slides: 2 planned, 2 passed over" in planned
    assert "Reader verified it" in planned
    assert len(service.list_events()) == events

    report = admin.run_json("reprocess", "--patient", "set", "--profile", "who")
    assert list_outcomes(report) == [
        ("done", "large", "intermediate", True),
        ("done", "small", "small", False),
        ("passed over", "large", None, None),
        ("passed over", None, None, None),
    ]
    assert [(row["state"], row["count"]) for row in report["deliveries"]] == [("delivered", 8)]
    first, second = list_received_datasets(pacs, large, "sr")
    predecessor = second.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence[0]
    assert predecessor.ReferencedSOPInstanceUID == first.SOPInstanceUID
    assert len(admin.run_json("audit", "--actor", "ada", "--action", "reprocessed", "--patient", "SET")) == 2
    exported = admin.run_json("export", "results", small.AccessionNumber, "--all-runs")
    assert [(row["profile"], row["current"]) for row in exported] == [("default", False), ("who", True)]

    assert "--slide" in admin.run_failing("reprocess", verified.AccessionNumber, "--profile", "who")
    assert (
        "1 CHANGED"
        in admin("reprocess", "--slide", service.find_slide(verified).id, "--profile", "who").stdout
    )


def test_reprocess_invalid_option_queues_no_run(service, admin, tmp_path):
    image = analyze_phantom(service, PatientID="TWO")
    analyze_phantom(service, PatientID="TWO")
    (tmp_path / "notes.txt").write_text("not an ROI")
    for options, cause in [
        (["--profile", "whoo"], "whoo"),
        (["--model", tmp_path], tmp_path.name),
        (["--analysis", "nuclear"], "no analysis"),
        (["--roi", tmp_path / "notes.txt"], "notes.txt"),
        (["--roi-label", "Tumor"], "Choose among"),
        (["--mpp", 0], "0"),
        (["--mpp", 2], "coarse"),
        (["--centroblasts", "1,2,3"], "follicular-grade"),
        (["--marker", "CD8=positive"], "morphometry"),
    ]:
        assert cause in admin.run_failing("reprocess", image.AccessionNumber, *options)
    assert "describe one" in admin.run_failing("reprocess", "TWO", "--mpp", 0.25)
    assert len(service.list_runs(image)) == 1


def test_reprocess_failed_slide_with_overrides_succeeds(service, admin, tmp_path):
    image = make_phantom_slide()
    image.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing = [1, 1]
    service.send(image)
    slide_id = wait_until(lambda: service.find_slide(image)).id
    assert list_outcomes(admin.run_json("reprocess", "--slide", slide_id, status=1)) == [
        ("failed", None, None, None)
    ]

    ring = [[0, 0], [400, 0], [400, 400], [0, 400], [0, 0]]
    (roi := tmp_path / "roi.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    report = admin.run_json("reprocess", "--failed", "--mpp", 0.25, "--roi", roi, "--species", "Feline")
    assert list_outcomes(report) == [("done", None, "large", True)]
    assert service.list_runs(image)[-1].regions[0].area_um2 == pytest.approx(100**2)
    assert admin.run_json("export", "results", "--slide", slide_id)[0]["species"] == "cat"


def test_resend_delivers_current_results_with_same_uids(service, admin, pacs):
    image = analyze_phantom(service)
    verify_verdict(service.database, service.list_runs(image)[0].id, "Reader", "intermediate")
    service.wait_until_idle()
    first, second = service.list_runs(image)
    outlines = [row for row in first.outputs if row.path.endswith(("seg.dcm", "ann.dcm"))]
    assert "intermediate, overruling large" in admin("show", image.PatientID).stdout
    assert "superseded by run 2" in admin("show", "--run", first.id).stdout

    pacs.received.clear()
    assert "delivered" in admin("resend", image.AccessionNumber).stdout
    assert sorted(pacs.received) == sorted(row.sop_instance_uid for row in [*outlines, *second.outputs])
    assert len(list_received_datasets(pacs, image)) == 6

    pacs.received.clear()
    admin("resend", "--run", first.id)
    assert sorted(pacs.received) == sorted(row.sop_instance_uid for row in first.outputs)
    assert "Nothing was resent" in admin.run_failing("resend", image.AccessionNumber, "--to", "elsewhere")


def test_export_nuclei_counts_match_exported_results(service, admin):
    for diameter_um in (4.2, 7.5):
        analyze_phantom(service, diameter_um=diameter_um, PatientID="=EXPORT")
    results = admin.run_csv("export", "results", "=export")
    nuclei = admin.run_csv("export", "nuclei", "=export")

    assert [float(row["median_diameter_um"]) for row in results] == pytest.approx([4.2, 7.5], rel=0.1)
    for result in results:
        classes = [row["class"] for row in nuclei if row["slide"] == result["slide"]]
        assert classes.count(result["verdict"]) == int(result[f"count_{result['verdict']}"]) > 0
    assert {row["patient_id"] for row in nuclei} == {"'=EXPORT"}
    assert [row["details"]["what"] for row in admin.run_json("audit", "--action", "exported")][:2] == [
        "nuclei",
        "results",
    ]


def test_audit_overruled_verdict_is_attributed_to_each_author(service, admin):
    image = analyze_phantom(service, diameter_um=4.2)
    verify_verdict(service.database, service.list_runs(image)[0].id, "Reader", "large")
    service.wait_until_idle()
    events = [event for event in admin.run_json("audit", "--patient", image.PatientID) if event["verdict"]]
    assert {
        (event["verdict"], bool(event["model"]), event["details"].get("verified_by")) for event in events
    } == {
        ("small", True, None),
        ("large", False, "Reader"),
    }
    assert [(event["actor"], event["verdict"]) for event in events if event["action"] == "verified"] == [
        ("Reader", "large")
    ]
