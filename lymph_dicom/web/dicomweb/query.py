"""Parses a QIDO-RS query string into a database filter and conditions on the files' attributes."""

import re
from dataclasses import dataclass, field

from fastapi import HTTPException
from pydicom import uid
from pydicom.datadict import keyword_for_tag
from starlette.datastructures import QueryParams

from db.queries.studies import StudyFilter
from lymph_dicom.utils.dicom import match_wildcards
from lymph_dicom.web.dicomweb.metadata import Json, format_tag

MAX_MATCHES = 1000
MAX_VALUE_LENGTH = 2048
CASE_COLUMNS = {"PatientName": "patient_name", "PatientID": "patient_id", "AccessionNumber": "accession"}
MODALITIES = {
    uid.VLWholeSlideMicroscopyImageStorage: "SM",
    uid.SegmentationStorage: "SEG",
    uid.ParametricMapStorage: "OT",
    uid.MicroscopyBulkSimpleAnnotationsStorage: "ANN",
    uid.EncapsulatedPDFStorage: "DOC",
    uid.Comprehensive3DSRStorage: "SR",
    uid.ComprehensiveSRStorage: "SR",
    uid.EnhancedSRStorage: "SR",
}


@dataclass
class QidoQuery:
    study_filter: StudyFilter = field(default_factory=StudyFilter)
    conditions: dict[str, str] = field(default_factory=dict)  # by tag; those that the database cannot test
    included_tags: set[str] = field(default_factory=set)  # may contain "all"
    values_by_keyword: dict[str, str] = field(default_factory=dict)  # all matching keys, for the audit log
    offset: int = 0
    limit: int = MAX_MATCHES

    def is_satisfied_by(self, attributes: Json) -> bool:
        return all(_is_match(attributes.get(tag, {}), value) for tag, value in self.conditions.items())


def parse_query(parameters: QueryParams, study_uid: str | None, series_uid: str | None) -> QidoQuery:
    """Combine the query `parameters` with `study_uid` and `series_uid` from the URL path."""
    query = QidoQuery()
    pairs = [*parameters.multi_items(), ("StudyInstanceUID", study_uid), ("SeriesInstanceUID", series_uid)]
    for name, value in pairs:
        if not value or value == "*" or name == "fuzzymatching":
            continue
        if len(value) > MAX_VALUE_LENGTH:
            raise HTTPException(400, f"The value of '{name[:64]}' exceeds {MAX_VALUE_LENGTH} characters.")
        if name in ("offset", "limit"):
            if not re.fullmatch("[0-9]{1,9}", value):
                raise HTTPException(400, f"'{name}' must be a non-negative integer.")
            setattr(query, name, int(value))
        elif name == "includefield":
            for path in _split_values(value):
                query.included_tags.add(path if path == "all" else _parse_tag(path.partition(".")[0]))
        else:
            _add_condition(query, _parse_tag(name), value)
    query.limit = min(query.limit or MAX_MATCHES, MAX_MATCHES)
    return query


def _add_condition(query: QidoQuery, tag: str, value: str) -> None:
    study_filter, keyword = query.study_filter, keyword_for_tag(int(tag, 16))
    query.included_tags.add(tag)
    query.values_by_keyword[keyword or tag] = value
    if keyword in CASE_COLUMNS:
        study_filter.patterns[CASE_COLUMNS[keyword]] = value
    elif keyword == "StudyInstanceUID":
        study_filter.study_uids = _split_values(value)
    elif keyword == "StudyDate":
        study_filter.date_range = _parse_range(value)
    elif keyword == "ModalitiesInStudy":
        modalities = _split_values(value.upper())
        study_filter.sop_class_uids = [key for key, modality in MODALITIES.items() if modality in modalities]
    else:
        query.conditions[tag] = value
        if keyword == "SeriesInstanceUID":
            study_filter.series_uids = _split_values(value)
        elif keyword == "SOPInstanceUID":
            study_filter.instance_uids = _split_values(value)


def _parse_tag(name: str) -> str:
    try:
        return format_tag(name)
    except (ValueError, OverflowError):
        raise HTTPException(
            400, f"'{name[:64]}' is not searchable. Use a top-level attribute, such as PatientID or 00100020."
        ) from None


def _split_values(value: str) -> list[str]:
    return re.split(r"[,\\]", value)


def _parse_range(value: str) -> tuple[str, str]:
    start, separator, end = value.partition("-")
    return start or "0", (end or "99999999") if separator else start


def _is_match(attribute: Json, query_value: str) -> bool:
    values = [
        str(value.get("Alphabetic") if isinstance(value, dict) else value)
        for value in attribute.get("Value", ())
    ]
    if attribute.get("vr") in ("DA", "TM"):
        start, end = _parse_range(query_value)
        return any(start <= value and value[: len(end)] <= end for value in values)
    patterns = _split_values(query_value) if attribute.get("vr") in ("UI", "CS") else [query_value]
    return any(match_wildcards(pattern, value) for value in values for pattern in patterns)
