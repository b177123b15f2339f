"""Retrieves the slide of an unmatched ROI from a PACS."""

import logging
from collections.abc import Collection, Mapping
from datetime import timedelta

from db import audit, transitions
from db.models import Instance, Retrieval
from db.queries import outbox
from db.queries.instances import find_instances_by_uid
from db.types import get_utc_now
from lymph_dicom.errors import RegionError
from lymph_dicom.net.base import PacsClient
from lymph_dicom.net.errors import PeerError, PeerRejectedError
from lymph_dicom.net.query import SeriesListing, list_slide_series
from lymph_dicom.roi.documents import read_roi_document
from lymph_dicom.service.background import BackgroundTask, compute_backoff_s, compute_delay_s
from storescp.storage import InstanceStore
from storescp.transfers import Transfer

MAX_NOT_FOUND_ATTEMPTS = (
    12  # about four hours, because the scanner may still be sending the slide to the PACS
)

log = logging.getLogger(__name__)


class RetrievalWorker(BackgroundTask):
    """Works through the retrieval queue. `clients` are keyed by destination name, and tried in order."""

    def __init__(self, clients: Mapping[str, PacsClient], instance_store: InstanceStore) -> None:
        super().__init__("Retrieval", self.run_step)
        self._clients = clients
        self._instance_store = instance_store
        self._database = instance_store.database

    def run_step(self) -> float | None:
        with self._database.open_read_session() as session:
            retrieval = outbox.find_next_fetch(session)
            if not retrieval:
                return None
            if delay_s := compute_delay_s(retrieval.due_at):
                retrieval = next(filter(_is_ahead_of_clock, outbox.list_open_fetches(session)), None)
                if not retrieval:
                    return delay_s
            roi = retrieval.instance
        errors: dict[str, PeerError] = {}
        for name, client in self._clients.items():
            try:
                self._record_success(roi, name, self._retrieve_slide(client, roi))
                return 0
            except PeerError as error:
                errors[name] = error
            except (RegionError, ValueError) as error:  # one bad ROI or response must not block the others
                message = "The ROI or the query response cannot be read."
                errors[name] = PeerRejectedError(message, code="invalid-input", error_comment=str(error))
        self._record_failure(roi, errors)
        return 0

    def _retrieve_slide(self, client: PacsClient, roi: Instance) -> list[str]:
        """Retrieve the missing series of the slide of `roi`, and return their UIDs."""
        document = read_roi_document(self._database.data_directory.root / roi.path)
        listings = list_slide_series(client, roi.study_uid)
        series_uids = select_referenced_series(document.frames_of_reference, document.image_uids, listings)
        if not series_uids:
            message = (
                "The destination has no slide that the ROI refers to. Send the slide to it or the service."
            )
            raise PeerRejectedError(message, code="not-found")
        missing_uids = [
            uid for uid in series_uids if count_missing_instances(self._instance_store, listings[uid])
        ]
        with self._database.begin_write_transaction() as session:
            transitions.mark_retrieval_started(session.get_one(Retrieval, roi.id))
        for uid in missing_uids:
            retrieve_complete_series(client, self._instance_store, roi.study_uid, uid, listings[uid])
        return missing_uids

    def _record_success(self, roi: Instance, source_name: str, series_uids: list[str]) -> None:
        with self._database.begin_write_transaction() as session:
            retrieval = session.get_one(Retrieval, roi.id)
            transitions.mark_retrieval_completed(retrieval, "")
            retrieval.attempt_count += 1
            if series_uids:
                audit.record_event(
                    session,
                    audit.SERVICE_ACTOR,
                    audit.AuditAction.FETCHED,
                    details={
                        "source": source_name,
                        "series_uids": series_uids,
                        "roi_uid": roi.sop_instance_uid,
                    },
                )

    def _record_failure(self, roi: Instance, errors: Mapping[str, PeerError]) -> None:
        message = " ".join(f"{name}: {error.full_text}" for name, error in errors.items())
        with self._database.begin_write_transaction() as session:
            retrieval = session.get_one(Retrieval, roi.id)
            if retrieval.state not in outbox.OPEN_FETCH_STATES or self.is_stopping:
                return
            if message != retrieval.message:  # only avoids duplicate log lines
                summary = " ".join(f"{name}: {error}" for name, error in errors.items())
                log.warning("Cannot retrieve the slide of ROI %s. %s", roi.sop_instance_uid, summary)
                audit.record_event(
                    session,
                    audit.SERVICE_ACTOR,
                    audit.AuditAction.FETCH_FAILED,
                    details={"roi_uid": roi.sop_instance_uid, "reason": message},
                )
            retrieval.attempt_count += 1
            retrieval.message = message
            retrieval.due_at = get_utc_now() + timedelta(seconds=_compute_retry_interval_s(retrieval))
            is_rejected = all(isinstance(error, PeerRejectedError) for error in errors.values())
            if is_rejected and retrieval.attempt_count >= MAX_NOT_FOUND_ATTEMPTS:
                transitions.mark_retrieval_failed(retrieval)


def _compute_retry_interval_s(retrieval: Retrieval) -> float:
    return compute_backoff_s(retrieval.attempt_count, initial_s=15, max_s=3600)


def _is_ahead_of_clock(retrieval: Retrieval) -> bool:
    """Return whether `retrieval` is due later than its retry interval allows, as after a clock correction."""
    return (retrieval.due_at - get_utc_now()).total_seconds() > _compute_retry_interval_s(retrieval)


def count_missing_instances(instance_store: InstanceStore, instance_uids: Collection[str]) -> int:
    with instance_store.database.open_read_session() as session:
        instances = find_instances_by_uid(session, list(instance_uids)).values()
    return len(instance_uids) - sum(not instance.purged_at for instance in instances)


def retrieve_complete_series(
    client: PacsClient,
    instance_store: InstanceStore,
    study_uid: str,
    series_uid: str,
    instance_uids: Collection[str],
) -> None:
    """Retrieve `series_uid`, and raise PeerError unless every instance in `instance_uids` is then stored."""
    with instance_store.transfers.register_transfer(Transfer(last_uid=series_uid)):
        client.retrieve_series(study_uid, series_uid, instance_store)
    if missing_count := count_missing_instances(instance_store, instance_uids):
        message = (
            f"{missing_count} of {len(instance_uids)} instances did not arrive. Check the logs on both sides."
        )
        raise PeerRejectedError(message, code="incomplete")


def select_referenced_series(
    frame_uids: frozenset[str], image_uids: frozenset[str], listings: Mapping[str, SeriesListing]
) -> list[str]:
    """Return the series in `listings` with one of `image_uids` or `frame_uids`, or a frame of those images.

    If one of `frame_uids` is in no listing, series whose frame of reference is unknown are included too.
    """
    series_with_images = {uid for uid, listing in listings.items() if image_uids & listing.keys()}
    referenced_frames = frame_uids.union(*(listings[uid].values() for uid in series_with_images)) - {""}
    has_unlisted_frame = bool(frame_uids.difference(*(listing.values() for listing in listings.values())))
    return [
        uid
        for uid, listing in listings.items()
        if uid in series_with_images
        or referenced_frames & set(listing.values())
        or (has_unlisted_frame and "" in listing.values())
    ]
