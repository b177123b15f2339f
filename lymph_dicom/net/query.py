"""Queries for the contents of a destination, by C-FIND or QIDO-RS."""

from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

from lymph_dicom.net.base import FindFunction, PacsClient
from lymph_dicom.utils.dicom import match_wildcards
from storescp.sop_classes import SOURCE_SOP_CLASSES
from storescp.validation import is_uid

SLIDE_MODALITIES = ("SM", "")  # a peer may not return the modality
ROI_MODALITIES = ("SR", "ANN")

# The Frame of Reference UID of each SOP Instance UID in a series, or "" if the peer does not return it.
SeriesListing = dict[str, str]


@dataclass(frozen=True)
class StudyQuery:
    """Conditions on studies. The texts may contain wildcards, and the dates are inclusive."""

    accession: str = ""
    patient_id: str = ""
    first_date: date | None = None
    last_date: date | None = None


class StudyMatch(NamedTuple):
    study_uid: str
    accession: str
    patient_id: str
    study_date: str  # YYYYMMDD


def list_slide_studies(client: PacsClient, query: StudyQuery) -> list[StudyMatch]:
    """Return the studies that match `query`, oldest first. A few may turn out to contain no slide."""
    first_date, last_date = (f"{day:%Y%m%d}" if day else "" for day in (query.first_date, query.last_date))
    keys = {
        "StudyInstanceUID": "",
        "AccessionNumber": query.accession,
        "PatientID": query.patient_id,
        "StudyDate": f"{first_date}-{last_date}" if first_date or last_date else "",
    }
    with client.open_query_session() as find:
        matches = find("STUDY", {**keys, "ModalitiesInStudy": "SM"})
    studies = {StudyMatch(*(match[keyword].strip() for keyword in keys)) for match in matches}

    # Peers ignore keys that they do not support, and some match by prefix or read "_" as a wildcard.
    def is_requested(study: StudyMatch) -> bool:
        return (
            is_uid(study.study_uid)
            and match_wildcards(query.accession or "*", study.accession)
            and match_wildcards(query.patient_id or "*", study.patient_id)
            and (
                not keys["StudyDate"] or (first_date or "0") <= study.study_date <= (last_date or "99999999")
            )
        )

    return sorted(filter(is_requested, studies), key=lambda study: (study.study_date, study))


def list_slide_series(client: PacsClient, study_uid: str) -> dict[str, SeriesListing]:
    """Return the whole-slide series of `study_uid`, by Series Instance UID."""
    with client.open_query_session() as find:
        uids = _query_series(find, study_uid, SLIDE_MODALITIES)
        return {uid: _query_instances(find, study_uid, uid, "FrameOfReferenceUID") for uid in uids}


def list_roi_series(client: PacsClient, study_uid: str) -> dict[str, list[str]]:
    """Return the SOP Instance UIDs in each series of `study_uid` that can hold ROIs."""
    with client.open_query_session() as find:
        uids = _query_series(find, study_uid, ROI_MODALITIES)
        sop_classes = {uid: _query_instances(find, study_uid, uid, "SOPClassUID") for uid in uids}
    return {
        uid: list(classes)
        for uid, classes in sop_classes.items()
        if set(classes.values()) <= {"", *SOURCE_SOP_CLASSES}
    }


def list_available_instance_uids(client: PacsClient, study_uid: str, series_uid: str) -> set[str]:
    """Return the instances of `series_uid`, except those that the peer marks as UNAVAILABLE."""
    with client.open_query_session() as find:
        availabilities = _query_instances(find, study_uid, series_uid, "InstanceAvailability")
    return {uid for uid, availability in availabilities.items() if availability != "UNAVAILABLE"}


def _query_series(find: FindFunction, study_uid: str, modalities: tuple[str, ...]) -> list[str]:
    matches = find("SERIES", {"StudyInstanceUID": study_uid, "SeriesInstanceUID": "", "Modality": ""})
    uids = (match["SeriesInstanceUID"] for match in matches if match["Modality"] in modalities)
    return list(filter(is_uid, uids))


def _query_instances(find: FindFunction, study_uid: str, series_uid: str, keyword: str) -> dict[str, str]:
    """Return the value of `keyword` by SOP Instance UID."""
    keys = {"StudyInstanceUID": study_uid, "SeriesInstanceUID": series_uid, "SOPInstanceUID": "", keyword: ""}
    return {match["SOPInstanceUID"]: match[keyword] for match in find("IMAGE", keys)}
