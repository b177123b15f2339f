"""Form handlers of the slide page. The rules are in `service.review`."""

from typing import Annotated

from fastapi import APIRouter, Form, UploadFile
from pydantic import FiniteFloat, TypeAdapter, ValidationError

from db.queries.search import SlideFilter
from lymph_dicom.errors import LymphDicomError, RegionError
from lymph_dicom.service import review
from lymph_dicom.service.admin.resend import resend_stuck
from lymph_dicom.service.jobs.reprocessing import RunOverrides
from lymph_dicom.web.dependencies import CurrentContext, CurrentImages, CurrentUser, RowId, get_finished_run

MAX_COMMENT_LENGTH = 1000
RING_LIST = TypeAdapter(list[list[tuple[FiniteFloat, FiniteFloat]]])
INDEX_LIST = TypeAdapter(list[int])

router = APIRouter(prefix="/slides/{slide_id}")

OptionalRunId = Annotated[int | None, Form()]


@router.post("/regions", status_code=202)
def submit_regions(
    context: CurrentContext,
    user: CurrentUser,
    images: CurrentImages,
    drawn_um: Annotated[str, Form()] = "[]",
    file: UploadFile | None = None,
    replace: Annotated[bool, Form()] = False,
    removed_region_numbers: Annotated[list[int] | None, Form()] = None,
    run_id: OptionalRunId = None,
    replace_verified_run_id: OptionalRunId = None,
) -> None:
    try:
        rings_um = RING_LIST.validate_json(drawn_um)
    except ValidationError:
        raise RegionError("drawn_um is not a list of outlines. Draw the regions again.") from None
    upload = (file.filename, file.file) if file and file.filename else None
    edits = review.RegionEdits(rings_um, upload, replace, removed_region_numbers or (), run_id)
    reader = images.open_slide(context)
    review.submit_regions(context.service, user, images.slide_id, reader, edits, replace_verified_run_id)


@router.post("/runs/{run_id}/verdict", status_code=202)
def submit_verdict(
    context: CurrentContext,
    user: CurrentUser,
    slide_id: RowId,
    run_id: RowId,
    verdict: Annotated[str, Form()],
    comment: Annotated[str, Form(max_length=MAX_COMMENT_LENGTH)] = "",
    confirmed_mitoses: Annotated[str, Form()] = "",
) -> None:
    """`confirmed_mitoses` is a JSON list of candidate indices, or empty if they were not reviewed."""
    with context.database.open_read_session() as session:
        get_finished_run(session, slide_id, run_id)
    try:
        mitosis_indices = INDEX_LIST.validate_json(confirmed_mitoses) if confirmed_mitoses else None
    except ValidationError:
        raise LymphDicomError("confirmed_mitoses is not a JSON list of indices.") from None
    review.submit_verdict(context.service, user, run_id, verdict, comment, mitosis_indices)


@router.post("/reprocess", status_code=202)
def submit_reprocessing(
    context: CurrentContext,
    user: CurrentUser,
    slide_id: RowId,
    mpp: Annotated[float | None, Form(gt=0, le=1000)] = None,
    lymphoid: Annotated[bool, Form()] = False,
    replace_verified_run_id: OptionalRunId = None,
) -> None:
    if lymphoid and not user.is_named:
        raise review.NamedUserRequiredError("A statement on the tissue needs a named user. Sign in.")
    overrides = RunOverrides(mpp=mpp, parameters={"lymphoid": True} if lymphoid else {})
    review.submit_reprocessing(context.service, user, slide_id, overrides, replace_verified_run_id)


@router.post("/resend", status_code=202)
def resend_undelivered(context: CurrentContext, user: CurrentUser, slide_id: RowId) -> None:
    resend_stuck(context.database, context.settings, SlideFilter(slide_ids=[slide_id]), None, user.name)
