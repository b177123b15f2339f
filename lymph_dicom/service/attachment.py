"""Lets a command store instances and wait for their results, whether or not a service is running."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

from db import transitions
from db.database import Database
from db.liveness import is_service_running
from db.models import Slide
from db.queries.instances import find_instances_by_uid
from db.states import DeliveryState, InstanceState, RunState, SlideState
from lymph_dicom import PRODUCT_NAME
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import LymphDicomError
from lymph_dicom.service.app import run_service
from lymph_dicom.service.database import connect_database, open_database
from storescp.storage import InstanceStore

POLL_INTERVAL_S = 0.2
LIVENESS_TIMEOUT_S = 60  # long enough for a restart


@contextmanager
def attach_service(settings: Settings) -> Iterator[InstanceStore]:
    """Yield an InstanceStore of the running service. If there is none, run one until the block ends."""
    if settings.data_dir.exists() and os.geteuid() != settings.data_dir.stat().st_uid:
        raise LymphDicomError(
            f"{settings.data_dir} belongs to another user, whose service could not read the new files. "
            "Run this command as that user."
        )
    if _has_running_service(settings):
        with closing(open_database(settings)) as database:
            yield InstanceStore(database, settings, PRODUCT_NAME, on_stored=database.notify_service)
    else:
        # Only C-MOVE and storage commitment need the configured port, which another program may be using.
        is_called_back = any(
            entry.commitment or entry.retrieve == "c-move" for entry in settings.all_destinations.values()
        )
        with run_service(settings if is_called_back else settings.model_copy(update={"port": 0})) as service:
            yield service.node.instance_store


def _has_running_service(settings: Settings) -> bool:
    with closing(connect_database(settings)) as database:
        return is_service_running(database)


def wait_for_slides(
    database: Database,
    sop_instance_uids: Sequence[str],
    progress: Callable[[int, int], None],
    *,
    wait: bool,
    is_complete: bool,
) -> list[int]:
    """Return the IDs of the slides of `sop_instance_uids`, once those that are stored have been indexed.

    `is_complete` means that no more instances are expected, which ends the quiet periods. With `wait`, this
    returns when each slide needs a user's action, or has a finished run whose deliveries were attempted.
    """
    slide_ids = _wait_for_indexing(database, sop_instance_uids)
    remaining_ids = slide_ids
    while remaining_ids:
        with database.begin_write_transaction() as session:
            # A slide is missing if it was deleted in the meantime.
            slides = [slide for slide_id in remaining_ids if (slide := session.get(Slide, slide_id))]
            settling_slides = [
                slide
                for slide in slides
                if slide.state in (SlideState.ARRIVING, SlideState.SETTLING)
                and is_complete
                and not slide.quiet_period_elapsed
            ]
            for slide in settling_slides:
                slide.quiet_period_elapsed = True
                transitions.mark_slide_changed(slide)
            remaining_ids = [slide.id for slide in slides if wait and _is_in_progress(slide)]
        if settling_slides:
            database.notify_service()
        progress(len(slide_ids) - len(remaining_ids), len(slide_ids))
        if remaining_ids:
            _sleep_while_service_runs(database)
    return slide_ids


def _wait_for_indexing(database: Database, sop_instance_uids: Sequence[str]) -> list[int]:
    while True:
        with database.open_read_session() as session:
            instances = find_instances_by_uid(session, sop_instance_uids).values()
        if all(instance.state != InstanceState.RECEIVED for instance in instances):
            return sorted({instance.slide_id for instance in instances if instance.slide_id})
        _sleep_while_service_runs(database)


def _is_in_progress(slide: Slide) -> bool:
    run = slide.current_run
    return (
        slide.state in (SlideState.ARRIVING, SlideState.SETTLING)
        or bool(run and run.state in (RunState.QUEUED, RunState.RUNNING))
        or any(
            row.state == DeliveryState.PENDING and not row.attempt_count
            for row in (run.deliveries if run else ())
        )
    )


def _sleep_while_service_runs(database: Database) -> None:
    """Sleep for one poll interval, or raise if the service stays stopped for LIVENESS_TIMEOUT_S."""
    deadline = time.monotonic() + LIVENESS_TIMEOUT_S
    time.sleep(POLL_INTERVAL_S)
    while not is_service_running(database):
        if time.monotonic() > deadline:
            raise LymphDicomError(
                "The service has stopped. The slides are stored, and resume at its next start."
            )
        time.sleep(POLL_INTERVAL_S)
