"""Runs that a person asks for, from another process than the service's."""

import json

import pytest

from db.states import REVIEW_PAGE_ADDRESS
from lymph_dicom.config.settings import Settings
from lymph_dicom.demo.mock_pacs import MockPacs
from lymph_dicom.errors import LymphDicomError
from lymph_dicom.service.jobs.reprocessing import (
    RunOverrides,
    VerifiedVerdictError,
    reprocess_slide,
)
from lymph_dicom.service.jobs.verification import SupersededRunError, verify_verdict
from storescp.storage import InstanceStore, Sender
from tests.support.environment import find_free_port
from tests.support.service import ServiceProcess, list_received_datasets, make_phantom_slide, make_roi_report


@pytest.fixture(scope="module")
def service(tmp_path_factory, pacs):
    with ServiceProcess(
        tmp_path_factory.mktemp("reprocessing"), pacs=pacs.address, quiet_period=0
    ) as service:
        yield service


@pytest.fixture
def image(service):
    image = make_phantom_slide()
    service.send(image, make_roi_report(image))
    service.wait_until_idle()
    return image


def reprocess_and_wait(service, image, displace_verified=False, **overrides):
    """Reprocess like a command that was given only the data directory."""
    settings, slide_id = Settings(data_dir=service.data_dir), service.find_slide(image).id
    reprocess_slide(
        service.database,
        settings,
        slide_id,
        "ada",
        RunOverrides(**overrides),
        displace_verified=displace_verified,
    )
    service.wait_until_idle()
    return service.list_runs(image)[-1]


def test_reprocess_adds_run_and_keeps_other_inputs(service, pacs, image, tmp_path):
    ring = [[0, 0], [400, 0], [400, 400], [0, 400], [0, 0]]
    roi_file = tmp_path / "roi.geojson"
    roi_file.write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    reprocess_and_wait(service, image, roi_files=[roi_file])
    roi_file.unlink()
    third = reprocess_and_wait(service, image, profile="who")

    assert [run.result.verdict for run in service.list_runs(image)] == ["large", "large", "intermediate"]
    assert [region.area_um2 for region in third.regions] == [pytest.approx(100**2)]
    assert "run 3 replaces run 2" in list_received_datasets(pacs, image, "sr")[-1].SeriesDescription
    assert [event.actor for event in service.list_events(run_id=third.id, action="reprocessed")] == ["ada"]

    service.send(make_phantom_slide(1, like=image))
    service.wait_until_idle()
    assert service.find_slide(image).current_run_id == third.id


def test_reprocess_with_mpp_succeeds_and_mpp_is_inherited(service):
    image = make_phantom_slide()
    image.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing = [1, 1]
    service.send(image)
    service.wait_until_idle()
    assert "implausible" in service.list_runs(image)[0].message

    assert reprocess_and_wait(service, image, mpp=0.25, classify_without_roi=True).result.verdict == "large"

    image.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing = [0.00025, 0.00025]
    service.send(make_roi_report(image))
    service.wait_until_idle()
    assert service.list_runs(image)[2].options["mpp"] == 0.25  # what a person entered holds for the next run


def test_verify_overruling_issues_verified_sr_and_pdf(service, pacs, image):
    (first,) = service.list_runs(image)
    verify_verdict(
        service.database, first.id, "Lovelace^Ada", "intermediate", organization="A lab", comment="Crushed."
    )
    service.wait_until_idle()

    second = service.list_runs(image)[1]
    assert (second.result.verdict, second.result.provisional) == ("intermediate", False)
    assert sorted(dataset.Modality for dataset in list_received_datasets(pacs, image)) == [
        "ANN",
        "DOC",
        "DOC",
        "SEG",
        "SR",
        "SR",
    ]
    report = list_received_datasets(pacs, image, "sr")[1]
    assert report.VerificationFlag == "VERIFIED"
    assert report.VerifyingObserverSequence[0].VerifyingObserverName == "Lovelace^Ada"
    assert [region.area_um2 for region in second.regions] == [region.area_um2 for region in first.regions]
    assert service.list_events(run_id=second.id, action="verified")[0].actor == "Lovelace^Ada"


