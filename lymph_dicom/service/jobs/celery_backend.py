"""Workers on other hosts, under Celery. The broker only notifies them; the queue is the database."""

import logging
import socket
import time
from contextlib import suppress
from queue import SimpleQueue
from threading import Event
from uuid import uuid4

from celery import Celery, signals
from kombu.exceptions import OperationalError
from sqlalchemy.exc import DBAPIError

from db.database import Database
from db.queries import runs
from lymph_dicom.config.logging import format_database_error
from lymph_dicom.config.settings import Settings
from lymph_dicom.service.background import RETRY_INTERVAL_S
from lymph_dicom.service.jobs.executor import RunExecutor

QUEUE_NAME = "lymph-dicom"
TASK_NAME = "lymph_dicom.run_queued"
MAX_TASKS_PER_STEP = 256
BROKER_TIMEOUT_S = 5  # by default, the Redis client waits forever

log = logging.getLogger(__name__)


def _create_app(settings: Settings) -> Celery:
    assert settings.broker_url
    app = Celery(QUEUE_NAME, broker=settings.broker_url.get_secret_value(), fixups=[], set_as_current=False)
    app.conf.update(
        task_default_queue=QUEUE_NAME,
        task_ignore_result=True,
        task_publish_retry=False,
        accept_content=["json"],
        # RabbitMQ closes the channel of a worker that leaves a task unacknowledged for 30 minutes.
        broker_channel_error_retry=True,
        broker_transport_options={
            "socket_timeout": BROKER_TIMEOUT_S,
            "socket_connect_timeout": BROKER_TIMEOUT_S,
        },
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        # With both, a busy worker reserves no further task, so an idle worker receives it.
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
    )
    return app


class CeleryDispatcher:
    """Sends a task for each due run, and another every half lease in case the broker has lost them."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._app = _create_app(settings)
        self._resend_interval_s = settings.lease / 2
        self._dispatched_attempts: set[tuple[int, int]] = set()
        self._last_sent_at = 0.0

    def run_step(self) -> float | None:
        with self._database.open_read_session() as session:
            due_attempts, next_due_at = set(runs.list_due_runs(session)), runs.find_next_due_time(session)
        task_count = len(due_attempts - self._dispatched_attempts)
        if due_attempts and time.monotonic() - self._last_sent_at > self._resend_interval_s:
            task_count = max(task_count, 1)
        try:
            for _ in range(min(task_count, MAX_TASKS_PER_STEP)):
                self._app.send_task(TASK_NAME)
                self._last_sent_at = time.monotonic()
        except OperationalError as error:
            log.warning("Runs wait for the broker: %s", error)
            return RETRY_INTERVAL_S
        self._dispatched_attempts = due_attempts
        return RETRY_INTERVAL_S if next_due_at else None


def run_celery_worker(database: Database, settings: Settings) -> None:
    """Execute runs until SIGTERM or Ctrl-C, and then finish those in progress."""
    executors = [RunExecutor(database, settings) for _ in range(settings.workers)]
    idle_executors: SimpleQueue[RunExecutor] = SimpleQueue()
    stop_event = Event()
    app = _create_app(settings)

    @app.task(name=TASK_NAME)
    def execute_queued_runs() -> None:
        executor = idle_executors.get()
        try:
            while not stop_event.is_set() and executor.run_step() == 0:
                pass
        except DBAPIError as error:
            log.warning("The worker waits for the database: %s", format_database_error(error))
        finally:
            idle_executors.put(executor)

    signals.setup_logging.connect(lambda **_: None, weak=False)  # or Celery replaces the log configuration
    signals.worker_shutting_down.connect(lambda **_: stop_event.set(), weak=False)
    signals.worker_ready.connect(lambda **_: log.info("The worker is ready"), weak=False)
    try:
        for executor in executors:
            executor.describe_analyses()
            executor.prepare_worker()
            idle_executors.put(executor)
        with suppress(KeyboardInterrupt):
            app.Worker(
                hostname=f"{uuid4().hex[:8]}@{socket.gethostname()}",
                pool="threads",
                concurrency=len(executors),
                quiet=True,
                redirect_stdouts=False,
                without_gossip=True,
                without_heartbeat=True,
                without_mingle=True,
            ).start()
    finally:
        for executor in executors:
            executor.terminate_worker()
