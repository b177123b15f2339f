"""Verifies the audit log's hash chain, and that it reaches the heads stored outside the database."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json, to_json
from sqlalchemy import Text, cast, func, select
from sqlalchemy.orm import Session

from db.audit import GENESIS, REDACTED_HASHES_KEY, AuditAction, ChainHead, compute_event_hash
from db.database import Database
from db.models import AuditEvent

EVENT_BATCH_SIZE = 5000


@dataclass
class ChainReport:
    """The outcome of a verification. The chain is intact if `errors` is empty."""

    event_count: int = 0
    redacted_count: int = 0
    head: ChainHead = GENESIS
    errors: list[str] = field(default_factory=list)


def verify_chain(
    database: Database, first_id: int, expected_head: ChainHead | None, progress: Callable[[int, int], None]
) -> ChainReport:
    """Verify the events from `first_id` on. `expected_head` is the head that an earlier check reported."""
    file_head = database.audit_head.read()  # before the events, to which a running service appends
    anchors = [(head, name) for head, name in ((file_head, "audit.head"), (expected_head, "--head")) if head]
    anchor_ids = {head.id for head, _ in anchors}
    report, errors, suspect_ids = ChainReport(), [], []
    head_id, head_hash = GENESIS if first_id == 1 else (first_id - 1, "")
    with database.open_read_session() as session:
        last_id = session.scalar(select(func.max(AuditEvent.id))) or 0
        for row in _iter_rows(session, first_id, last_id, progress):
            event_hash, previous_hash, event_id, _, _, action = row[:6]
            if event_id > head_id + 1:
                suffix = ", before a restore from a backup." if action == AuditAction.RESTORED else "."
                errors.append((event_id, _format_gap(head_id + 1, event_id - 1) + suffix))
            elif head_hash and previous_hash != head_hash:
                message = f"Event {event_id} does not follow from event {head_id}: one of them was replaced."
                errors.append((event_id, message))
            if not _has_matching_hash(row):
                suspect_ids.append(event_id)
            head_id, head_hash = event_id, event_hash
            report.event_count += 1
            if event_id in anchor_ids:
                errors += [
                    (
                        event_id,
                        f"Event {event_id} does not match {name}: the log was rewritten up to that event.",
                    )
                    for head, name in anchors
                    if head.id == event_id and head.hash != event_hash
                ]
        altered_ids, report.redacted_count = _classify_suspects(session, suspect_ids)
    errors += [(event_id, f"Event {event_id} was altered.") for event_id in altered_ids]
    report.head, report.errors = ChainHead(head_id, head_hash), [message for _, message in sorted(errors)]
    if (anchored_id := max(anchor_ids, default=0)) > head_id:
        report.errors.append(f"{_format_gap(head_id + 1, anchored_id)} from the end of the log.")
    if first_id > max(last_id, 1):
        report.errors.append(f"There is no event {first_id} to start from.")
    if last_id and not (file_head or database.audit_head.read()):
        report.errors.append(
            f"{database.audit_head.path} is missing or corrupt, so the newest events cannot be verified."
        )
    return report


def _format_gap(first_id: int, last_id: int) -> str:
    if first_id == last_id:
        return f"Event {first_id} is missing"
    return f"Events {first_id} to {last_id} are missing"


def _iter_rows(
    session: Session, first_id: int, last_id: int, progress: Callable[[int, int], None]
) -> Iterator[Sequence[Any]]:
    """Yield each event's hash and then its hashed columns, with the time and the details as text."""
    if session.get_bind().dialect.name == "sqlite":
        time_text = func.replace(AuditEvent.at, " ", "T", type_=Text)
    else:
        time_text = func.to_char(AuditEvent.at, 'YYYY-MM-DD"T"HH24:MI:SS.US', type_=Text)
    query = select(
        *(AuditEvent.hash, AuditEvent.previous_hash, AuditEvent.id, time_text + "+00:00"),
        *(AuditEvent.actor, AuditEvent.action, AuditEvent.patient_id, AuditEvent.accession),
        *(AuditEvent.slide_id, AuditEvent.run_id, AuditEvent.verdict, AuditEvent.model),
        *(cast(AuditEvent.details, Text), AuditEvent.salt),
    )
    query = query.where(AuditEvent.id <= last_id).order_by(AuditEvent.id).limit(EVENT_BATCH_SIZE)
    # A full verification has no lower bound, so that it finds events inserted before ID 1.
    batch_query = query if first_id == 1 else query.where(AuditEvent.id >= first_id)
    while rows := session.connection().execute(batch_query).all():
        yield from rows
        progress(rows[-1].id, last_id)
        batch_query = query.where(AuditEvent.id > rows[-1].id)


def _has_matching_hash(row: Sequence[Any]) -> bool:
    """Check `row` with a JSON encoder that is several times faster than that of `compute_event_hash`.

    A match is proof. A mismatch is not, because the two can encode nested details or floats differently.
    """
    try:
        fields = [*row[1:12], dict(sorted(from_json(row[12]).items()))]
        if row[13]:
            fields.append(row[13])
        return hashlib.sha256(to_json(fields, ensure_ascii=True)).hexdigest() == row[0]
    except (ValueError, TypeError, AttributeError):
        return False


def _classify_suspects(session: Session, event_ids: Sequence[int]) -> tuple[list[int], int]:
    """Return those of `event_ids` that were altered, and the number that were only redacted."""
    mismatches = {}
    for event_id in event_ids:
        event, digest = _load_event(session, event_id)
        if not event or digest != event.hash:
            mismatches[event_id] = digest
    # Read after the events, so that a concurrent erasure is seen in both or in this list only.
    redacted_hashes = list_redacted_hashes(session) if mismatches else set()
    altered_ids = [event_id for event_id, digest in mismatches.items() if digest not in redacted_hashes]
    return altered_ids, len(mismatches) - len(altered_ids)


def list_redacted_hashes(session: Session) -> set[str]:
    """Return the hashes of the redacted events, as intact REDACTED events recorded them."""
    hashes = set()
    for event_id in session.scalars(select(AuditEvent.id).filter_by(action=AuditAction.REDACTED)).all():
        event, digest = _load_event(session, event_id)
        if event and digest == event.hash:
            hashes.update(event.details[REDACTED_HASHES_KEY].values())
    return hashes


def _load_event(session: Session, event_id: int) -> tuple[Any, str]:
    """Return the event and its computed hash, or None if SQLite holds invalid text in a typed column."""
    with suppress(ValueError, TypeError):
        event = session.execute(select(AuditEvent.__table__).filter_by(id=event_id)).one()
        return event, compute_event_hash(event)
    return None, ""
