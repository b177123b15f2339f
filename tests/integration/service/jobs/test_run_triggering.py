"""When a run starts. The quiet period is an hour here, so a run that happens did not wait for it."""

from copy import deepcopy

import pytest
from pydicom.uid import BasicTextSRStorage, generate_uid

from db.models import Result
from tests.support.environment import wait_until
from tests.support.service import ServiceProcess, list_received_datasets, make_phantom_slide, make_roi_report
from tests.support.slides import make_concatenation

LEFT, RIGHT = (4, 4, 60, 124), (68, 4, 124, 124)


@pytest.fixture(scope="module")
def service(tmp_path_factory, pacs, fault_injector):
    directory = tmp_path_factory.mktemp("triggers")
    with ServiceProcess(
        directory, fault_injector.environment, pacs=pacs.address, quiet_period=3600
    ) as service:
        yield service


def wait_for_decision(service, *datasets):
    """Wait until the service has evaluated `datasets`, and return the slide of the first."""
    wait_until(lambda: all(service.get_instance(dataset).state != "received" for dataset in datasets))
    wait_until(lambda: all(slide.state != "arriving" for slide in service.list_slides(datasets[0])))
    return service.find_slide(datasets[0])


def send_and_analyze(service, image):
    service.send(image, roi := make_roi_report(image))
    service.wait_for_run(image, "done")
    return roi


def copy_with_new_uid(report, **attributes):
    copy = deepcopy(report)
    copy.SOPInstanceUID = copy.file_meta.MediaStorageSOPInstanceUID = generate_uid()
    copy.update(attributes)
    return copy


def list_tracking_items(report):
    items = [item for element in report.iterall() if element.VR == "SQ" for item in element.value]
    return [item for item in items if "UID" in item and item.ConceptNameCodeSequence[0].CodeValue == "112040"]


def test_trigger_slide_with_roi_delivers_and_records_results(service, pacs):
    image = make_phantom_slide(PatientSpeciesDescription="Felis catus")
    send_and_analyze(service, image)

    wait_until(lambda: len(list_received_datasets(pacs, image)) == 4)
    assert sorted(dataset.Modality for dataset in list_received_datasets(pacs, image)) == [
        "ANN",
        "DOC",
        "SEG",
        "SR",
    ]
    slide = service.find_slide(image)
    case, (run,) = slide.case, slide.runs
    assert (case.patient_id, case.accession, case.species) == (image.PatientID, image.AccessionNumber, "cat")
    assert run.result.verdict == "large"
    assert [region.area_um2 for region in run.regions] == [pytest.approx(120**2, rel=1e-3)]
    assert {output.sop_instance_uid for output in run.outputs} == {
        dataset.SOPInstanceUID for dataset in list_received_datasets(pacs, image)
    }
    assert (service.data_dir / run.result.output_directory / "picture.png").is_file()
    with service.database.open_read_session() as session:
        assert session.get(Result, run.id).summary["slide"] == image.ContainerIdentifier
    (event,) = service.list_events(run_id=run.id, action="analysed")
    assert (event.patient_id, event.verdict) == (image.PatientID, "large")
    assert event.details["model_sha256"] == run.result.model_sha256


@pytest.mark.parametrize("order", ["roi label coarse fine finer", "finer roi coarse fine label"])
def test_trigger_any_instance_order_starts_one_run(service, order):
    fine = make_phantom_slide()
    parts = {
        "fine": fine,
        "finer": make_phantom_slide(0.125, like=fine),
        "coarse": make_phantom_slide(1, like=fine),
        "label": make_phantom_slide(1, like=fine, flavor="LABEL"),
        "roi": make_roi_report(fine),
    }
    for name in order.split():
        service.send(parts[name])
        wait_for_decision(service, parts[name])

    service.wait_for_run(fine, "done")
    assert [len(slide.runs) for slide in service.list_slides(fine)] == [1]


def test_trigger_incomplete_concatenation_starts_no_run(service):
    whole = make_phantom_slide()
    first, second = make_concatenation(whole, parts=2)
    service.send(second, roi := make_roi_report(whole))
    slide = wait_for_decision(service, second, roi)
    assert not slide.runs
    assert "1 of its 2 parts" in slide.message

    service.send(first)
    assert service.wait_for_run(first, "done").result.verdict == "large"