def test_verify_rejects_unknown_verdict_missing_name_and_superseded_run(service, image):
    (first,) = service.list_runs(image)
    with pytest.raises(LymphDicomError, match="small, intermediate, large"):
        verify_verdict(service.database, first.id, "Ada", "huge")
    with pytest.raises(LymphDicomError) as error:
        verify_verdict(service.database, first.id, " ", "large")
    assert error.value.parameter == "observer"
    reprocess_and_wait(service, image)
    with pytest.raises(SupersededRunError):
        verify_verdict(service.database, first.id, "Ada", "large")


def test_reprocess_verified_verdict_requires_explicit_request(service, pacs, image):
    verified = verify_verdict(service.database, service.list_runs(image)[0].id, "Ada", "large")
    service.send(make_roi_report(image, (4, 4, 60, 60)))
    service.wait_until_idle()
    assert "verified" in service.find_slide(image).message
    with pytest.raises(VerifiedVerdictError):
        reprocess_and_wait(service, image)
    assert service.find_slide(image).current_run_id == verified.id

    assert (
        reprocess_and_wait(service, image, displace_verified=True, profile="missing.json").state == "failed"
    )
    service.send(make_roi_report(image, (4, 4, 70, 70)))
    service.wait_until_idle()
    assert len(service.list_runs(image)) == 3  # a run that failed has displaced nothing

    roi = make_roi_report(image, (4, 4, 80, 80))
    InstanceStore(
        service.database, Settings(min_free_gb=0), "", service.database.notify_service
    ).store_dataset(roi, Sender("Ada", REVIEW_PAGE_ADDRESS))
    service.wait_until_idle()
    run = service.list_runs(image)[-1]
    assert (run.number, run.requested_by, len(run.regions)) == (4, "Ada", 4)
    assert roi.SOPInstanceUID in pacs.received


def test_verify_after_earlier_roi_is_not_superseded(tmp_path):
    image = make_phantom_slide()
    with ServiceProcess(tmp_path) as service:
        service.send(image, make_roi_report(image))
        reviewed_run = service.wait_for_run(image, "done")
        service.stop()  # so that the region still waits its turn when the verdict is given
        InstanceStore(service.database, Settings(min_free_gb=0), "", lambda: None).store_dataset(
            make_roi_report(image, (4, 4, 80, 80)), Sender("Grace", REVIEW_PAGE_ADDRESS)
        )
        verify_verdict(service.database, reviewed_run.id, "Ada", "small")
        service.start().wait_until_idle()

        assert [(run.state, run.verified_by) for run in service.list_runs(image)] == [
            ("done", None),
            ("done", "Ada"),
        ]
        assert "verified" in service.find_slide(image).message


def test_superseded_deliveries_are_cancelled_except_verified_outlines(tmp_path):
    offline_pacs = MockPacs(tmp_path / "pacs", find_free_port())
    with ServiceProcess(tmp_path, pacs=offline_pacs.address) as service:
        image = make_phantom_slide()
        service.send(image, make_roi_report(image))
        service.wait_for_run(image, "done")
        service.send(make_roi_report(image, (4, 4, 60, 60)))
        reviewed_run = service.wait_for_run(image, "done", 2)
        failing = RunOverrides(profile="missing.json")
        reprocess_slide(
            service.database, Settings(data_dir=service.data_dir), reviewed_run.slide_id, "Ada", failing
        )
        service.wait_for_run(image, "failed", 3)
        verify_verdict(service.database, reviewed_run.id, "Ada", "large")
        service.wait_for_run(image, "done", 4)
        with offline_pacs:
            service.wait_until_idle()

    arrived = {
        (dataset.Modality, dataset.SeriesDescription.split("run ")[1][0])
        for dataset in offline_pacs.read_datasets()
    }
    assert arrived == {("SEG", "2"), ("ANN", "2"), ("SR", "4"), ("DOC", "4")}
