"""The network side of the service: the listener, and the background tasks that call peers."""

import logging
import time
from collections.abc import Callable, Iterator
from typing import Self

from pydicom import Dataset
from pynetdicom import evt
from pynetdicom.sop_class import StorageCommitmentPushModel

from db.database import Database
from db.queries import statistics
from db.states import REVIEW_PAGE_ADDRESS
from lymph_dicom import PRODUCT_NAME
from lymph_dicom.config.destination import DicomAddress
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import LymphDicomError, SettingsError
from lymph_dicom.net.association import build_uncompressed_context
from lymph_dicom.net.client import create_pacs_client
from lymph_dicom.net.connection import PeerConnection
from lymph_dicom.service.background import BackgroundTask
from lymph_dicom.service.delivery.commitment_scu import CommitmentClient, CommitmentWorker
from lymph_dicom.service.delivery.worker import DeliveryWorker
from lymph_dicom.service.ingest.commitment_scp import CommitmentReportWorker, handle_commitment_request
from lymph_dicom.service.ingest.retrieval import RetrievalWorker
from lymph_dicom.service.retention import RetentionWorker
from storescp.errors import StoreError
from storescp.server import Listener
from storescp.storage import InstanceStore, Sender

SHUTDOWN_TIMEOUT_S = 5  # for deliveries that are due at shutdown; the rest are sent after the next start

log = logging.getLogger(__name__)


class DicomNode:
    """Runs inside a `with` block. `on_stored` is called after each new instance is committed."""

    def __init__(self, settings: Settings, database: Database, on_stored: Callable[[], None]) -> None:
        _validate_peer_settings(settings)
        _warn_about_unknown_destinations(settings, database)
        self.instance_store = InstanceStore(database, settings, PRODUCT_NAME, on_stored)
        self._settings = settings
        self._database = database
        self._commitment_client = CommitmentClient(database, on_report=self.wake_tasks)
        self._connections: list[PeerConnection] = []
        self._tasks = list(self._create_tasks())

    def _create_tasks(self) -> Iterator[BackgroundTask]:
        settings, database, commitment_client = self._settings, self._database, self._commitment_client
        sources, archives = {}, {}
        for name, destination in settings.all_destinations.items():
            yield DeliveryWorker(name, self._create_connection(name), database, on_sent=self.wake_tasks)
            if destination.commitment:
                yield CommitmentWorker(name, self._create_connection(name), database, commitment_client)
            if destination.retrieve:
                sources[name] = create_pacs_client(self._create_connection(name))
            if destination.archive:
                archives[name] = self._create_connection(name)
        for ae_title in {caller.ae_title for caller in settings.callers if caller.report_port}:
            yield CommitmentReportWorker(ae_title, settings, database)
        if sources:
            yield RetrievalWorker(sources, self.instance_store)
        if settings.retention_days is not None:
            yield RetentionWorker(settings.retention_days, archives, database, commitment_client)

    def _create_connection(self, destination_name: str) -> PeerConnection:
        connection = PeerConnection(
            self._settings.all_destinations[destination_name], self._settings.ae_title
        )
        self._connections.append(connection)
        return connection

    def __enter__(self) -> Self:
        settings = self._settings
        commitment_context = build_uncompressed_context(StorageCommitmentPushModel)
        commitment_context.scu_role = commitment_context.scp_role = True
        try:
            self._listener = Listener(
                settings,
                self.instance_store,
                contexts=[commitment_context],
                handlers=[
                    (
                        evt.EVT_N_ACTION,
                        handle_commitment_request,
                        [settings, self._database, self.wake_tasks],
                    ),
                    (evt.EVT_N_EVENT_REPORT, self._commitment_client.handle_report),
                ],
                drain_timeout_s=settings.drain_timeout,
            )
        except OSError as error:
            raise SettingsError(
                f"Cannot listen on {settings.host}:{settings.port}: {error.strerror or error}. "
                "Set another host or port."
            ) from error
        self._listener.__enter__()
        self.port = self._listener.port
        for task in self._tasks:
            task.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.__exit__()
        for task in self._tasks:
            task.stop()
        deadline = time.monotonic() + min(SHUTDOWN_TIMEOUT_S, self._settings.drain_timeout)
        for task in self._tasks:
            task.join(max(deadline - time.monotonic(), 0))
        for connection in self._connections:
            connection.abort_connection()
        for task in self._tasks:
            task.join(1)

    def wake_tasks(self) -> None:
        """Call this after a commit that queues a delivery or a retrieval."""
        for task in self._tasks:
            task.wake_task()

    def store_dataset(self, dataset: Dataset, username: str) -> None:
        """Store an ROI from the review page as durably as a received one, audited under `username`."""
        try:
            self.instance_store.store_dataset(dataset, Sender(username, REVIEW_PAGE_ADDRESS))
        except StoreError as error:
            raise LymphDicomError(str(error)) from error


def _warn_about_unknown_destinations(settings: Settings, database: Database) -> None:
    with database.open_read_session() as session:
        names = {name for name, *_ in statistics.summarize_undelivered(session)}
    for name in sorted(names - set(settings.all_destinations)):
        log.warning(
            "Deliveries are pending for '%s', which is not configured. "
            "Give a destination that name, or run `cancel-deliveries`",
            name,
        )


def _validate_peer_settings(settings: Settings) -> None:
    """Check the rules that apply only to a running service, and so are not part of Settings."""
    destinations = settings.all_destinations
    if settings.retention_days is not None and not any(peer.archive for peer in destinations.values()):
        raise SettingsError("retention_days needs a destination with archive = true, to confirm each slide.")
    if "sr" not in settings.outputs and any(peer.is_hl7 for peer in destinations.values()):
        raise SettingsError('An mllp:// destination is sent one message for each SR. Add "sr" to outputs.')
    allowed_titles = {caller.ae_title for caller in settings.callers}
    for name, destination in destinations.items():
        if allowed_titles and (destination.commitment or destination.retrieve == "c-move"):
            title = DicomAddress.from_text(destination.address).ae_title
            if title not in allowed_titles:
                raise SettingsError(
                    f"The destination '{name}' calls the service, for storage commitment or C-MOVE. "
                    f"Add {title} to callers."
                )
