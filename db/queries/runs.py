"""The run queue. A lease gives one attempt the exclusive right to finish its run.

`Run.due_at` is the earliest start of a queued run, and the lease expiry of a running one.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, exists, func, select
from sqlalchemy.orm import Session

from db import audit
from db.models import Run, Slide
from db.states import RunState, Trigger
from db.transitions import mark_run_cancelled, mark_run_running
from db.types import get_utc_now

UNFINISHED_RUN_STATES = (RunState.QUEUED, RunState.RUNNING)
MAX_RETRY_DELAY_S = 10


def _build_due_condition() -> ColumnElement[bool]:
    """Select the due runs. One that is due after the longest retry delay was queued by a fast clock."""
    now = get_utc_now()
    is_due = (Run.due_at <= now) | (Run.due_at > now + timedelta(seconds=MAX_RETRY_DELAY_S))
    return (Run.state == RunState.QUEUED) & is_due


def find_next_due_time(session: Session) -> datetime | None:
    if session.scalar(select(exists().where(_build_due_condition()))):
        return get_utc_now()
    return session.scalar(select(func.min(Run.due_at)).where(Run.state == RunState.QUEUED))


def list_due_runs(session: Session) -> Sequence[tuple[int, int]]:
    """Return the ID and attempt count of each run that can start now."""
    query = select(Run.id, Run.attempt_count).where(_build_due_condition())
    return session.execute(query).tuples().all()


def claim_next_run(session: Session, lease_s: float) -> Run | None:
    """Lease the next due run for `lease_s` seconds. Reprocessing has the lowest priority."""
    run = session.scalar(
        select(Run)
        .where(_build_due_condition())
        .order_by(Run.trigger == Trigger.REPROCESS, Run.due_at)
        .limit(1)
    )
    if run:
        mark_run_running(run)
        postpone_run(run, lease_s)
    return run


def find_leased_run(session: Session, attempt: Run) -> Run | None:
    """Reload `attempt`. Return None if its run has ended, was deleted or is leased to another attempt."""
    run = session.get(Run, attempt.id)
    return run if run and (run.state, run.lease_token) == (RunState.RUNNING, attempt.lease_token) else None


def list_running_runs(session: Session) -> Sequence[Run]:
    return session.scalars(select(Run).where(Run.state == RunState.RUNNING)).all()


def is_lease_expired(run: Run, lease_s: float) -> bool:
    """Return whether the lease of `run` has ended, or ends too late for the clock to have been right."""
    return not 0 <= (run.due_at - get_utc_now()).total_seconds() <= 2 * lease_s


def postpone_run(run: Run, delay_s: float) -> None:
    run.due_at = get_utc_now() + timedelta(seconds=delay_s)


def find_latest_valid_run(slide: Slide) -> Run | None:
    """Return the latest run of `slide` that has not failed or been cancelled."""
    invalid_states = RunState.FAILED, RunState.CANCELLED
    return next((run for run in reversed(slide.runs) if run.state not in invalid_states), None)


def find_verified_run(slide: Slide) -> Run | None:
    """Return the latest valid run of `slide` if it is a verification."""
    run = find_latest_valid_run(slide)
    return run if run and run.verified_by else None


def cancel_unfinished_runs(session: Session, slide: Slide) -> None:
    for run in slide.runs:
        if run.state in UNFINISHED_RUN_STATES:
            mark_run_cancelled(run, "A later run superseded it.")
            audit.record_event(session, audit.SERVICE_ACTOR, audit.AuditAction.CANCELLED, run=run)
