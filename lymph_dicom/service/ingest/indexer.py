"""Indexes a received instance: an image under its case and slide, and an ROI under its slide."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from pydicom import dcmread
from pydicom.uid import VLWholeSlideMicroscopyImageStorage
from sqlalchemy.exc import InterfaceError, OperationalError
from sqlalchemy.orm import Session

from db import audit, transitions
from db.audit import SERVICE_ACTOR, AuditAction
from db.database import Database
from db.models import Case, Instance, Slide
from db.queries import indexing, outbox
from db.queries.runs import cancel_unfinished_runs, find_verified_run
from db.states import InstanceState, InstanceType, IssueCode
from db.types import sanitize_text
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import LymphDicomError
from lymph_dicom.roi.documents import RoiDocument
from lymph_dicom.service.delivery.forwarding import forward_instances, request_slide
from lymph_dicom.service.ingest.inventory import read_image_header, read_roi_header
from lymph_dicom.service.routing import resolve_route
from lymph_dicom.slides.dicom.instances import InstanceHeader, normalize_patient_name

MAX_TEXT_LENGTH = 256  # four times DICOM's limit, and well below that of a database index
AUDIT_ACTIONS = {
    InstanceState.UNMATCHED: AuditAction.UNMATCHED,
    InstanceState.IGNORED: AuditAction.IGNORED,
    InstanceState.UNREADABLE: AuditAction.UNREADABLE,
}
# Given a new image and its case, moves the slide that it corrects from another case, and returns it.
SlideAdopter = Callable[[Session, Settings, Instance, InstanceHeader, Case], Slide | None]

log = logging.getLogger(__name__)


class UnmatchedRoiError(Exception):
    def __init__(self, code: IssueCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def index_instance(
    database: Database, settings: Settings, received: Instance, adopt_slide: SlideAdopter | None = None
) -> None:
    """Index `received`. Any error but a database outage is recorded on its row, so the others go on."""
    path = database.data_directory.root / received.path
    try:
        is_image = received.sop_class_uid == VLWholeSlideMicroscopyImageStorage
        header = read_image_header(path) if is_image else read_roi_header(path).document
        with database.begin_write_transaction() as session:
            instance = session.get_one(Instance, received.id)
            if isinstance(header, RoiDocument):
                _index_roi(session, settings, instance, header)
            else:
                _index_image(session, settings, instance, header, adopt_slide)
        return
    except (InterfaceError, OperationalError):
        raise
    except LymphDicomError as error:
        # The stored file's generated name means nothing to a reader.
        message = str(error).replace(str(path), path.name).replace(path.name, "The instance")
    except Exception as error:
        log.exception("Instance %s cannot be indexed", received.sop_instance_uid)
        message = f"The instance cannot be read ({type(error).__name__})."
    with database.begin_write_transaction() as session:
        instance = session.get_one(Instance, received.id)
        _record_issue(session, instance, InstanceState.UNREADABLE, IssueCode.INSTANCE_UNREADABLE, message)
        # The sender may have no other archive. If its route cannot be resolved either, it is not forwarded.
        with suppress(LymphDicomError):
            forward_instances(session, settings, [instance], resolve_route([instance], settings))


def _index_image(
    session: Session,
    settings: Settings,
    image: Instance,
    header: InstanceHeader,
    adopt_slide: SlideAdopter | None,
) -> None:
    case = _get_or_create_case(session, image.study_uid, header)
    slides = {
        other.slide
        for other in indexing.list_case_images(session, case)
        if other.slide and not header.scan_keys.isdisjoint(other.scan_keys)
    }
    if adopt_slide and (adopted_slide := adopt_slide(session, settings, image, header, case)):
        slides.add(adopted_slide)
    slide = _merge_slides(session, list(slides)) if slides else Slide(case=case)
    session.add(slide)
    slide.container_id = _truncate_text(header.container_id)
    slide.purged_at, slide.quiet_period_elapsed = None, False
    image.kind, image.scan_keys = InstanceType.IMAGE, sorted(header.scan_keys)
    image.frame_of_reference_uid = _truncate_text(header.frame_of_reference_uid or "") or None
    transitions.mark_instance_catalogued(image, slide)
    for roi in indexing.list_unmatched_rois(session, image.study_uid, image.frame_of_reference_uid):
        with suppress(LymphDicomError):  # an unreadable ROI file must not fail this image
            _index_roi(session, settings, roi, read_roi_header(settings.data_dir / roi.path).document)


def _get_or_create_case(session: Session, study_uid: str, header: InstanceHeader) -> Case:
    """Return the case of the patient in `header`. A study whose slides disagree has several cases."""
    new_case = Case(
        study_uid=study_uid,
        patient_id=_truncate_text(header.patient_id),
        patient_name=_truncate_text(header.patient_name),
    )
    cases = indexing.list_study_cases(session, study_uid)
    case = next((case for case in cases if _get_patient_key(case) == _get_patient_key(new_case)), new_case)
    case.species = case.species or _truncate_text(header.species or "")
    case.accession = case.accession or _truncate_text(header.accession_number)
    case.study_date = case.study_date or _truncate_text(header.study_date)
    session.add(case)
    session.flush()
    return case


def _get_patient_key(case: Case) -> tuple[str, str]:
    return case.patient_id, normalize_patient_name(case.patient_name)


def _merge_slides(session: Session, slides: Sequence[Slide]) -> Slide:
    """Merge `slides`, which a new instance shows to be one scan, into the one with the most history."""
    surviving_slide, *others = sorted(
        slides, key=lambda slide: (not find_verified_run(slide), -len(slide.runs), slide.id)
    )
    for other in others:
        for instance in other.source_instances:
            instance.slide = surviving_slide
        cancel_unfinished_runs(session, other)
        transitions.mark_slide_merged(other, surviving_slide)
        details = {"into_slide_id": surviving_slide.id}
        audit.record_event(session, SERVICE_ACTOR, AuditAction.MERGED, slide=other, details=details)
    return surviving_slide


def _index_roi(session: Session, settings: Settings, roi: Instance, document: RoiDocument) -> None:
    if document.ignore_reason:
        roi.kind = InstanceType.ROI if document.predecessors else None
        message = f"The instance triggers no analysis: {document.ignore_reason}."
        _record_issue(session, roi, InstanceState.IGNORED, IssueCode.INSTANCE_IGNORED, message, document)
        for slide in indexing.list_roi_slides(session, document.predecessors):
            transitions.mark_slide_changed(slide)
        return
    roi.kind = InstanceType.ROI
    roi.frame_of_reference_uid = _truncate_text(min(document.frames_of_reference, default="")) or None
    try:
        slide = _match_slide(session, roi, document, settings.data_dir)
    except UnmatchedRoiError as error:
        if (roi.state, roi.issue_code) != (InstanceState.UNMATCHED, error.code):
            _record_issue(session, roi, InstanceState.UNMATCHED, error.code, str(error), document)
        if error.code == IssueCode.ROI_SLIDE_MISSING:
            request_slide(session, settings, roi)
        return
    transitions.mark_instance_catalogued(roi, slide)
    outbox.cancel_fetch(session, roi.id)
    details = {"sop_instance_uid": roi.sop_instance_uid}
    audit.record_event(session, SERVICE_ACTOR, AuditAction.MATCHED, slide=slide, details=details)


def _match_slide(session: Session, roi: Instance, document: RoiDocument, data_root: Path) -> Slide:
    """Return the one slide that has every image and frame of reference of `document`."""
    images = indexing.list_referenced_images(session, document.frames_of_reference, document.image_uids)
    mismatches = {
        image.slide: document.describe_mismatch(image.slide.case) for image in images if image.slide
    }
    slides = [slide for slide, mismatch in mismatches.items() if not mismatch]
    if mismatches and not slides:
        raise UnmatchedRoiError(IssueCode.ROI_IDENTITY_MISMATCH, min(mismatches.values()))
    if (
        len(slides) > 1 and roi.is_local_roi
    ):  # viewers can name the wrong image as evidence; the service cannot
        evidence_uids = _read_evidence_uids(data_root / roi.path)
        slides = [image.slide for image in images if image.slide and image.sop_instance_uid in evidence_uids]
    if len(slides) > 1:
        slide_ids = ", ".join(map(str, sorted(slide.id for slide in slides)))
        raise UnmatchedRoiError(
            IssueCode.ROI_AMBIGUOUS, f"The ROI matches more than one slide ({slide_ids})."
        )
    available_uids = {
        uid
        for image in images
        if image.slide in slides
        for uid in (image.frame_of_reference_uid, image.sop_instance_uid)
    }
    if not slides or not available_uids >= document.frames_of_reference | document.image_uids:
        raise UnmatchedRoiError(
            IssueCode.ROI_SLIDE_MISSING, "The slide or level that the ROI references has not arrived."
        )
    return slides[0]


def _read_evidence_uids(path: Path) -> set[str]:
    evidence = dcmread(
        path, specific_tags=["CurrentRequestedProcedureEvidenceSequence", "PertinentOtherEvidenceSequence"]
    )
    return {element.value for element in evidence.iterall() if element.keyword == "ReferencedSOPInstanceUID"}


def _record_issue(
    session: Session,
    instance: Instance,
    state: InstanceState,
    code: IssueCode,
    message: str,
    document: RoiDocument | None = None,
) -> None:
    transitions.set_state(instance, state, message, code)
    level = logging.WARNING if state == InstanceState.UNREADABLE else logging.INFO
    log.log(level, "Instance %s is %s (%s)", instance.sop_instance_uid, state, code)
    audit.record_event(
        session,
        SERVICE_ACTOR,
        AUDIT_ACTIONS[state],
        patient_id=_truncate_text(document.patient_id) if document else None,
        details={"sop_instance_uid": instance.sop_instance_uid, "reason": message},
    )


def _truncate_text(text: str) -> str:
    return sanitize_text(text[:MAX_TEXT_LENGTH])
