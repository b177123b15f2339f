"""Leases runs from the queue, executes them in a worker process and commits their outcomes."""

import logging
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from threading import Event

from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from db.database import Database
from db.models import Run
from db.queries import runs
from db.states import IssueCode, RunState
from db.storage import ensure_private_directory, fsync_paths
from db.types import get_utc_now
from lymph_dicom.analyses.base import AnalysisConfig
from lymph_dicom.config.logging import format_database_error
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import LymphDicomError, ModelError, RegionError, SlideError, TransientError
from lymph_dicom.service.background import RETRY_INTERVAL_S
from lymph_dicom.service.jobs import lifecycle
from lymph_dicom.service.jobs.messages import LoadedAnalysisInfo, RunRequest, StorageUnavailableError
from lymph_dicom.service.jobs.process import WorkerLostError, WorkerProcess
from lymph_dicom.service.jobs.requests import build_run_request
from lymph_dicom.service.routing import list_analysis_configs
from lymph_dicom.slides import errors as slide_errors

TASKS_MODULE = "lymph_dicom.service.jobs.tasks"  # not imported, so its libraries stay out of this process
HEARTBEAT_INTERVAL_S = 5
MODEL_LOAD_TIMEOUT_S = 600
ISSUE_CODES: dict[type, IssueCode] = {
    slide_errors.CorruptSlideError: IssueCode.SLIDE_CORRUPT,
    slide_errors.IncompleteSlideError: IssueCode.LEVEL_INCOMPLETE,
    slide_errors.LowResolutionError: IssueCode.RESOLUTION_TOO_LOW,
    slide_errors.PixelSpacingError: IssueCode.PIXEL_SPACING_INVALID,
    slide_errors.UnsupportedFormatError: IssueCode.SLIDE_UNSUPPORTED,
    SlideError: IssueCode.SLIDE_REJECTED,
    RegionError: IssueCode.ROI_REJECTED,
    ModelError: IssueCode.ANALYSIS_UNAVAILABLE,
    LymphDicomError: IssueCode.RUN_FAILED,
}

log = logging.getLogger(__name__)

OutcomeRecorder = Callable[[Session, Run], None]


