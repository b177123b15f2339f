"""Erases slides or a patient: files, results and identifiers.

Slide, run and instance rows stay as empty tombstones. Their IDs are therefore never reused, so an audit
event, a cached tile or a bookmarked page cannot come to refer to another patient.
"""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from pydicom.uid import KeyObjectSelectionDocumentStorage
from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from db import transitions
from db.audit import AuditAction, record_event
from db.audit_redaction import Identifiers, compile_word_pattern, list_matching_event_ids, redact_events
from db.database import Database
from db.models import AuditEvent, Case, CommitmentReport, ImportedFile, Instance, Retrieval, Run, Slide
from db.queries.filters import split_into_batches
from db.queries.instances import find_instance_by_uid
from db.queries.search import match_patient
from db.states import REMOVED_SLIDE_STATES, DeliveryState, InstanceState, InstanceType
from db.storage import DataDirectory
from db.types import get_utc_now
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import LymphDicomError, NotFoundError, SettingsError
from lymph_dicom.service.corrections.change import (
    Change,
    ChangeReport,
    begin_change,
    cancel_deliveries,
    describe_copies,
    list_deliveries,
    list_merged_slides,
)
from lymph_dicom.service.corrections.removal import finish_removals, queue_compaction, queue_removal
from lymph_dicom.service.corrections.withdrawal import discard_result
from lymph_dicom.service.jobs.lifecycle import get_attempt_directory
from lymph_dicom.service.jobs.reprocessing import get_slide

MIN_NAME_PART_LENGTH = 3


def erase_records(
    database: Database,
    settings: Settings,
    slide_ids: Sequence[int],
    patient: str | None,
    actor: str,
    reason: str,
    is_dry_run: bool,
) -> ChangeReport:
    """Erase the rows of `slide_ids`, or of the patient with the ID or name `patient`.

    The files are only queued for removal, so that the caller can print the report before `finish_removals`.
    """
    if not is_dry_run:
        finish_removals(database)  # of an interrupted erasure, whose slides are no longer found
    with begin_change(database, settings, actor, reason, is_dry_run) as change:
        session = change.session
        patient_id, cases = _find_patient(session, patient) if patient else ("", [])
        slides = {get_slide(session, slide_id) for slide_id in slide_ids}
        slides |= {slide for case in cases for slide in case.slides}
        slides |= list_merged_slides(session, slides)
        cases = [*cases, *_list_emptied_cases(session, slides)]
        instances = _list_instances(session, slides, cases, patient_id)
        _validate_no_pending_withdrawal(session, instances)
        identifiers = _collect_identifiers(session, slides, cases, instances, patient_id)
        if match := compile_word_pattern(identifiers.texts).search(reason):
            raise SettingsError(
                f"The reason stays in the audit log, so it must not contain '{match[0]}'.", parameter="reason"
            )
        event_ids = list_matching_event_ids(session, identifiers)
        runs = {run for slide in slides for run in slide.runs} | _list_withdrawn_runs(session, event_ids)
        _erase_runs(change, sorted(runs, key=lambda run: run.id))
        _erase_instances(change, list(instances | {output for run in runs for output in run.outputs}))
        _erase_slides(change, sorted(slides, key=lambda slide: slide.id), cases)
        redact_events(session, actor, event_ids)
        queue_compaction(session)
    return change.report


def _find_patient(session: Session, patient: str) -> tuple[str, Sequence[Case]]:
    """Return the ID and the cases of the one patient whose ID or name is `patient`."""
    if re.search(r"[*?]", patient):
        raise SettingsError(
            "`delete` takes one exact patient ID or name, without wildcards.", parameter="patient"
        )
    cases = session.scalars(select(Case).where(match_patient(session, patient))).all()
    patient_ids = {case.patient_id for case in cases}
    if patient in patient_ids or (not cases and _list_unassigned_instances(session, patient)):
        patient_ids = {patient}
    if not patient_ids:
        raise NotFoundError(f"No patient has the ID or name '{patient}'. `lymph-dicom cases` lists them.")
    if len(patient_ids) > 1 or (patient_ids == {""} and len(cases) > 1):
        raise LymphDicomError(
            f"'{patient}' may be more than one patient. Pass the patient ID, or use --slide."
        )
    patient_id = patient_ids.pop()
    return patient_id, session.scalars(
        select(Case).filter_by(patient_id=patient_id)
    ).all() if patient_id else cases


