"""The transaction and report that `correct`, `withdraw` and `delete` share."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from db.audit import AuditAction
from db.database import Database
from db.models import AuditEvent, Delivery, Instance, Run, Slide
from db.queries.filters import split_into_batches
from db.queries.statistics import UNDELIVERED_STATES
from db.states import DeliveryState
from db.transitions import mark_delivery_cancelled
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import LymphDicomError

Record = dict[str, Any]


@dataclass
class ChangeReport:
    """What a change did, or what it would do in a dry run."""

    slide_ids: list[int] = field(default_factory=list)
    removed_results: list[Record] = field(default_factory=list)
    rejection_notes: list[Record] = field(default_factory=list)
    manual_removals: list[Record] = field(default_factory=list)  # copies that a destination still has
    new_run_ids: list[int] = field(default_factory=list)
    delivery_ids: list[int] = field(default_factory=list)  # of the rejection notes
    instance_count: int = 0

    def add_result(self, run: Run) -> None:
        """Record that the result of `run`, if it has one, is removed."""
        if run.result:
            self.removed_results.append(
                {"slide": run.slide_id, "run": run.number, "verdict": run.result.verdict}
                | {"verified_by": run.verified_by}
            )


@dataclass(frozen=True)
class Change:
    """The context of one change. In a dry run, no file may be written."""

    session: Session
    settings: Settings
    actor: str
    reason: str
    is_dry_run: bool = False
    report: ChangeReport = field(default_factory=ChangeReport)


class _DryRunRollback(Exception):
    pass


def validate_data_owner(database: Database) -> None:
    """Reject another user, such as root, because the service could not read the files that it writes."""
    root = database.data_directory.root
    if os.geteuid() != database.data_directory.results.stat().st_uid:
        raise LymphDicomError(f"This user does not own {root}. Run the command as the service's user.")


@contextmanager
def begin_change(
    database: Database, settings: Settings, actor: str, reason: str, is_dry_run: bool
) -> Iterator[Change]:
    """Open a write transaction. A dry run executes the same code and rolls back, so it cannot differ."""
    validate_data_owner(database)
    with suppress(_DryRunRollback), database.begin_write_transaction() as session:
        yield Change(session, settings, actor, reason, is_dry_run)
        if is_dry_run:
            raise _DryRunRollback


def list_merged_slides(session: Session, slides: Collection[Slide]) -> set[Slide]:
    """Return `slides` and the slides that were merged into them, which still have their own results."""
    slide_ids = {slide.id for slide in slides}
    query = select(AuditEvent.slide_id, AuditEvent.details).filter_by(action=AuditAction.MERGED)
    for slide_id, details in session.execute(query.order_by(AuditEvent.id.desc())):
        if slide_id and details.get("into_slide_id") in slide_ids:
            slide_ids.add(slide_id)
    return {session.get_one(Slide, slide_id) for slide_id in slide_ids}


def list_deliveries(session: Session, instances: Sequence[Instance]) -> list[Delivery]:
    """Return the deliveries of `instances`."""
    return [
        delivery
        for batch in split_into_batches([instance.id for instance in instances])
        for delivery in session.scalars(select(Delivery).where(Delivery.instance_id.in_(batch)))
    ]


def cancel_deliveries(session: Session, instances: Sequence[Instance]) -> dict[str, list[Instance]]:
    """Cancel the open deliveries of `instances`, and return by destination those that it may have."""
    # A resend resets a delivery's state, so earlier successes are taken from the audit log.
    slide_ids = {instance.slide_id for instance in instances}
    query = select(AuditEvent.details).filter_by(action=AuditAction.DELIVERED)
    delivered_pairs = {
        (details.get("destination"), details.get("sop_instance_uid"))
        for details in session.scalars(query.where(AuditEvent.slide_id.in_(slide_ids - {None})))
    }
    copies: dict[str, list[Instance]] = {}
    for delivery in list_deliveries(session, instances):
        was_delivered = (delivery.destination, delivery.instance.sop_instance_uid) in delivered_pairs
        # A pending delivery may be in transit, or its acknowledgment may have been lost.
        if was_delivered or delivery.state not in (DeliveryState.FAILED, DeliveryState.CANCELLED):
            copies.setdefault(delivery.destination, []).append(delivery.instance)
        if delivery.state in UNDELIVERED_STATES:
            mark_delivery_cancelled(delivery)
    return copies


def describe_copies(destination: str, instances: Sequence[Instance]) -> list[Record]:
    """Return the records by which an administrator finds `instances` in `destination`."""
    return [
        {"destination": destination, "study_uid": instance.study_uid, "series_uid": instance.series_uid}
        | {"sop_instance_uid": instance.sop_instance_uid}
        for instance in instances
    ]
