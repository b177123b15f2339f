"""The reason and the next step for everything that was acknowledged but has no result.

`status` and the review page both show `list_issues`.
"""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from db.queries.issues import build_issue_queries
from db.states import IssueCode

REPROCESS = "`lymph-dicom reprocess --slide {slide_id}`"
WITHDRAW = "To close this issue, run `lymph-dicom withdraw {sop_instance_uid} --reason TEXT`."
NEXT_STEPS = {
    IssueCode.INSTANCE_UNREADABLE: "Export the instance again and send it.",
    IssueCode.INSTANCE_IGNORED: "If it is meant as an ROI, draw its regions on the review page.",
    IssueCode.ROI_SLIDE_MISSING: "Send the slide. The ROI is then matched automatically.",
    IssueCode.ROI_IDENTITY_MISMATCH: "Draw the regions again on the intended slide, on the review page.",
    IssueCode.ROI_AMBIGUOUS: "Draw the regions again on the intended slide, on the review page.",
    IssueCode.ROI_REJECTED: "Draw new regions on the review page, and let them replace the earlier ones.",
    IssueCode.QUIET_PERIOD: "Wait for the quiet period to end.",
    IssueCode.LEVEL_INCOMPLETE: "Send all instances of the slide.",
    IssueCode.LEVEL_PURGED: "Send all instances of the slide again.",
    IssueCode.ROI_REQUIRED: "Draw a region on the review page, or send an ROI.",
    IssueCode.COMPANION_MISSING: "Send the companion slide, or draw regions on the review page.",
    IssueCode.COMPANION_AMBIGUOUS: "Draw regions on the review page, which need no companion slide.",
    IssueCode.COMPANION_ONLY: "See the result of the H&E slide of its block.",
    IssueCode.ROUTE_SKIPPED: f"To analyze it anyway, draw a region on the review page or run {REPROCESS}.",
    IssueCode.CHANGED_AFTER_VERIFICATION: f"To replace the verified verdict, run {REPROCESS}.",
    IssueCode.SLIDE_REJECTED: "Export or scan the slide again, and send it.",
    IssueCode.SLIDE_CORRUPT: "Export the slide again with new SOP Instance UIDs, and send it.",
    IssueCode.SLIDE_UNSUPPORTED: "Export the slide again with JPEG compression and new UIDs, and send it.",
    IssueCode.PIXEL_SPACING_INVALID: "Run `lymph-dicom reprocess --slide {slide_id} --mpp UM_PER_PIXEL`.",
    IssueCode.RESOLUTION_TOO_LOW: "Send a finer level, or scan the slide again at 20x or 40x.",
    IssueCode.ANALYSIS_UNAVAILABLE: (
        "Fix the model or profile, then run `lymph-dicom reprocess --slide {slide_id} --analysis NAME`."
    ),
    IssueCode.WORKER_FAILED: f"Check the free memory and the slide file, then run {REPROCESS}.",
    IssueCode.RUN_FAILED: f"Fix the cause, then run {REPROCESS}.",
    IssueCode.STORAGE_UNAVAILABLE: "Make the data directory writable, with free space. The run then resumes.",
    IssueCode.IMPORT_UNIDENTIFIED: (
        "Add the file and its patient_id to manifest.csv in its directory, and import it again unless the "
        "directory is watched; or run `lymph-dicom import FILE --patient-id ID`."
    ),
    IssueCode.IMPORT_CONFLICT: (
        "If the new identity is right, apply it to the slide with `lymph-dicom correct`. "
        "Otherwise fix the file name or the manifest."
    ),
    IssueCode.IMPORT_FAILED: "Fix the file or its manifest row, and import it again unless it is watched.",
}
# These are expected outcomes. They are listed after the others, and are not counted.
INFORMATIONAL_CODES = frozenset(
    {IssueCode.INSTANCE_IGNORED, IssueCode.COMPANION_ONLY, IssueCode.ROUTE_SKIPPED}
)
ACTIONABLE_CODES = frozenset(IssueCode) - INFORMATIONAL_CODES


@dataclass(frozen=True)
class Issue:
    """Its subject is the imported file `path`, else the instance `sop_instance_uid`, else the slide."""

    code: IssueCode
    message: str
    occurred_at: datetime
    slide_id: int | None
    accession: str | None
    study_uid: str | None
    sop_instance_uid: str | None
    path: str | None

    @property
    def next_step(self) -> str:
        step = NEXT_STEPS[self.code]
        if self.sop_instance_uid and self.code != IssueCode.ROI_SLIDE_MISSING:  # no step makes it usable
            step = f"{step} {WITHDRAW}"
        return step.format(slide_id=self.slide_id, sop_instance_uid=self.sop_instance_uid)

    @property
    def needs_action(self) -> bool:
        return self.code in ACTIONABLE_CODES

    def to_dict(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "message": self.message,
            "next_step": self.next_step,
            "needs_action": self.needs_action,
            "slide": self.slide_id,
            "accession": self.accession,
            "sop_instance_uid": self.sop_instance_uid,
            "path": self.path,
            "at": self.occurred_at,
        }


def list_issues(
    session: Session,
    *,
    slide_ids: Collection[int] | None = None,
    unassigned_only: bool = False,
    limit: int | None = None,
) -> list[Issue]:
    """Return at most `limit` issues: those that need action first, and within each group the newest first.

    `slide_ids` selects those slides' issues, and those of their studies' instances that have no slide.
    `unassigned_only` selects the issues that have no slide.
    """
    issues: list[Issue] = []
    for codes in (ACTIONABLE_CODES, INFORMATIONAL_CODES):
        queries = build_issue_queries(codes, slide_ids, unassigned_only)
        group = [Issue(**row._asdict()) for query in queries for row in session.execute(query.limit(limit))]
        issues += sorted(group, key=lambda issue: issue.occurred_at, reverse=True)
    return issues[:limit]


def count_issues(session: Session) -> int:
    """Return the number of issues that need action."""
    subqueries = (query.order_by(None).subquery() for query in build_issue_queries(ACTIONABLE_CODES))
    return sum(session.scalar(select(func.count()).select_from(subquery)) or 0 for subquery in subqueries)