def _list_emptied_cases(session: Session, slides: set[Slide]) -> list[Case]:
    """Return the cases that have no slide besides `slides`, including those that a correction emptied."""
    events = select(AuditEvent.details).filter_by(action=AuditAction.CORRECTED)
    events = events.where(AuditEvent.slide_id.in_([slide.id for slide in slides]))
    study_uids = {details.get("study_uid") for details in session.scalars(events)}
    study_uids |= {slide.case.study_uid for slide in slides}
    cases = session.scalars(select(Case).where(Case.study_uid.in_(study_uids)))
    return [case for case in cases if slides.issuperset(case.slides)]


def _list_unassigned_instances(session: Session, patient_id: str) -> set[Instance]:
    """Return the instances of `patient_id` that have no slide. Only the audit log names their patient."""
    query = select(AuditEvent.details).filter_by(patient_id=patient_id, action=AuditAction.RECEIVED)
    uids = {details.get("sop_instance_uid", "") for details in session.scalars(query)}
    instances = filter(None, (find_instance_by_uid(session, uid) for uid in uids))
    return {instance for instance in instances if not instance.slide_id}


def _list_instances(
    session: Session, slides: set[Slide], cases: Sequence[Case], patient_id: str
) -> set[Instance]:
    instances = {instance for slide in slides for instance in slide.instances}
    frame_uids = {instance.frame_of_reference_uid for instance in instances} - {None}
    query = select(Instance).where(
        Instance.frame_of_reference_uid.in_(frame_uids), Instance.slide_id.is_(None)
    )
    instances |= set(session.scalars(query))
    # A slide that was corrected to another patient leaves results and rejection notes in this one's study.
    query = select(Instance).where(Instance.study_uid.in_([case.study_uid for case in cases]))
    instances |= set(session.scalars(query.filter_by(state=InstanceState.WITHDRAWN)))
    return instances | (_list_unassigned_instances(session, patient_id) if patient_id else set())


def _validate_no_pending_withdrawal(session: Session, instances: set[Instance]) -> None:
    """Reject erasing an unsent rejection note, because its destination would keep the withdrawn result."""
    notes = [note for note in instances if note.sop_class_uid == KeyObjectSelectionDocumentStorage]
    for delivery in list_deliveries(session, notes):
        if delivery.state == DeliveryState.PENDING:
            raise LymphDicomError(
                f"A withdrawal has not reached '{delivery.destination}' yet, and `delete` would cancel it. "
                "Wait until the service has sent it. If the destination no longer exists, run "
                f"`lymph-dicom cancel-deliveries {delivery.destination}`."
            )


def _collect_identifiers(
    session: Session, slides: set[Slide], cases: Sequence[Case], instances: set[Instance], patient_id: str
) -> Identifiers:
    """Return the identifiers of the erased records, except those that a remaining record shares."""
    other_cases = select(Case.id).where(Case.id.not_in([case.id for case in cases]))

    def is_exclusive(**columns: str) -> bool:
        return all(columns.values()) and not session.scalar(other_cases.filter_by(**columns))

    patient_ids = {
        candidate
        for candidate in {patient_id, *(case.patient_id for case in cases)}
        if is_exclusive(patient_id=candidate) and instances >= _list_unassigned_instances(session, candidate)
    }
    names = {case.patient_name for case in cases if case.patient_id in {"", *patient_ids}}
    name_parts = {
        part for name in names for part in re.split(r"[\^=]", name) if len(part) >= MIN_NAME_PART_LENGTH
    }
    accessions = {case.accession for case in cases if is_exclusive(accession=case.accession)}
    uids = {uid for instance in instances for uid in (instance.sop_instance_uid, instance.series_uid)}
    uids |= {case.study_uid for case in cases if is_exclusive(study_uid=case.study_uid)}
    texts = {*patient_ids, *names, *name_parts, *accessions, *(slide.container_id for slide in slides)}
    return Identifiers({slide.id for slide in slides}, uids - {""}, patient_ids, texts - {""})


