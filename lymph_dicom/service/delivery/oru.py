"""Builds the HL7 v2.5.1 ORU^R01 message for a result of any analysis. docs/conformance.md specifies it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple, Self

import hl7
from pydicom import Dataset
from pydicom.valuerep import PersonName

from db.models import Result
from lymph_dicom.config.destination import Hl7Settings

LOCAL_CODES = "L"  # the coding system of locally defined codes
DELETE_VALUE = '""'
UCUM_UNITS = {"count": "1", "ratio": "1"}  # the other units of a result are UCUM codes already
# The keys of `mitoses` in a result's summary that are sent, with their labels and units.
MITOSIS_QUANTITIES = {
    "count": ("Mitotic figure candidates", "count"),
    "area_mm2": ("Area searched for mitotic figures", "mm2"),
    "most_active_count": ("Mitotic figure candidates in the most active 2.37 mm2", "count"),
    "confirmed_count": ("Confirmed mitotic figures", "count"),
    "confirmed_most_active_count": ("Confirmed mitotic figures in the most active 2.37 mm2", "count"),
}

Fields = Mapping[int, str | Sequence[str]]  # by field number: a value, or its components


class ResultStatus(StrEnum):
    """Values of OBX-11."""

    PRELIMINARY = "P"
    FINAL = "F"
    CORRECTED = "C"
    WITHDRAWN = "W"


class Observation(NamedTuple):
    code: str
    label: str
    value: str | float | None  # None deletes the value that was sent before
    unit: str = ""  # every number has one
    sub_id: int | None = None  # the number of a region or hot spot


@dataclass(frozen=True)
class OruContent:
    analysis: str
    title: str
    observations: Sequence[Observation]
    notes: Sequence[str]
    observer: str = ""

    @classmethod
    def from_result(cls, result: Result, study_uid: str) -> Self:
        run, summary = result.run, result.summary
        notes = list(summary["notes"])
        if not run.verified_by:
            notes.insert(0, "Not verified by a pathologist.")
        elif run.verified_comment:
            notes.insert(0, f"Pathologist's comment: {run.verified_comment}")
        observations = list(_iter_observations(result, study_uid))
        return cls(summary["analysis"], summary["title"], observations, notes, run.verified_by or "")

    @classmethod
    def from_withdrawn_codes(cls, codes: Mapping[str, Any]) -> Self:
        """Return the withdrawal of the content whose `to_codes` gave `codes`."""
        observations = [
            Observation(code, label, None, unit, sub_id)
            for code, label, unit, sub_id in codes["observations"]
        ]
        return cls(
            codes["analysis"], codes["title"], observations, ["This result is withdrawn. Do not use it."]
        )

    def to_codes(self) -> dict[str, Any]:
        """Return the stored form of `Delivery.reported_codes`, which contains no values."""
        observations = [[item.code, item.label, item.unit, item.sub_id] for item in self.observations]
        return {"analysis": self.analysis, "title": self.title, "observations": observations}


@dataclass(frozen=True)
class OruReport:
    """`header` is the DICOM object that supplies the patient, the accession number and the study."""

    header: Dataset
    content: OruContent
    status: ResultStatus
    order_number: str
    control_id: str
    created_at: datetime


def build_oru_message(report: OruReport, settings: Hl7Settings) -> hl7.Message:
    header, content, status = report.header, report.content, report.status
    timestamp = report.created_at.strftime("%Y%m%d%H%M%S%z")
    accession = str(header.get("AccessionNumber") or "")
    order_number = (report.order_number, settings.sending_application)

    message = hl7.parse("MSH|^~\\&")
    header_fields: Fields = {
        3: settings.sending_application,
        4: settings.sending_facility,
        5: settings.receiving_application,
        6: settings.receiving_facility,
        7: timestamp,
        9: ("ORU", "R01", "ORU_R01"),
        10: report.control_id,
        11: "P",
        12: "2.5.1",
        18: "UNICODE UTF-8",
    }
    _assign_fields(message.segment("MSH"), header_fields, message)
    _append_segment(message, "PID", _build_patient_fields(header, settings))
    _append_segment(message, "ORC", {1: "RE", 2: accession, 3: order_number})
    request_fields: Fields = {
        1: "1",
        2: accession,
        3: order_number,
        4: (content.analysis, content.title, LOCAL_CODES),
        7: _get_date(header, "StudyDate") or timestamp,
        22: timestamp,
        24: "SP",  # surgical pathology
        25: ResultStatus.CORRECTED if status == ResultStatus.WITHDRAWN else status,  # OBR-25 has no W
    }
    _append_segment(message, "OBR", request_fields)
    for number, note in enumerate(content.notes, start=1):
        _append_segment(message, "NTE", {1: str(number), 2: "L", 3: note})
    for number, observation in enumerate(content.observations, start=1):
        fields = {1: str(number), **_build_observation_fields(observation), 11: status}
        segment = _append_segment(message, "OBX", {**fields, 16: ("", *_split_name(content.observer))})
        if observation.value is None:
            segment(5, DELETE_VALUE)
    return message


def _build_patient_fields(header: Dataset, settings: Hl7Settings) -> Fields:
    authority = str(header.get("IssuerOfPatientID") or settings.assigning_authority)
    sex = str(header.get("PatientSex") or "")
    species_codes = header.get("PatientSpeciesCodeSequence") or [Dataset()]
    species = str(header.get("PatientSpeciesDescription") or species_codes[0].get("CodeMeaning") or "")
    return {
        1: "1",
        3: (str(header.PatientID), "", "", authority),
        5: _split_name(str(header.get("PatientName") or "")) or ("", "", "", "", "", "", "U"),  # unspecified
        7: _get_date(header, "PatientBirthDate"),
        8: sex if sex in ("M", "F", "O") else "",
        35: ("", species),
    }


def _split_name(text: str) -> tuple[str, ...]:
    """Convert a DICOM person name to HL7's order, in which the suffix precedes the prefix."""
    name = PersonName(text.lstrip("="))
    components = (name.family_name, name.given_name, name.middle_name, name.name_suffix, name.name_prefix)
    return components if any(components) else ()


