"""The service's real components in the test's own thread, which calls their steps and sets their clock."""

from contextlib import ExitStack, closing
from pkgutil import resolve_name

from sqlalchemy import select, update

from db.models import Delivery, Run
from db.states import REVIEW_PAGE_ADDRESS, DeliveryState, RunState
from db.types import get_utc_now
from lymph_dicom import PRODUCT_NAME
from lymph_dicom.config.settings import Settings
from lymph_dicom.net.connection import PeerConnection
from lymph_dicom.service.corrections.correction import adopt_resent_slide
from lymph_dicom.service.database import open_database
from lymph_dicom.service.delivery.worker import DeliveryWorker
from lymph_dicom.service.issues import list_issues
from lymph_dicom.service.jobs import executor, tasks
from lymph_dicom.service.jobs.scheduler import Scheduler
from storescp.storage import InstanceStore, Sender
from tests.support.service import ServiceRecords

SCANNER = Sender("SCANNER")


class InlineWorker:
    """Calls a task in this process. `errors` are raised in place of the next runs."""

    is_alive = True

    def __init__(self):
        self.errors = []

    def call_function(self, function_path, *arguments, **_):
        function = resolve_name(function_path)
        if function is tasks.execute_run and self.errors:
            raise self.errors.pop(0)
        return None if function is tasks.load_models else function(*arguments)

    def close(self):
        pass


class InlineService(ServiceRecords):
    """For speed, a run writes only an SR. `monkeypatch` is pytest's fixture."""

    def __init__(self, data_directory, monkeypatch, **settings):
        self.settings = Settings(
            **{"data_dir": data_directory, "min_free_gb": 0, "outputs": ["sr"], **settings}
        )
        self.worker, self.time_s, self._stack = InlineWorker(), 0, ExitStack()
        monkeypatch.setattr(executor, "WorkerProcess", lambda: self.worker)
        monkeypatch.setattr(tasks, "REVIEW_PAGE_OUTPUTS", ())
        self.database = self._stack.enter_context(closing(open_database(self.settings, upgrade=True)))
        self.store = InstanceStore(self.database, self.settings, PRODUCT_NAME, lambda: None)
        self.restart_service()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def restart_service(self):
        """Discard all state that is not in the data directory."""
        self.executor = executor.RunExecutor(self.database, self.settings)
        executor.requeue_orphaned_runs(self.database, self.settings, even_if_leased=True)
        self.scheduler = Scheduler(
            self.database,
            self.settings,
            self.executor.describe_analyses(),
            self.store.transfers.list_transfers,
            adopt_slide=adopt_resent_slide,
            clock=lambda: self.time_s,
        )

    def store_datasets(self, *datasets, sender=SCANNER):
        for dataset in datasets:
            self.store.store_dataset(dataset, sender)

    def submit_roi(self, report):
        self.store_datasets(report, sender=Sender("Reviewer", REVIEW_PAGE_ADDRESS))

    def run_pending_work(self, elapsed_s=0):
        """Index, trigger and analyze until nothing is due, with `elapsed_s` passing after the indexing."""
        self.scheduler.run_step()
        self.time_s += elapsed_s
        self.scheduler.run_step()
        while self.executor.run_step() == 0:
            self.scheduler.run_step()

    def run_until_idle(self):
        """Let every quiet period and retry delay pass, and attempt each pending delivery once."""
        while True:
            self._make_due(Run, RunState.QUEUED)
            self.run_pending_work(self.settings.quiet_period + 1)
            with self.database.open_read_session() as session:
                has_queued_run = session.scalar(select(Run.id).filter_by(state=RunState.QUEUED))
            if self.scheduler.run_step() is None and not has_queued_run:
                break
        self._make_due(Delivery, DeliveryState.PENDING)
        for name, destination in self.settings.all_destinations.items():
            connection = PeerConnection(destination, self.settings.ae_title)
            delivery_worker = DeliveryWorker(name, connection, self.database, lambda: None)
            while delivery_worker.run_step() == 0:
                pass

    def _make_due(self, model, state):
        with self.database.begin_write_transaction() as session:
            session.execute(update(model).filter_by(state=state).values(due_at=get_utc_now()))

    def list_issues(self, **options):
        with self.database.open_read_session() as session:
            return list_issues(session, **options)
