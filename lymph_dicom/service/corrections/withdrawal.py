"""Withdraws instances and the results that depend on them, here and in the destinations.

Withdrawn files stay in the data directory as the record of what was issued, until `delete` erases them.
"""

from collections.abc import Sequence
from contextlib import suppress
from uuid import uuid4

from pydicom import Dataset, dcmread
from pydicom.errors import InvalidDicomError
from sqlalchemy import select

from db import transitions
from db.audit import AuditAction, record_event
from db.database import Database
from db.models import Instance, Run, Slide
from db.queries import outbox
from db.queries.instances import find_instance_by_uid
from db.states import REMOVED_SLIDE_STATES, InstanceState, InstanceType, RunState, Trigger
from db.storage import DataDirectory, ensure_private_directory, fsync_paths
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import LymphDicomError, NotFoundError, SlideError
from lymph_dicom.service.corrections.change import (
    Change,
    ChangeReport,
    begin_change,
    cancel_deliveries,
    describe_copies,
    list_deliveries,
    list_merged_slides,
)
from lymph_dicom.service.corrections.rejection_note import build_rejection_note
from lymph_dicom.service.jobs.lifecycle import queue_run
from lymph_dicom.service.jobs.reprocessing import RunOverrides, plan_reprocessing
from lymph_dicom.utils.dicom import build_dataset


def withdraw_instances(
    database: Database, settings: Settings, uids: Sequence[str], actor: str, reason: str, is_dry_run: bool
) -> ChangeReport:
    """Withdraw the received instances `uids` and every result that used one, and analyze the rest again."""
    with begin_change(database, settings, actor, reason, is_dry_run) as change:
        instances = [_require_received_instance(change, uid) for uid in dict.fromkeys(uids)]
        slides = {instance.slide for instance in instances if instance.slide}
        ids, paths = {instance.id for instance in instances}, {instance.path for instance in instances}
        runs = [
            run
            for slide in slides
            for run in [*list_slide_runs(change, slide), *list_companion_runs(change, slide)]
            if ids & {*run.image_ids, *run.companion_image_ids} or paths & set(run.roi_paths)
        ]
        for instance in instances:
            details = {"sop_instance_uid": instance.sop_instance_uid, "reason": reason}
            record_event(change.session, actor, AuditAction.WITHDRAWN, slide=instance.slide, details=details)
        withdraw_runs(change, runs, instances)
        for slide in sorted(slides | {run.slide for run in runs}, key=lambda slide: slide.id):
            reissue_results(change, slide)
    database.notify_service()
    return change.report


def _require_received_instance(change: Change, uid: str) -> Instance:
    if not (instance := find_instance_by_uid(change.session, uid)):
        raise NotFoundError(
            f"No instance has the SOP Instance UID '{uid}'. `show` and `status` list the UIDs."
        )
    if instance.state == InstanceState.WITHDRAWN:
        raise LymphDicomError(f"Instance {uid} is already withdrawn.")
    if instance.kind == InstanceType.RESULT:
        raise LymphDicomError(
            f"Instance {uid} is a result. Withdraw the image or ROI that it was computed from."
        )
    return instance


def list_slide_runs(change: Change, slide: Slide) -> list[Run]:
    """Return the runs of `slide` and of the slides that were merged into it."""
    runs = (run for other in list_merged_slides(change.session, [slide]) for run in other.runs)
    return sorted(runs, key=lambda run: run.id)


def list_companion_runs(change: Change, slide: Slide) -> Sequence[Run]:
    """Return the runs of other slides that used `slide` as their companion."""
    return change.session.scalars(select(Run).filter_by(companion_slide_id=slide.id)).all()


def withdraw_runs(change: Change, runs: Sequence[Run], sources: Sequence[Instance]) -> None:
    """Withdraw `runs`, their outputs and the received instances `sources`, and recall every copy."""
    runs = [run for run in dict.fromkeys(runs) if run.state != RunState.CANCELLED]
    instances = [*sources, *(output for run in runs for output in run.outputs)]
    _recall_copies(change, instances)
    change.report.instance_count += len(sources)
    for instance in instances:
        transitions.mark_instance_withdrawn(instance)
        outbox.cancel_fetch(change.session, instance.id)
    for run in runs:
        details: dict[str, object] = {"number": run.number, "reason": change.reason}
        details["folder"] = run.result and run.result.output_directory
        record_event(change.session, change.actor, AuditAction.WITHDRAWN, run=run, details=details)
        change.report.add_result(run)
        discard_result(change, run, f"Withdrawn by {change.actor}: {change.reason}")


