"""Purges the image files of a slide once its results are delivered and an archive has confirmed it."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta

from pydicom.uid import generate_uid

from db import audit
from db.database import Database
from db.models import Instance, Slide
from db.queries import retention, worklist
from db.types import get_utc_now
from lymph_dicom.net.client import create_pacs_client
from lymph_dicom.net.connection import PeerConnection
from lymph_dicom.net.errors import PeerError
from lymph_dicom.net.query import list_available_instance_uids
from lymph_dicom.service.background import BackgroundTask
from lymph_dicom.service.delivery.commitment_scu import CommitmentClient
from storescp.errors import StoreError
from storescp.validation import compute_fingerprint

ARCHIVE_QUERY_INTERVAL = timedelta(hours=1)
CONFIRMATION_LIFETIME = timedelta(days=1)
MIN_SWEEP_INTERVAL_S = 1  # a busy service wakes the task more often than this

log = logging.getLogger(__name__)


class RetentionWorker(BackgroundTask):
    """Purges slides older than `retention_days`. `archives` are keyed by destination name."""

    def __init__(
        self,
        retention_days: float,
        archives: Mapping[str, PeerConnection],
        database: Database,
        commitment_client: CommitmentClient,
    ) -> None:
        super().__init__("Retention", self.run_step, max_sleep_s=600)
        self._min_age = timedelta(days=retention_days)
        self._archives = archives
        self._database = database
        self._commitment_client = commitment_client
        self._next_sweep_at = -math.inf

    def run_step(self) -> float | None:
        if (delay_s := self._next_sweep_at - time.monotonic()) > 0:
            return delay_s
        current_time = get_utc_now()
        with self._database.open_read_session() as session:
            slide_ids = retention.list_purgeable_slide_ids(
                session, current_time - self._min_age, queried_before=current_time - ARCHIVE_QUERY_INTERVAL
            )
        for slide_id in slide_ids:
            if self.is_stopping:
                break
            try:
                self._purge_if_archived(slide_id)
            except (StoreError, OSError) as error:
                log.warning(
                    "Slide %d is not purged: its files cannot be read or removed: %s", slide_id, error
                )
        self._next_sweep_at = time.monotonic() + MIN_SWEEP_INTERVAL_S
        return None

    def _purge_if_archived(self, slide_id: int) -> None:
        images = self._list_images(slide_id)
        if not _is_archived(images):
            self._request_confirmation(slide_id)
            images = self._list_images(slide_id)
        if _is_archived(images):
            self._purge_slide(slide_id, images)

    def _list_images(self, slide_id: int) -> Sequence[Instance]:
        with self._database.open_read_session() as session:
            return worklist.list_stored_images(session, slide_id)

    def _request_confirmation(self, slide_id: int) -> None:
        transaction_uid = generate_uid(None)
        with self._database.begin_write_transaction() as session:
            images = worklist.list_stored_images(session, slide_id)
            for image in images:
                image.commitment_uid, image.archived_at = transaction_uid, None
                image.archive_queried_at = get_utc_now()
        for name, connection in self._archives.items():
            try:
                if connection.destination.commitment:
                    self._commitment_client.request_commitment(connection, transaction_uid, images)
                else:
                    self._confirm_by_query(connection, images)
            except PeerError as error:
                log.warning("Slide %d is not purged: the request to %s failed. %s", slide_id, name, error)

    def _confirm_by_query(self, connection: PeerConnection, images: Sequence[Instance]) -> None:
        available_uids: set[str] = set()
        for study_uid, series_uid in {(image.study_uid, image.series_uid) for image in images}:
            available_uids |= list_available_instance_uids(
                create_pacs_client(connection), study_uid, series_uid
            )
        with self._database.begin_write_transaction() as session:
            for image in images:
                if image.sop_instance_uid in available_uids:
                    session.get_one(Instance, image.id).archived_at = get_utc_now()

    def _purge_slide(self, slide_id: int, images: Sequence[Instance]) -> None:
        root = self._database.data_directory.root
        for image in images:
            if (root / image.path).exists():
                fingerprint = compute_fingerprint(root / image.path)
                with self._database.begin_write_transaction() as session:
                    session.get_one(Instance, image.id).fingerprint = fingerprint
        # The write lock stops a run from starting on these files. After a crash, the purge is repeated.
        with self._database.begin_write_transaction() as session:
            images, current_time = worklist.list_stored_images(session, slide_id), get_utc_now()
            is_purgeable = retention.is_purgeable(session, slide_id, current_time - self._min_age)
            if not (is_purgeable and _is_archived(images)):
                return
            for image in images:
                (root / image.path).unlink(missing_ok=True)
                image.purged_at = current_time
            slide = session.get_one(Slide, slide_id)
            slide.purged_at = current_time
            size_bytes = sum(image.size_bytes for image in images)
            audit.record_event(
                session,
                audit.SERVICE_ACTOR,
                audit.AuditAction.PURGED,
                slide=slide,
                details={"instances": len(images), "size_bytes": size_bytes},
            )
        log.info("Purged the images of slide %d (%.0f MB)", slide_id, size_bytes / 1e6)


def _is_archived(images: Sequence[Instance]) -> bool:
    cutoff = get_utc_now() - CONFIRMATION_LIFETIME
    return bool(images) and all(image.archived_at and image.archived_at > cutoff for image in images)
