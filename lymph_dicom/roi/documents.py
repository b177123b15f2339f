"""DICOM ROI documents: their identity, the images they reference, and which replaces which."""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from enum import Enum, auto
from operator import attrgetter
from pathlib import Path
from typing import Protocol

from pydicom import Dataset, dcmread
from pydicom.dataelem import RawDataElement
from pydicom.errors import BytesLengthException, InvalidDicomError
from pydicom.filereader import read_partial
from pydicom.uid import UID, MicroscopyBulkSimpleAnnotationsStorage
from pydicom.valuerep import DT

from lymph_dicom import PRODUCT_NAME
from lymph_dicom.roi import limits
from lymph_dicom.roi.errors import NoRegionSelectedError, RoiMismatchError
from lymph_dicom.roi.formats.detection import translate_read_errors
from lymph_dicom.roi.formats.dicom_ann import read_ann
from lymph_dicom.roi.formats.dicom_sr import GENERATED_IDENTIFIER, has_only_device_observer, read_sr
from lymph_dicom.roi.shapes import AnnotationSet, format_skipped
from lymph_dicom.roi.transforms import require_dicom_slide
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.slides.dicom.header import UNDEFINED_LENGTH
from lymph_dicom.slides.dicom.instances import normalize_patient_name

SR_CLASS_UID_PREFIX = "1.2.840.10008.5.1.4.1.1.88."
LAST_IDENTITY_GROUP = 0x0020


class StudyIdentity(Protocol):
    """The header of a slide's instance, or the service's record of its case."""

    @property
    def patient_id(self) -> str: ...

    @property
    def patient_name(self) -> str: ...

    @property
    def study_uid(self) -> str: ...


class IgnoreCode(Enum):
    """Why a DICOM instance triggers no analysis."""

    OWN_RESULT = auto()
    UNSUPPORTED_CLASS = auto()
    TOO_LARGE = auto()
    NO_SHAPES = auto()
    DEVICE_OBSERVER = auto()


class MismatchCode(Enum):
    """The attribute in which an ROI document differs from a slide."""

    PATIENT_ID = auto()
    PATIENT_NAME = auto()
    STUDY = auto()


@dataclass(frozen=True)
class RoiDocument:
    sop_instance_uid: str
    patient_id: str = ""
    patient_name: str = field(default="", repr=False)
    study_uid: str = ""
    saved_at: datetime | None = None  # with a time zone
    predecessors: frozenset[str] = frozenset()
    tracking_uids: frozenset[str] = frozenset()
    # What its shapes reference. A slide must have all of them.
    frames_of_reference: frozenset[str] = frozenset()
    image_uids: frozenset[str] = frozenset()
    digest: str = ""  # equal for the same shapes and labels on the same slide, whoever saves them
    ignore_code: IgnoreCode | None = None
    ignore_reason: str = ""  # `ignore_code` as a clause; it contains no free text from the file
    annotations: AnnotationSet = field(default_factory=AnnotationSet, compare=False, repr=False)

    def find_mismatch(self, slide: StudyIdentity) -> MismatchCode | None:
        """Return why this document cannot belong to `slide`, or None if it can."""
        names = {normalize_patient_name(name) for name in (self.patient_name, slide.patient_name)}
        if self.patient_id and slide.patient_id:
            if self.patient_id != slide.patient_id:
                return MismatchCode.PATIENT_ID
        elif len(names - {""}) > 1:
            return MismatchCode.PATIENT_NAME
        if self.study_uid and slide.study_uid and self.study_uid != slide.study_uid:
            return MismatchCode.STUDY
        return None

    def describe_mismatch(self, slide: StudyIdentity) -> str:
        """Return `find_mismatch` as a sentence, or "". It names no patient, so it may be logged."""
        return {
            MismatchCode.PATIENT_ID: "The ROI is for another patient: its Patient ID is not the slide's.",
            MismatchCode.PATIENT_NAME: (
                "The ROI is for another patient: a Patient ID is missing, and the patient names differ."
            ),
            MismatchCode.STUDY: (
                f"The ROI is in study {self.study_uid}, and the slide is in study {slide.study_uid}."
            ),
            None: "",
        }[self.find_mismatch(slide)]

    def to_ignored(self, code: IgnoreCode, reason: str) -> "RoiDocument":
        return replace(self, ignore_code=code, ignore_reason=reason)


def read_roi_document(path: Path) -> RoiDocument:
    """Read any DICOM file. Raises RegionError only if it is corrupt or exceeds a limit."""
    with translate_read_errors(path, InvalidDicomError, BytesLengthException, struct.error):
        # The first few groups decide most instances, which can be very large.
        with path.open("rb") as file:
            header = read_partial(file, stop_when=lambda tag, vr, length: tag.group > LAST_IDENTITY_GROUP)
        document, sop_class = _read_identity(header), UID(header.SOPClassUID)
        is_report = sop_class.startswith(SR_CLASS_UID_PREFIX)
        if header.get("ManufacturerModelName") == PRODUCT_NAME:
            return document.to_ignored(IgnoreCode.OWN_RESULT, "it is one of this product's own results")
        if not is_report and sop_class != MicroscopyBulkSimpleAnnotationsStorage:
            reason = f"it is neither an SR nor an ANN, but {sop_class.name}"
            return document.to_ignored(IgnoreCode.UNSUPPORTED_CLASS, reason)
        if path.stat().st_size > limits.MAX_DICOM_MB * 1_000_000:
            reason = f"it is over {limits.MAX_DICOM_MB} MB, the limit for drawn regions"
            return document.to_ignored(IgnoreCode.TOO_LARGE, reason)
        dataset = _read_complete_dataset(path)
        annotations, tracking_uids = read_sr(dataset) if is_report else read_ann(dataset)
        is_from_device = is_report and has_only_device_observer(dataset)
        systems = {shape.coordinate_system for shape in annotations.shapes}
        document = replace(
            document,
            predecessors=frozenset() if is_from_device else _read_predecessors(dataset),
            tracking_uids=frozenset() if is_from_device else tracking_uids,
            frames_of_reference=frozenset(system.frame_of_reference_uid for system in systems) - {""},
            image_uids=frozenset(system.image_uid for system in systems) - {""},
            digest=_compute_digest(annotations),
            annotations=annotations,
        )
    if not annotations.shapes:
        skipped = format_skipped(annotations.count_skipped())
        reason = f"it holds only {skipped}" if skipped else "it holds no shapes"
        return document.to_ignored(IgnoreCode.NO_SHAPES, reason)
    if is_from_device:
        return document.to_ignored(IgnoreCode.DEVICE_OBSERVER, "a device made it, and it names no person")
    return document


