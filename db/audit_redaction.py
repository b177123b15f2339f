"""Erases identifiers from audit events, so that the chain still verifies and shows the erasure.

A redacted event keeps its original hash, which links the chain. A later REDACTED event lists the hash of
its remaining columns, so any other change to it is still detected.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import Row, Text, cast, select, text
from sqlalchemy.orm import Session

from db.audit import REDACTED_HASHES_KEY, AuditAction, compute_event_hash, record_event
from db.audit_chain import list_redacted_hashes
from db.models import AuditEvent
from db.queries.search import stream_rows

# These record an erasure. They contain no identifier, and verification depends on them.
PERMANENT_ACTIONS = (AuditAction.DELETED, AuditAction.REDACTED)


@dataclass(frozen=True)
class Identifiers:
    """What is being erased."""

    slide_ids: Collection[int]
    uids: Collection[str]
    patient_ids: Collection[str]
    texts: Collection[str]  # patient IDs, names, accession numbers and labels that no remaining slide has


def compile_word_pattern(words: Collection[str]) -> re.Pattern[str]:
    """Return a pattern that finds any of `words` as a whole word, ignoring case."""
    alternatives = "|".join(map(re.escape, filter(None, words))) or "(?!)"
    return re.compile(rf"(?<![\w-])(?<!\w\.)(?:{alternatives})(?![\w-]|\.\d)", re.IGNORECASE)


def list_matching_event_ids(session: Session, identifiers: Identifiers) -> list[int]:
    """Return the events that refer to `identifiers`. Details are free-form, so this reads the whole log."""
    pattern = compile_word_pattern(identifiers.texts)

    def is_match(event: Row) -> bool:
        if event.slide_id in identifiers.slide_ids or event.patient_id in identifiers.patient_ids:
            return True
        if event.slide_id:
            return False
        strings = list(_iter_strings(json.loads(event.details)))
        if any(string in identifiers.uids for string in strings):
            return True
        # The text of another patient's event may equal one of these by chance, such as the label "A1".
        if event.patient_id and event.action not in (AuditAction.EXPORTED, AuditAction.SEARCHED):
            return False
        return any(map(pattern.search, filter(None, [event.patient_id, event.accession, *strings])))

    columns = (
        AuditEvent.id,
        AuditEvent.action,
        AuditEvent.slide_id,
        AuditEvent.patient_id,
        AuditEvent.accession,
    )
    query = select(*columns, cast(AuditEvent.details, Text).label("details"))
    events = stream_rows(session, query.where(AuditEvent.action.not_in(PERMANENT_ACTIONS)))
    return [event.id for event in events if is_match(event)]


def _iter_strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(child)


def redact_events(session: Session, actor: str, event_ids: Collection[int]) -> None:
    """Clear the patient, accession, verdict and details of `event_ids`, and append a REDACTED event."""
    events = [session.get_one(AuditEvent, event_id) for event_id in sorted(event_ids)]
    redacted_hashes = list_redacted_hashes(session)
    hashes = {}
    for event in events:
        is_intact = (digest := compute_event_hash(event)) == event.hash or digest in redacted_hashes
        event.patient_id = event.accession = event.verdict = event.salt = None
        event.details = {}
        if is_intact:  # An event that was altered before must still be reported afterwards.
            hashes[str(event.id)] = compute_event_hash(event)
    with _suspend_append_only_trigger(session):
        session.flush()
    record_event(session, actor, AuditAction.REDACTED, details={REDACTED_HASHES_KEY: hashes})


@contextmanager
def _suspend_append_only_trigger(session: Session) -> Iterator[None]:
    """Allow updates in this transaction only. DDL is transactional, so a rollback restores the trigger."""
    connection = session.connection()
    if connection.dialect.name == "sqlite":
        query = text("SELECT sql FROM sqlite_master WHERE name = 'audit_events_no_update'")
        restore_statement = connection.scalar(query)
        connection.exec_driver_sql("DROP TRIGGER IF EXISTS audit_events_no_update")
    else:
        restore_statement = "ALTER TABLE audit_events ENABLE TRIGGER USER"
        connection.exec_driver_sql("ALTER TABLE audit_events DISABLE TRIGGER USER")
    yield
    if restore_statement:
        connection.exec_driver_sql(restore_statement)