class RunExecutor:
    """Its worker process only writes files. Every commit is made here, under the attempt's lease."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._settings = settings
        self._process = WorkerProcess()
        self._has_loaded_models = False
        self._terminated = Event()
        self._lease_renewed_at = 0.0

    def describe_analyses(self) -> dict[AnalysisConfig, LoadedAnalysisInfo]:
        """Load every configured analysis. Raises ModelError if a model is missing or damaged."""
        configs = list_analysis_configs(self._settings)
        try:
            return self._process.call_function(
                f"{TASKS_MODULE}:describe_analyses", configs, timeout_s=MODEL_LOAD_TIMEOUT_S
            )
        except WorkerLostError as error:
            raise ModelError(f"The models did not load: {error}. Check them, and the free memory.") from error

    def run_step(self) -> float | None:
        """Attempt one due run. Return the seconds until the next is due, or None if the queue is empty."""
        if not self.prepare_worker():
            return RETRY_INTERVAL_S
        with self._database.open_read_session() as session:
            due_at = runs.find_next_due_time(session)
        if due_at is None:
            return None
        if (wait_s := (due_at - get_utc_now()).total_seconds()) > 0:
            return wait_s
        with self._database.begin_write_transaction() as session:
            run = runs.claim_next_run(session, self._settings.lease)
            if not run:
                return 0
            request = build_run_request(session, run, self._database.data_directory)
        request = replace(request, laboratory=self._settings.laboratory)
        log.info("Run %d of slide %d starts", run.number, run.slide_id)
        self._commit_outcome(run, self._attempt_run(run, request))
        return 0

    def terminate_worker(self) -> None:
        """Kill the worker process, from any thread. A run in progress is requeued."""
        self._terminated.set()
        self._process.kill()

    def prepare_worker(self) -> bool:
        """Restart the worker process if it died and load the models. Return whether it is ready."""
        if self._terminated.is_set():
            return False
        if not self._process.is_alive:
            self._process.close()
            self._process, self._has_loaded_models = WorkerProcess(), False
        if not self._has_loaded_models:
            arguments = list_analysis_configs(self._settings), self._settings.log_level
            try:
                self._process.call_function(
                    f"{TASKS_MODULE}:load_models", *arguments, timeout_s=MODEL_LOAD_TIMEOUT_S
                )
            except WorkerLostError as error:
                if not self._terminated.is_set():
                    log.warning("A worker did not start: %s", error)
                return False
            self._has_loaded_models = True
        return True

    def _attempt_run(self, run: Run, request: RunRequest) -> OutcomeRecorder:
        self._lease_renewed_at = time.monotonic()
        retry_run = partial(lifecycle.retry_run, max_failures=self._settings.run_attempts)
        try:
            for directory in (request.output_directory.parent, request.output_directory):
                ensure_private_directory(directory)
            response = self._process.call_function(
                f"{TASKS_MODULE}:execute_run",
                request,
                timeout_s=self._settings.run_timeout,
                on_poll=partial(self._renew_lease, run),
            )
            fsync_paths(request.output_directory)
        except OSError as error:
            return partial(lifecycle.defer_run, cause=str(error.strerror))
        except StorageUnavailableError as error:
            return partial(lifecycle.defer_run, cause=str(error))
        except WorkerLostError as error:
            return partial(retry_run, cause=str(error), is_failure=not error.was_killed)
        except TransientError as error:
            return partial(retry_run, cause=str(error), is_failure=True)
        except LymphDicomError as error:
            return partial(lifecycle.fail_run, code=_get_issue_code(error), message=str(error))
        return partial(lifecycle.finish_run, response=response, data_directory=self._database.data_directory)

    def _renew_lease(self, attempt: Run) -> None:
        if time.monotonic() - self._lease_renewed_at < min(HEARTBEAT_INTERVAL_S, self._settings.lease / 4):
            return
        self._lease_renewed_at = time.monotonic()
        with suppress(DBAPIError), self._database.begin_write_transaction() as session:
            if run := runs.find_leased_run(session, attempt):
                runs.postpone_run(run, self._settings.lease)
            else:
                self._process.kill()  # its result would be discarded

    def _commit_outcome(self, attempt: Run, record_outcome: OutcomeRecorder) -> None:
        """Retry until the database is available, so that a restart of it does not repeat the analysis."""
        while True:
            try:
                with self._database.begin_write_transaction() as session:
                    if run := runs.find_leased_run(session, attempt):
                        record_outcome(session, run)
                    # An earlier iteration may have committed and lost the connection before the response.
                    run = session.get(Run, attempt.id)
                    is_committed = run and (run.state, run.lease_token) == (
                        RunState.DONE,
                        attempt.lease_token,
                    )
                break
            except DBAPIError as error:
                log.warning("A finished run waits for the database: %s", format_database_error(error))
                if self._terminated.wait(RETRY_INTERVAL_S):
                    return
        self._database.notify_service()
        if not is_committed:
            _delete_attempt_files(self._database, attempt)


def _get_issue_code(error: LymphDicomError) -> IssueCode:
    return next(ISSUE_CODES[error_type] for error_type in type(error).__mro__ if error_type in ISSUE_CODES)


def _delete_attempt_files(database: Database, attempt: Run) -> None:
    shutil.rmtree(lifecycle.get_attempt_directory(database.data_directory, attempt), ignore_errors=True)


def requeue_orphaned_runs(database: Database, settings: Settings, *, even_if_leased: bool = False) -> None:
    """Requeue the running runs whose lease has expired or, with `even_if_leased`, all of them."""

    def list_orphaned_runs(session: Session) -> list[Run]:
        return [
            run
            for run in runs.list_running_runs(session)
            if even_if_leased or runs.is_lease_expired(run, settings.lease)
        ]

    with database.open_read_session() as session:
        if not list_orphaned_runs(session):
            return
    with database.begin_write_transaction() as session:
        orphaned_runs = list_orphaned_runs(session)
        for run in orphaned_runs:
            lifecycle.retry_run(session, run, "its worker stopped", settings.run_attempts, is_failure=False)
    database.notify_service()
    for run in orphaned_runs:
        _delete_attempt_files(database, run)
