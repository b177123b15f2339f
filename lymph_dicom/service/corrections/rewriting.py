"""Copies a DICOM file under another patient and study. The pixel data is copied byte for byte."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydicom import Dataset, dcmread
from pydicom.uid import VLWholeSlideMicroscopyImageStorage

from db.models import Case
from db.storage import fsync_paths

PATIENT_GROUP = 0x0010
SPECIES_KEYWORDS = ("PatientSpeciesDescription", "PatientSpeciesCodeSequence")
ORDER_KEYWORDS = ("StudyID", "ReferringPhysicianName", "AdmissionID", "RequestAttributesSequence")


@dataclass(frozen=True)
class Identity:
    """The patient and study of a slide."""

    patient_id: str
    patient_name: str
    accession: str
    species: str
    study_uid: str

    @classmethod
    def from_case(cls, case: Case) -> "Identity":
        return cls(case.patient_id, case.patient_name, case.accession, case.species, case.study_uid)


def rewrite_file(
    source_path: Path, target_path: Path, previous: Identity, corrected: Identity, uid_map: Mapping[str, str]
) -> None:
    """Write a copy of `source_path` with the identity `corrected`, and the UIDs in `uid_map` replaced."""
    uid_map = {**uid_map, previous.study_uid: corrected.study_uid}
    with source_path.open("rb") as source, target_path.open("wb") as target:
        header = dcmread(source, stop_before_pixels=True)
        _set_identity(header, previous, corrected)
        # An image can have 100,000 per-frame items, and only an ROI's references need to follow.
        is_image = header.SOPClassUID == VLWholeSlideMicroscopyImageStorage
        for element in header if is_image else header.iterall():
            if element.VR == "UI" and element.VM == 1:
                element.value = uid_map.get(element.value, element.value)
        header.file_meta.MediaStorageSOPInstanceUID = header.SOPInstanceUID
        header.save_as(target)
        shutil.copyfileobj(source, target, 1 << 20)
    fsync_paths(target_path)


def _set_identity(header: Dataset, previous: Identity, corrected: Identity) -> None:
    if not all(value.isascii() for value in vars(corrected).values()):
        header.decode()
        header.SpecificCharacterSet = "ISO_IR 192"
    if previous.patient_id != corrected.patient_id and previous.patient_name != corrected.patient_name:
        # Another patient, not a typing error: the birth date, sex, breed, owner and order are not theirs.
        for element in header:
            is_patient_detail = element.tag.group == PATIENT_GROUP and element.keyword not in SPECIES_KEYWORDS
            if is_patient_detail or element.keyword in ORDER_KEYWORDS:
                element.clear()
    if previous.species != corrected.species:
        header.pop("PatientSpeciesCodeSequence", None)
        header.PatientSpeciesDescription = corrected.species
    header.PatientID, header.PatientName = corrected.patient_id, corrected.patient_name
    header.AccessionNumber, header.StudyInstanceUID = corrected.accession, corrected.study_uid
