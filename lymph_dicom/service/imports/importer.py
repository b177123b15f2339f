"""Stores a source file and its ROI files as DICOM instances, which then take the path of received ones.

A file's record is committed after its instances, whose UIDs derive from its content. An import that was
killed is therefore repeated, and adds only what is missing.
"""

import logging
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from pydicom import dcmread
from pydicom.misc import is_dicom
from pydicom.uid import generate_uid
from sqlalchemy.orm import Session

from db.models import ImportedFile, Instance
from db.queries import imports
from db.queries.instances import find_instance_by_uid
from db.states import IMPORT_ADDRESS, ROI_FILE_ADDRESS, IssueCode
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import LymphDicomError, TransientError
from lymph_dicom.service.imports.sources import (
    DICOM_SUFFIXES,
    Source,
    compute_content_hash,
    compute_signature,
    compute_text_hash,
)
from lymph_dicom.service.ingest.inventory import build_roi_reference, read_image_header
from lymph_dicom.service.jobs.process import WorkerLostError, WorkerProcess
from lymph_dicom.slides.formats import list_slide_files
from storescp.errors import OUT_OF_RESOURCES, StoreError
from storescp.storage import InstanceStore, Sender

TASKS_MODULE = "lymph_dicom.service.imports.tasks"
TEMPORARY_PREFIX = "import-"

log = logging.getLogger(__name__)


