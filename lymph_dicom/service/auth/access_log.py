"""Audits read access over HTTP. Repeated requests of one kind count as one event."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from threading import Lock

from sqlalchemy.orm import Session

from db import audit
from db.database import Database
from db.models import Slide

REPEAT_INTERVAL_S = 600


class AccessLog:
    """Thread-safe. Each method commits its event before it returns, so call it before responding."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._recorded_at: dict[Hashable, float] = {}
        self._lock = Lock()

    def record_view(self, actor: str, slide_id: int, via: str, *, force: bool = False) -> None:
        """Record that `actor` viewed a slide. Without `force`, at most once in REPEAT_INTERVAL_S."""

        def write_event(session: Session) -> None:
            slide = session.get_one(Slide, slide_id)
            audit.record_event(session, actor, audit.AuditAction.VIEWED, slide=slide, details={"via": via})

        self._record_once((actor, slide_id), write_event, force)

    def record_search(
        self, actor: str, via: str, conditions: Mapping[str, str], slide_ids: Sequence[int]
    ) -> None:
        """Record the keys of `conditions` and the slides that a search returned, unless it is a repetition.

        The values are omitted: free text may name a patient, and would outlast the erasure of that patient.
        """
        keys = sorted(key for key, value in conditions.items() if value)

        def write_event(session: Session) -> None:
            slide = session.get(Slide, slide_ids[0]) if len(slide_ids) == 1 else None
            details = {"via": via, "keys": keys, "slide_ids": slide_ids}
            audit.record_event(session, actor, audit.AuditAction.SEARCHED, slide=slide, details=details)

        self._record_once((actor, via, *conditions.items(), *slide_ids), write_event, force=False)

    def _record_once(self, key: Hashable, write_event: Callable[[Session], None], force: bool) -> None:
        cutoff = time.monotonic() - REPEAT_INTERVAL_S

        def is_recorded() -> bool:
            return not force and self._recorded_at.get(key, cutoff) > cutoff

        if is_recorded():
            return
        with self._lock:  # a viewer's first requests are concurrent
            if is_recorded():
                return
            with self._database.begin_write_transaction() as session:
                write_event(session)
            recent = {other: moment for other, moment in self._recorded_at.items() if moment > cutoff}
            self._recorded_at = recent | {key: time.monotonic()}
