"""`import` and the watched directory, with synthetic vendor slides."""

import json
import shutil
import signal

import pytest

from db.models import ImportedFile, Instance, Run, Slide
from db.states import IssueCode
from db.types import get_utc_now
from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.service.corrections.correction import correct_slide
from lymph_dicom.service.corrections.erasure import erase_records
from lymph_dicom.service.imports import importer
from lymph_dicom.service.imports.watcher import RETRY_DELAY_S, DirectoryWatcher
from tests.support.admin import AdminCli
from tests.support.environment import run_cli, wait_until
from tests.support.inline_service import InlineService, InlineWorker
from tests.support.service import ServiceProcess, make_phantom_slide, make_roi_report
from tests.support.vendor_slides import write_mrxs, write_svs

PATTERN = "{accession}_{patient_id}"


def write_slide(path, diameter_um=7.5):
    pixels = draw_phantom(512, 0.25, diameter_um).pixels
    write_mrxs(path, pixels) if path.suffix == ".mrxs" else write_svs(path, [pixels])
    return path


def write_roi(path, side_length_px=400, necrosis=False):
    def build_feature(side_px, name):
        geometry = {
            "type": "Polygon",
            "coordinates": [[[0, 0], [side_px, 0], [side_px, side_px], [0, side_px], [0, 0]]],
        }
        return {"type": "Feature", "geometry": geometry, "properties": {"classification": {"name": name}}}

    features = [build_feature(side_length_px, "Tumor"), *[build_feature(40, "Necrosis")] * necrosis]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def count_rows(service, model):
    with service.database.open_read_session() as session:
        return session.query(model).count()


def list_results(service):
    """Return the patient, verdict and analyzed area in µm² of each finished run."""
    with service.database.open_read_session() as session:
        return [
            (
                run.slide.case.patient_id,
                run.result.verdict,
                round(sum(region.area_um2 for region in run.regions), -1),
            )
            for run in session.query(Run).order_by(Run.id)
            if run.result
        ]


def list_codes(service):
    return [issue.code for issue in service.list_issues()]


def read_file_states(directory):
    return {
        path: (path.stat().st_ctime_ns, path.read_bytes()) for path in directory.rglob("*") if path.is_file()
    }


@pytest.fixture
def share(tmp_path):
    (share := tmp_path / "share").mkdir()
    return share


@pytest.fixture
def service(tmp_path, monkeypatch, share):
    monkeypatch.setattr(importer, "WorkerProcess", InlineWorker)
    with InlineService(tmp_path / "data", monkeypatch, import_pattern=PATTERN, wait_for_roi=True) as service:
        service.watcher = create_watcher(service, share)
        yield service


def create_watcher(service, share):
    return DirectoryWatcher(share, service.store, service.settings, clock=lambda: service.time_s)


def poll_share(service, elapsed_s=RETRY_DELAY_S):
    """Scan twice, `elapsed_s` apart, and process what was imported."""
    service.watcher.run_step()
    service.time_s += elapsed_s
    service.watcher.run_step()
    service.run_pending_work()


def test_watcher_imports_slide_once_and_follows_its_roi_file(service, share):
    write_slide(share / "A1_P1.svs")
    poll_share(service)
    write_roi(share / "A1_P1.geojson")
    poll_share(service)
    write_roi(share / "A1_P1.geojson", 480, necrosis=True)
    poll_share(service)

    assert list_results(service) == [("P1", "large", 100**2), ("P1", "large", 120**2 - 10**2)]
    with service.database.open_read_session() as session:
        assert any("Necrosis" in note for note in session.get_one(Run, 2).result.summary["notes"])
        assert [record.path for record in session.query(ImportedFile)] == [None, None]

    instance_count = count_rows(service, Instance)
    shutil.copytree(share, share / "copy")
    (share / "A1_P1.geojson").touch()
    file_states = read_file_states(share)
    service.watcher = create_watcher(service, share)
    poll_share(service)
    assert (count_rows(service, Instance), list_codes(service)) == (instance_count, [])
    assert read_file_states(share) == file_states


