"""What a later instance, a failed run or an upgrade does to a slide's results."""

from datetime import timedelta

import pytest
from pydicom import dcmread
from pydicom.uid import generate_uid

from db.models import Run
from db.queries.runs import claim_next_run
from db.states import IssueCode
from lymph_dicom.demo.mock_pacs import MockPacs
from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.demo.slide_writer import build_slide_dataset
from lymph_dicom.roi import limits
from lymph_dicom.service.jobs.executor import requeue_orphaned_runs
from lymph_dicom.service.jobs.scheduler import MAX_QUIET_PERIOD_EXTENSION_S
from storescp.transfers import Transfer
from tests.support.environment import find_free_port
from tests.support.golden_service import extract_data_directory
from tests.support.inline_service import InlineService
from tests.support.service import make_damaged_copy, make_phantom_slide, make_roi_report
from tests.support.slides import blur_pixels

OUTSIDE = (900, 900, 999, 999)


def list_outcomes(service, image):
    return [run.result.verdict if run.result else run.state for run in service.list_runs(image)]


def list_codes(service):
    return [issue.code for issue in service.list_issues()]


def test_supersession_failed_next_run_delivers_earlier_result(tmp_path, monkeypatch):
    pacs, image = MockPacs(tmp_path / "pacs", find_free_port()), make_phantom_slide()
    with InlineService(tmp_path / "data", monkeypatch, pacs=pacs.address) as service:
        service.store_datasets(image, roi := make_roi_report(image))
        service.run_until_idle()
        service.store_datasets(make_roi_report(image, OUTSIDE, replaces=[roi]))
        service.run_until_idle()
        with pacs:
            service.run_until_idle()

        assert list_outcomes(service, image) == ["large", "failed"]
        assert pacs.received == [output.sop_instance_uid for output in service.list_runs(image)[0].outputs]


@pytest.mark.parametrize("geometry", [{}, {"origin_mm": (0.002, 0.001)}], ids=["same", "shifted"])
def test_supersession_rescan_replaces_images_and_result(inline_service, geometry):
    image = make_phantom_slide()
    inline_service.store_datasets(image, make_phantom_slide(1, like=image), make_roi_report(image))
    inline_service.run_pending_work()
    uids = {"SeriesInstanceUID": generate_uid(), "PyramidUID": generate_uid()}
    rescan = make_phantom_slide(diameter_um=4.2, like=image, **uids, **geometry)
    inline_service.store_datasets(rescan)
    inline_service.run_pending_work()

    assert list_outcomes(inline_service, image) == ["large", "small"]
    image_ids = inline_service.list_runs(image)[1].image_ids
    assert inline_service.get_instance(image).id not in image_ids
    assert len(image_ids) == (1 if geometry else 2)  # the old coarse level aligns only with the same geometry


@pytest.mark.parametrize("is_first_run_finished", [True, False])
def test_supersession_intact_copy_replaces_corrupt_instance(inline_service, is_first_run_finished):
    image = make_phantom_slide()
    inline_service.store_datasets(make_damaged_copy(image), make_roi_report(image))
    if is_first_run_finished:
        inline_service.run_pending_work()
        assert list_codes(inline_service) == [IssueCode.SLIDE_CORRUPT]
    inline_service.store_datasets(image)
    inline_service.run_pending_work()

    assert list_outcomes(inline_service, image)[-1] == "large"
    assert list_codes(inline_service) == []


@pytest.mark.parametrize("is_sharp_plane_first", [True, False])
def test_supersession_late_focal_plane_analyzes_sharpest(inline_service, is_sharp_plane_first):
    sharp = make_phantom_slide()
    blurred = build_slide_dataset(blur_pixels(draw_phantom(512, 0.25, 7.5).pixels, 6), 0.25, like=sharp)
    blurred.TotalPixelMatrixOriginSequence[0].ZOffsetInSlideCoordinateSystem = 3
    inline_service.store_datasets(make_roi_report(sharp))
    for plane in (sharp, blurred) if is_sharp_plane_first else (blurred, sharp):
        inline_service.store_datasets(plane)
        inline_service.run_pending_work()

    assert list_outcomes(inline_service, sharp) == [
        "large" if is_sharp_plane_first else "indeterminate",
        "large",
    ]


def test_supersession_late_scanned_area_analyzes_both_areas(inline_service):
    first = make_phantom_slide()
    second = make_phantom_slide(like=first, origin_mm=(-0.3, 0), PyramidUID=generate_uid())
    for area in (first, second):
        inline_service.store_datasets(area)
        inline_service.run_until_idle()

    first_area_um2, total_area_um2 = (
        sum(region.area_um2 for region in run.regions) for run in inline_service.list_runs(first)
    )
    assert total_area_um2 > 1.5 * first_area_um2


