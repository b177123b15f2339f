"""Filters slides and audit events. Text conditions match the whole value, ignoring case."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Row, Select, SQLColumnExpression, func, or_, select
from sqlalchemy.orm import Session, aliased

from db.models import AuditEvent, Case, Result, Run, Slide
from db.queries.filters import match_wildcards
from db.queries.worklist import WORKLIST_STATUS, select_with_current_result
from db.states import REMOVED_SLIDE_STATES

STREAM_BATCH_SIZE = 1000
# A shorter prefix could be one model's name and, by chance, the start of another's checksum.
MIN_CHECKSUM_PREFIX_LENGTH = 8


@dataclass(frozen=True)
class SlideFilter:
    """Conditions that must all hold. The last four apply to the slide's current run."""

    slide_ids: Sequence[int] = ()
    run_id: int | None = None
    accession: str | None = None
    patient: str | None = None  # an ID, or a name in DICOM format
    label: str | None = None
    since: datetime | None = None
    before: datetime | None = None
    status: str | None = None  # a WorklistStatus
    verdict: str | None = None
    analysis: str | None = None
    model: str | None = None  # a name or a checksum prefix
    profile: str | None = None

    def to_dict(self) -> dict[str, object]:
        """Return the conditions that are set, under the keys that `exported` audit events store."""
        conditions = {
            "slide_ids": self.slide_ids,
            "run_id": self.run_id,
            "accession": self.accession,
            "patient": self.patient,
            "label": self.label,
            "since": self.since,
            "before": self.before,
            "standing": self.status,
            "verdict": self.verdict,
            "analysis": self.analysis,
            "model": self.model,
            "profile": self.profile,
        }
        return {key: value for key, value in conditions.items() if value}


@dataclass(frozen=True)
class EventFilter:
    """Conditions on audit events that must all hold."""

    slide_id: int | None = None
    run_id: int | None = None
    accession: str | None = None
    patient: str | None = None
    since: datetime | None = None
    before: datetime | None = None
    actor: str | None = None
    action: str | None = None
    verdict: str | None = None
    model: str | None = None


# Column names and labels are the keys of `cases --json` and `--csv`.
SLIDE_COLUMNS = (
    Slide.id.label("slide"),
    Slide.created_at.label("received_at"),
    *(Case.accession, Case.patient_id, Case.patient_name, Case.species, Case.study_uid),
    Slide.container_id.label("label"),
    WORKLIST_STATUS.element.label("state"),
    Run.id.label("run_id"),
    Run.number.label("run"),
    *(Run.analysis, Result.verdict, Result.headline, Result.provisional, Run.verified_by),
    Result.model_name.label("model"),
    Result.profile,
    func.coalesce(func.nullif(Slide.message, ""), Run.message, "").label("message"),
    Slide.purged_at,
)


def build_slide_query(session: Session, slide_filter: SlideFilter, *columns: Any) -> Select:
    """Select `columns` of the matching slides, newest first, joined to case, current run and result."""
    conditions = [Slide.state.not_in(REMOVED_SLIDE_STATES), *_match_period(Slide.created_at, slide_filter)]
    if slide_filter.slide_ids:
        conditions.append(Slide.id.in_(slide_filter.slide_ids))
    if slide_filter.run_id is not None:
        run = aliased(Run)
        conditions.append(Slide.id.in_(select(run.slide_id).where(run.id == slide_filter.run_id)))
    if slide_filter.patient:
        conditions.append(match_patient(session, slide_filter.patient))
    if slide_filter.status:
        conditions.append(WORKLIST_STATUS.element == slide_filter.status)
    if slide_filter.model:
        conditions.append(_match_model(session, slide_filter.model))
    patterns = (
        (Case.accession, slide_filter.accession),
        (Slide.container_id, slide_filter.label),
        (Result.verdict, slide_filter.verdict),
        (Run.analysis, slide_filter.analysis),
        (Result.profile, slide_filter.profile),
    )
    conditions += [match_wildcards(session, column, pattern) for column, pattern in patterns if pattern]
    return select_with_current_result(*columns).where(*conditions).order_by(Slide.id.desc())


