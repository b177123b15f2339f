"""Every acknowledged instance ends in a result, or in an issue whose next step leads to one."""

import random
from contextlib import suppress
from dataclasses import dataclass, field

import pytest
from pydicom import Dataset
from pydicom.uid import generate_uid

from db.queries.runs import claim_next_run, find_latest_valid_run
from db.states import IssueCode
from lymph_dicom.demo.mock_pacs import MockPacs
from lymph_dicom.roi import limits
from lymph_dicom.roi.documents import read_roi_document
from lymph_dicom.service.admin.status import get_status
from lymph_dicom.service.corrections.correction import correct_slide
from lymph_dicom.service.corrections.erasure import erase_records
from lymph_dicom.service.corrections.removal import finish_removals
from lymph_dicom.service.corrections.withdrawal import withdraw_instances
from lymph_dicom.service.issues import NEXT_STEPS
from lymph_dicom.service.jobs.messages import StorageUnavailableError
from lymph_dicom.service.jobs.process import WorkerLostError
from lymph_dicom.service.jobs.reprocessing import reprocess_slide
from lymph_dicom.service.jobs.verification import verify_verdict
from storescp.errors import StoreError
from tests.support.environment import SOAK, find_free_port
from tests.support.inline_service import InlineService
from tests.support.service import make_damaged_copy, make_phantom_slide, make_roi_report
from tests.support.slides import make_concatenation

CHANGE_ARGUMENTS = ("Admin", "a typing error", False)  # the actor, the reason and is_dry_run
BOXES_UM = [(4, 4, 60, 60), (64, 4, 124, 60), (4, 64, 60, 124)]
IMAGE_TYPES = ["fine", "coarse", "too coarse", "damaged", "incomplete", "label", "unreadable", "rescan"]
ROI_TYPES = ["valid", "outside", "too many regions", "other patient", "replacement", "review page", "empty"]
# Their next step is to send the whole slide, intact and at a usable scale.
RESEND_CODES = {
    IssueCode.INSTANCE_UNREADABLE,
    IssueCode.ROI_SLIDE_MISSING,
    IssueCode.LEVEL_INCOMPLETE,
    IssueCode.SLIDE_CORRUPT,
    IssueCode.RESOLUTION_TOO_LOW,
}
REDRAW_CODES = {IssueCode.ROI_REJECTED, IssueCode.ROI_IDENTITY_MISMATCH, IssueCode.INSTANCE_IGNORED}
REPROCESS_CODES = {IssueCode.WORKER_FAILED, IssueCode.CHANGED_AFTER_VERIFICATION}


@dataclass
class Scan:
    """What the laboratory has sent of one slide."""

    template: Dataset = field(default_factory=make_phantom_slide)
    acknowledged: list = field(default_factory=list)
    rois: list = field(default_factory=list)
    measurable_image: Dataset | None = None  # the newest, if it must be in the result