@pytest.mark.parametrize("shared", ["PyramidUID", "FrameOfReferenceUID", "SeriesInstanceUID"])
def test_indexing_shared_uid_creates_one_slide(service, shared):
    first = make_phantom_slide(1, PyramidUID=generate_uid())
    uids = {key: generate_uid() for key in ("PyramidUID", "FrameOfReferenceUID", "SeriesInstanceUID")}
    second = make_phantom_slide(2, like=first, **uids | {shared: first.get(shared)})
    service.send(first, second)

    assert len(wait_for_decision(service, first, second).instances) == 2


def test_indexing_linking_instance_merges_slides(service):
    image = make_phantom_slide()
    apart = make_phantom_slide(
        1, like=image, SeriesInstanceUID=generate_uid(), FrameOfReferenceUID=generate_uid()
    )
    service.send(apart)
    send_and_analyze(service, image)
    service.send(tie := make_phantom_slide(2, like=image, SeriesInstanceUID=apart.SeriesInstanceUID))

    slide = wait_for_decision(service, image, tie)
    assert (len(slide.source_instances), len(slide.runs)) == (4, 1)
    assert [dataset.state for dataset in service.list_slides(image)] == ["merged", "ready"]


def test_indexing_rescan_with_new_frame_of_reference_creates_slide_without_roi(service):
    image = make_phantom_slide()
    send_and_analyze(service, image)
    rescan = make_phantom_slide(
        like=image, SeriesInstanceUID=generate_uid(), FrameOfReferenceUID=generate_uid()
    )
    service.send(rescan)

    slide = wait_for_decision(service, rescan)
    assert slide.container_id == service.find_slide(image).container_id
    assert (len(slide.instances), slide.runs) == (1, [])


@pytest.mark.parametrize("roi_first", [False, True])
@pytest.mark.parametrize(("keyword", "subject"), [("PatientID", "patient"), ("StudyInstanceUID", "study")])
def test_indexing_roi_of_other_patient_or_study_is_unmatched(service, keyword, subject, roi_first):
    image = make_phantom_slide()
    roi = make_roi_report(image, **{keyword: generate_uid()})
    service.send(*([roi, image] if roi_first else [image, roi]))

    assert wait_for_decision(service, image, roi).runs == []
    assert service.get_instance(roi).state == "unmatched"
    assert subject in service.get_instance(roi).message
    assert service.list_events(action="unmatched")[-1].details["sop_instance_uid"] == roi.SOPInstanceUID


def test_indexing_slides_of_one_study_keep_separate_patients(service):
    rex = make_phantom_slide(1, PatientID="", PatientName="Rex")
    same = make_phantom_slide(2, like=rex, PatientName="REX^^")
    other = make_phantom_slide(1, 4.2, like=rex, PatientName="Bella")  # equal pixels would be a correction
    service.send(rex, same, other)

    wait_for_decision(service, rex, same, other)
    patients = [(slide.case.patient_name, len(slide.instances)) for slide in service.list_slides(rex)]
    assert patients == [("Rex", 2), ("Bella", 1)]


def test_indexing_roi_of_missing_slide_matches_no_other_slide(service):
    image = make_phantom_slide()
    elsewhere = make_phantom_slide(
        like=image, SeriesInstanceUID=generate_uid(), FrameOfReferenceUID=generate_uid()
    )
    service.send(image, roi := make_roi_report(elsewhere))

    assert wait_for_decision(service, image, roi).runs == []
    assert "has not arrived" in service.get_instance(roi).message


def test_indexing_roi_matching_two_slides_is_unmatched(service):
    image = make_phantom_slide()
    twin = make_phantom_slide(like=image, SeriesInstanceUID=generate_uid(), ContainerIdentifier="OTHER SLIDE")
    service.send(image, twin, roi := make_roi_report(image))

    wait_for_decision(service, image, roi)
    assert [slide.runs for slide in service.list_slides(image)] == [[], []]
    assert "more than one slide" in service.get_instance(roi).message