def select_current_documents(documents: Sequence[RoiDocument]) -> list[RoiDocument]:
    """Return those of one slide's `documents`, in order of arrival, that are not ignored or replaced."""
    return [document for document in _drop_replaced(documents) if not document.ignore_code]


def read_current_annotations(paths: Sequence[Path], slide: SlideReader) -> dict[Path, AnnotationSet]:
    """Read documents that a user supplied as the ROIs of `slide`. A device's report is then accepted."""
    documents = {path: read_roi_document(path) for path in paths}
    current_ids = {id(document) for document in _drop_replaced(list(documents.values()))}
    files = {}
    for path, document in documents.items():
        has_shapes = bool(document.annotations.shapes)
        with translate_read_errors(path):
            if not has_shapes and not (document.predecessors and len(paths) > 1):
                raise NoRegionSelectedError(
                    f"The file is not an ROI: {document.ignore_reason}. Use regions drawn on this slide."
                )
            if mismatch := document.describe_mismatch(require_dicom_slide(slide).levels[0].instances[0]):
                raise RoiMismatchError(f"{mismatch} Use the ROI that was drawn on this slide.")
        if id(document) in current_ids and has_shapes:
            files[path] = document.annotations
    return files


def _drop_replaced(documents: Sequence[RoiDocument]) -> list[RoiDocument]:
    """Remove each document that another names as predecessor, or whose tracking UID a later one reuses."""
    by_uid = {document.sop_instance_uid: document for document in documents}
    ordered = list(by_uid.values())
    if all(document.saved_at for document in ordered):  # a PACS forwards in any order
        ordered.sort(key=attrgetter("saved_at"))
    replaced_uids: set[str] = set()
    for index, document in enumerate(ordered):
        ancestor_uids = _find_ancestors(document, by_uid)
        replaced_uids |= ancestor_uids
        later = [other for other in ordered[index + 1 :] if other.sop_instance_uid not in ancestor_uids]
        if any(document.tracking_uids & other.tracking_uids for other in later):
            replaced_uids.add(document.sop_instance_uid)
    return [document for uid, document in by_uid.items() if uid not in replaced_uids]


def _find_ancestors(document: RoiDocument, by_uid: dict[str, RoiDocument]) -> set[str]:
    visited: set[str] = set()
    pending = set(document.predecessors)
    while pending:
        visited |= pending
        pending = {uid for child in pending & by_uid.keys() for uid in by_uid[child].predecessors} - visited
    return visited - {document.sop_instance_uid}


def _read_complete_dataset(path: Path) -> Dataset:
    """Reject a truncated file, which pydicom accepts and which would silently lose regions."""
    dataset = dcmread(path)
    for element in dataset.elements():
        if (
            isinstance(element, RawDataElement)
            and len(element.value or b"") < element.length < UNDEFINED_LENGTH
        ):
            raise EOFError("it is truncated")
    return dataset


def _get_text(dataset: Dataset, keyword: str) -> str:
    return str(dataset.get(keyword) or "").strip()


def _read_identity(header: Dataset) -> RoiDocument:
    return RoiDocument(
        sop_instance_uid=str(header.SOPInstanceUID),
        patient_id=_get_text(header, "PatientID"),
        study_uid=_get_text(header, "StudyInstanceUID"),
        patient_name=_get_text(header, "PatientName"),
        saved_at=_parse_content_time(header),
    )


def _parse_content_time(header: Dataset) -> datetime | None:
    """Return the content time. Without TimezoneOffsetFromUTC, it is taken to be in the local zone."""
    date, time = _get_text(header, "ContentDate"), _get_text(header, "ContentTime")
    try:
        content_time = DT(date + time + _get_text(header, "TimezoneOffsetFromUTC")) if date and time else None
        return content_time and datetime.fromtimestamp(content_time.timestamp(), UTC)
    except ValueError:
        return None


def _read_predecessors(dataset: Dataset) -> frozenset[str]:
    return frozenset(
        _get_text(reference, "ReferencedSOPInstanceUID")
        for study in dataset.get("PredecessorDocumentsSequence") or []
        for series in study.get("ReferencedSeriesSequence") or []
        for reference in series.get("ReferencedSOPSequence") or []
    )


def _compute_digest(annotations: AnnotationSet) -> str:
    digests = []
    for shape in annotations.shapes:
        # A viewer renumbers its regions on each save.
        labels = [label for label in shape.labels if not GENERATED_IDENTIFIER.fullmatch(label)]
        digest = hashlib.sha256(repr((labels, shape.coordinate_system, shape.negative)).encode())
        for (ring,) in shape.polygons:
            digest.update(hashlib.sha256(ring.tobytes()).digest())
        digests.append(digest.digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
