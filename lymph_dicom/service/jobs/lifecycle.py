"""Creates, finishes, retries and cancels runs, each within the caller's write transaction.

A run is never overwritten, and the current run of a slide is the last one created.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from uuid import uuid4

from pydicom.uid import Comprehensive3DSRStorage, EncapsulatedPDFStorage
from sqlalchemy.orm import Session

from db import audit, transitions
from db.audit import SERVICE_ACTOR, AuditAction
from db.models import Instance, Region, Result, Run, Slide
from db.queries import outbox
from db.queries.runs import MAX_RETRY_DELAY_S, cancel_unfinished_runs, postpone_run
from db.states import InstanceState, InstanceType, IssueCode, Trigger
from db.storage import DataDirectory
from lymph_dicom import __version__
from lymph_dicom.service.jobs.messages import RunResponse

REPORT_SOP_CLASSES = (Comprehensive3DSRStorage, EncapsulatedPDFStorage)
# A worker that is killed from outside says little about its run, but the kernel also kills for memory.
INTERRUPTIONS_PER_FAILURE = 10
AUDIT_ACTIONS = {
    Trigger.ROI: AuditAction.QUEUED,
    Trigger.NO_ROI: AuditAction.QUEUED,
    Trigger.REPROCESS: AuditAction.REPROCESSED,
    Trigger.VERIFICATION: AuditAction.VERIFIED,
}

log = logging.getLogger(__name__)


def queue_run(session: Session, slide: Slide, run: Run, trigger: Trigger, actor: str) -> Run:
    """Add the new `run` to `slide` as its current run, and cancel the earlier runs that are unfinished."""
    cancel_unfinished_runs(session, slide)
    run.key, run.number, run.trigger, run.requested_by = uuid4().hex, len(slide.runs) + 1, trigger, actor
    slide.runs.append(run)
    slide.current_run = run
    details = {
        "number": run.number,
        "trigger": trigger,
        "analysis": run.analysis,
        "model_path": run.model_path,
        "profile": run.profile,
        "verified_verdict": run.verified_verdict,
    }
    audit.record_event(session, actor, AUDIT_ACTIONS[trigger], run=run, details=details)
    return run


def get_attempt_directory(data_directory: DataDirectory, run: Run) -> Path:
    """Name it after the lease token, so that an attempt whose lease expired cannot alter another's files."""
    assert run.lease_token
    return data_directory.results / run.lease_token[:2] / run.lease_token


def finish_run(session: Session, run: Run, response: RunResponse, data_directory: DataDirectory) -> None:
    """Store the result in `response` and queue its deliveries, which commit together or not at all."""
    transitions.mark_run_done(run)
    _cancel_superseded_deliveries(session, run)
    if not run.reviewed_run_id:
        _record_rejected_rois(run.slide, response.rejected_rois, data_directory)
    metadata = response.metadata
    run.result = Result(
        verdict=run.verified_verdict or response.summary["verdict"],
        headline=response.headline,
        provisional=response.summary["provisional"] and not run.verified_by,
        classes=list(metadata.classes),
        model_name=metadata.model_name,
        model_sha256=metadata.model_sha256,
        profile=metadata.profile,
        software_version=metadata.software_version,
        output_directory=data_directory.to_relative_path(get_attempt_directory(data_directory, run)),
        summary=response.summary,
    )
    run.regions = [
        Region(
            number=number,
            label=region.label,
            origin=region.origin,
            verdict=verdict,
            area_um2=region.shape_um.area,
            outline_um=region.shape_um.wkt,
        )
        for number, (region, verdict) in enumerate(response.regions, start=1)
    ]
    for file in response.output_files:
        instance = Instance(
            sop_class_uid=file.sop_class_uid,
            sop_instance_uid=file.sop_instance_uid,
            transfer_syntax_uid=file.transfer_syntax_uid,
            study_uid=run.slide.case.study_uid,
            series_uid=file.series_uid,
            path=data_directory.to_relative_path(file.path),
            size_bytes=file.size_bytes,
            state=InstanceState.CATALOGUED,
            kind=InstanceType.RESULT,
            slide_id=run.slide_id,
        )
        run.outputs.append(instance)
        session.flush()
        for destination, output_types in run.destinations.items():
            if file.output_type in output_types:
                outbox.queue_result(session, run, destination, instance)
    details = {
        "number": run.number,
        "analysis": run.analysis,
        "model_sha256": metadata.model_sha256,
        "profile": metadata.profile,
        "version": __version__,
    }
    audit.record_event(session, SERVICE_ACTOR, AuditAction.ANALYZED, run=run, details=details)
    log.info("Run %d of slide %d is done", run.number, run.slide_id)


