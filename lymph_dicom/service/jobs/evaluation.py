"""Loads a slide's trigger snapshot from the database, and stores the decision."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from sqlalchemy.exc import InterfaceError, OperationalError
from sqlalchemy.orm import Session

from db import audit, transitions
from db.audit import SERVICE_ACTOR, AuditAction
from db.database import Database
from db.models import Run, Slide
from db.queries.indexing import UNDECIDED_SLIDE_STATES
from db.queries.runs import find_verified_run
from db.states import IssueCode, RunState, SlideState, Trigger
from lymph_dicom.analyses.base import AnalysisConfig
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import LymphDicomError
from lymph_dicom.service.delivery.forwarding import forward_instances, is_route_resolved, request_slide
from lymph_dicom.service.ingest import companions
from lymph_dicom.service.ingest.inventory import SlideInventory, load_slide_inventory, read_roi_header
from lymph_dicom.service.jobs.lifecycle import queue_run
from lymph_dicom.service.jobs.messages import LoadedAnalysisInfo
from lymph_dicom.service.jobs.plan import RunPlan, plan_run
from lymph_dicom.service.jobs.trigger import (
    NoChange,
    RunSnapshot,
    Skip,
    StartRun,
    TriggerSnapshot,
    Wait,
    evaluate_trigger,
)
from lymph_dicom.service.routing import ResolvedRoute, resolve_route

AnalysisInfo = Mapping[AnalysisConfig, LoadedAnalysisInfo]

log = logging.getLogger(__name__)


def evaluate_slide(
    database: Database, settings: Settings, analysis_info: AnalysisInfo, slide_id: int, is_quiet: bool
) -> SlideState | None:
    """Evaluate a slide's trigger and return its new state. `is_quiet` means that its quiet period ended.

    Returns None if another process has meanwhile reprocessed or deleted the slide.
    """
    try:
        # This first pass caches the file headers, so that no writer waits for the disk.
        with database.open_read_session() as session:
            if slide := _find_undecided_slide(session, slide_id):
                _load_trigger_inputs(session, settings, analysis_info, slide)
        with database.begin_write_transaction() as session:
            if slide := _find_undecided_slide(session, slide_id):
                slide.quiet_period_elapsed |= is_quiet
                _apply_trigger(session, settings, analysis_info, slide)
            return slide.state if slide else None
    except (InterfaceError, OperationalError):
        raise
    except LymphDicomError as error:
        message = str(error)
    except Exception as error:
        log.exception("The trigger of slide %d cannot be evaluated", slide_id)
        message = f"The slide's files cannot be read ({type(error).__name__})."
    with database.begin_write_transaction() as session:
        if slide := _find_undecided_slide(session, slide_id):
            _record_state(session, slide, SlideState.REFUSED, IssueCode.SLIDE_REJECTED, message)
        return slide.state if slide else None


def _find_undecided_slide(session: Session, slide_id: int) -> Slide | None:
    slide = session.get(Slide, slide_id)
    return slide if slide and slide.state in UNDECIDED_SLIDE_STATES else None


def _load_trigger_inputs(
    session: Session, settings: Settings, analysis_info: AnalysisInfo, slide: Slide
) -> tuple[TriggerSnapshot, ResolvedRoute, RunPlan]:
    route = resolve_route(slide.source_instances, settings)
    info = analysis_info[route.analysis_config]
    inventory = load_slide_inventory(session, slide, settings.data_dir)
    companion = companions.resolve_companion(
        session, slide, route.analysis_config.analysis, settings.data_dir
    )
    plan = plan_run(settings, route, inventory, companion, slide.current_run)
    snapshot = TriggerSnapshot(
        inventory=inventory,
        fine_mpp=info.fine_mpp,
        current_run=_get_run_snapshot(slide.current_run) if slide.current_run else None,
        inputs_changed=_has_changed_inputs(slide, plan, info, settings.data_dir),
        quiet_period_elapsed=slide.quiet_period_elapsed,
        is_verified=bool(find_verified_run(slide)),
        is_user_requested=bool(_find_requesting_user(slide, inventory)),
        skipping_route=route.name if route.skip else None,
        wait_for_roi=route.wait_for_roi,
        companion=companion,
        is_companion_only=companions.is_companion_only(slide, settings),
    )
    return snapshot, route, plan


def _get_run_snapshot(run: Run) -> RunSnapshot:
    return RunSnapshot(
        image_ids=frozenset(run.image_ids),
        finest_mpp=run.finest_mpp,
        known_roi_ids=run.known_roi_ids,
        companion_slide_id=run.companion_slide_id,
        has_failed=run.state == RunState.FAILED,
        is_user_requested=run.requested_by != SERVICE_ACTOR,
    )


def _has_changed_inputs(slide: Slide, plan: RunPlan, info: LoadedAnalysisInfo, data_root: Path) -> bool:
    """Compare `plan` with the slide's last triggered run.

    Both sides are derived now, from rows and files. A stored digest would differ after any upgrade that
    changes how it is computed, or that changes a built-in model or profile, and so would start runs.
    """
    run = next((run for run in reversed(slide.runs) if run.trigger in (Trigger.ROI, Trigger.NO_ROI)), None)
    if not run:
        return True
    if result := run.result:
        is_model_replaced = run.model_path and result.model_sha256 != info.model_sha256
        is_profile_replaced = Path(run.profile).is_absolute() and result.profile != info.profile
        if is_model_replaced or is_profile_replaced:
            return True

    def get_key(plan: RunPlan) -> tuple[object, ...]:
        options, roi_digests = plan.options, _read_roi_digests(plan.roi_paths, data_root)
        config_key = plan.analysis_config, options.tumour_model, options.roi_labels
        return *config_key, plan.companion_slide_id, roi_digests

    return get_key(plan) != get_key(RunPlan.from_run(run))


def _read_roi_digests(roi_paths: Sequence[str], data_root: Path) -> set[str | None]:
    """Return digests that are equal for equal regions, however often saved; None for a deleted file."""
    paths = (data_root / path for path in roi_paths)
    return {read_roi_header(path).document.digest if path.exists() else None for path in paths}


def _find_requesting_user(slide: Slide, inventory: SlideInventory) -> str | None:
    """Return the author of a review page ROI that no run has used and no verification has followed."""
    used_paths = {path for run in slide.runs for path in run.roi_paths}
    new_rois = [roi for roi in inventory.rois if roi.is_from_review_page and roi.path not in used_paths]
    verified_run = find_verified_run(slide)
    if not new_rois or (verified_run and verified_run.created_at > new_rois[-1].received_at):
        return None
    return new_rois[-1].calling_ae


def _apply_trigger(session: Session, settings: Settings, analysis_info: AnalysisInfo, slide: Slide) -> None:
    snapshot, route, plan = _load_trigger_inputs(session, settings, analysis_info, slide)
    rois = snapshot.inventory.rois
    match evaluate_trigger(snapshot):
        case StartRun():
            actor = _find_requesting_user(slide, snapshot.inventory) or SERVICE_ACTOR
            run = queue_run(session, slide, plan.to_run(), Trigger.ROI if rois else Trigger.NO_ROI, actor)
            log.info("Run %d of slide %d is queued", run.number, slide.id)
            _record_state(session, slide, SlideState.READY, None, "")
        case Wait(code, message):
            state = SlideState.WAITING if slide.quiet_period_elapsed else SlideState.SETTLING
            _record_state(session, slide, state, code, message)
        case Skip(code, message):
            _record_state(session, slide, SlideState.SKIPPED, code, message)
        case NoChange(optional_code, message):
            _record_state(session, slide, SlideState.READY, optional_code, message)
    if snapshot.is_companion_only:
        companions.mark_case_slides_changed(slide, settings.data_dir)
    elif slide.purged_at and rois and slide.state != SlideState.READY:
        request_slide(session, settings, rois[-1])
    if is_route_resolved(slide, settings):
        forward_instances(session, settings, slide.source_instances, route)


def _record_state(
    session: Session, slide: Slide, state: SlideState, code: IssueCode | None, message: str
) -> None:
    issue_code = None if state == SlideState.SETTLING else code  # until then, the slide is in progress
    if issue_code:
        log.info("Slide %d gets no run now (%s)", slide.id, code)
        details = {"state": state, "reason": message}
        audit.record_event(session, SERVICE_ACTOR, AuditAction.HELD, slide=slide, details=details)
    transitions.set_state(slide, state, message, issue_code)