class ImportIssueError(LymphDicomError):
    def __init__(self, code: IssueCode, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass
class ImportOutcome:
    path: Path
    added_uids: list[str] = field(default_factory=list)
    sop_instance_uid: str | None = None  # of the DICOM file, or of the slide's finest level
    issue_code: IssueCode | None = None
    message: str = ""
    is_retryable: bool = False  # a later attempt can succeed even if the source stays unchanged


class FileImporter:
    """With `is_automatic`, a file that failed or whose slide was deleted is imported only after a change."""

    def __init__(self, store: InstanceStore, settings: Settings, actor: str, *, is_automatic: bool) -> None:
        self._store = store
        self._database = store.database
        self._settings = settings
        self._actor = actor
        self._is_automatic = is_automatic
        self._process: WorkerProcess | None = None

    def import_source(self, source: Source) -> ImportOutcome:
        """Import `source`, then its ROI files. An error is recorded as an issue, and is not raised."""
        outcome = ImportOutcome(source.path)
        self._process_file(source, source.path, outcome, is_roi=False)
        if source.roi_paths and outcome.sop_instance_uid and not outcome.issue_code:
            self._process_file(source, source.roi_paths[0], outcome, is_roi=True)
        return outcome

    def kill_worker(self) -> None:
        """Interrupt a conversion, from any thread."""
        if process := self._process:
            process.kill()

    def _process_file(self, source: Source, path: Path, outcome: ImportOutcome, *, is_roi: bool) -> None:
        key = compute_text_hash(str(source.path), is_roi)
        with self._database.open_read_session() as session:
            record = session.get(ImportedFile, key) or ImportedFile(path_sha256=key, signature="", message="")
        identity_hash = compute_text_hash(astuple(source.identity), source.identity_error)
        signature = (
            f"{source.roi_signature}:{outcome.sop_instance_uid}"
            if is_roi
            else f"{source.signature}:{identity_hash}"
        )
        if not self._is_up_to_date(record, signature):
            try:
                if is_roi:
                    self._import_roi_files(source, record, outcome)
                elif source.path.suffix.lower() in DICOM_SUFFIXES or is_dicom(source.path):
                    self._import_dicom_file(source, record, outcome)
                else:
                    self._import_slide_file(source, record, outcome)
                record.signature, record.issue_code, record.path, record.message = signature, None, None, ""
            except (LymphDicomError, StoreError, OSError) as error:
                code = error.code if isinstance(error, ImportIssueError) else IssueCode.IMPORT_FAILED
                if (record.issue_code, record.message) != (code, str(error)):
                    log.warning("A file was not imported (%s). `lymph-dicom status` names it", code)
                record.issue_code, record.path, record.message = code, str(path), str(error)
                record.signature = "" if _is_transient(error) else signature
                if is_roi and not record.sop_instance_uid:  # so that the issue appears on its slide
                    record.sop_instance_uid = outcome.sop_instance_uid
            with self._database.begin_write_transaction() as session:
                session.merge(record)
        if not is_roi:
            outcome.sop_instance_uid = record.sop_instance_uid
        outcome.issue_code, outcome.message = record.issue_code, record.message
        outcome.is_retryable = not record.signature or record.issue_code == IssueCode.IMPORT_CONFLICT

    def _is_up_to_date(self, record: ImportedFile, signature: str) -> bool:
        # `correct` resolves a conflict without any change to the file.
        if record.signature != signature or record.issue_code == IssueCode.IMPORT_CONFLICT:
            return False
        if self._is_automatic:
            return True
        with self._database.open_read_session() as session:
            instance = find_instance_by_uid(session, record.sop_instance_uid or "")
        return bool(not record.issue_code and instance and not instance.purged_at)

    def _import_dicom_file(self, source: Source, record: ImportedFile, outcome: ImportOutcome) -> None:
        """Store the file unchanged, under the patient that it states."""
        try:
            header = dcmread(
                source.path, stop_before_pixels=True, specific_tags=["SOPInstanceUID", "PatientID"]
            )
            uid, patient_id = str(header.SOPInstanceUID), str(header.get("PatientID") or "").strip()
        except OSError:
            raise
        except Exception as error:
            raise LymphDicomError(f"The file is not valid DICOM ({type(error).__name__}).") from error
        if source.identity.patient_id not in ("", patient_id):
            raise LymphDicomError(
                "The Patient ID in the DICOM file is not the one given for it, and DICOM files are stored "
                "unchanged. Import it without an identity, then run `lymph-dicom correct`."
            )
        is_new = not self._is_stored(uid)
        self._store.store_path(source.path, Sender(self._actor, IMPORT_ADDRESS))
        if is_new and self._is_stored(uid):  # this product's own results are dropped
            outcome.added_uids.append(uid)
        record.sop_instance_uid = uid

    def _import_slide_file(self, source: Source, record: ImportedFile, outcome: ImportOutcome) -> None:
        if not (source.identity.patient_id or record.content_sha256):
            raise _build_unidentified_error(source)
        is_unchanged = record.signature.startswith(source.signature)
        content_hash = (is_unchanged and record.content_sha256) or compute_content_hash(
            list_slide_files(source.path)
        )
        with self._database.open_read_session() as session:
            earlier_record = imports.find_imported_file(session, content_hash)
            uid = earlier_record.sop_instance_uid if earlier_record else None  # also None after `delete`
            record.content_sha256, record.sop_instance_uid = (
                (content_hash, uid) if earlier_record else (None, None)
            )
            image = find_instance_by_uid(session, uid or "")
            if image:
                self._validate_same_patient(source, image)
            has_pixels = image and self._list_image_paths(session, image)
        # The watcher does not undo a purge or a deletion.
        if not (has_pixels or (earlier_record and self._is_automatic)):
            record.sop_instance_uid = self._convert_and_store(source, outcome, expected_uid=uid)
            record.content_sha256 = content_hash

    def _validate_same_patient(self, source: Source, image: Instance) -> None:
        """Reject a second identity for one scan, which would leave a result under the wrong patient."""
        if image.slide:
            patient_id, accession = image.slide.case.patient_id, image.slide.case.accession
        else:
            header = read_image_header(self._settings.data_dir / image.path)
            patient_id, accession = header.patient_id, header.accession_number
        if source.identity.patient_id not in ("", patient_id) or source.identity.accession not in (
            "",
            accession,
        ):
            message = "The same scan was already imported under another patient or accession number."
            raise ImportIssueError(IssueCode.IMPORT_CONFLICT, message)

    def _convert_and_store(self, source: Source, outcome: ImportOutcome, expected_uid: str | None) -> str:
        """Store the missing levels and return the UID of the finest, which a purged slide must keep."""
        if not source.identity.patient_id:
            raise _build_unidentified_error(source)
        self._store.spool.check_free_space()
        with tempfile.TemporaryDirectory(
            prefix=TEMPORARY_PREFIX, dir=self._store.spool.directory
        ) as directory:
            paths = self._call_worker("convert_slide_file", source.path, Path(directory), source.identity)
            if compute_signature(list_slide_files(source.path)) != source.signature:
                raise TransientError("The file changed while it was being read.")
            if expected_uid not in (None, paths[0].stem):
                raise LymphDicomError(
                    "The slide was purged, and was first imported with other values. Use `retrieve`."
                )
            for path in paths:
                if not self._is_stored(path.stem):
                    self._store.store_path(path, Sender(self._actor, IMPORT_ADDRESS))
                    outcome.added_uids.append(path.stem)
                path.unlink()
        return paths[0].stem

    def _import_roi_files(self, source: Source, record: ImportedFile, outcome: ImportOutcome) -> None:
        """Store the slide's ROI files as one SR, which replaces the SRs of their earlier versions."""
        slide_uid = str(outcome.sop_instance_uid)
        series_uid = generate_uid(entropy_srcs=["ROI files", slide_uid])
        content_hash = compute_text_hash(slide_uid, compute_content_hash(source.roi_paths))
        with self._database.open_read_session() as session:
            if not (image := find_instance_by_uid(session, slide_uid)):
                return  # the slide was deleted
            image_paths = self._list_image_paths(session, image)
            same_record = imports.find_imported_file(session, content_hash)
            series_rois = imports.list_series_instances(session, series_uid)
            # `correct` can move the earlier SRs to another series.
            slide_rois = (
                [roi for roi in image.slide.source_instances if roi.address == ROI_FILE_ADDRESS]
                if image.slide
                else []
            )
        if same_record and series_rois and same_record.sop_instance_uid == series_rois[-1].sop_instance_uid:
            return  # the files were only touched or copied
        # The other levels of a DICOM slide may lie beside it, and may not be stored yet.
        use_source = is_dicom(source.path) and not (image.slide and image_paths)
        if not (image_paths or use_source):
            self._convert_and_store(source, outcome, expected_uid=slide_uid)
            with self._database.open_read_session() as session:
                image_paths = self._list_image_paths(session, session.get_one(Instance, image.id))
        report = self._call_worker(
            "convert_roi_files", source.roi_paths, [source.path] if use_source else image_paths, use_source
        )
        report.SeriesInstanceUID = series_uid
        if earlier_rois := dict.fromkeys([*series_rois, *slide_rois]):
            report.PredecessorDocumentsSequence = list(map(build_roi_reference, earlier_rois))
        self._store.store_dataset(report, Sender(self._actor, ROI_FILE_ADDRESS))
        outcome.added_uids.append(report.SOPInstanceUID)
        record.content_sha256, record.sop_instance_uid = content_hash, report.SOPInstanceUID

    def _list_image_paths(self, session: Session, image: Instance) -> list[Path]:
        """Return the unpurged files of the slide of `image`, also before it is indexed or after `correct`."""
        series = imports.list_series_instances(session, image.series_uid)
        images = {*series, *(image.slide.source_instances if image.slide else ())}
        return sorted(
            self._settings.data_dir / other.path
            for other in images
            if other.sop_class_uid == image.sop_class_uid and not other.purged_at
        )

    def _is_stored(self, uid: str) -> bool:
        with self._database.open_read_session() as session:
            instance = find_instance_by_uid(session, uid)
        return bool(instance and not instance.purged_at)

    def _call_worker(self, function_name: str, *arguments: object) -> Any:
        with closing(WorkerProcess()) as self._process:
            timeout_s = self._settings.run_timeout
            return self._process.call_function(
                f"{TASKS_MODULE}:{function_name}", *arguments, timeout_s=timeout_s
            )


def _build_unidentified_error(source: Source) -> ImportIssueError:
    message = source.identity_error or "No option, manifest row or file name pattern gives its patient ID."
    return ImportIssueError(IssueCode.IMPORT_UNIDENTIFIED, f"The slide is unidentified. {message}")


def _is_transient(error: Exception) -> bool:
    if isinstance(error, WorkerLostError):
        return error.was_killed
    if isinstance(error, StoreError):
        return error.status == OUT_OF_RESOURCES
    return isinstance(error, TransientError | OSError)


def remove_temporary_files(store: InstanceStore) -> None:
    """Delete the conversions that a killed import left behind."""
    for directory in store.spool.directory.glob(f"{TEMPORARY_PREFIX}*"):
        shutil.rmtree(directory, ignore_errors=True)


def remove_obsolete_issues(store: InstanceStore, directories: Sequence[Path]) -> None:
    """Close the issues of files below `directories` that were renamed or removed."""
    with store.database.open_read_session() as session:
        records = imports.list_import_issues(session)
    paths = {record.path_sha256: Path(record.path or "") for record in records}
    obsolete_keys = [
        key for key, path in paths.items() if any(map(path.is_relative_to, directories)) and not path.exists()
    ]
    if obsolete_keys:
        with store.database.begin_write_transaction() as session:
            for key in obsolete_keys:
                record = session.get_one(ImportedFile, key)
                record.signature, record.issue_code, record.path, record.message = "", None, None, ""
