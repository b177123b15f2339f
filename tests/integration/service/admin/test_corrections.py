"""`correct` and `withdraw`, and a scan that is sent again with corrected patient data."""

import copy

import pytest
from pydicom import dcmread
from pydicom.uid import KeyObjectSelectionDocumentStorage, generate_uid

from lymph_dicom.demo.mock_pacs import MockPacs
from storescp.errors import StoreError
from tests.support.admin import AdminCli, run_until_killed
from tests.support.golden_service import extract_data_directory
from tests.support.inline_service import InlineService
from tests.support.service import make_phantom_slide, make_roi_report
from tests.support.validators import list_dciodvfy_errors

ACCEPTED_CLASSES = [f"1.2.840.10008.5.1.4.1.1.{suffix}" for suffix in ("66.4", "88.34", "88.59", "77.1.6")]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    with MockPacs(tmp_path_factory.mktemp("archive"), sop_classes=ACCEPTED_CLASSES) as archive:
        yield archive


@pytest.fixture(scope="module")
def settings(archive, pacs):
    destinations = {
        "archive": {"address": archive.address, "rejection_notes": True, "send_source": True},
        "viewer": {"address": pacs.address, "outputs": ["sr"]},
    }
    return {"destinations": destinations, "outputs": ["seg", "sr"]}


@pytest.fixture
def service(tmp_path, monkeypatch, settings):
    with InlineService(tmp_path / "data", monkeypatch, **settings) as service:
        yield service


@pytest.fixture
def admin(service, settings):
    return AdminCli(data_dir=service.settings.data_dir, **settings)


@pytest.fixture
def golden_admin(tmp_path):
    admin = AdminCli(**extract_data_directory(tmp_path / "data"), outputs=["sr"])
    admin("db", "upgrade")
    return admin


def analyze_phantom(service, **attributes):
    image = make_phantom_slide(0.5, **attributes)
    service.store_datasets(image, roi := make_roi_report(image))
    service.run_until_idle()
    return image, roi, service.find_slide(image).id


def list_patient_objects(pacs, patient_id):
    """Return the SOP Instance UIDs of the patient's ordinary objects, and its rejection notes."""
    datasets = [dataset for dataset in pacs.read_datasets() if dataset.PatientID == patient_id]
    notes = [dataset for dataset in datasets if dataset.SOPClassUID == KeyObjectSelectionDocumentStorage]
    return {dataset.SOPInstanceUID for dataset in datasets} - {note.SOPInstanceUID for note in notes}, notes


def list_rejected_uids(notes):
    return {
        item.ReferencedSOPSequence[0].ReferencedSOPInstanceUID
        for note in notes
        for item in note.ContentSequence
    }


def test_correct_other_patient_withdraws_results_and_issues_new_ones(service, admin, archive, pacs):
    image, _, slide_id = analyze_phantom(service, PatientName="Wrong^Dog", PatientBirthDate="20200101")
    command = "correct", "--slide", slide_id, "--patient-id", "RIGHT", "--patient-name", "Öztürk^Rex"
    command += "--accession", "A-RIGHT", "--reason", "Labels were swapped", "--no-wait"
    event_count = len(service.list_events())
    preview = admin.run_json(*command, "--dry-run")
    assert len(service.list_events()) == event_count

    report = admin.run_json(*command)
    service.run_until_idle()

    for key in ("changes", "results", "rejection_notes", "remove_by_hand"):
        assert preview[key] == report[key] != []
    wrong_uids, (note,) = list_patient_objects(archive, image.PatientID)
    assert list_rejected_uids([note]) == wrong_uids
    assert len(wrong_uids) == 4  # the forwarded image and ROI, the SEG and the SR
    assert (note.StudyInstanceUID, note.ConceptNameCodeSequence[0].CodeValue) == (
        image.StudyInstanceUID,
        "113037",
    )
    assert list_dciodvfy_errors(note.filename) == []
    viewer_uids, viewer_notes = list_patient_objects(pacs, image.PatientID)
    assert ({copy["sop_instance_uid"] for copy in report["remove_by_hand"]}, viewer_notes) == (
        viewer_uids,
        [],
    )

    corrected = [dataset for dataset in archive.read_datasets() if dataset.PatientID == "RIGHT"]
    assert sorted(dataset.Modality for dataset in corrected) == ["SEG", "SM", "SR", "SR"]
    assert {
        (str(dataset.PatientName), dataset.AccessionNumber, dataset.PatientBirthDate) for dataset in corrected
    } == {("Öztürk^Rex", "A-RIGHT", "")}
    assert len({dataset.StudyInstanceUID for dataset in corrected} - {image.StudyInstanceUID}) == 1
    assert wrong_uids.isdisjoint(dataset.SOPInstanceUID for dataset in corrected)
    assert [dataset.PixelData for dataset in corrected if dataset.Modality == "SM"] == [image.PixelData]

    assert admin.run_json("cases", "--patient", image.PatientID) == []
    (slide,) = admin.run_json("show", "RIGHT")
    assert [(run["state"], run["verdict"]) for run in slide["runs"]] == [
        ("cancelled", None),
        ("done", "large"),
    ]
    events = admin.run_json("audit", "--slide", slide_id, "--action", "corrected", "--actor", "ada")
    assert [(event["patient_id"], event["details"]["reason"]) for event in events] == [
        ("RIGHT", "Labels were swapped"),
        (image.PatientID, "Labels were swapped"),
    ]
    with pytest.raises(StoreError):
        service.store_datasets(image)
    assert {check["outcome"] for check in admin.run_json("doctor", "--files")["checks"]} == {"ok"}