class Laboratory:
    """Acts on two scans of `service`. `pacs` is down until the last check."""

    def __init__(self, service, pacs):
        self.service, self.pacs, self.scans = service, pacs, [Scan(), Scan()]

    def perform_random_action(self, rng):
        index = rng.choice([0, 0, 0, 1])
        error = rng.choice([WorkerLostError("a crash"), StorageUnavailableError("a full disk")])
        weighted_actions = [
            (6, self.send_image, index, rng.choice(IMAGE_TYPES)),
            (5, self.send_roi, index, rng.choice(ROI_TYPES), rng.choice(BOXES_UM)),
            (4, self.check_accounts_during_outage),
            (2, self.service.run_pending_work),
            (2, self.verify_result, index),
            (1, self.resend_instances),
            (1, self.service.worker.errors.append, error),
            (1, self.kill_service_during_run),
            (1, self.withdraw_any_instance, index, rng.randrange(20)),
            (1, self.correct_patient_name, index),
            (0.3, self.delete_patient, index),
        ]
        ((_, action, *arguments),) = rng.choices(weighted_actions, [row[0] for row in weighted_actions])
        print(action.__name__, *arguments)  # shown if the test fails
        action(*arguments)

    def send_image(self, index, image_type):
        scan = self.scans[index]
        options = {"like": scan.template}
        image = {
            "fine": lambda: make_phantom_slide(**options),
            "coarse": lambda: make_phantom_slide(0.5, **options),
            "too coarse": lambda: make_phantom_slide(2, **options),
            "damaged": lambda: make_damaged_copy(scan.template),
            "incomplete": lambda: make_concatenation(make_phantom_slide(0.4, **options), parts=2)[0],
            "label": lambda: make_phantom_slide(2, flavor="LABEL", **options),
            "unreadable": lambda: make_phantom_slide(
                2, TotalPixelMatrixColumns=None, DimensionOrganizationType=None, **options
            ),
            "rescan": lambda: make_phantom_slide(SeriesInstanceUID=generate_uid(), **options),
        }[image_type]()
        if image_type in ("fine", "rescan", "damaged"):
            scan.measurable_image = image
        self.service.store_datasets(image)
        scan.acknowledged.append(image)

    def send_roi(self, index, roi_type, box_um):
        scan = self.scans[index]
        options = {
            "outside": {"box_um": (900, 900, 999, 999)},
            "too many regions": {
                "box_um": [(4, 4, 20 + offset, 60) for offset in range(limits.MAX_REGIONS + 1)]
            },
            "other patient": {"PatientID": "OTHER"},
            "replacement": {"replaces": scan.rois[-1:]},
            "review page": {"replaces": scan.rois},
        }.get(roi_type, {})
        report = make_roi_report(scan.template, **{"box_um": box_um, **options})
        if roi_type == "empty":
            report.ContentSequence[-1].ContentSequence = []
        (self.service.submit_roi if roi_type == "review page" else self.service.store_datasets)(report)
        scan.acknowledged.append(report)
        scan.rois.append(report)

    def resend_instances(self):
        with suppress(StoreError):  # the original of a corrected instance is rejected, so not acknowledged
            self.service.store_datasets(*self.scans[0].acknowledged)

    def withdraw_any_instance(self, index, position):
        if datasets := self.scans[index].acknowledged:
            self.withdraw_instance(datasets[position % len(datasets)].SOPInstanceUID)

    def withdraw_instance(self, uid):
        withdraw_instances(self.service.database, self.service.settings, [uid], *CHANGE_ARGUMENTS)
        for scan in self.scans:
            scan.acknowledged = [dataset for dataset in scan.acknowledged if dataset.SOPInstanceUID != uid]
            if scan.measurable_image and scan.measurable_image.SOPInstanceUID == uid:
                scan.measurable_image = None

    def correct_patient_name(self, index):
        self.service.scheduler.run_step()
        if slide := self.find_slide(scan := self.scans[index]):
            scan.template.PatientName = name = f"{scan.template.PatientName or 'Doe^Re'}x"
            values = {"patient_name": name}
            correct_slide(self.service.database, self.service.settings, slide.id, values, *CHANGE_ARGUMENTS)

    def delete_patient(self, index):
        self.service.scheduler.run_step()
        if self.find_slide(scan := self.scans[index]):
            database, patient_id = self.service.database, scan.template.PatientID
            erase_records(database, self.service.settings, [], patient_id, *CHANGE_ARGUMENTS)
            finish_removals(database)
            self.scans[index] = Scan()

    def kill_service_during_run(self):
        self.service.scheduler.run_step()
        with self.service.database.begin_write_transaction() as session:
            claim_next_run(session, 60)
        self.service.restart_service()

    def verify_result(self, index):
        slide = self.find_slide(self.scans[index])
        if slide and (run := find_latest_valid_run(slide)) and run.result:
            verify_verdict(self.service.database, run.id, "Reviewer", "indeterminate")

    def check_accounts_during_outage(self):
        self.service.run_until_idle()
        issues = self.service.list_issues()
        status = get_status(self.service.database, self.service.settings, 1000)
        assert status["issues"]["latest"] == [issue.to_dict() for issue in issues]
        for scan in self.scans:
            slide = self.find_slide(scan)
            slide_issues = [issue for issue in issues if slide and issue.slide_id == slide.id]
            has_slide_issue = any(not issue.sop_instance_uid for issue in slide_issues)
            for dataset in scan.acknowledged:
                if not any(issue.sop_instance_uid == dataset.SOPInstanceUID for issue in issues):
                    assert self.service.get_instance(dataset).slide_id == slide.id
                    assert has_slide_issue or slide.runs[-1].result
            if scan.measurable_image and not has_slide_issue:
                assert self.service.get_instance(scan.measurable_image).id in slide.runs[-1].image_ids
                if (
                    (roi := scan.rois and self.service.get_instance(scan.rois[-1]))
                    and roi.kind
                    and roi.slide_id
                ):
                    self.check_roi_is_used(roi, slide.runs[-1])

    def check_roi_is_used(self, roi, run):
        """A copy of regions that the run has already used counts as used."""
        paths = [self.service.settings.data_dir / path for path in (roi.path, *run.roi_paths)]
        digest, *used_digests = (read_roi_document(path).digest for path in paths)
        assert digest in used_digests

    def find_slide(self, scan):
        slides = self.service.list_slides(scan.template)
        return next((slide for slide in reversed(slides) if slide.instances), None)

    def follow_next_step(self, issue):
        index = [scan.template.StudyInstanceUID for scan in self.scans].index(issue.study_uid)
        if issue.code in REPROCESS_CODES:
            reprocess_slide(
                self.service.database, self.service.settings, issue.slide_id, "Admin", displace_verified=True
            )
        elif issue.code in REDRAW_CODES:
            self.send_roi(index, "review page", BOXES_UM[0])
        else:
            assert issue.code in RESEND_CODES
            self.send_image(index, "fine")

    def check_next_steps_lead_to_results(self):
        self.check_accounts_during_outage()
        self.service.worker.errors.clear()
        for _ in range(8):  # one step can uncover the next issue
            if not (issues := self.service.list_issues()):
                break
            print("Following", *(issue.code for issue in issues))
            for issue in {(issue.study_uid, issue.code): issue for issue in issues}.values():
                self.follow_next_step(issue)
            for issue in issues:
                if "withdraw" in issue.next_step:
                    self.withdraw_instance(issue.sop_instance_uid)
            self.check_accounts_during_outage()
        assert self.service.list_issues() == []
        with self.pacs:
            self.service.run_until_idle()
        for scan in self.scans:
            if scan.acknowledged:
                (report,) = self.find_slide(scan).runs[-1].outputs
                assert report.sop_instance_uid in self.pacs.received


@pytest.mark.parametrize("seed", range(100 if SOAK else 8))
def test_service_random_instances_end_in_result_or_resolvable_issue(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(limits, "MAX_REGIONS", len(BOXES_UM) * 2)
    pacs, rng = MockPacs(tmp_path / "pacs", find_free_port()), random.Random(seed)
    with InlineService(tmp_path / "data", monkeypatch, pacs=pacs.address, run_attempts=1) as service:
        laboratory = Laboratory(service, pacs)
        for _ in range(16):
            laboratory.perform_random_action(rng)
        laboratory.check_next_steps_lead_to_results()


def test_next_steps_cover_every_issue_code():
    assert set(NEXT_STEPS) == set(IssueCode)