def discard_result(change: Change, run: Run, message: str) -> None:
    """Cancel `run` and delete its result rows, so that no page, export or resend can show them."""
    transitions.mark_run_cancelled(run, message)
    for row in filter(None, [run.result, *run.regions]):
        change.session.delete(row)
    change.session.flush()
    change.session.expire(run, ["result", "regions"])


def reissue_results(change: Change, slide: Slide, species: str | None = None) -> None:
    """Queue a run like the current run of `slide` if that was withdrawn, and reevaluate the slide."""
    if slide.state in REMOVED_SLIDE_STATES:
        return
    change.report.slide_ids.append(slide.id)
    if slide.current_run and slide.current_run.state == RunState.CANCELLED:
        with suppress(SlideError):  # No complete level is left, which the scheduler reports.
            plan = plan_reprocessing(change.session, change.settings, slide, RunOverrides(species=species))
            run = queue_run(change.session, slide, plan.to_run(), Trigger.REPROCESS, change.actor)
            change.report.new_run_ids.append(run.id)
        if slide.current_run.state == RunState.CANCELLED:
            slide.current_run = None
    transitions.mark_slide_changed(slide)


def _recall_copies(change: Change, instances: Sequence[Instance]) -> None:
    """Queue a rejection note for each destination that acts on one, and list the copies in the others."""
    for name, copies in cancel_deliveries(change.session, instances).items():
        destination = change.settings.all_destinations.get(name)
        for slide, study_uid in dict.fromkeys((copy.slide, copy.study_uid) for copy in copies):
            group = [copy for copy in copies if (copy.slide, copy.study_uid) == (slide, study_uid)]
            has_note = bool(destination and destination.accepts_rejection_notes)
            if has_note:
                change.report.rejection_notes.append({"destination": name, "count": len(group)})
                _queue_rejection_note(change, name, group)
            else:
                change.report.manual_removals += describe_copies(name, group)
            # The list must outlast this command's output.
            details = {"destination": name, "study_uid": study_uid, "rejection_note": has_note}
            details["sop_instance_uids"] = [copy.sop_instance_uid for copy in group]
            record_event(change.session, change.actor, AuditAction.RECALLED, slide=slide, details=details)


def _queue_rejection_note(change: Change, destination_name: str, copies: Sequence[Instance]) -> None:
    if change.is_dry_run:
        return
    data_directory, token = DataDirectory(change.settings.data_dir), uuid4().hex
    note = build_rejection_note(_read_identity(data_directory, copies), copies)
    directory = ensure_private_directory(ensure_private_directory(data_directory.results / token[:2]) / token)
    note.save_as(path := directory / "rejection.dcm", enforce_file_format=True)
    fsync_paths(path, directory)
    instance = Instance(
        sop_instance_uid=note.SOPInstanceUID,
        sop_class_uid=note.SOPClassUID,
        transfer_syntax_uid=note.file_meta.TransferSyntaxUID,
        study_uid=note.StudyInstanceUID,
        series_uid=note.SeriesInstanceUID,
        path=data_directory.to_relative_path(path),
        size_bytes=path.stat().st_size,
        kind=InstanceType.RESULT,
        state=InstanceState.WITHDRAWN,  # It names the previous patient, so it is not served with the slide.
        slide_id=copies[0].slide_id,
    )
    outbox.queue_rejection_note(change.session, instance, destination_name)
    change.session.flush()
    change.report.delivery_ids += [delivery.id for delivery in list_deliveries(change.session, [instance])]


def _read_identity(data_directory: DataDirectory, copies: Sequence[Instance]) -> Dataset:
    """Return the patient and study as the destination received them, which it matches against the note."""
    for copy in reversed(copies):  # Results come last, and have the smallest headers.
        with suppress(OSError, InvalidDicomError):
            return dcmread(data_directory.root / copy.path, stop_before_pixels=True)
    identity = build_dataset(StudyInstanceUID=copies[0].study_uid)
    if case := copies[0].slide and copies[0].slide.case:
        identity.PatientID, identity.PatientName = case.patient_id, case.patient_name
        identity.AccessionNumber = case.accession
    return identity