def test_correct_accession_of_known_case_joins_its_study(service, admin):
    target, _, _ = analyze_phantom(service, PatientName="Target^Cat", PatientSpeciesDescription="cat")
    _, _, slide_id = analyze_phantom(service)
    command = (
        "correct",
        "--slide",
        slide_id,
        "--accession",
        target.AccessionNumber,
        "--reason",
        "Typing error",
    )
    assert target.PatientID in admin.run_failing(*command)

    admin(*command, "--patient-id", target.PatientID, "--no-wait")
    service.run_until_idle()

    slides = admin.run_json("cases", "--accession", target.AccessionNumber)
    assert [(slide["study_uid"], slide["patient_name"]) for slide in slides] == [
        (target.StudyInstanceUID, "Target^Cat")
    ] * 2
    assert admin.run_json("export", "results", "--slide", slide_id)[0]["species"] == "cat"


@pytest.mark.parametrize("attributes", [{"PatientName": "Fixed^Name"}, {"PatientID": "FIXED-ID"}])
def test_resend_scan_with_corrected_patient_replaces_slide(service, admin, archive, attributes):
    image, _, slide_id = analyze_phantom(service, PatientName="Fxied^Name")
    wrong_uids, _ = list_patient_objects(archive, image.PatientID)
    resent = copy.deepcopy(image)
    resent.update(attributes)
    resent.SOPInstanceUID = resent.file_meta.MediaStorageSOPInstanceUID = generate_uid()

    service.store_datasets(resent)
    service.run_until_idle()
    service.store_datasets(make_roi_report(resent, (4, 4, 100, 100)))
    service.run_until_idle()

    (slide,) = admin.run_json("show", image.AccessionNumber)
    assert (slide["slide"], slide["patient_id"], slide["patient_name"]) == (
        slide_id,
        resent.PatientID,
        resent.PatientName,
    )
    assert [run["summary"] and len(run["summary"]["regions"]) for run in slide["runs"]] == [None, 1, 2]
    assert list_rejected_uids(list_patient_objects(archive, image.PatientID)[1]) == wrong_uids


def test_resend_other_pixels_with_same_frame_of_reference_withdraws_nothing(service, admin):
    image, _, slide_id = analyze_phantom(service)
    other = make_phantom_slide(0.5, 4.2, FrameOfReferenceUID=image.FrameOfReferenceUID)
    other.ContainerIdentifier = image.ContainerIdentifier
    service.store_datasets(other, make_roi_report(other))
    service.run_until_idle()
    assert [(row["patient_id"], row["verdict"]) for row in admin.run_json("cases", "--slide", slide_id)] == [
        (image.PatientID, "large")
    ]


def test_withdraw_roi_withdraws_only_results_that_used_it(service, admin):
    image, _, slide_id = analyze_phantom(service)
    service.store_datasets(wrong_roi := make_roi_report(image, (4, 4, 100, 100)))
    service.run_until_idle()
    command = "withdraw", wrong_roi.SOPInstanceUID, "--reason", "Drawn on necrosis", "--no-wait"
    admin(*command, "--dry-run")

    report = admin.run_json(*command)
    service.run_until_idle()

    assert [result["run"] for result in report["results"]] == [2]
    (slide,) = admin.run_json("show", "--slide", slide_id)
    assert [run["summary"] and len(run["summary"]["regions"]) for run in slide["runs"]] == [1, None, 1]
    with pytest.raises(StoreError):
        service.store_datasets(wrong_roi)
    assert wrong_roi.SOPInstanceUID in admin.run_failing(*command)


def test_withdraw_only_image_waits_for_replacement(service, admin):
    image, _, slide_id = analyze_phantom(service)
    assert admin.run_json("withdraw", image.SOPInstanceUID, "--reason", "Blurred")["new_runs"] == []
    assert admin.run_json("cases", "--slide", slide_id)[0]["verdict"] is None

    service.store_datasets(make_phantom_slide(0.25, 4.2, like=image))
    service.run_until_idle()
    assert [row["verdict"] for row in admin.run_json("cases", image.AccessionNumber)] == ["small"]