def _get_date(header: Dataset, keyword: str) -> str:
    value = str(header.get(keyword) or "")
    return value if re.fullmatch(r"\d{8}", value) else ""


def _iter_observations(result: Result, study_uid: str) -> Iterator[Observation]:
    run, summary = result.run, result.summary
    yield Observation("verdict", "Verdict", result.verdict)
    yield Observation("headline", "Summary", result.headline)
    if run.verified_by:
        yield Observation("model_verdict", "Verdict of the model", summary["verdict"])
    for name, object_count in summary["counts"].items():
        yield Observation(f"count_{name}", f"Count: {name}", object_count, "count")
    for key, quantity in summary["quantities"].items():
        if summary.get(key) is not None:
            yield Observation(key, quantity["label"], summary[key], quantity["unit"] or "ratio")
    for number, region in enumerate(summary["regions"] if len(summary["regions"]) > 1 else (), start=1):
        yield Observation("region_label", "Region", region["label"], sub_id=number)
        yield Observation(
            "region_verdict", "Verdict of the model in the region", region["verdict"], sub_id=number
        )
    for number, spot in enumerate(summary.get("hot_spots") or (), start=1):
        yield Observation(
            "hot_spot_verdict", "Hot spot to review: size class", spot["verdict"], sub_id=number
        )
        yield Observation("hot_spot_area_mm2", "Hot spot area", spot["area_mm2"], "mm2", number)
        for axis, position_um in zip("xy", spot["center_um"], strict=True):
            yield Observation(f"hot_spot_{axis}_um", f"Hot spot center, {axis}", position_um, "um", number)
    mitoses = summary.get("mitoses") or {}
    for key, (label, unit) in MITOSIS_QUANTITIES.items():
        if mitoses.get(key) is not None:
            yield Observation(f"mitoses_{key}", label, mitoses[key], unit)
    yield Observation("slide_label", "Slide", run.slide.container_id)
    yield Observation("study_uid", "Study Instance UID", study_uid)
    model = f"{result.model_name} ({result.model_sha256[:12]}), version {result.software_version}"
    yield Observation("method", "Method", f"Run {run.number}, {model}")


def _build_observation_fields(observation: Observation) -> Fields:
    code, label, value, unit, sub_id = observation
    if isinstance(value, int | float):
        value = f"{value:.9f}".rstrip("0").rstrip(".")  # NM has no exponent notation
    return {
        2: "NM" if unit else "TX",
        3: (code, label, LOCAL_CODES),
        4: str(sub_id or ""),
        5: value or "",
        6: (UCUM_UNITS.get(unit, unit), "", "UCUM") if unit else "",
    }


def _append_segment(message: hl7.Message, name: str, fields: Fields) -> hl7.Segment:
    segment = message.create_segment([message.create_field([name])])
    _assign_fields(segment, fields, message)
    message.append(segment)
    return segment


def _assign_fields(segment: hl7.Segment, fields: Fields, message: hl7.Message) -> None:
    for field_number, value in fields.items():
        for component_number, text in enumerate([value] if isinstance(value, str) else value, start=1):
            if text:
                segment.assign_field(_escape_text(message, text), field_number, 1, component_number)


def _escape_text(message: hl7.Message, text: str) -> str:
    """Escape `text` as one line. Non-ASCII is left as it is: python-hl7 would escape it as Latin-1."""
    app_map = {'"': "X22"} if text.strip() == DELETE_VALUE else None
    return re.sub(r"[\x00-\x7f]+", lambda match: message.escape(match[0], app_map), " ".join(text.split()))
