"""Plans and queues the reprocessing of one slide. Any process may call it; a running service is notified."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from sqlalchemy.orm import Session

from db.database import Database
from db.models import Run, Slide
from db.queries.runs import find_verified_run
from db.states import REMOVED_SLIDE_STATES, Trigger
from db.storage import DataDirectory, ensure_private_directory, fsync_paths
from db.transitions import mark_slide_reprocessed
from lymph_dicom.analyses.base import AnalysisConfig
from lymph_dicom.analyses.registry import get_analysis_spec
from lymph_dicom.config.loader import resolve_profile
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import LymphDicomError, NotFoundError, RegionError, SlideError
from lymph_dicom.service.ingest.companions import resolve_companion
from lymph_dicom.service.ingest.inventory import load_slide_inventory
from lymph_dicom.service.jobs.lifecycle import queue_run
from lymph_dicom.service.jobs.plan import RunPlan, plan_run
from lymph_dicom.service.routing import get_analysis_config, resolve_route


class VerifiedVerdictError(LymphDicomError):
    """The request would supersede a verdict that a pathologist verified."""


@dataclass(frozen=True)
class RunOverrides:
    """A field that is None keeps its value from the slide's current run."""

    analysis: str | None = None  # also selects that analysis's configured model and profile
    model: Path | None = None
    profile: str | None = None
    roi_files: Sequence[Path] | None = None  # replace the received ROIs; empty to return to those
    roi_labels: Sequence[str] | None = None
    species: str | None = None
    mpp: float | None = None
    classify_without_roi: bool | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)  # of the analysis


def reprocess_slide(
    database: Database,
    settings: Settings,
    slide_id: int,
    actor: str,
    overrides: RunOverrides = RunOverrides(),
    *,
    displace_verified: bool = False,
) -> Run:
    """Queue the run that `plan_reprocessing` plans, which supersedes the slide's current run."""
    copied_paths = [_copy_roi_file(database.data_directory, path) for path in overrides.roi_files or ()]
    with database.begin_write_transaction() as session:
        slide = get_slide(session, slide_id)
        if (verified_run := find_verified_run(slide)) and not displace_verified:
            raise VerifiedVerdictError(
                f"Slide {slide.id} was verified in run {verified_run.number}. Reprocess that slide by itself."
            )
        plan = plan_reprocessing(session, settings, slide, overrides)
        plan = replace(plan, roi_paths=copied_paths or plan.roi_paths)
        run = queue_run(session, slide, plan.to_run(), Trigger.REPROCESS, actor)
        mark_slide_reprocessed(slide)
    database.notify_service()
    return run


def plan_reprocessing(session: Session, settings: Settings, slide: Slide, overrides: RunOverrides) -> RunPlan:
    """Plan a run of `slide` like its current run, with `overrides`. Nothing is changed."""
    inventory = load_slide_inventory(session, slide, settings.data_dir)
    if not inventory.levels:
        raise SlideError(
            f"Slide {slide.id} cannot be analyzed: {inventory.missing_reason}. Send the whole slide."
        )
    route = resolve_route(slide.source_instances, settings)
    current_run = slide.current_run
    previous = current_run and RunPlan.from_run(current_run)
    config = apply_config_overrides((previous or route).analysis_config, overrides, settings)
    companion = resolve_companion(session, slide, config.analysis, settings.data_dir)
    plan = plan_run(settings, replace(route, analysis_config=config), inventory, companion, current_run)

    changes: dict[str, Any] = {}
    if current_run and previous:
        changes = previous.options.model_dump(exclude={"species", "mpp", *previous.options.parameters})
        # A command that was given only the data directory does not know the service's destinations.
        if not settings.all_destinations:
            analyzed_run = current_run.reviewed_run or current_run
            plan = replace(
                plan, destinations=analyzed_run.destinations, requested_outputs=analyzed_run.requested_outputs
            )
        if overrides.roi_files is None and plan.known_roi_ids == previous.known_roi_ids:
            plan = replace(plan, roi_paths=previous.roi_paths)
    if overrides.roi_files:
        plan = replace(plan, roi_paths=[str(path.absolute()) for path in overrides.roi_files])
    override_values = {
        "roi_labels": overrides.roi_labels and tuple(overrides.roi_labels),
        "species": overrides.species,
        "mpp": overrides.mpp,
        "classify_without_roi": overrides.classify_without_roi,
        **overrides.parameters,
    }
    changes |= {name: value for name, value in override_values.items() if value is not None}
    options = plan.options.model_validate(plan.options.model_dump() | changes)
    get_analysis_spec(config.analysis).parse_parameters(options.parameters)
    return replace(plan, options=options)


def get_slide(session: Session, slide_id: int) -> Slide:
    """Return the slide with `slide_id`. Raises NotFoundError if it is absent, merged or deleted."""
    slide = session.get(Slide, slide_id)
    if not slide:
        raise NotFoundError(f"There is no slide {slide_id}. `lymph-dicom cases` lists the slides.")
    if slide.state in REMOVED_SLIDE_STATES:
        raise NotFoundError(f"Slide {slide_id} no longer exists. {slide.message}")
    return slide


def apply_config_overrides(
    config: AnalysisConfig, overrides: RunOverrides, settings: Settings
) -> AnalysisConfig:
    config = get_analysis_config(overrides.analysis, settings) if overrides.analysis else config
    return replace(
        config,
        model=overrides.model.absolute() if overrides.model else config.model,
        profile=resolve_profile(overrides.profile) if overrides.profile else config.profile,
    )


def _copy_roi_file(data_directory: DataDirectory, source_path: Path) -> str:
    """Copy an ROI file to where workers on other hosts can read it, and where it outlasts the original."""
    if not source_path.is_file():
        raise RegionError(f"There is no ROI file {source_path}. Check its name.")
    copy_path = ensure_private_directory(data_directory.rois / uuid4().hex) / source_path.name
    shutil.copyfile(source_path, copy_path)
    if os.geteuid() == 0:  # under sudo, the service's user must still be able to read the copy
        owner = data_directory.rois.stat()
        for path in (copy_path.parent, copy_path):
            os.chown(path, owner.st_uid, owner.st_gid)
    fsync_paths(copy_path, copy_path.parent)
    return data_directory.to_relative_path(copy_path)