def _cancel_superseded_deliveries(session: Session, run: Run) -> None:
    """Cancel the unsent results that `run` replaces. Until it has succeeded, they are the best there is."""
    # A verification reissues only the reports, so the reviewed run's outlines must still be delivered.
    sop_classes = REPORT_SOP_CLASSES if run.reviewed_run_id else None
    for earlier_run in run.slide.runs:
        if earlier_run.number < run.number:
            outbox.cancel_unsent_deliveries(session, earlier_run.id, sop_classes)


def _record_rejected_rois(slide: Slide, messages: Mapping[Path, str], data_directory: DataDirectory) -> None:
    """Give each ROI in `messages` an issue, and clear that of the slide's other ROIs."""
    for roi in slide.instances:
        if (roi.kind, roi.state) == (InstanceType.ROI, InstanceState.CATALOGUED):
            message = messages.get(data_directory.root / roi.path, "")
            transitions.set_state(roi, roi.state, message, IssueCode.ROI_REJECTED if message else None)


def fail_run(session: Session, run: Run, code: IssueCode, message: str) -> None:
    """Mark `run` as failed. `message` can quote a file, so only `code` is logged."""
    transitions.mark_run_failed(run, message, code)
    if code == IssueCode.SLIDE_CORRUPT:  # an intact copy of the damaged image may already be stored
        transitions.mark_slide_changed(run.slide)
    details = {"number": run.number, "reason": message}
    audit.record_event(session, SERVICE_ACTOR, AuditAction.FAILED, run=run, details=details)
    log.warning("Run %d of slide %d failed (%s)", run.number, run.slide_id, code)


def retry_run(session: Session, run: Run, cause: str, max_failures: int, is_failure: bool) -> None:
    """Requeue `run`, or fail it at `max_failures`. `is_failure` is false for an outside interruption."""
    run.failure_count += is_failure
    if run.failure_count >= max_failures or run.attempt_count >= max_failures * INTERRUPTIONS_PER_FAILURE:
        message = f"The run failed after {run.attempt_count} attempts: {cause}."
        fail_run(session, run, IssueCode.WORKER_FAILED, message)
        return
    _requeue_run(run, cause, delay_s=min(run.failure_count, MAX_RETRY_DELAY_S))
    details = {"number": run.number, "reason": cause}
    audit.record_event(session, SERVICE_ACTOR, AuditAction.INTERRUPTED, run=run, details=details)


def defer_run(session: Session, run: Run, cause: str) -> None:
    """Requeue `run` after a storage error, without counting the attempt."""
    run.attempt_count -= 1
    _requeue_run(
        run, f"its results cannot be written ({cause})", MAX_RETRY_DELAY_S, IssueCode.STORAGE_UNAVAILABLE
    )


def _requeue_run(run: Run, cause: str, delay_s: float, issue_code: IssueCode | None = None) -> None:
    transitions.mark_run_queued(run, f"The run will be retried: {cause}.", issue_code)
    postpone_run(run, delay_s)
    log.warning("Run %d of slide %d will be retried: %s", run.number, run.slide_id, cause)