def test_correct_name_in_released_data_keeps_uids_and_run_options(golden_admin):
    (before,) = golden_admin.run_json("show", "--slide", 2)
    report = golden_admin.run_json(
        "correct", "--slide", 2, "--patient-name", "Fixed^Name", "--reason", "Typo"
    )
    (after,) = golden_admin.run_json("show", "--slide", 2)

    assert [run["state"] for run in report["new_runs"]] == ["done"]
    uids = [[instance["sop_instance_uid"] for instance in slide["instances"]] for slide in (before, after)]
    assert (uids[0], before["study_uid"]) == (uids[1], after["study_uid"])
    assert [dcmread(instance["path"]).PatientName for instance in after["instances"]] == ["Fixed^Name"] * 2
    summaries = [slide["runs"][-1]["summary"] for slide in (before, after)]
    assert len({(summary["area_mm2"], summary["parameters"]["species"]) for summary in summaries}) == 1
    assert [delivery["state"] for delivery in after["deliveries"] if delivery["run"] == 2] == [
        "cancelled"
    ] * 2


@pytest.mark.parametrize("function_name", ["_write_copies", "reissue_results", "finish_removals"])
def test_correct_killed_leaves_slide_wholly_old_or_new(golden_admin, function_name):
    command = "correct", "--slide", 1, "--patient-id", "NEW", "--reason", "Typo", "--no-wait"
    run_until_killed(golden_admin, f"lymph_dicom.service.corrections.correction.{function_name}", *command)

    (slide,) = golden_admin.run_json("show", "--slide", 1)
    is_committed = function_name == "finish_removals"
    assert (slide["patient_id"], slide["verdict"]) == (
        ("NEW", None) if is_committed else ("GOLDEN-P1", "intermediate")
    )
    assert {dcmread(instance["path"]).PatientID for instance in slide["instances"]} == {slide["patient_id"]}
    golden_admin(*command, status=int(is_committed))
    assert golden_admin.run_json("db", "recover", "--dry-run")["unrecorded_files"] == []
    assert golden_admin.run_json("audit", "verify")["ok"]


@pytest.mark.parametrize(
    ("options", "status"),
    [
        (["--patient-id", "X"], 2),
        (["--reason", "Typo"], 2),
        (["--reason", " ", "--patient-id", "X"], 2),
        (["--reason", "Typo", "--patient-id", "GOLDEN-P1"], 1),
        (["--reason", "Typo", "--patient-id", "A\\B"], 1),
        (["--reason", "Typo", "--accession", "9" * 17], 1),
        (["--reason", "Typo", "--study-uid", "../x"], 1),
    ],
)
def test_correct_invalid_options_change_nothing(golden_admin, options, status):
    golden_admin("correct", "--slide", 1, *options, status=status)
    assert golden_admin.run_json("cases", "--slide", 1)[0]["state"] == "verified"


@pytest.mark.parametrize("selection", ["--patient", "--slide"])
def test_delete_with_pending_withdrawal_is_rejected_until_it_is_sent(service, admin, archive, selection):
    image, _, slide_id = analyze_phantom(service)
    admin("correct", "--slide", slide_id, "--patient-id", "OTHER", "--reason", "Swapped", "--no-wait")
    value = image.PatientID if selection == "--patient" else slide_id
    command = "delete", selection, value, "--reason", "Request of the owner"
    assert "'archive'" in admin.run_failing(*command)

    service.run_until_idle()
    admin(*command)

    wrong_uids, notes = list_patient_objects(archive, image.PatientID)
    assert list_rejected_uids(notes) == wrong_uids != set()


@pytest.mark.parametrize("command", ["correct", "withdraw"])
def test_change_of_merged_slides_withdraws_results_of_both(service, admin, archive, command):
    image, _, slide_id = analyze_phantom(service)
    other_image, other_roi, other_slide_id = analyze_phantom(
        service, like=image, SeriesInstanceUID=generate_uid(), FrameOfReferenceUID=generate_uid()
    )
    service.store_datasets(make_phantom_slide(2, like=image, SeriesInstanceUID=other_image.SeriesInstanceUID))
    service.run_until_idle()
    assert [slide.state for slide in service.list_slides(image)] == ["ready", "merged"]
    arguments = {
        "correct": ("--slide", slide_id, "--patient-id", "MERGED"),
        "withdraw": (other_roi.SOPInstanceUID,),
    }

    report = admin.run_json(command, *arguments[command], "--reason", "Swapped", "--no-wait")
    service.run_until_idle()

    assert other_slide_id in [result["slide"] for result in report["results"]]
    merged_slide = service.list_slides(image)[-1]
    _, notes = list_patient_objects(archive, image.PatientID)
    output_uids = {output.sop_instance_uid for output in merged_slide.instances}
    assert (merged_slide.state, len(output_uids & list_rejected_uids(notes))) == ("merged", 2)