@pytest.mark.parametrize("is_first_run_finished", [True, False])
def test_trigger_roi_over_region_limit_does_not_block_valid_roi(
    inline_service, monkeypatch, is_first_run_finished
):
    monkeypatch.setattr(limits, "MAX_REGIONS", 3)
    image = make_phantom_slide()
    oversized = make_roi_report(image, [(4 + 30 * index, 4, 30 + 30 * index, 124) for index in range(4)])
    inline_service.store_datasets(image, oversized)
    if is_first_run_finished:
        inline_service.run_pending_work()
    inline_service.store_datasets(valid := make_roi_report(image))
    inline_service.run_pending_work()

    run = inline_service.list_runs(image)[-1]
    assert (run.result.verdict, len(run.regions)) == ("large", 1)
    (issue,) = inline_service.list_issues()
    assert (issue.code, issue.sop_instance_uid) == (IssueCode.ROI_REJECTED, oversized.SOPInstanceUID)

    inline_service.submit_roi(make_roi_report(image, replaces=[oversized, valid]))
    inline_service.run_pending_work()
    assert list_codes(inline_service) == []


@pytest.mark.parametrize("is_edit_first", [False, True])
def test_supersession_roi_edited_after_dst_end_replaces_earlier(inline_service, is_edit_first):
    image = make_phantom_slide()
    date = {"ContentDate": "20261025"}
    original = make_roi_report(
        image, label="Original", ContentTime="025000", TimezoneOffsetFromUTC="+0200", **date
    )
    edit = make_roi_report(
        image, (4, 4, 90, 90), "Edit", ContentTime="021000", TimezoneOffsetFromUTC="+0100", **date
    )
    original_uid, edit_uid = (
        [element for element in report.ContentSequence[-1].iterall() if element.keyword == "UID"][0]  # noqa: RUF015
        for report in (original, edit)
    )
    edit_uid.value = original_uid.value  # the tracking UID
    inline_service.store_datasets(image, *((edit, original) if is_edit_first else (original, edit)))
    inline_service.run_pending_work()

    assert [region.label for region in inline_service.list_runs(image)[-1].regions] == ["Edit"]


def test_indexing_roi_without_patient_id_and_with_other_name_is_unmatched(inline_service):
    image = make_phantom_slide(PatientName="Doe^Rex")
    inline_service.store_datasets(image, make_roi_report(image, PatientID="", PatientName="Roe^Bella"))
    inline_service.run_pending_work()

    assert (inline_service.list_runs(image), list_codes(inline_service)) == (
        [],
        [IssueCode.ROI_IDENTITY_MISMATCH],
    )


def test_review_page_roi_selects_one_of_two_slides_with_same_frame_of_reference(inline_service):
    image = make_phantom_slide()
    twin = make_phantom_slide(like=image, SeriesInstanceUID=generate_uid(), ContainerIdentifier="TWIN")
    inline_service.store_datasets(image, twin)
    inline_service.submit_roi(make_roi_report(twin))
    inline_service.run_pending_work()

    assert (list_outcomes(inline_service, image), list_outcomes(inline_service, twin)) == ([], ["large"])


@pytest.mark.parametrize(
    ("sender_name", "is_own_instance", "extension_s", "expected_run_count"),
    [
        ("OTHER", None, 1, 1),
        ("SCANNER", False, 1, 1),
        ("SCANNER", None, 1, 0),
        ("SCANNER", True, MAX_QUIET_PERIOD_EXTENSION_S - 1, 0),
        ("SCANNER", True, MAX_QUIET_PERIOD_EXTENSION_S + 1, 1),
    ],
)
def test_quiet_period_is_extended_only_by_own_transfer_and_is_bounded(
    inline_service, sender_name, is_own_instance, extension_s, expected_run_count
):
    coarse = make_phantom_slide(0.5)
    inline_service.store_datasets(coarse, make_roi_report(coarse))
    last_uid = {None: None, False: generate_uid(), True: coarse.SOPInstanceUID}[is_own_instance]
    with inline_service.store.transfers.register_transfer(Transfer(sender_name, last_uid)):
        inline_service.run_pending_work(inline_service.settings.quiet_period + extension_s)

    assert len(inline_service.list_runs(coarse)) == expected_run_count


@pytest.mark.parametrize("is_leased", [False, True])
def test_executor_after_clock_correction_starts_scheduled_run(inline_service, is_leased):
    image = make_phantom_slide()
    inline_service.store_datasets(image, make_roi_report(image))
    inline_service.scheduler.run_step()
    with inline_service.database.begin_write_transaction() as session:
        run = claim_next_run(session, inline_service.settings.lease) if is_leased else session.get_one(Run, 1)
        run.due_at += timedelta(hours=1)
    requeue_orphaned_runs(inline_service.database, inline_service.settings)
    inline_service.run_pending_work()

    assert list_outcomes(inline_service, image) == ["large"]


def test_trigger_resaved_roi_after_upgrade_starts_no_run(tmp_path, monkeypatch):
    extract_data_directory(tmp_path)
    with InlineService(tmp_path, monkeypatch) as service:
        with service.database.open_read_session() as session:
            roi_path, run_count = session.get_one(Run, 1).roi_paths[0], session.query(Run).count()
        roi = dcmread(tmp_path / roi_path)
        roi.SOPInstanceUID = roi.file_meta.MediaStorageSOPInstanceUID = generate_uid()
        service.store_datasets(roi)
        service.run_until_idle()

        # Slide 1 is verified, so a trigger that appeared to have changed would show as an issue.
        assert (service.get_instance(roi).slide_id, service.list_issues(slide_ids=[1])) == (1, [])
        with service.database.open_read_session() as session:
            assert session.query(Run).count() == run_count
