"""The worklist, the slide page, the queue and the files of a result."""

from pathlib import Path
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Form, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field, field_validator
from sqlalchemy.orm import Session

from db.models import Run, Slide
from db.queries import worklist
from db.queries.worklist import WorklistFilter, WorklistStatus
from db.states import InstanceType, IssueCode, RunState
from lymph_dicom.errors import SlideError
from lymph_dicom.web.dependencies import (
    MAX_ROW_ID,
    AppContext,
    CurrentContext,
    CurrentUser,
    ImageSelection,
    RowId,
    get_finished_run,
    get_slide,
    list_displayed_images,
)
from lymph_dicom.web.notices import build_display_notice, list_slide_notices, list_unassigned_notices
from lymph_dicom.web.responses import render_page
from lymph_dicom.web.view_models import build_result_view, build_slide_rows, list_case_rows
from lymph_dicom.web.viewer_installer import VIEWER, VIEWER_SCRIPT, is_viewer_installed

PAGE_SIZE = 50
RESULT_FILES = {
    "picture.png": ["picture.png"],
    "report.pdf": ["report.pdf"],
    "table.csv": ["nuclei.csv", "tissue.csv"],
}

router = APIRouter()


class WorklistQuery(BaseModel):
    search: str = Field("", max_length=200)
    state: WorklistStatus | None = None
    verdict: str = ""
    before: int | None = Field(None, ge=1, le=MAX_ROW_ID)

    @field_validator("state", "before", mode="before")
    @classmethod
    def convert_empty_to_none(cls, value: object) -> object:
        return value or None

    def to_filter(self) -> WorklistFilter:
        return WorklistFilter(self.search, self.state, self.verdict)


@router.get("/")
def show_worklist(
    request: Request, context: CurrentContext, user: CurrentUser, query: Annotated[WorklistQuery, Query()]
) -> Response:
    with context.database.open_read_session() as session:
        matches = worklist.list_newest_slides(session, query.to_filter(), query.before, PAGE_SIZE + 1)
        rows = build_slide_rows(session, matches[:PAGE_SIZE])
        if query.search.strip():
            slide_ids = [row.slide.id for row in rows]
            context.access_log.record_search(user.name, "review page", {"search": query.search}, slide_ids)
        has_older = len(matches) > PAGE_SIZE
        is_complete = not (has_older or query.before)
        next_page = {
            "state": query.state or "",
            "verdict": query.verdict,
            "before": has_older and rows[-1].slide.id,
        }
        return render_page(
            request,
            "worklist.html",
            query=query,
            rows=rows,
            slide_count=len(rows) if is_complete else worklist.count_slides(session, query.to_filter()),
            older_query=urlencode(next_page) if has_older else "",
            statuses=list(WorklistStatus),
            verdicts=worklist.list_distinct_verdicts(session),
            unassigned_notices=list_unassigned_notices(session),
        )


@router.post("/")
def search_worklist(
    request: Request, context: CurrentContext, user: CurrentUser, query: Annotated[WorklistQuery, Form()]
) -> Response:
    """The page searches by POST, so that no name enters the browser's history or a proxy's log."""
    return show_worklist(request, context, user, query)


@router.post("/slides/{slide_id}/queue")
def locate_in_queue(
    context: CurrentContext, slide_id: RowId, query: Annotated[WorklistQuery, Form()]
) -> dict[str, int | None]:
    with context.database.open_read_session() as session:
        queue = worklist.locate_in_queue(session, query.to_filter(), slide_id)
    return {
        "count": queue.slide_count,
        "position": queue.position,
        "previous_id": queue.previous_id,
        "next_id": queue.next_id,
    }


@router.get("/slides/{slide_id}")
def show_slide(
    request: Request,
    context: CurrentContext,
    user: CurrentUser,
    slide_id: RowId,
    run_id: Annotated[int | None, Query(alias="run", ge=1, le=MAX_ROW_ID)] = None,
) -> Response:
    """Show the newest result, or that of `run_id`. An open page polls this with the header X-Refresh."""
    with context.database.open_read_session() as session:
        slide = get_slide(session, slide_id)
        status = worklist.get_worklist_status(session, slide)
        session.refresh(slide)  # the rest of the page must not be older than the status
        is_opening = "X-Refresh" not in request.headers
        context.access_log.record_view(user.name, slide_id, "review page", force=is_opening)
        newest_run = next((run for run in reversed(slide.runs) if run.result), None)
        displayed_run = get_finished_run(session, slide_id, run_id) if run_id else newest_run
        later_runs = [
            run
            for run in slide.runs[displayed_run.number if displayed_run else len(slide.runs) :]
            if run.state not in (RunState.FAILED, RunState.CANCELLED)
        ]
        notices, images = list_slide_notices(session, [slide])[slide.id], None
        try:
            images = _select_images(context, session, slide, displayed_run or slide.current_run)
        except SlideError as error:
            if (
                all(notice.code == IssueCode.ROI_REQUIRED for notice in notices)
                and status != WorklistStatus.IN_PROGRESS
            ):
                notices = [build_display_notice(error)]
        has_library = is_viewer_installed(context.settings.viewer_dir)
        return render_page(
            request,
            "slide.html",
            slide=slide,
            status=status,
            run=displayed_run,
            result=displayed_run and build_result_view(displayed_run),
            later_runs=later_runs,
            notices=notices,
            case_rows=list_case_rows(session, slide),
            has_rois=any(instance.kind == InstanceType.ROI for instance in slide.instances),
            image_query=images.to_query() if images else "",
            library_url=f"/viewer/{VIEWER.version}/{VIEWER_SCRIPT}" if has_library else "",
        )


def _select_images(
    context: AppContext, session: Session, slide: Slide, run: Run | None
) -> ImageSelection | None:
    """Return the images to display with `run`, or None if there are none. Raises SlideError if unreadable."""
    if not (image_ids := {image.id for image in list_displayed_images(context, session, slide)}):
        return None
    is_rescanned = run and run.result and not image_ids.issuperset(run.image_ids)
    last_image_id = max(run.image_ids if run and is_rescanned else image_ids)
    selection = ImageSelection(slide.id, last_image_id, run.options.get("mpp") if run else None)
    if is_rescanned and not list_displayed_images(context, session, slide, last_image_id):
        return None
    selection.open_slide(context)
    return selection


@router.get("/slides/{slide_id}/runs/{run_id}/files/{name}")
def get_result_file(
    context: CurrentContext, user: CurrentUser, slide_id: RowId, run_id: RowId, name: str
) -> Response:
    with context.database.open_read_session() as session:
        run = get_finished_run(session, slide_id, run_id)
    assert run.result
    paths = [
        context.data_root / run.result.output_directory / file_name
        for file_name in RESULT_FILES.get(name, ())
    ]
    if not (path := next(filter(Path.is_file, paths), None)):
        raise HTTPException(404, f"Run {run.number} has no such file.")
    context.access_log.record_view(user.name, slide_id, "review page")
    filename = f"slide-{slide_id}-run-{run.number}-{path.name}"
    return FileResponse(path, filename=filename, content_disposition_type="inline")
