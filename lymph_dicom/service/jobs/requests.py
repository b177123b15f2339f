"""Builds the worker's request from the row of a leased run."""

from collections.abc import Sequence
from pathlib import Path

from pydicom.uid import Comprehensive3DSRStorage
from sqlalchemy.orm import Session

from db.models import Run, Slide
from db.queries.indexing import list_instances_by_id
from db.states import DeliveryState, InstanceType
from db.storage import DataDirectory
from lymph_dicom.outputs.types import OutputType
from lymph_dicom.result import Predecessor, RunInfo, Verification
from lymph_dicom.service.jobs.lifecycle import get_attempt_directory
from lymph_dicom.service.jobs.messages import RunRequest
from lymph_dicom.service.jobs.plan import RunPlan


def build_run_request(session: Session, run: Run, data_directory: DataDirectory) -> RunRequest:
    plan, data_root = RunPlan.from_run(run), data_directory.root
    reviewed_result = run.reviewed_run and run.reviewed_run.result
    return RunRequest(
        slide_name=_get_slide_name(run.slide),
        display_names=_get_display_names(run),
        image_paths=list_instance_paths(session, plan.image_ids, data_root),
        roi_paths=[data_root / path for path in plan.roi_paths],
        companion_paths=list_instance_paths(session, plan.companion_image_ids, data_root),
        analysis_config=plan.analysis_config,
        options=plan.options,
        run_info=RunInfo(run.number, run.key, run.created_at, _find_predecessor(run), _get_verification(run)),
        outputs=plan.requested_outputs,
        output_directory=get_attempt_directory(data_directory, run),
        reviewed_directory=data_root / reviewed_result.output_directory if reviewed_result else None,
    )


def list_instance_paths(session: Session, instance_ids: Sequence[int], data_root: Path) -> list[Path]:
    return [data_root / instance.path for instance in list_instances_by_id(session, instance_ids)]


def _get_slide_name(slide: Slide) -> str:
    return slide.container_id or f"Slide {slide.id}"


def _get_display_names(run: Run) -> dict[str, str]:
    return {
        Path(instance.path).name: (
            _get_slide_name(slide)
            if instance.kind == InstanceType.IMAGE
            else f"ROI {instance.sop_instance_uid}"
        )
        for slide in filter(None, (run.slide, run.companion_slide))
        for instance in slide.source_instances
    }


def _find_predecessor(run: Run) -> Predecessor | None:
    """Return the latest earlier result, preferring one that a destination can have received."""
    finished_runs = [other for other in run.slide.runs if other.number < run.number and other.outputs]
    if not finished_runs:
        return None
    previous_run = (list(filter(_is_published, finished_runs)) or finished_runs)[-1]
    reports = [output for output in previous_run.outputs if output.sop_class_uid == Comprehensive3DSRStorage]
    if not reports and OutputType.SR in run.requested_outputs:
        return None  # the predecessor of an SR must be an SR
    instance = (reports or previous_run.outputs)[0]
    return Predecessor(previous_run.number, instance.series_uid, instance.sop_instance_uid)


def _is_published(run: Run) -> bool:
    """Return false if each delivery was cancelled or is failing, since the new run will cancel those."""
    return any(
        delivery.state in (DeliveryState.SENT, DeliveryState.DELIVERED)
        or (delivery.state == DeliveryState.PENDING and not delivery.attempt_count)
        for delivery in run.deliveries
    )


def _get_verification(run: Run) -> Verification | None:
    if not (run.verified_by and run.verified_verdict):
        return None
    mitosis_indices = run.verified_mitosis_indices
    return Verification(
        observer=run.verified_by,
        organization=run.verified_organization or "",
        verdict=run.verified_verdict,
        verified_at=run.created_at,
        comment=run.verified_comment or "",
        confirmed_mitosis_indices=None if mitosis_indices is None else tuple(mitosis_indices),
    )
