"""The patient, study and specimen of a converted slide, with UIDs that are the same on every conversion."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from dateutil import parser
from pydicom import Dataset
from pydicom.uid import UID, generate_uid

from lymph_dicom.errors import SettingsError
from lymph_dicom.slides.dicom.instances import normalize_patient_name
from lymph_dicom.slides.dicom.writer import add_animal_attributes, build_specimen
from lymph_dicom.slides.formats import list_slide_files
from lymph_dicom.slides.species import normalize_species
from lymph_dicom.utils.dicom import build_dataset
from lymph_dicom.utils.files import compute_file_sha256

# DICOM requires an acquisition time. The file's modification time would differ between copies.
UNKNOWN_TIME = datetime.fromisoformat("1970-01-01")

_MAX_LENGTHS = {"patient_id": 64, "patient_name": 64, "accession": 16, "species": 64, "container_id": 64}
_TIME_PROPERTIES = (
    ("aperio.Date", "aperio.Time"),
    ("mirax.GENERAL.SLIDE_CREATIONDATETIME",),
    ("leica.creation-date",),
    ("philips.DICOM_ACQUISITION_DATETIME",),
    ("tiff.DateTime",),
)


@dataclass(frozen=True)
class SlideIdentity:
    """The caller's identifiers. An empty one stays empty in the header: a patient is never guessed."""

    patient_id: str
    patient_name: str
    accession: str
    species: str
    container_id: str

    def __post_init__(self) -> None:
        for name, max_length in _MAX_LENGTHS.items():
            value = getattr(self, name)
            if len(value) > max_length or "\\" in value or not value.isprintable():
                raise SettingsError(
                    f"{name} must have at most {max_length} printable characters and no backslash, "
                    f"as DICOM requires; the value has {len(value)} characters.",
                    parameter=name,
                )


def derive_container_id(path: Path) -> str:
    """Return the stem of `path` as a valid container identifier."""
    characters = (
        character if character.isprintable() and character != "\\" else "_" for character in path.stem
    )
    return "".join(characters).encode()[: _MAX_LENGTHS["container_id"]].decode(errors="ignore").strip() or "_"


def hash_slide_files(path: Path) -> list[str]:
    """Return the SHA-256 digest of `path` and of each companion file."""
    return [compute_file_sha256(file_path) for file_path in list_slide_files(path)]


def build_identity_dataset(content_hashes: list[str], identity: SlideIdentity, mpp: float | None) -> Dataset:
    """Return the attributes that all instances of a slide share. Every UID has 64 characters.

    The UIDs depend on `content_hashes` and on every argument that changes a result, but not on the
    file's name. Changing this derivation would make an imported slide import again.
    """
    patient = identity.patient_id, normalize_patient_name(identity.patient_name)
    species = normalize_species(identity.species)
    slide_key = json.dumps([content_hashes, *patient, identity.accession, species, mpp and float(mpp)])
    # The slides of one accession form a study, so that an H&E slide finds its CD20 slide.
    study_key = json.dumps([*patient, identity.accession]) if identity.accession else slide_key
    dataset = build_dataset(
        PatientID=identity.patient_id,
        PatientName=identity.patient_name,
        AccessionNumber=identity.accession,
        StudyID=identity.accession,
        StudyInstanceUID=derive_uid(study_key, "study"),
        SeriesInstanceUID=derive_uid(slide_key, "series"),
        FrameOfReferenceUID=derive_uid(slide_key, "frame of reference"),
        DimensionOrganizationSequence=[
            build_dataset(DimensionOrganizationUID=derive_uid(slide_key, "dimensions"))
        ],
        ContainerIdentifier=identity.container_id,
        SpecimenDescriptionSequence=[
            build_specimen(identity.container_id, derive_uid(slide_key, "specimen"))
        ],
    )
    if identity.species:
        dataset.PatientSpeciesDescription = identity.species
        add_animal_attributes(dataset)
    return dataset


def derive_uid(key: str, purpose: str) -> UID:
    return generate_uid(entropy_srcs=[f"lymph-dicom conversion/{key}/{purpose}"])


def parse_acquisition_time(properties: Mapping[str, str]) -> datetime:
    """Return the time of the scan from OpenSlide's `properties`, or UNKNOWN_TIME."""
    for keys in _TIME_PROPERTIES:
        with suppress(KeyError, ValueError, OverflowError):
            text = " ".join(properties[key] for key in keys)
            if keys == ("tiff.DateTime",):
                text = text.replace(":", "-", 2)
            is_day_first = keys[0].startswith("mirax")
            return parser.parse(
                text.partition(".")[0], dayfirst=is_day_first, default=UNKNOWN_TIME, ignoretz=True
            )
    return UNKNOWN_TIME
