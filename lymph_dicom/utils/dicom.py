"""Dataset construction and value matching that several packages share."""

from fnmatch import fnmatchcase
from typing import Any

from pydicom import Dataset

# Type 2 attributes must be present, even if empty. Real slides often omit them.
TYPE_2_KEYWORDS = [
    "PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyDate", "StudyTime", "StudyID",
    "AccessionNumber", "ReferringPhysicianName",
]  # fmt: skip
ANIMAL_TYPE_2_KEYWORDS = [
    "PatientBreedDescription", "PatientBreedCodeSequence", "BreedRegistrationSequence", "ResponsiblePerson",
    "ResponsibleOrganization", "PatientSexNeutered",
]  # fmt: skip


def build_dataset(**attributes: Any) -> Dataset:
    """Return a dataset with `attributes`, whose names are DICOM keywords."""
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def match_wildcards(pattern: str, value: str) -> bool:
    """Match all of `value` against `pattern`, ignoring case. As in DICOM, the wildcards are * and ?."""
    return fnmatchcase(value.casefold(), pattern.casefold().replace("[", "[[]"))