def _list_withdrawn_runs(session: Session, event_ids: Sequence[int]) -> set[Run]:
    """Return the runs that were withdrawn under the erased patient, whose files still name that patient."""
    run_ids = select(AuditEvent.run_id).filter_by(action=AuditAction.WITHDRAWN)
    return {
        run
        for batch in split_into_batches(event_ids)
        for run in session.scalars(select(Run).where(Run.id.in_(run_ids.where(AuditEvent.id.in_(batch)))))
    }


def _erase_runs(change: Change, runs: Sequence[Run]) -> None:
    data_directory = DataDirectory(change.settings.data_dir)
    for run in runs:
        change.report.add_result(run)
        if run.lease_token:
            directory = get_attempt_directory(data_directory, run)
            queue_removal(change.session, data_directory.to_relative_path(directory))
        discard_result(change, run, "The result was deleted.")
        run.verified_verdict = run.verified_comment = run.verified_mitosis_indices = None


def _erase_instances(change: Change, instances: Sequence[Instance]) -> None:
    session = change.session
    for destination, copies in cancel_deliveries(session, instances).items():
        change.report.manual_removals += describe_copies(destination, copies)
    for delivery in list_deliveries(session, instances):
        delivery.message, delivery.commitment_uid, delivery.order_number = "", None, None
    uids = {instance.sop_instance_uid for instance in instances}
    for report in session.scalars(select(CommitmentReport)).all():
        if not uids.isdisjoint(uid for _, uid in report.uid_pairs):  # It would vouch for an erased instance.
            session.delete(report)
    for batch in split_into_batches(list(uids)):
        # The row stays, so that a watched directory does not import the slide again.
        imported_files = update(ImportedFile).where(ImportedFile.sop_instance_uid.in_(batch))
        session.execute(imported_files.values(sop_instance_uid=None, issue_code=None, path=None, message=""))
    for instance in instances:
        is_result = instance.kind == InstanceType.RESULT
        change.report.instance_count += not (is_result or instance.purged_at)
        if instance.path:
            queue_removal(session, str(PurePosixPath(instance.path).parent) if is_result else instance.path)
        session.execute(delete(Retrieval).filter_by(instance_id=instance.id))
        transitions.mark_instance_withdrawn(instance)
        instance.sop_instance_uid = f"deleted-{instance.id}"
        instance.study_uid = instance.series_uid = instance.path = instance.message = ""
        instance.frame_of_reference_uid = instance.commitment_uid = instance.fingerprint = None
        instance.slide, instance.scan_keys, instance.purged_at = None, [], get_utc_now()


def _erase_slides(change: Change, slides: Sequence[Slide], cases: Sequence[Case]) -> None:
    session, rois_name = change.session, DataDirectory(change.settings.data_dir).rois.name
    details = {"reason": change.reason, "instances": change.report.instance_count}
    change.report.slide_ids += [slide.id for slide in slides if slide.state not in REMOVED_SLIDE_STATES]
    for slide in slides:
        for run in slide.runs:
            for path in map(PurePosixPath, run.roi_paths):
                if path.parts[0] == rois_name:
                    queue_removal(session, str(path.parent))
            run.options, run.roi_paths = {}, []
        transitions.mark_slide_deleted(slide)
        slide.case, slide.current_run = Case(study_uid=""), None
        slide.container_id, slide.trigger_digest, slide.purged_at = "", "", get_utc_now()
        record_event(session, change.actor, AuditAction.DELETED, slide=slide, details=details)
    if not slides:
        record_event(session, change.actor, AuditAction.DELETED, details=details)
    for case in set(cases):
        session.delete(case)
