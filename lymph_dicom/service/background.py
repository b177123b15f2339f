"""Background threads that repeat one step function, and their retry intervals."""

import logging
import threading
from collections.abc import Callable
from datetime import datetime

from sqlalchemy.exc import DBAPIError

from db.types import get_utc_now
from lymph_dicom.config.logging import format_database_error

RETRY_INTERVAL_S = 2
MAX_BACKOFF_S = 60

log = logging.getLogger(__name__)


def compute_backoff_s(failure_count: int, initial_s: float = 1, max_s: float = MAX_BACKOFF_S) -> float:
    """Return `initial_s` after the first failure, doubled after each further one, up to `max_s`."""
    return min(initial_s * 2 ** min(failure_count - 1, 30), max_s)


def compute_delay_s(due_at: datetime | None) -> float | None:
    """Convert `due_at` to the return value of a step function."""
    return max((due_at - get_utc_now()).total_seconds(), 0) if due_at else None


class BackgroundTask(threading.Thread):
    """Calls `step` repeatedly until `stop` is called.

    `step` returns the seconds until its next call, or None to wait for `wake_task`. It is called at least
    every `max_sleep_s`, because a notification from another process can be lost.
    """

    def __init__(self, name: str, step: Callable[[], float | None], max_sleep_s: float = 30) -> None:
        super().__init__(name=name, daemon=True)
        self.is_stopping = False
        self._step = step
        self._max_sleep_s = max_sleep_s
        self._wake_event = threading.Event()

    def run(self) -> None:
        failure_count = 0
        while not self.is_stopping:
            try:
                delay_s, failure_count = self._step(), 0
            except Exception as error:
                # Pending work is recorded in the database, so a retry loses nothing.
                if isinstance(error, DBAPIError):
                    log.warning("%s is waiting for the database: %s", self.name, format_database_error(error))
                else:
                    log.exception("%s failed, and will be retried", self.name)
                failure_count += 1
                delay_s = compute_backoff_s(failure_count, max_s=10)
            self._wake_event.wait(self._max_sleep_s if delay_s is None else min(delay_s, self._max_sleep_s))
            self._wake_event.clear()

    def wake_task(self) -> None:
        self._wake_event.set()

    def stop(self) -> None:
        self.is_stopping = True
        self.wake_task()