def list_slide_ids(session: Session, slide_filter: SlideFilter) -> Sequence[int]:
    """Return the IDs of the matching slides, newest first."""
    return session.scalars(build_slide_query(session, slide_filter, Slide.id)).all()


def build_event_query(session: Session, event_filter: EventFilter) -> Select:
    """Select the matching audit events, newest first."""
    conditions = _match_event_period(session, event_filter)
    row_ids = (AuditEvent.slide_id, event_filter.slide_id), (AuditEvent.run_id, event_filter.run_id)
    conditions += [column == row_id for column, row_id in row_ids if row_id is not None]
    patterns = (
        (AuditEvent.accession, event_filter.accession),
        (AuditEvent.actor, event_filter.actor),
        (AuditEvent.action, event_filter.action),
        (AuditEvent.verdict, event_filter.verdict),
    )
    conditions += [match_wildcards(session, column, pattern) for column, pattern in patterns if pattern]
    if event_filter.patient:
        conditions.append(_match_event_patient(session, event_filter.patient))
    if event_filter.model:
        # Events store the model's name only, so a checksum is resolved through the results.
        run_ids = select(Result.run_id).where(_match_model(session, event_filter.model))
        is_named = match_wildcards(session, AuditEvent.model, event_filter.model)
        conditions.append(is_named | AuditEvent.run_id.in_(run_ids))
    return select(AuditEvent.__table__).where(*conditions).order_by(AuditEvent.id.desc())


def stream_rows(session: Session, query: Select) -> Iterator[Row]:
    """Yield the rows of `query` in constant memory."""
    yield from session.connection().execute(query.execution_options(yield_per=STREAM_BATCH_SIZE))


def match_patient(session: Session, pattern: str) -> ColumnElement[bool]:
    """Match the cases whose patient ID or name matches `pattern`."""
    return or_(
        *(match_wildcards(session, column, pattern) for column in (Case.patient_id, Case.patient_name))
    )


def _match_event_patient(session: Session, pattern: str) -> ColumnElement[bool]:
    """Events store only the patient ID, so a name is resolved through the cases."""
    has_name = match_wildcards(session, Case.patient_name, pattern)
    patient_ids = select(Case.patient_id).where(has_name, Case.patient_id != "")
    slide_ids = select(Slide.id).join(Slide.case).where(has_name, Case.patient_id == "")
    has_id = match_wildcards(session, AuditEvent.patient_id, pattern)
    return has_id | AuditEvent.patient_id.in_(patient_ids) | AuditEvent.slide_id.in_(slide_ids)


def _match_period(
    timestamp: SQLColumnExpression[datetime], period: SlideFilter | EventFilter
) -> list[ColumnElement[bool]]:
    bounds = (operator.ge, period.since), (operator.lt, period.before)
    return [compare(timestamp, bound) for compare, bound in bounds if bound]


def _match_event_period(session: Session, event_filter: EventFilter) -> list[ColumnElement[bool]]:
    """Match the period as an ID range too, because SQLite otherwise sorts the whole period for one page."""
    if not (conditions := _match_period(AuditEvent.at, event_filter)):
        return []
    id_range = select(func.min(AuditEvent.id), func.max(AuditEvent.id)).where(*conditions)
    first_id, last_id = session.execute(id_range).one()
    # The clock can be set back, so times are still compared; coalesce hides their index from the planner.
    unindexed_time = func.coalesce(AuditEvent.at, AuditEvent.at)
    return [AuditEvent.id.between(first_id or 0, last_id or 0), *_match_period(unindexed_time, event_filter)]


def _match_model(session: Session, pattern: str) -> ColumnElement[bool]:
    is_named = match_wildcards(session, Result.model_name, pattern)
    if len(pattern) < MIN_CHECKSUM_PREFIX_LENGTH:
        return is_named
    return is_named | match_wildcards(session, Result.model_sha256, f"{pattern}*")
