"""Requeues or cancels deliveries. Instances keep their UIDs, so a destination gains no duplicates."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from sqlalchemy.orm import Session

from db.audit import AuditAction, record_event
from db.database import Database
from db.models import Delivery, Run, Slide
from db.queries import outbox, records
from db.queries.filters import split_into_batches
from db.queries.search import SlideFilter, list_slide_ids
from lymph_dicom.analyses.base import ProgressCallback
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import NotFoundError
from lymph_dicom.service.admin.slide_lookup import require_slide_ids


def resend_results(
    database: Database,
    settings: Settings,
    slide_filter: SlideFilter,
    destination: str | None,
    actor: str,
    progress: ProgressCallback,
) -> list[int]:
    """Requeue the current results of the matching slides, or of `slide_filter.run_id`; return delivery IDs.

    If `destination` is None, each run's own destinations are used.
    """
    _validate_destination(settings, destination)
    with database.open_read_session() as session:
        slide_ids = require_slide_ids(session, slide_filter)
    delivery_ids = []
    for completed_count, slide_id in enumerate(slide_ids, start=1):
        with database.begin_write_transaction() as session:
            slide = session.get_one(Slide, slide_id)
            run = session.get(Run, slide_filter.run_id) if slide_filter.run_id else slide.current_run
            if run and run.result:
                for delivery in _queue_outputs(
                    session, run, _resolve_destinations(settings, run, destination)
                ):
                    _record_resend(session, actor, delivery)
                    delivery_ids.append(delivery.id)
        progress(completed_count, len(slide_ids))
    if not delivery_ids:
        raise NotFoundError(
            "Nothing was resent: no current run of these slides has a result for the destination. "
            "`show` gives the reason. For a new destination, pass the service's --config and --to NAME."
        )
    database.notify_service()
    return delivery_ids


def resend_stuck(
    database: Database, settings: Settings, slide_filter: SlideFilter, destination: str | None, actor: str
) -> list[int]:
    """Requeue failed and pending deliveries, including forwarded slides and ROIs, and return their IDs."""
    _validate_destination(settings, destination)
    with database.open_read_session() as session:
        slide_ids = None if slide_filter == SlideFilter() else set(list_slide_ids(session, slide_filter))
        stuck_ids = [
            delivery.id
            for delivery in records.list_stuck_deliveries(session)
            if (slide_ids is None or delivery.instance.slide_id in slide_ids)
            and destination in (None, delivery.destination)
        ]
    delivery_ids = []
    for batch in split_into_batches(stuck_ids):
        with database.begin_write_transaction() as session:
            for delivery in records.list_stuck_deliveries(session, batch):
                if not outbox.is_superseded(session, delivery.instance):
                    outbox.requeue_delivery(delivery)
                    _record_resend(session, actor, delivery)
                    delivery_ids.append(delivery.id)
    database.notify_service()
    return delivery_ids


def cancel_undelivered(database: Database, destination: str, actor: str) -> int:
    """Cancel all incomplete deliveries to `destination`, and return their count."""
    with database.begin_write_transaction() as session:
        if not (cancelled_count := outbox.cancel_destination_deliveries(session, destination)):
            raise NotFoundError(f"Destination '{destination}' has no undelivered objects. See `status`.")
        details = {"destination": destination, "count": cancelled_count}
        record_event(session, actor, AuditAction.DELIVERIES_CANCELLED, details=details)
    return cancelled_count


def _validate_destination(settings: Settings, destination: str | None) -> None:
    if destination and settings.all_destinations and destination not in settings.all_destinations:
        raise NotFoundError(
            f"Unknown destination '{destination}'. Choose from {', '.join(settings.all_destinations)}."
        )


def _resolve_destinations(
    settings: Settings, run: Run, destination: str | None
) -> Mapping[str, Sequence[str]]:
    """Return the output types by destination name. Without configured destinations, use those of `run`."""
    outputs = {name: entry.outputs for name, entry in settings.all_destinations.items()} or run.destinations
    names = [destination] if destination else run.destinations
    return {name: outputs[name] for name in names if name in outputs}


def _queue_outputs(
    session: Session, run: Run, destinations: Mapping[str, Sequence[str]]
) -> Iterator[Delivery]:
    # A destination that receives this verdict must also receive a later verification of it.
    for related_run in filter(None, (run, run.reviewed_run)):
        related_run.destinations = {**destinations, **related_run.destinations}
    # A verification run writes only the reports; the outlines belong to the reviewed run.
    reviewed_outputs = run.reviewed_run.outputs if run.reviewed_run else []
    instances = {Path(instance.path).stem: instance for instance in [*reviewed_outputs, *run.outputs]}
    for name, output_types in destinations.items():
        for instance in filter(None, map(instances.get, output_types)):
            yield outbox.queue_result(session, instance.run or run, name, instance)


def _record_resend(session: Session, actor: str, delivery: Delivery) -> None:
    instance = delivery.instance
    details = {"destination": delivery.destination, "sop_instance_uid": instance.sop_instance_uid}
    record_event(session, actor, AuditAction.RESENT, slide=instance.slide, run=delivery.run, details=details)
