"""Reprocesses the slides that match a filter, and compares their verdicts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

from sqlalchemy import Row, select
from sqlalchemy.orm import Session

from db.database import Database
from db.models import Case, Result, Run, Slide
from db.queries.filters import split_into_batches
from db.queries.runs import find_verified_run
from db.queries.search import SlideFilter
from db.states import SlideState
from lymph_dicom.analyses.base import AnalysisConfig, ProgressCallback
from lymph_dicom.analyses.registry import load_analysis
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import LymphDicomError, RegionError, SlideError
from lymph_dicom.roi.reader import read_regions
from lymph_dicom.service.admin.slide_lookup import require_slide_ids
from lymph_dicom.service.jobs.plan import RunPlan, get_run_config
from lymph_dicom.service.jobs.reprocessing import (
    RunOverrides,
    apply_config_overrides,
    plan_reprocessing,
    reprocess_slide,
)
from lymph_dicom.service.jobs.requests import list_instance_paths
from lymph_dicom.slides.factory import open_slide
from lymph_dicom.slides.validation import validate_resolution

PLANNED, SKIPPED = "planned", "passed over"


@dataclass
class ReprocessingRow:
    slide_id: int
    accession: str
    previous_verdict: str | None
    state: str = PLANNED  # or SKIPPED; once queued, the state of the new run
    analysis_config: AnalysisConfig | None = None
    run_id: int | None = None
    run_number: int | None = None
    new_verdict: str | None = None
    message: str = ""

    def to_dict(self) -> dict[str, Any]:
        """Return the record that `reprocess --json` prints."""
        config = self.analysis_config
        return {
            "slide": self.slide_id,
            "accession": self.accession,
            "before": self.previous_verdict,
            "state": self.state,
            "analysis": config and config.analysis,
            "model": config and config.model,
            "profile": config and config.profile,
            "run_id": self.run_id,
            "run": self.run_number,
            "after": self.new_verdict,
            "changed": self.new_verdict and self.new_verdict != self.previous_verdict,
            "message": self.message,
        }


def plan_bulk_reprocessing(
    database: Database,
    settings: Settings,
    slide_filter: SlideFilter,
    overrides: RunOverrides,
    progress: ProgressCallback,
) -> list[ReprocessingRow]:
    """Plan and validate a run for each slide that matches `slide_filter`. Nothing is changed."""
    with database.open_read_session() as session:
        slide_ids = require_slide_ids(session, slide_filter)
        if len(slide_ids) > 1 and (overrides.roi_files or overrides.mpp or overrides.parameters):
            raise LymphDicomError(
                f"{len(slide_ids):,} slides match, but --roi, --mpp, --lymphoid, --centroblasts and --marker "
                "describe one. Name it with --slide."
            )
        rows = []

        @cache  # `load_analysis` checks the model's files at every call
        def resolve_config(config: AnalysisConfig) -> AnalysisConfig:
            load_analysis(config := apply_config_overrides(config, overrides, settings))
            return config

        for slide in _iter_summaries(session, slide_ids):
            verdict = next((run.verdict for run in reversed(slide.runs) if run.verdict), None)
            row = ReprocessingRow(slide.id, slide.accession, verdict)
            try:
                _validate_selection(slide, slide_filter, is_only_match=len(slide_ids) == 1)
                row.analysis_config = resolve_config(_plan_config(session, settings, slide, overrides))
            except (SlideError, RegionError) as error:  # any other error would be the same for every slide
                row.state, row.message = SKIPPED, str(error)
            rows.append(row)
            progress(len(rows), len(slide_ids))
    if len(rows) == 1 and rows[0].state == SKIPPED:
        raise LymphDicomError(f"Slide {slide_ids[0]} was not reprocessed. {rows[0].message}")
    return rows


class _SlideSummary(NamedTuple):
    """The columns that planning needs. ORM objects are much slower to load."""

    id: int
    accession: str
    state: SlideState
    message: str
    purged_at: datetime | None
    current_run: Any  # one of `runs`, or None
    runs: Sequence[Row]


def _iter_summaries(session: Session, slide_ids: Sequence[int]) -> Iterator[_SlideSummary]:
    """Yield the summaries of `slide_ids`, which must be in ascending order."""
    slides = select(
        Slide.id, Case.accession, Slide.state, Slide.message, Slide.purged_at, Slide.current_run_id
    )
    runs = select(Run.slide_id, Run.id, Run.state, Run.verified_by, Run.analysis, Run.model_path, Run.profile)
    runs = runs.add_columns(Result.verdict).outerjoin(Run.result).order_by(Run.slide_id, Run.number)
    connection = session.connection()
    for batch in split_into_batches(slide_ids):
        runs_by_slide = defaultdict(list)
        for run in connection.execute(runs.where(Run.slide_id.in_(batch))).all():
            runs_by_slide[run.slide_id].append(run)
        query = slides.join(Slide.case).where(Slide.id.in_(batch)).order_by(Slide.id)
        for slide_id, accession, state, message, purged_at, run_id in connection.execute(query).all():
            slide_runs = runs_by_slide[slide_id]
            current_run = next((run for run in slide_runs if run.id == run_id), None)
            yield _SlideSummary(slide_id, accession, state, message, purged_at, current_run, slide_runs)


def _plan_config(
    session: Session, settings: Settings, slide: _SlideSummary, overrides: RunOverrides
) -> AnalysisConfig:
    """Return the analysis of the slide's plan. Its files are read only if the plan could be rejected."""
    if slide.purged_at:
        raise SlideError(
            f"Slide {slide.id} cannot be analyzed: its pixels were purged. Send the whole slide."
        )
    has_input_overrides = overrides.roi_files or overrides.roi_labels or overrides.mpp is not None
    if (
        slide.current_run
        and slide.state == SlideState.READY
        and not (has_input_overrides or overrides.parameters)
    ):
        return get_run_config(slide.current_run)
    plan = plan_reprocessing(session, settings, session.get_one(Slide, slide.id), overrides)
    if has_input_overrides:
        _validate_inputs(session, plan, overrides, settings.data_dir)
    return plan.analysis_config