def test_watcher_waits_until_file_stops_changing(service, share, tmp_path):
    content, path = write_slide(tmp_path / "complete.svs").read_bytes(), share / "A1_P1.svs"
    for size in (len(content) // 3, len(content) // 2):
        path.write_bytes(content[:size])
        poll_share(service, service.settings.watch_stable_period - 1)
    assert (count_rows(service, Instance), list_codes(service)) == (0, [])

    poll_share(service)  # the copy has stalled
    assert (count_rows(service, Instance), list_codes(service)) == (0, [IssueCode.IMPORT_FAILED])
    path.write_bytes(content)
    poll_share(service)
    assert (count_rows(service, Slide), list_codes(service)) == (1, [])


def test_watcher_waits_for_all_files_of_mrxs_slide(service, share, tmp_path):
    write_slide(share / "A1_P1.mrxs")
    data_path = max((share / "A1_P1").glob("Data*.dat"), key=lambda path: path.stat().st_size)
    data_path.rename(tmp_path / "late")
    poll_share(service)
    assert count_rows(service, Instance) == 0

    (tmp_path / "late").rename(data_path)
    poll_share(service)
    assert (count_rows(service, Slide), list_codes(service)) == (1, [])


@pytest.mark.parametrize("remedy", ["manifest", "rename"])
def test_import_unidentified_slide_is_listed_until_identified(service, share, remedy):
    path = write_slide(share / "scan.svs")
    poll_share(service)
    assert [(issue.code, issue.path) for issue in service.list_issues()] == [
        (IssueCode.IMPORT_UNIDENTIFIED, str(path))
    ]
    assert count_rows(service, Instance) == 0

    if remedy == "manifest":
        (share / "manifest.csv").write_text("slide,patient_id\nscan.svs,P1\n")
    else:
        path = path.rename(share / "A1_P1.svs")
    write_roi(path.with_suffix(".geojson"))
    poll_share(service)
    assert (list_results(service), list_codes(service)) == ([("P1", "large", 100**2)], [])


def test_import_same_scan_under_second_patient_reports_conflict(service, share):
    path = write_slide(share / "A1_P1.svs")
    poll_share(service)
    path.rename(share / "A1_P2.svs")
    poll_share(service)

    assert [(issue.code, issue.slide_id) for issue in service.list_issues()] == [
        (IssueCode.IMPORT_CONFLICT, 1)
    ]
    assert count_rows(service, Slide) == 1


def test_import_after_correction_clears_conflict_and_applies_roi_edits(service, share):
    write_slide(share / "scan.svs")
    write_roi(share / "scan.geojson")
    for patient_id in ("P1", "P2"):
        (share / "manifest.csv").write_text(f"slide,patient_id\nscan.svs,{patient_id}\n")
        poll_share(service)
    correct_slide(
        service.database, service.settings, 1, {"patient_id": "P2"}, "Admin", "a typing error", False
    )
    poll_share(service)
    write_roi(share / "scan.geojson", 480)
    poll_share(service)

    assert list_results(service) == [("P2", "large", 100**2), ("P2", "large", 120**2)]
    assert list_codes(service) == []


def test_watcher_does_not_import_deleted_slide_again(service, share):
    path = write_slide(share / "A1_P1.svs")
    poll_share(service)
    erase_records(service.database, service.settings, [1], None, "Admin", "a request", False)
    instance_count = count_rows(service, Instance)
    path.touch()
    shutil.copy(path, share / "A2_P1.svs")
    poll_share(service)

    assert (count_rows(service, Instance), list_codes(service)) == (instance_count, [])


def test_import_roi_file_of_purged_slide_restores_slide(service, share):
    write_slide(share / "A1_P1.svs")
    poll_share(service)
    with service.database.begin_write_transaction() as session:
        for image in session.query(Instance):
            image.purged_at = image.slide.purged_at = get_utc_now()
            (service.settings.data_dir / image.path).unlink()
    write_roi(share / "A1_P1.geojson")
    poll_share(service)

    assert (list_results(service), list_codes(service)) == ([("P1", "large", 100**2)], [])


def test_import_invalid_roi_file_reports_issue_until_fixed(service, share):
    write_slide(share / "A1_P1.svs")
    (share / "A1_P1.geojson").write_text("{")
    poll_share(service)
    assert [issue.code for issue in service.list_issues(slide_ids=[1])] == [IssueCode.IMPORT_FAILED]

    write_roi(share / "A1_P1.geojson")
    poll_share(service)
    assert (list_results(service), list_codes(service)) == ([("P1", "large", 100**2)], [])


def test_scanner_metadata_beside_slide_does_not_block_roi_file(service, share):
    write_slide(share / "A1_P1.svs")
    write_roi(share / "A1_P1.geojson")
    (share / "A1_P1.xml").write_text("<ScanInfo><Objective>40</Objective></ScanInfo>")
    (share / "A1_P1.json").write_text('{"objective": 40}')
    poll_share(service)
    assert (list_results(service), list_codes(service)) == ([("P1", "large", 100**2)], [])


def test_watcher_imports_dicom_files_under_their_own_patient(service, share):
    image = make_phantom_slide(PatientID="P1")
    image.save_as(share / image.SOPInstanceUID, enforce_file_format=True)
    make_roi_report(image).save_as(share / "A1_P2.dcm", enforce_file_format=True)
    (share / "notes").write_text("not DICOM")
    poll_share(service)

    assert (list_results(service), list_codes(service)) == ([("P1", "large", 120**2)], [])


def test_import_interrupted_between_levels_is_completed_by_next_start(service, share, monkeypatch):
    write_slide(share / "A1_P1.svs")
    store_path = service.store.store_path

    def store_and_exit(*arguments):
        store_path(*arguments)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(service.store, "store_path", store_and_exit)
        poll_share(service)
    assert count_rows(service, Instance) == 1
    service.watcher = create_watcher(service, share)
    poll_share(service)

    assert count_rows(service, Instance) > 1
    assert (count_rows(service, Slide), list_codes(service)) == (1, [])


def test_watcher_survives_unavailable_share(service, share, tmp_path):
    write_slide(share / "scan.svs")
    poll_share(service)
    share.rename(tmp_path / "unmounted")
    poll_share(service)
    assert list_codes(service) == [IssueCode.IMPORT_UNIDENTIFIED]

    (tmp_path / "unmounted").rename(share)
    write_slide(share / "A1_P1.svs", 4.2)
    poll_share(service)
    assert count_rows(service, Slide) == 1


def test_serve_watch_dir_delivers_results_after_kill(tmp_path, share, pacs):
    settings = {"watch_dir": share, "import_pattern": PATTERN, "watch_stable_period": 0.2}
    with ServiceProcess(tmp_path, pacs=pacs.address, **settings) as service:
        write_roi(share / "A1_WATCHED.geojson")
        write_slide(tmp_path / "scan.svs").rename(share / "A1_WATCHED.svs")
        wait_until(lambda: list(service.data_dir.glob("incoming/import-*")) or count_rows(service, Instance))
        service.stop(signal.SIGKILL)
        service.start()
        wait_until(lambda: list_results(service))
        service.wait_until_idle()

        assert list_results(service) == [("WATCHED", "large", 100**2)]
        modalities = [dataset.Modality for dataset in pacs.read_datasets() if dataset.PatientID == "WATCHED"]
        assert sorted(modalities) == ["ANN", "DOC", "SEG", "SR"]
        assert "WATCHED" not in service.log
        assert not list(service.data_dir.glob("incoming/*"))


def test_import_command_analyzes_slides_and_reports_unidentified_one(tmp_path, share):
    write_slide(share / "a.svs")
    write_roi(share / "a.geojson")
    write_slide(share / "b.svs", 4.2)
    (manifest := tmp_path / "week.csv").write_text("slide,patient_id,accession\nshare/a.svs,P1,A1\n")
    admin = AdminCli(data_dir=tmp_path / "data")
    command = "import", share, "--manifest", manifest, "--data-dir", tmp_path / "data"

    first = run_cli(*command, "--json", status=1)
    assert [(row["accession"], row["verdict"]) for row in json.loads(first.stdout)] == [("A1", "large")]
    assert str(share / "b.svs") in first.stderr

    assert len(admin.run_json("import", share / "b.svs", "--patient-id", "P2", "--no-wait")) == 1
    assert "0 of 2" in run_cli(*command, "--no-wait").stderr
    assert len(admin.run_json("cases")) == 2
