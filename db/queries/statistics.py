"""Counts for `status` and the metrics endpoint. Monitors poll them, so none scans finished work."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from db.models import Delivery, Instance, Run, Slide
from db.states import DeliveryState, RunState

UNDELIVERED_STATES = (DeliveryState.PENDING, DeliveryState.SENT, DeliveryState.FAILED)


def count_in_state(session: Session, table: type[Run | Slide | Instance], state: str) -> int:
    """Count the rows of `table` that are in `state`."""
    return session.scalar(select(func.count()).where(table.state == state)) or 0


def count_created(session: Session, table: type[Run | Slide | Instance]) -> int:
    """Count the rows of `table` by its highest ID, which is valid because rows are never removed."""
    return session.scalar(select(func.max(table.id))) or 0


def count_failed_slides(session: Session) -> int:
    """Count the slides whose current run failed. Reprocessing a slide removes it from the count."""
    failed_run_ids = select(Run.id).where(Run.state == RunState.FAILED)
    return session.scalar(select(func.count()).where(Slide.current_run_id.in_(failed_run_ids))) or 0


def summarize_undelivered(session: Session) -> Sequence[tuple[str, DeliveryState, int, datetime]]:
    """Return (destination, state, delivery count, oldest creation time) for each undelivered state."""
    query = select(Delivery.destination, Delivery.state, func.count(), func.min(Delivery.created_at))
    query = query.where(Delivery.state.in_(UNDELIVERED_STATES)).group_by(Delivery.state, Delivery.destination)
    return session.execute(query).all()
