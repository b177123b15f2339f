"""The read-only JSON API for laboratory information systems. /api/openapi.json describes it."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field

from db.models import Run, Slide
from db.queries import worklist
from db.queries.worklist import WorklistFilter, WorklistStatus
from db.states import DeliveryState, RunState
from lymph_dicom.web.dependencies import MAX_ROW_ID, CurrentContext, CurrentUser, RowId, get_slide
from lymph_dicom.web.notices import list_slide_notices

MAX_PAGE_SIZE = 500


class ErrorResponse(BaseModel):
    detail: str


# The middleware authenticates. This dependency only declares the scheme in the OpenAPI document.
router = APIRouter(
    prefix="/api",
    dependencies=[Depends(HTTPBearer(auto_error=False))],
    responses={"4XX": {"model": ErrorResponse, "description": "Invalid, unauthenticated or not found."}},
)


class RunRecord(BaseModel):
    number: int = Field(description="From 1, within the slide.")
    state: RunState
    analysis: str
    created_at: datetime
    requested_by: str
    verdict: str | None = Field(description="The pathologist's verdict if verified; null without a result.")
    headline: str | None = Field(description="The verdict with its qualifiers.")
    provisional: bool | None
    verified_by: str | None = Field(description="Null unless a pathologist verified the verdict.")
    comment: str | None = Field(description="The pathologist's comment.")


class IssueRecord(BaseModel):
    code: str
    cause: str
    next_step: str


class SlideRecord(BaseModel):
    id: int
    label: str
    patient_id: str
    patient_name: str = Field(description="In DICOM format: Family^Given.")
    species: str
    accession: str
    study_uid: str
    received_at: datetime
    state: WorklistStatus
    current_run: RunRecord | None = Field(description="The run that was created last.")


class SlidePage(BaseModel):
    slides: list[SlideRecord]
    next_before: int | None = Field(description="Pass as `before` for the next page; null on the last.")


class SlideDetails(SlideRecord):
    runs: list[RunRecord]
    issues: list[IssueRecord] = Field(description="Why the slide has no result, or it is undelivered.")


class DeliveryRecord(BaseModel):
    destination: str
    state: DeliveryState


class RunDetails(RunRecord):
    superseded: bool = Field(description="Whether a later run has a result.")
    deliveries: list[DeliveryRecord]
    report_url: str | None = Field(description="The path of the PDF report.")
    result: dict[str, Any] | None = Field(description="The output of `lymph-dicom analyze --json`.")


@router.get("/slides", operation_id="list_slides")
def list_slides(
    context: CurrentContext,
    user: CurrentUser,
    accession: Annotated[str, Query(description="An exact accession number.")] = "",
    patient_id: Annotated[str, Query(description="An exact patient ID.")] = "",
    search: Annotated[str, Query(max_length=200, description="Words, as in the worklist.")] = "",
    state: WorklistStatus | None = None,
    verdict: str = "",
    before: Annotated[int | None, Query(ge=1, le=MAX_ROW_ID, description="Only lower slide IDs.")] = None,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = 100,
) -> SlidePage:
    """List the slides that meet all conditions, newest first."""
    worklist_filter = WorklistFilter(search, state, verdict, accession, patient_id)
    with context.database.open_read_session() as session:
        rows = worklist.list_newest_slides(session, worklist_filter, before, limit + 1)
        slides = [_build_slide_record(slide, status) for slide, status in rows[:limit]]
    conditions = {"accession": accession, "patient_id": patient_id, "search": search}
    context.access_log.record_search(user.name, "API", conditions, [slide.id for slide in slides])
    return SlidePage(slides=slides, next_before=slides[-1].id if len(rows) > limit else None)


@router.get("/slides/{slide_id}", operation_id="get_slide")
def get_slide_details(context: CurrentContext, user: CurrentUser, slide_id: RowId) -> SlideDetails:
    """Return a slide with all its runs."""
    with context.database.open_read_session() as session:
        slide = get_slide(session, slide_id)
        context.access_log.record_view(user.name, slide_id, "API")
        return SlideDetails(
            **dict(_build_slide_record(slide, worklist.get_worklist_status(session, slide))),
            runs=[_build_run_record(run) for run in slide.runs],
            issues=[
                IssueRecord(code=notice.code, cause=notice.cause, next_step=notice.next_step)
                for notice in list_slide_notices(session, [slide])[slide_id]
            ],
        )


@router.get("/slides/{slide_id}/runs/{run_number}", operation_id="get_run")
def get_run_details(
    context: CurrentContext, user: CurrentUser, slide_id: RowId, run_number: int
) -> RunDetails:
    """Return a run with its result."""
    with context.database.open_read_session() as session:
        runs = get_slide(session, slide_id).runs
        if not (run := next((run for run in runs if run.number == run_number), None)):
            raise HTTPException(404, f"Slide {slide_id} has no run {run_number}.")
        context.access_log.record_view(user.name, slide_id, "API")
        return RunDetails(
            **dict(_build_run_record(run)),
            superseded=any(other.result and other.number > run_number for other in runs),
            deliveries=[
                DeliveryRecord(destination=row.destination, state=row.state) for row in run.deliveries
            ],
            report_url=f"/slides/{slide_id}/runs/{run.id}/files/report.pdf" if run.result else None,
            result=run.result.summary if run.result else None,
        )


def _build_slide_record(slide: Slide, status: str) -> SlideRecord:
    return SlideRecord(
        id=slide.id,
        label=slide.container_id,
        patient_id=slide.case.patient_id,
        patient_name=slide.case.patient_name,
        species=slide.case.species,
        accession=slide.case.accession,
        study_uid=slide.case.study_uid,
        received_at=slide.created_at,
        state=WorklistStatus(status),
        current_run=_build_run_record(slide.current_run) if slide.current_run else None,
    )


def _build_run_record(run: Run) -> RunRecord:
    return RunRecord(
        number=run.number,
        state=run.state,
        analysis=run.analysis,
        created_at=run.created_at,
        requested_by=run.requested_by,
        verdict=run.result.verdict if run.result else None,
        headline=run.result.headline if run.result else None,
        provisional=run.result.provisional if run.result else None,
        verified_by=run.verified_by,
        comment=run.verified_comment,
    )