def test_trigger_rois_accumulate_unless_replaced_or_withdrawn(service, pacs):
    image = make_phantom_slide()

    def send_roi_and_get_labels(roi, number):
        service.send(roi)
        labels = sorted(region.label for region in service.wait_for_run(image, "done", number).regions)
        wait_until(lambda: len(list_received_datasets(pacs, image, "sr")) == number)
        return labels

    service.send(image)
    left, right = make_roi_report(image, LEFT, "Left"), make_roi_report(image, RIGHT, "Right")
    assert send_roi_and_get_labels(left, 1) == ["Left"]
    assert send_roi_and_get_labels(right, 2) == ["Left", "Right"]
    assert send_roi_and_get_labels(make_roi_report(image, LEFT, "Named", replaces=[left]), 3) == [
        "Named",
        "Right",
    ]
    tracked = make_roi_report(image, RIGHT, "Tracked")
    list_tracking_items(tracked)[0].UID = list_tracking_items(right)[0].UID
    assert send_roi_and_get_labels(tracked, 4) == ["Named", "Tracked"]
    withdrawal = make_roi_report(image, replaces=[tracked])
    withdrawal.ContentSequence[-1].ContentSequence = []
    assert send_roi_and_get_labels(withdrawal, 5) == ["Named"]

    first, second, *_ = list_received_datasets(pacs, image, "sr")
    assert "run 2 replaces run 1" in second.SeriesDescription
    reference = second.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence[0]
    assert reference.ReferencedSOPInstanceUID == first.SOPInstanceUID


def test_trigger_resent_slide_and_regions_start_no_run(service):
    image = make_phantom_slide()
    roi = send_and_analyze(service, image)
    service.send(image, roi, again := copy_with_new_uid(roi), redrawn := make_roi_report(image))

    assert len(wait_for_decision(service, image, again, redrawn).runs) == 1


def test_current_run_slower_earlier_run_selects_last_created(service, pacs, fault_injector):
    image = make_phantom_slide()
    fault_injector.stall_on(image)
    service.send(image, make_roi_report(image, LEFT))
    fault_injector.wait_until_stalled(image)
    service.send(make_roi_report(image, RIGHT))
    service.wait_for_run(image, "cancelled")
    fault_injector.resume_run(image)

    second = service.wait_for_run(image, "done", 2)
    wait_until(lambda: len(list_received_datasets(pacs, image)) == 4)
    assert service.find_slide(image).current_run_id == second.id
    assert service.list_runs(image)[0].result is None
    assert all("run 2" in dataset.SeriesDescription for dataset in list_received_datasets(pacs, image))


def test_trigger_results_and_unrelated_reports_start_no_run(service, pacs):
    image = make_phantom_slide()
    send_and_analyze(service, image)
    wait_until(lambda: len(list_received_datasets(pacs, image)) == 4)
    (report,) = list_received_datasets(pacs, image, "sr")
    resaved = copy_with_new_uid(report, Manufacturer="A viewer", ManufacturerModelName="A viewer")
    (outlines,) = list_received_datasets(pacs, image, "ann")
    another_algorithm = copy_with_new_uid(outlines, Manufacturer="Others", ManufacturerModelName="Others")
    letter = copy_with_new_uid(
        report, SOPClassUID=BasicTextSRStorage, ManufacturerModelName="Dictation", ContentSequence=[]
    )
    letter.file_meta.MediaStorageSOPClassUID = BasicTextSRStorage
    others = [copy_with_new_uid(report), resaved, another_algorithm, letter]
    service.send(*list_received_datasets(pacs, image), *others)

    slide = wait_for_decision(service, image, *others)
    assert (len(slide.runs), len(slide.instances)) == (1, 6)
    assert [service.get_instance(dataset).state for dataset in others] == ["ignored"] * 4


def test_service_invalid_input_is_recorded_without_stopping(service):
    sizeless = make_phantom_slide(TotalPixelMatrixColumns=None, DimensionOrganizationType=None)
    image = make_phantom_slide()
    service.send(sizeless, image, make_roi_report(image, (5000, 5000, 5100, 5100)))

    failed = service.wait_for_run(image, "failed")
    assert "outside" in failed.message
    assert failed.attempt_count == 1
    assert service.list_events(run_id=failed.id, action="failed")[0].details["reason"] == failed.message
    unreadable = service.get_instance(sizeless)
    assert unreadable.state == "unreadable"
    assert "TotalPixelMatrixColumns" in unreadable.message
    assert (service.data_dir / unreadable.path).is_file()

    service.send(make_roi_report(image))
    assert service.wait_for_run(image, "done", 2).result.verdict == "large"


def test_trigger_without_roi_or_fine_level_waits(service):
    bare, coarse = make_phantom_slide(), make_phantom_slide(0.5)
    service.send(bare, coarse, roi := make_roi_report(coarse))

    slides = [wait_for_decision(service, bare), wait_for_decision(service, coarse, roi)]
    assert [(slide.state, slide.runs) for slide in slides] == [("settling", [])] * 2
    assert ["an ROI" in slides[0].message, "a finer level" in slides[1].message] == [True, True]
