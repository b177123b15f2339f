"""Queries for the review page: the worklist, the queue and the slides of a case."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Self

from sqlalchemy import Row, Select, case, exists, func, select
from sqlalchemy.orm import Session, contains_eager

from db.models import Case, Instance, Result, Run, Slide
from db.queries.runs import UNFINISHED_RUN_STATES
from db.queries.text_search import match_search_words
from db.states import REMOVED_SLIDE_STATES, InstanceState, InstanceType, RunState, SlideState


class WorklistStatus(StrEnum):
    """The state of a slide as users see it, derived from the slide and its current run."""

    TO_REVIEW = "to review"
    NEEDS_REGION = "needs a region"
    IN_PROGRESS = "in progress"
    WAITING = "waiting"
    VERIFIED = "verified"
    FAILED = "failed"
    SKIPPED = "skipped"

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        """Accept any letter case, and hyphens or underscores for spaces."""
        normalized_value = str(value).lower().replace("-", " ").replace("_", " ")
        return next((status for status in cls if status == normalized_value), None)


WORKLIST_STATUS = case(
    (
        Run.state.in_(UNFINISHED_RUN_STATES) | (Slide.state == SlideState.ARRIVING),
        WorklistStatus.IN_PROGRESS.value,
    ),
    ((Run.state == RunState.FAILED) | (Slide.state == SlideState.REFUSED), WorklistStatus.FAILED.value),
    (Result.run_id.is_(None) & (Slide.state == SlideState.SKIPPED), WorklistStatus.SKIPPED.value),
    (Result.run_id.is_(None), WorklistStatus.WAITING.value),
    (Run.verified_by.is_not(None), WorklistStatus.VERIFIED.value),
    (Result.verdict == "withheld", WorklistStatus.NEEDS_REGION.value),
    else_=WorklistStatus.TO_REVIEW.value,
).label("standing")


@dataclass(frozen=True)
class WorklistFilter:
    """Conditions that must all hold. An empty value is no condition."""

    search: str = ""  # each word must occur in the patient's name or ID, the accession or the label
    status: str | None = None
    verdict: str = ""
    accession: str = ""  # exact
    patient_id: str = ""  # exact


class QueuePosition(NamedTuple):
    slide_count: int
    position: int | None  # from 1; None if the slide does not match the filter
    previous_id: int | None
    next_id: int | None


def select_with_current_result(*columns: Any) -> Select:
    """Select `columns` from slides joined to their case, current run and its result."""
    return (
        select(*columns)
        .select_from(Slide)
        .join(Slide.case)
        .outerjoin(Slide.current_run)
        .outerjoin(Run.result)
    )


def _select_matching(worklist_filter: WorklistFilter, *columns: Any) -> Select:
    text = Case.patient_name + " " + Case.patient_id + " " + Case.accession + " " + Slide.container_id
    values = [
        (WORKLIST_STATUS, worklist_filter.status),
        (Result.verdict, worklist_filter.verdict),
        (Case.accession, worklist_filter.accession),
        (Case.patient_id, worklist_filter.patient_id),
    ]
    return select_with_current_result(*columns).where(
        Slide.state.not_in(REMOVED_SLIDE_STATES),
        *(column == value for column, value in values if value),
        *match_search_words(text, worklist_filter.search),
    )


def _select_rows(worklist_filter: WorklistFilter) -> Select:
    return _select_matching(worklist_filter, Slide, WORKLIST_STATUS).options(
        contains_eager(Slide.case), contains_eager(Slide.current_run).contains_eager(Run.result)
    )


def list_newest_slides(
    session: Session, worklist_filter: WorklistFilter, before_id: int | None, limit: int
) -> Sequence[Row]:
    """Return (slide, status) for up to `limit` matching slides with IDs below `before_id`, newest first."""
    query = _select_rows(worklist_filter)
    if before_id:
        query = query.where(Slide.id < before_id)
    return session.execute(query.order_by(Slide.id.desc()).limit(limit)).all()


def count_slides(session: Session, worklist_filter: WorklistFilter) -> int:
    return session.scalar(_select_matching(worklist_filter, func.count())) or 0


def locate_in_queue(session: Session, worklist_filter: WorklistFilter, slide_id: int) -> QueuePosition:
    """Return the position and the neighbors of `slide_id` among the matching slides, newest first."""
    aggregates = (
        func.count(),
        func.count().filter(Slide.id == slide_id),
        func.count().filter(Slide.id >= slide_id),
        func.min(Slide.id).filter(Slide.id > slide_id),
        func.max(Slide.id).filter(Slide.id < slide_id),
    )
    row = session.execute(_select_matching(worklist_filter, *aggregates)).one()
    slide_count, is_listed, position, previous_id, next_id = row
    return QueuePosition(slide_count, position if is_listed else None, previous_id, next_id)


def list_case_slides(session: Session, cases: Collection[Case]) -> Sequence[Row]:
    """Return (slide, status) for the slides of `cases` and of other cases with the same accession numbers."""
    case_ids, accessions = {row.id for row in cases}, {row.accession for row in cases} - {""}
    query = _select_rows(WorklistFilter()).where(Case.id.in_(case_ids) | Case.accession.in_(accessions))
    return session.execute(query.order_by(Slide.id)).all()


def list_distinct_verdicts(session: Session) -> list[str]:
    """Return the stored verdicts, with one index lookup for each instead of a scan of all results."""
    verdicts = [""]
    while verdict := session.scalar(select(func.min(Result.verdict)).where(Result.verdict > verdicts[-1])):
        verdicts.append(verdict)
    return verdicts[1:]


def get_worklist_status(session: Session, slide: Slide) -> WorklistStatus:
    """Return the status of `slide`. An instance of its study that is not yet indexed counts as progress."""
    # Queried first: a new ROI leaves RECEIVED in the transaction in which its slide becomes ARRIVING.
    is_unindexed = Instance.study_uid == slide.case.study_uid, Instance.state == InstanceState.RECEIVED
    if session.scalar(select(exists().where(*is_unindexed))):
        return WorklistStatus.IN_PROGRESS
    query = select_with_current_result(WORKLIST_STATUS).where(Slide.id == slide.id)
    return WorklistStatus(session.scalar(query))


def list_stored_images(session: Session, slide_id: int) -> Sequence[Instance]:
    """Return the unpurged image instances of a slide, in order of arrival."""
    query = select(Instance).filter_by(slide_id=slide_id, kind=InstanceType.IMAGE, purged_at=None)
    return session.scalars(query.order_by(Instance.id)).all()
