"""The single entry point for instances: each is validated, synced and recorded before it is acknowledged."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

from pydicom import Dataset
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from db import audit, transitions
from db.database import Database
from db.models import Instance
from db.queries.instances import find_instance_by_uid
from db.states import InstanceState, InstanceType
from db.storage import ensure_private_directory, fsync_paths
from storescp.errors import OUT_OF_RESOURCES, UID_IN_USE, StoreError, WriteError
from storescp.settings import ListenerSettings
from storescp.sop_classes import RESULT_ONLY_SOP_CLASSES
from storescp.spool import PartialFile, Spool
from storescp.transfers import TransferRegistry
from storescp.validation import InstanceSummary, compute_fingerprint, read_instance_summary, validate_instance

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sender:
    name: str  # a calling AE title or a user name
    address: str = ""
    called_ae: str = ""


class InstanceStore:
    """Stores instances in the data directory and the database. Thread-safe.

    `own_model_name` is the ManufacturerModelName of the service's results. `on_stored` is called after
    each new instance is committed.
    """

    def __init__(
        self,
        database: Database,
        settings: ListenerSettings,
        own_model_name: str,
        on_stored: Callable[[], None],
    ) -> None:
        self.database = database
        self.spool = Spool(database.data_directory.incoming, settings.max_instance_gb, settings.min_free_gb)
        self.transfers = TransferRegistry()
        self._own_model_name = own_model_name
        self._on_stored = on_stored

    def create_partial_file(self) -> PartialFile:
        return PartialFile(self.spool)

    def store_dataset(self, dataset: Dataset, sender: Sender) -> None:
        """Encode the in-memory `dataset` and pass it to `store_file`."""
        buffer = BytesIO()
        dataset.save_as(buffer, enforce_file_format=True)
        partial_file = self.create_partial_file()
        partial_file.write(buffer.getbuffer())
        self.store_file(partial_file, sender, dataset.SOPInstanceUID)

    def store_path(self, path: Path, sender: Sender) -> None:
        """Copy the DICOM file at `path` into the spool and pass it to `store_file`."""
        partial_file = self.create_partial_file()
        try:
            with path.open("rb") as file:
                shutil.copyfileobj(file, partial_file, 1 << 20)
            self.store_file(partial_file, sender)
        finally:
            partial_file.discard_file()

    def store_file(self, partial_file: PartialFile, sender: Sender, announced_uid: str = "") -> None:
        """Store `partial_file` durably, or audit and raise a StoreError. It leaves the spool either way."""
        summary = None
        try:
            summary = read_instance_summary(partial_file.flush_and_get_path())
            validate_instance(summary)
            self._store_unless_duplicate(partial_file, summary, sender)
            return
        except StoreError as error:
            store_error = error
        except OSError as error:
            store_error = WriteError(error)
        except SQLAlchemyError as error:
            hint = f"Check the database ({type(error).__name__}), then send the instance again"
            store_error = StoreError(OUT_OF_RESOURCES, "Cannot write to the database", hint)
        finally:
            partial_file.discard_file()
        self.record_rejection(sender, str(store_error), summary, sop_instance_uid=announced_uid)
        raise store_error

    def record_rejection(
        self, sender: Sender, reason: str, summary: InstanceSummary | None = None, **details: str
    ) -> None:
        """Write `reason` to the log and the audit log."""
        subject = " ".join(map(repr, details.values())) or "a connection"
        log.warning("Rejected %s from %r at %s: %s", subject, sender.name, sender.address, reason)
        try:
            with self.database.begin_write_transaction() as session:
                _record_event(
                    session, audit.AuditAction.REFUSED, sender, summary, {**details, "reason": reason}
                )
        except (SQLAlchemyError, OSError):
            log.error("Cannot write the rejection to the audit log, because the database is not writable")

    def _store_unless_duplicate(
        self, partial_file: PartialFile, summary: InstanceSummary, sender: Sender
    ) -> None:
        uid, data_directory = summary.get_text("SOPInstanceUID"), self.database.data_directory
        with self.database.open_read_session() as session:
            existing = find_instance_by_uid(session, uid)
        if self._is_own_result(existing, summary):
            return self._record_receipt(sender, summary, "our own result, dropped")
        if existing and existing.state == InstanceState.WITHDRAWN:
            raise StoreError(
                UID_IN_USE,
                "The instance with this SOP Instance UID was withdrawn",
                "A replacement needs a new UID",
            )
        if existing:
            has_file = data_directory.has_file(existing.path, existing.size_bytes) and not existing.purged_at
            path = data_directory.root / existing.path
            fingerprint = compute_fingerprint(path) if has_file else existing.fingerprint
            if fingerprint and fingerprint != compute_fingerprint(partial_file.flush_and_get_path()):
                raise StoreError(
                    UID_IN_USE,
                    "Different content is stored under this SOP Instance UID",
                    "The stored instance is unchanged. A corrected or transcoded copy needs a new UID",
                )
            # An UNREADABLE instance is indexed again, because the error may have been transient.
            if has_file and existing.state != InstanceState.UNREADABLE:
                return self._record_receipt(sender, summary, "already held")
        try:
            is_committed = self._commit_instance(partial_file, summary, sender, existing)
        except (SQLAlchemyError, OSError):
            self._remove_unrecorded_file(uid)
            raise
        if not is_committed:  # a concurrent sender stored the same UID
            return self._store_unless_duplicate(partial_file, summary, sender)
        return self._on_stored()

    def _is_own_result(self, existing: Instance | None, summary: InstanceSummary) -> bool:
        # A viewer may copy the model name into an SR or ANN with new regions, so those match by UID only.
        return bool(existing and existing.kind == InstanceType.RESULT) or (
            summary.get_text("SOPClassUID") in RESULT_ONLY_SOP_CLASSES
            and summary.get_text("ManufacturerModelName") == self._own_model_name
        )

    def _record_receipt(self, sender: Sender, summary: InstanceSummary, outcome: str) -> None:
        with self.database.begin_write_transaction() as session:
            _record_event(session, audit.AuditAction.RECEIVED, sender, summary, {"outcome": outcome})

    def _commit_instance(
        self, partial_file: PartialFile, summary: InstanceSummary, sender: Sender, existing: Instance | None
    ) -> bool:
        """Move `partial_file` to its final path and commit its row. Return False on a UID conflict."""
        uid, data_directory = summary.get_text("SOPInstanceUID"), self.database.data_directory
        size_bytes = partial_file.size_bytes
        partial_file.fsync_file()
        path = data_directory.root / existing.path if existing else self._build_path(uid)
        ensure_private_directory(path.parent)
        with self.database.begin_write_transaction() as session:
            instance = find_instance_by_uid(session, uid)
            if instance and not existing:
                return False
            partial_file.flush_and_get_path().replace(path)
            fsync_paths(path.parent)
            instance = instance or Instance(
                sop_instance_uid=uid,
                sop_class_uid=summary.get_text("SOPClassUID"),
                study_uid=summary.get_text("StudyInstanceUID"),
                series_uid=summary.get_text("SeriesInstanceUID"),
                path=data_directory.to_relative_path(path),
                calling_ae=sender.name,
                called_ae=sender.called_ae,
                address=sender.address,
            )
            instance.transfer_syntax_uid = summary.file_meta.TransferSyntaxUID
            instance.size_bytes = size_bytes
            transitions.mark_instance_received(instance)
            instance.purged_at = instance.archived_at = instance.archive_queried_at = None
            session.add(instance)
            details = {"outcome": "restored" if existing else "stored", "size_bytes": size_bytes}
            _record_event(session, audit.AuditAction.RECEIVED, sender, summary, details)
        log.info("Stored %s from %r (%.1f MB)", uid, sender.name, size_bytes / 1e6)
        return True

    def _remove_unrecorded_file(self, uid: str) -> None:
        """Delete the file of `uid` if it has no row. A commit that raised may still have taken effect."""
        with self.database.begin_write_transaction() as session:
            if not find_instance_by_uid(session, uid):
                self._build_path(uid).unlink(missing_ok=True)

    def _build_path(self, uid: str) -> Path:
        # Deterministic, so that a retry overwrites a file that a crash left unrecorded.
        name = hashlib.sha256(uid.encode()).hexdigest()[:32]
        return self.database.data_directory.instances / name[:2] / f"{name}.dcm"


def _record_event(
    session: Session,
    action: audit.AuditAction,
    sender: Sender,
    summary: InstanceSummary | None,
    details: Mapping[str, object],
) -> None:
    details = {"address": sender.address, "called_ae": sender.called_ae, **details}
    if summary:
        details["sop_instance_uid"] = summary.get_text("SOPInstanceUID")
        details["sop_class_uid"] = summary.get_text("SOPClassUID")
        details["study_uid"] = summary.get_text("StudyInstanceUID")
    audit.record_event(
        session,
        sender.name,
        action,
        patient_id=summary.get_text("PatientID") if summary else None,
        accession=summary.get_text("AccessionNumber") if summary else None,
        details=details,
    )
