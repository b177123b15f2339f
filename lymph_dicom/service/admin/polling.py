"""Waits for queued runs and deliveries. If no service is running, the calling process executes them."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Row

from db.database import Database
from db.liveness import is_service_running
from db.queries import records
from db.states import DeliveryState
from lymph_dicom.analyses.base import ProgressCallback
from lymph_dicom.config.settings import Settings
from lymph_dicom.net.connection import PeerConnection
from lymph_dicom.service.delivery.worker import DeliveryWorker
from lymph_dicom.service.jobs.executor import RunExecutor, requeue_orphaned_runs

POLL_INTERVAL_S = 0.2
STALL_TIMEOUT_S = 60


def _is_data_owner(database: Database) -> bool:
    """Return whether this user owns the results. The service cannot read files that another user writes."""
    return os.geteuid() == database.data_directory.results.stat().st_uid


def wait_for_runs(
    database: Database, settings: Settings, run_ids: Sequence[int], progress: ProgressCallback
) -> None:
    """Wait until `run_ids` have finished. Returns early if neither a service nor this user can run them."""
    executor = None
    try:
        while True:
            with database.open_read_session() as session:
                unfinished_ids = records.list_unfinished_run_ids(session).intersection(run_ids)
            progress(len(run_ids) - len(unfinished_ids), len(run_ids))
            if not unfinished_ids:
                return
            if not is_service_running(database):
                if not _is_data_owner(database):
                    return
                executor = executor or RunExecutor(database, settings)
                requeue_orphaned_runs(database, settings)
                if executor.run_step() == 0:
                    continue
            time.sleep(POLL_INTERVAL_S)
    finally:
        if executor:
            executor.terminate_worker()


def wait_for_deliveries(
    database: Database, settings: Settings, delivery_ids: Sequence[int], progress: ProgressCallback
) -> None:
    """Wait until each of `delivery_ids` has been attempted once. The service retries those that fail."""
    workers = {
        name: DeliveryWorker(
            name, PeerConnection(destination, settings.ae_title), database, on_sent=lambda: None
        )
        for name, destination in settings.all_destinations.items()
    }
    remaining_count, progressed_at = len(delivery_ids), time.monotonic()
    # The timeout is needed because the running service's settings may lack one of these destinations.
    while time.monotonic() - progressed_at < STALL_TIMEOUT_S:
        with database.open_read_session() as session:
            rows = records.list_delivery_states(session, delivery_ids)
        unattempted = [
            row.destination for row in rows if row.state == DeliveryState.PENDING and not row.attempt_count
        ]
        progress(len(rows) - len(unattempted), len(rows))
        if len(unattempted) < remaining_count:
            remaining_count, progressed_at = len(unattempted), time.monotonic()
        if unattempted and is_service_running(database):
            time.sleep(POLL_INTERVAL_S)
        elif local_destinations := workers.keys() & unattempted:
            for name in local_destinations:
                workers[name].run_step()
        else:
            return


def summarize_deliveries(database: Database, delivery_ids: Sequence[int]) -> list[dict[str, Any]]:
    """Group `delivery_ids` by destination, state and message, and flag the groups whose attempt failed."""
    with database.open_read_session() as session:
        rows = records.list_delivery_states(session, delivery_ids)
    counts = Counter((row.destination, row.state, row.message, _has_failed_attempt(row)) for row in rows)
    return [
        {
            "destination": name,
            "state": state,
            "count": delivery_count,
            "message": message,
            "failed": has_failed,
        }
        for (name, state, message, has_failed), delivery_count in sorted(counts.items())
    ]


def _has_failed_attempt(row: Row) -> bool:
    return row.state == DeliveryState.FAILED or (row.state == DeliveryState.PENDING and row.attempt_count > 0)
