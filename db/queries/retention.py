"""Selects the slides whose image files may be purged."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import Select, exists, select
from sqlalchemy.orm import Session

from db.models import Delivery, Instance, Run, Slide
from db.states import DeliveryState, InstanceState, RunState, SlideState


def list_purgeable_slide_ids(
    session: Session, unchanged_since: datetime, queried_before: datetime
) -> Sequence[int]:
    """Return the purge candidates, except those still unconfirmed by a query after `queried_before`."""
    is_unconfirmed = exists().where(
        Instance.slide_id == Slide.id,
        Instance.archive_queried_at > queried_before,
        Instance.archived_at.is_(None),
    )
    return session.scalars(_select_purgeable(unchanged_since).where(~is_unconfirmed).order_by(Slide.id)).all()


def is_purgeable(session: Session, slide_id: int, unchanged_since: datetime) -> bool:
    return session.scalar(_select_purgeable(unchanged_since).where(Slide.id == slide_id)) is not None


def _select_purgeable(unchanged_since: datetime) -> Select:
    is_undelivered = Delivery.state.not_in((DeliveryState.DELIVERED, DeliveryState.CANCELLED))
    is_unfinished = Run.state.in_((RunState.QUEUED, RunState.RUNNING))
    results_are_delivered = (
        (Slide.state == SlideState.READY)
        & exists().where(Run.id == Slide.current_run_id, Run.created_at <= unchanged_since)
        & exists().where(Delivery.run_id == Slide.current_run_id, Delivery.state == DeliveryState.DELIVERED)
    )
    return select(Slide.id).where(
        Slide.purged_at.is_(None),
        Slide.last_instance_at <= unchanged_since,
        results_are_delivered | (Slide.state == SlideState.SKIPPED),
        ~exists().where(Run.slide_id == Slide.id, is_unfinished),
        ~exists().where(Run.companion_slide_id == Slide.id, is_unfinished),
        ~exists().where(Instance.slide_id == Slide.id, Instance.state == InstanceState.RECEIVED),
        ~exists().where(Instance.slide_id == Slide.id, Delivery.instance_id == Instance.id, is_undelivered),
    )
