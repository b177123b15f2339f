"""Why a slide has no result or its result is undelivered, and what the page offers as the next step."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from sqlalchemy.orm import Session

from db.models import Run, Slide
from db.states import DeliveryState, IssueCode
from lymph_dicom.errors import SlideError
from lymph_dicom.service.issues import Issue, list_issues
from lymph_dicom.slides.errors import CorruptSlideError, PixelSpacingError


class PageAction(StrEnum):
    """The form that the slide page shows beside a notice."""

    ENTER_SCALE = "enter scale"
    REPROCESS = "reprocess"
    RESEND = "resend"


# These replace the texts of `service.issues` that name a command, an option or a library's error.
PAGE_CAUSES = {
    IssueCode.PIXEL_SPACING_INVALID: "The slide does not state a usable pixel size.",
    IssueCode.SLIDE_CORRUPT: "Part of the slide’s image data is damaged.",
}
PAGE_NEXT_STEPS: dict[IssueCode, tuple[str, PageAction | None]] = {
    IssueCode.PIXEL_SPACING_INVALID: (
        "Enter it from the scanner’s documentation. A wrong value gives a wrong class.",
        PageAction.ENTER_SCALE,
    ),
    IssueCode.SLIDE_CORRUPT: ("Have the slide exported or scanned again, and sent here.", None),
    IssueCode.SLIDE_REJECTED: ("Have the slide exported or scanned again, and sent here.", None),
    IssueCode.ROI_REQUIRED: ("Mark the tissue to be analyzed, and press Analyze.", None),
    IssueCode.ROI_REJECTED: (
        "Draw the regions again, tick Replace earlier regions, and press Analyze.",
        None,
    ),
    IssueCode.ROI_IDENTITY_MISMATCH: ("Draw the regions again on the intended slide.", None),
    IssueCode.ROI_AMBIGUOUS: ("Draw the regions again on the intended slide.", None),
    IssueCode.ROI_SLIDE_MISSING: ("Have its slide sent here. The ROI is then matched automatically.", None),
    IssueCode.INSTANCE_UNREADABLE: ("Have the file exported again, and sent here.", None),
    IssueCode.ROUTE_SKIPPED: ("You can still have it analyzed.", PageAction.REPROCESS),
    IssueCode.CHANGED_AFTER_VERIFICATION: ("A new analysis would include it.", PageAction.REPROCESS),
    IssueCode.ANALYSIS_UNAVAILABLE: (
        "Ask your administrator to fix the model or profile.",
        PageAction.REPROCESS,
    ),
    IssueCode.WORKER_FAILED: ("If it fails again, tell your administrator.", PageAction.REPROCESS),
    IssueCode.RUN_FAILED: ("If it fails again, tell your administrator.", PageAction.REPROCESS),
}
WAITING_CODES = (IssueCode.QUIET_PERIOD, IssueCode.ROI_REQUIRED)
REJECTED_ROI_CODES = (
    IssueCode.ROI_IDENTITY_MISMATCH,
    IssueCode.ROI_AMBIGUOUS,
    IssueCode.ROI_REJECTED,
    IssueCode.ROI_SLIDE_MISSING,
    IssueCode.INSTANCE_UNREADABLE,
    IssueCode.INSTANCE_IGNORED,
)
MAX_LISTED_ISSUES = 50


@dataclass(frozen=True)
class Notice:
    code: str
    cause: str
    next_step: str = ""
    action: PageAction | None = None
    is_warning: bool = True  # False for ordinary waiting


def list_slide_notices(session: Session, slides: Sequence[Slide]) -> Mapping[int, list[Notice]]:
    """Return the notices of `slides` by slide ID, including those of their studies' unmatched ROIs."""
    issues = list_issues(session, slide_ids=[slide.id for slide in slides])
    return {
        slide.id: [
            *(
                _convert_issue(issue)
                for issue in issues
                if issue.slide_id == slide.id
                or (not issue.slide_id and issue.study_uid == slide.case.study_uid)
            ),
            *(_iterate_delivery_notices(slide.current_run) if slide.current_run else ()),
        ]
        for slide in slides
    }


def list_unassigned_notices(session: Session) -> list[Notice]:
    """Return the notices of the newest instances and imported files that need action and have no slide."""
    issues = list_issues(session, limit=MAX_LISTED_ISSUES, unassigned_only=True)
    return [_convert_issue(issue) for issue in issues if issue.needs_action]


def build_display_notice(error: SlideError) -> Notice:
    """Return the notice for a slide that cannot be opened, and that no run has tried to open."""
    if isinstance(error, PixelSpacingError):
        return _build_notice(IssueCode.PIXEL_SPACING_INVALID, "")
    is_corrupt = isinstance(error, CorruptSlideError)
    return _build_notice(IssueCode.SLIDE_CORRUPT if is_corrupt else IssueCode.SLIDE_REJECTED, str(error))


def _convert_issue(issue: Issue) -> Notice:
    notice = _build_notice(issue.code, issue.message, issue.next_step)
    if issue.path:
        return replace(notice, cause=f"{Path(issue.path).name}: {notice.cause}")
    return replace(notice, is_warning=issue.needs_action and issue.code not in WAITING_CODES)


def _build_notice(code: IssueCode, cause: str, next_step: str = "") -> Notice:
    page_next_step, action = PAGE_NEXT_STEPS.get(code, (next_step, None))
    return Notice(code, PAGE_CAUSES.get(code, cause), page_next_step, action)


def _iterate_delivery_notices(run: Run) -> Iterator[Notice]:
    """Yield one notice for each destination that lacks part of the result of `run`."""
    # A verification delivers only the reports. The outlines belong to the run that it reviewed.
    deliveries = [*(run.reviewed_run.deliveries if run.reviewed_run else ()), *run.deliveries]
    latest_deliveries = {(delivery.destination, delivery.instance_id): delivery for delivery in deliveries}
    undelivered = defaultdict(list)
    for delivery in latest_deliveries.values():
        is_replaced = delivery.state == DeliveryState.CANCELLED and delivery.run_id != run.id
        if delivery.state not in (DeliveryState.DELIVERED, DeliveryState.SENT) and not is_replaced:
            undelivered[delivery.destination].append(delivery)
    for destination, deliveries in undelivered.items():
        states, cause = {delivery.state for delivery in deliveries}, f"Not delivered to {destination}."
        message = next(filter(None, (delivery.message for delivery in deliveries)), "")
        if states != {DeliveryState.PENDING}:
            yield Notice("delivery_failed", cause, message, PageAction.RESEND)
        elif message:
            yield Notice("delivery_delayed", cause, f"{message} It is retried automatically.")
        else:
            yield Notice("delivery_pending", f"Being sent to {destination}.", is_warning=False)
