"""Appends to the audit log. Each event's hash covers the previous hash, and a file stores the newest."""

import fcntl
import hashlib
import json
import logging
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from db.models import AuditEvent, Run, Slide
from db.types import get_utc_now, sanitize_text

SERVICE_ACTOR = "service"  # the actor of events that no user or peer requested
REDACTED_HASHES_KEY = "event_hashes"  # in the details of a REDACTED event

log = logging.getLogger(__name__)


class AuditAction(StrEnum):
    """The values of `audit_events.action`. They are stored and hashed, so they never change."""

    RECEIVED = "received"
    REFUSED = "refused"
    COMMITMENT_ASKED = "commitment-asked"
    MATCHED = "matched"
    UNMATCHED = "unmatched"
    IGNORED = "ignored"
    UNREADABLE = "unreadable"
    HELD = "held"
    MERGED = "merged"
    FETCHED = "fetched"
    FETCH_FAILED = "fetch-failed"
    QUEUED = "queued"
    ANALYZED = "analysed"
    FAILED = "failed"
    INTERRUPTED = "interrupted"
    CANCELLED = "cancelled"
    DELIVERED = "delivered"
    DELIVERY_FAILED = "delivery-failed"
    COMMITTED = "committed"
    PURGED = "purged"
    STARTED = "started"
    STOPPED = "stopped"
    SIGNED_IN = "signed-in"
    VIEWED = "viewed"
    SEARCHED = "searched"
    VERIFIED = "verified"
    REPROCESSED = "reprocessed"
    RESENT = "resent"
    DELIVERIES_CANCELLED = "deliveries-cancelled"
    EXPORTED = "exported"
    BACKED_UP = "backed-up"
    RESTORED = "restored"
    UPGRADED = "upgraded"
    CORRECTED = "corrected"
    WITHDRAWN = "withdrawn"
    RECALLED = "recalled"
    DELETED = "deleted"
    REDACTED = "redacted"
    TOKEN_ISSUED = "token-issued"
    TOKEN_REVOKED = "token-revoked"


class ChainHead(NamedTuple):
    """The ID and hash of the last event of a hash chain."""

    id: int
    hash: str


GENESIS = ChainHead(0, "0" * 64)


@dataclass(frozen=True)
class HeadFile:
    """The chain head outside the database. Written after the commit, it can lag but never lead."""

    path: Path

    def read(self) -> ChainHead | None:
        """Return the stored head, or None if the file is missing or corrupt."""
        try:
            with self.path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                return _parse_head(file.read())
        except FileNotFoundError:
            return None

    def advance_head(self, head: ChainHead) -> None:
        """Store `head` if it is newer. The write is in place, so it succeeds on a full disk."""
        with os.fdopen(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if head.id > (_parse_head(file.read()) or GENESIS).id:
                file.seek(0)
                file.write(f"{head.id:020} {head.hash}\n".encode())
                file.truncate()


def _parse_head(line: bytes) -> ChainHead | None:
    try:
        event_id, digest = line.decode().split()
        return ChainHead(int(event_id), digest)
    except ValueError:
        return None


def compute_event_hash(event: Any) -> str:
    """Return the SHA-256 of `event`, an AuditEvent or a row with the same attributes."""
    fields = [
        *(event.previous_hash, event.id, event.at.isoformat(timespec="microseconds")),
        *(event.actor, event.action, event.patient_id, event.accession, event.slide_id, event.run_id),
        *(event.verdict, event.model, event.details),
    ]
    if event.salt:  # Events of release 0.1.0 have none.
        fields.append(event.salt)
    return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def record_event(
    session: Session,
    actor: str,
    action: AuditAction,
    *,
    slide: Slide | None = None,
    run: Run | None = None,
    patient_id: str | None = None,
    accession: str | None = None,
    details: Mapping[str, object] | None = None,
) -> None:
    """Append an event in the write transaction of `session`.

    `run` implies its slide, and a slide overrides `patient_id` and `accession` with those of its case.
    The keys of `details` are a stored format that users query.
    """
    session.flush()
    slide = run.slide if run else slide
    if slide:
        patient_id, accession = slide.case.patient_id, slide.case.accession
    verdict, model = _get_verdict_and_model(run, action)
    if run and run.verified_by and action != AuditAction.ANALYZED:
        details = {**(details or {}), "verified_by": run.verified_by}
    previous = _get_chain_head(session)
    event = AuditEvent(
        id=previous.id + 1,
        at=get_utc_now(),
        actor=sanitize_text(actor),
        action=action,
        patient_id=patient_id and sanitize_text(patient_id),
        accession=accession and sanitize_text(accession),
        slide_id=slide and slide.id,
        run_id=run and run.id,
        verdict=verdict and sanitize_text(verdict),
        model=model and sanitize_text(model),
        details=json.loads(json.dumps(details or {}, default=str)),
        # Erased with the identifiers, so that they cannot be recovered by guessing against the hash.
        salt=secrets.token_hex(16),
        previous_hash=previous.hash,
    )
    event.hash = compute_event_hash(event)
    session.add(event)
    session.info["newest_event"] = ChainHead(event.id, event.hash)


def _get_verdict_and_model(run: Run | None, action: AuditAction) -> tuple[str | None, str | None]:
    """Attribute each verdict to its author: a model is never named beside a reviewer's verdict."""
    if run and run.verified_by and action != AuditAction.ANALYZED:
        return run.verified_verdict, None
    if not (run and run.result):
        return None, None
    return run.result.summary["verdict"] if run.verified_by else run.result.verdict, run.result.model_name


def _get_chain_head(session: Session) -> ChainHead:
    query = select(AuditEvent.id, AuditEvent.hash).order_by(AuditEvent.id.desc()).limit(1)
    database_head = ChainHead(*(session.execute(query).first() or GENESIS))
    file_head = session.info["audit_head"].read() or GENESIS
    # The file takes precedence, so that new events cannot conceal a removed or rewritten last event.
    return file_head if file_head.id >= database_head.id else database_head


def write_head_file(session: Session) -> None:
    """Store the newest event of `session` in the head file. Call this after the commit."""
    if head := session.info.get("newest_event"):
        try:
            session.info["audit_head"].advance_head(head)
        except OSError as error:  # The commit is durable, and the next event updates the file.
            log.error("Cannot write the audit log's head file: %s", error)
