"""The outbox of deliveries, and the queue of slide retrievals."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session, joinedload

from db import transitions
from db.models import Delivery, Instance, Retrieval, Run
from db.queries.statistics import UNDELIVERED_STATES
from db.states import DeliveryState, RetrievalState
from db.types import get_utc_now

OPEN_FETCH_STATES = (RetrievalState.PENDING, RetrievalState.STARTED)
MAX_RETRY_INTERVAL = timedelta(seconds=60)  # no PENDING delivery is scheduled further ahead


def queue_result(session: Session, run: Run, destination: str, instance: Instance) -> Delivery:
    """Queue `instance` for `destination`. Each pair has one row, so queueing it again resends it."""
    delivery = _find_delivery(session, instance, destination)
    if not delivery:
        delivery = Delivery(run=run, instance=instance, destination=destination)
        session.add(delivery)
    requeue_delivery(delivery)
    return delivery


def requeue_delivery(delivery: Delivery) -> None:
    transitions.mark_delivery_pending(delivery, "")
    delivery.due_at, delivery.attempt_count = get_utc_now(), 0
    delivery.commitment_uid = delivery.delivered_at = delivery.failure_code = None


def queue_source(session: Session, instance: Instance, destination: str) -> None:
    """Queue a received `instance` for `destination`, unless it was queued before."""
    if not _find_delivery(session, instance, destination):
        session.add(Delivery(instance=instance, destination=destination))


def queue_rejection_note(session: Session, note: Instance, destination: str) -> Delivery:
    """Queue the IOCM rejection `note` for a destination whose `accepts_rejection_notes` is true."""
    session.add(delivery := Delivery(instance=note, destination=destination))
    return delivery


def list_order_deliveries(session: Session, delivery: Delivery) -> Sequence[Delivery]:
    """Return the HL7 deliveries with the destination and order number of `delivery`."""
    query = select(Delivery).filter_by(destination=delivery.destination, order_number=delivery.order_number)
    return session.scalars(query).all()


def find_latest_order_delivery(
    session: Session, destination: str, sop_instance_uids: Collection[str]
) -> Delivery | None:
    """Return the latest attempted HL7 delivery of a result in `sop_instance_uids` to `destination`."""
    query = select(Delivery).filter_by(destination=destination).join(Delivery.instance)
    conditions = Instance.sop_instance_uid.in_(sop_instance_uids), Delivery.order_number.is_not(None)
    return session.scalar(query.where(*conditions).order_by(Delivery.id.desc()).limit(1))


def _find_delivery(session: Session, instance: Instance, destination: str) -> Delivery | None:
    session.add(instance)
    session.flush()
    return session.scalar(select(Delivery).filter_by(instance_id=instance.id, destination=destination))


def cancel_unsent_deliveries(
    session: Session, run_id: int, sop_classes: Collection[str] | None = None
) -> None:
    """Cancel the PENDING and FAILED deliveries of `run_id`: all of them, or those of `sop_classes`."""
    for delivery in session.scalars(select(Delivery).filter_by(run_id=run_id)):
        is_replaced = sop_classes is None or delivery.instance.sop_class_uid in sop_classes
        if is_replaced and delivery.state in (DeliveryState.PENDING, DeliveryState.FAILED):
            transitions.mark_delivery_cancelled(delivery)


def cancel_destination_deliveries(session: Session, destination: str) -> int:
    """Cancel everything that is undelivered to `destination`, and return the number of deliveries."""
    query = select(Delivery).filter_by(destination=destination).where(Delivery.state.in_(UNDELIVERED_STATES))
    deliveries = session.scalars(query).all()
    for delivery in deliveries:
        transitions.mark_delivery_cancelled(delivery)
    return len(deliveries)


def is_superseded(session: Session, instance: Instance) -> bool:
    """Return whether `instance` is a result, and a later run of its slide wrote one of the same SOP class."""
    query = select(Instance.id).filter_by(slide_id=instance.slide_id, sop_class_uid=instance.sop_class_uid)
    return bool(instance.run_id and session.scalar(query.where(Instance.run_id > instance.run_id).limit(1)))


def list_due_deliveries(
    session: Session, destination: str, state: DeliveryState, limit: int
) -> Sequence[Delivery]:
    """Return up to `limit` due deliveries: results before forwarded instances, then the oldest first.

    A delivery whose times are impossibly far ahead is due too, because the clock has been set back.
    """
    current_time = get_utc_now()
    if state == DeliveryState.PENDING:
        is_ahead_of_clock = Delivery.due_at > current_time + MAX_RETRY_INTERVAL
    else:
        is_ahead_of_clock = Delivery.delivered_at > current_time
    return session.scalars(
        select(Delivery)
        .filter_by(state=state, destination=destination)
        .where((Delivery.due_at <= current_time) | is_ahead_of_clock)
        .options(joinedload(Delivery.instance))
        .order_by(Delivery.run_id.is_(None), Delivery.id)
        .limit(limit)
    ).all()


def find_next_attempt_time(session: Session, destination: str, state: DeliveryState) -> datetime | None:
    return session.scalar(select(func.min(Delivery.due_at)).filter_by(state=state, destination=destination))


def postpone_deliveries(
    session: Session, destination: str, due_at: datetime, failure_code: str, message: str
) -> None:
    """Count a failed attempt for every PENDING delivery to `destination`."""
    session.execute(
        update(Delivery)
        .filter_by(state=DeliveryState.PENDING, destination=destination)
        .values(
            due_at=due_at,
            failure_code=failure_code,
            message=message,
            attempt_count=Delivery.attempt_count + 1,
        )
    )


def list_commitment_items(
    session: Session, transaction_uid: str
) -> tuple[Sequence[Delivery], Sequence[Instance]]:
    """Return the deliveries and the purge candidates that the request `transaction_uid` named."""
    deliveries = select(Delivery).filter_by(commitment_uid=transaction_uid)
    instances = select(Instance).filter_by(commitment_uid=transaction_uid)
    return session.scalars(deliveries).all(), session.scalars(instances).all()


def request_fetch(session: Session, roi_instance_id: int, due_at: datetime) -> None:
    """Queue the retrieval of the slide of an ROI. An open or FAILED retrieval is left unchanged."""
    retrieval = session.get(Retrieval, roi_instance_id)
    if not retrieval:
        session.add(Retrieval(instance_id=roi_instance_id, due_at=due_at))
    elif retrieval.state in (RetrievalState.CANCELLED, RetrievalState.COMPLETED):
        transitions.mark_retrieval_pending(retrieval, "")
        retrieval.due_at, retrieval.attempt_count = due_at, 0


def cancel_fetch(session: Session, roi_instance_id: int) -> None:
    """Cancel a retrieval unless it is STARTED: the ROI matches the first level, but needs the finest."""
    retrieval = session.get(Retrieval, roi_instance_id)
    if retrieval and retrieval.state in (RetrievalState.PENDING, RetrievalState.FAILED):
        transitions.mark_retrieval_cancelled(retrieval)


def list_open_fetches(session: Session) -> Sequence[Retrieval]:
    return session.scalars(select(Retrieval).where(Retrieval.state.in_(OPEN_FETCH_STATES))).all()


def find_next_fetch(session: Session) -> Retrieval | None:
    query = select(Retrieval).where(Retrieval.state.in_(OPEN_FETCH_STATES))
    return session.scalar(query.options(joinedload(Retrieval.instance)).order_by(Retrieval.due_at).limit(1))
