"""Constructs and starts the service's components, and stops them in an order that loses nothing."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from threading import Event

from sqlalchemy.exc import DBAPIError

from db import audit
from db.database import Database
from db.notifications import listen_for_notifications
from db.storage import DataDirectory
from lymph_dicom import __version__
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import require_extra
from lymph_dicom.service.background import RETRY_INTERVAL_S, BackgroundTask
from lymph_dicom.service.corrections.correction import adopt_resent_slide
from lymph_dicom.service.corrections.removal import finish_removals
from lymph_dicom.service.database import acquire_service_lock, open_database
from lymph_dicom.service.dicom_node import DicomNode
from lymph_dicom.service.jobs.executor import RunExecutor, requeue_orphaned_runs
from lymph_dicom.service.jobs.scheduler import Scheduler

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Service:
    settings: Settings
    database: Database
    node: DicomNode


@contextmanager
def run_service(settings: Settings) -> Iterator[Service]:
    """Run the service on background threads for the duration of the `with` block."""
    with ExitStack() as stack:
        stack.enter_context(acquire_service_lock(DataDirectory(settings.data_dir)))
        database = stack.enter_context(closing(open_database(settings, upgrade=True)))
        executor_count = 1 if settings.broker_url else settings.workers
        executors = [RunExecutor(database, settings) for _ in range(executor_count)]
        for executor in executors:
            stack.callback(executor.terminate_worker)
        analysis_info = executors[0].describe_analyses()

        scheduler = Scheduler(
            database,
            settings,
            analysis_info,
            lambda: node.instance_store.transfers.list_transfers(),
            adopt_slide=adopt_resent_slide,
        )
        scheduler_task = BackgroundTask("Scheduler", scheduler.run_step)
        tasks = [scheduler_task, BackgroundTask("Lease monitor", lambda: _check_leases(database, settings))]
        tasks.append(BackgroundTask("File removal", lambda: finish_removals(database)))
        if settings.broker_url:
            executors.pop().terminate_worker()  # it was needed only to check the models
            tasks.append(_create_dispatcher_task(database, settings))
        else:
            requeue_orphaned_runs(database, settings, even_if_leased=True)
            tasks += [BackgroundTask("Run executor", executor.run_step) for executor in executors]

        node: DicomNode = stack.enter_context(DicomNode(settings, database, scheduler_task.wake_task))
        stack.enter_context(
            _relay_notifications(database, [node.wake_tasks, *(task.wake_task for task in tasks)])
        )
        for task in tasks:
            task.start()
        stack.callback(_drain_tasks, tasks, executors, database, settings.drain_timeout)
        with database.begin_write_transaction() as session:
            audit.record_event(
                session, audit.SERVICE_ACTOR, audit.AuditAction.STARTED, details={"version": __version__}
            )
        log.info(
            "Listening as %s on %s:%d, with data in %s",
            settings.ae_title,
            settings.host,
            node.port,
            settings.data_dir,
        )
        if not settings.all_destinations:
            log.warning("No destination is set, so results are not delivered. Set pacs or destinations")
        yield Service(settings, database, node)
    log.info("Stopped")


def _create_dispatcher_task(database: Database, settings: Settings) -> BackgroundTask:
    require_extra("cluster", "celery")
    from lymph_dicom.service.jobs.celery_backend import CeleryDispatcher

    return BackgroundTask("Celery dispatcher", CeleryDispatcher(database, settings).run_step)


def _check_leases(database: Database, settings: Settings) -> float:
    requeue_orphaned_runs(database, settings)
    return settings.lease / 2


@contextmanager
def _relay_notifications(database: Database, callbacks: Sequence[Callable[[], None]]) -> Iterator[None]:
    """Call `callbacks` whenever any process calls `Database.notify_service`."""
    stop_event = Event()

    def run_callbacks() -> None:
        for callback in callbacks:
            callback()

    task = BackgroundTask(
        "Notification listener",
        lambda: listen_for_notifications(database.engine, database.data_directory, run_callbacks, stop_event),
    )
    task.start()
    try:
        yield
    finally:
        task.stop()
        stop_event.set()
        database.notify_service()
        task.join(RETRY_INTERVAL_S)


def _drain_tasks(
    tasks: Sequence[BackgroundTask], executors: Sequence[RunExecutor], database: Database, timeout_s: float
) -> None:
    """Give running analyses `timeout_s` to finish. Unfinished and queued runs resume after the next start."""
    log.info("Stopping: work in progress has %g s to finish", timeout_s)
    deadline = time.monotonic() + timeout_s
    for task in tasks:
        task.stop()
    for task in tasks:
        task.join(max(0, deadline - time.monotonic()))
    for executor in executors:
        executor.terminate_worker()
    for task in tasks:
        task.join(RETRY_INTERVAL_S)
    with suppress(DBAPIError), database.begin_write_transaction() as session:
        audit.record_event(session, audit.SERVICE_ACTOR, audit.AuditAction.STOPPED)