def _validate_selection(slide: _SlideSummary, slide_filter: SlideFilter, is_only_match: bool) -> None:
    """Reject a verified slide, or one that has had no run, unless the filter selects it explicitly."""
    if (run := find_verified_run(cast(Slide, slide))) and not _is_single_slide_filter(slide_filter):
        raise SlideError(f"{run.verified_by} verified it. To replace that, give --slide {slide.id} alone.")
    if not (slide.current_run or is_only_match or slide_filter.slide_ids or slide_filter.status):
        raise SlideError(f"It has had no run. To give it one, name it with --slide. {slide.message}".strip())


def _is_single_slide_filter(slide_filter: SlideFilter) -> bool:
    return len(slide_filter.slide_ids) == 1


def _validate_inputs(session: Session, plan: RunPlan, overrides: RunOverrides, data_root: Path) -> None:
    """Try the scale and ROIs of `plan`, because the new run becomes the current run even if it fails."""
    image_paths = list_instance_paths(session, plan.image_ids, data_root)
    with open_slide(image_paths, plan.options.mpp, include_sibling_files=False) as slide:
        validate_resolution(slide, load_analysis(plan.analysis_config).max_mpp)
        if plan.roi_paths or overrides.roi_labels:
            read_regions([data_root / path for path in plan.roi_paths], slide, plan.options.roi_labels)


def queue_bulk_reprocessing(
    database: Database,
    settings: Settings,
    slide_filter: SlideFilter,
    overrides: RunOverrides,
    rows: Sequence[ReprocessingRow],
    actor: str,
    progress: ProgressCallback,
) -> None:
    """Queue each planned row in its own transaction, so that the service can receive meanwhile."""
    planned_rows = [row for row in rows if row.state == PLANNED]
    displace_verified = _is_single_slide_filter(slide_filter)
    for queued_count, row in enumerate(planned_rows, start=1):
        try:
            run = reprocess_slide(
                database, settings, row.slide_id, actor, overrides, displace_verified=displace_verified
            )
            row.state, row.run_id, row.run_number = run.state, run.id, run.number
        except LymphDicomError as error:  # the slide was verified or purged after it was planned
            row.state, row.message = SKIPPED, str(error)
        progress(queued_count, len(planned_rows))


def compare_verdicts(database: Database, rows: Sequence[ReprocessingRow]) -> None:
    """Update `rows` with the state and verdict of their new runs."""
    with database.open_read_session() as session:
        for row in rows:
            if row.run_id:
                run = session.get_one(Run, row.run_id)
                row.state, row.message = run.state, run.message
                row.new_verdict = run.result.verdict if run.result else None
