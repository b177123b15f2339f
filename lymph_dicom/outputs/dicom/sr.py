"""The measurement report (TID 1500): one group per region and hot spot, then one for the slide."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from highdicom.sr import CodedConcept
from pydicom import Dataset
from pydicom.sr.codedict import codes as standard_codes
from pydicom.sr.coding import Code
from pydicom.uid import Comprehensive3DSRStorage, generate_uid

from lymph_dicom import PRODUCT_NAME
from lymph_dicom.geometry.types import Points
from lymph_dicom.outputs.dicom import codes
from lymph_dicom.outputs.dicom.codes import MAX_CODE_VALUE_LENGTH, build_private_code
from lymph_dicom.outputs.dicom.common import (
    UNKNOWN_VALUE,
    build_base_dataset,
    build_series_references,
    derive_run_uid,
    get_frame_of_reference_uid,
    get_specimen_identity,
)
from lymph_dicom.outputs.dicom.encoding import encode_item, set_encoded_sequence
from lymph_dicom.outputs.dicom.sr_items import (
    CONTEXT,
    MODIFIER,
    encode_code,
    encode_container,
    encode_coordinates,
    encode_number,
    encode_text,
    encode_uid,
)
from lymph_dicom.outputs.dicom.sr_outlines import compute_frame_um, compute_outline_um
from lymph_dicom.outputs.mitoses import find_mitotic_count
from lymph_dicom.outputs.text import (
    format_review,
    get_headline,
    is_superseded,
    list_statement_lines,
    truncate_dicom_text,
)
from lymph_dicom.outputs.types import OutputType
from lymph_dicom.result import INDETERMINATE, WITHHELD, AnalysisResult, Finding, Quantity
from lymph_dicom.roi.polygons import Area
from lymph_dicom.slides.dicom.reader import DicomLevel, DicomReader
from lymph_dicom.utils.dicom import build_dataset
from lymph_dicom.utils.text import capitalize_first_letter

DCM = standard_codes.DCM
ENGLISH = Code("en-US", "RFC5646", "English (United States)")
DEVICE_UID = generate_uid(entropy_srcs=[PRODUCT_NAME])
EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")
STATUS = build_private_code("status", "Status of the verdict")
ORIGIN = build_private_code("origin", "Choice of region")
VERIFIED_VERDICT = build_private_code("verified_verdict", "Pathologist's verdict")
SQUARE_BRACKETS = str.maketrans("()", "[]")  # OHIF parses parentheses in a tracking identifier as JSON
COUNT_VOTE = build_private_code("count_vote", "Vote by count")
MAX_MULTIPOINT_SIZE = 5_400  # explicit VR limits the coordinates to 64 kB


@dataclass
class GroupContent:
    label: Code  # the Finding
    measurements: dict[Quantity, float] = field(default_factory=dict)
    evaluations: list[tuple[Code, Code]] = field(default_factory=list)
    comments: list[str] = field(default_factory=list)
    parameters: list[str] = field(default_factory=list)


def build_sr(result: AnalysisResult, slide: DicomReader) -> Dataset:
    """Return the Comprehensive 3D SR of `result`."""
    level, run = slide.levels[0], result.run
    sr = build_base_dataset(result, level, OutputType.SR, Comprehensive3DSRStorage)
    sr.update(
        build_dataset(
            ValueType="CONTAINER",
            ConceptNameCodeSequence=[CodedConcept.from_code(DCM.ImagingMeasurementReport)],
            ContinuityOfContent="CONTINUOUS",
            ContentTemplateSequence=[build_dataset(MappingResource="DCMR", TemplateIdentifier="1500")],
            CompletionFlag="COMPLETE",
            VerificationFlag="VERIFIED" if run.verification else "UNVERIFIED",
            PreliminaryFlag="FINAL" if run.verification else "PRELIMINARY",
            ReferencedPerformedProcedureStepSequence=[],
            PerformedProcedureCodeSequence=[],
            PertinentOtherEvidenceSequence=[_build_study_reference(sr, *level.headers)],
        )
    )
    if run.predecessor:
        predecessor = build_dataset(
            SeriesInstanceUID=run.predecessor.series_uid,
            SOPClassUID=Comprehensive3DSRStorage,
            SOPInstanceUID=run.predecessor.sop_instance_uid,
        )
        sr.PredecessorDocumentsSequence = [_build_study_reference(sr, predecessor)]
    if verification := run.verification:
        sr.VerifyingObserverSequence = [
            build_dataset(
                VerifyingObserverName=truncate_dicom_text(verification.observer.replace("=", "-")),
                VerifyingOrganization=truncate_dicom_text(verification.organization or UNKNOWN_VALUE),
                VerificationDateTime=f"{verification.verified_at:%Y%m%d%H%M%S%z}",
                VerifyingObserverIdentificationCodeSequence=[],
            )
        ]
    set_encoded_sequence(sr, "ContentSequence", _encode_content(result, level))
    return sr


def _build_study_reference(sr: Dataset, *headers: Dataset) -> Dataset:
    series = build_series_references(headers, "ReferencedSOPSequence")
    return build_dataset(StudyInstanceUID=sr.StudyInstanceUID, ReferencedSeriesSequence=series)


def _encode_content(result: AnalysisResult, level: DicomLevel) -> list[bytes]:
    header = level.headers[0]
    specimen_identifier, specimen_uid = get_specimen_identity(header)
    comments = list_statement_lines(result)
    if result.run.verification and result.run.verification.comment.strip():
        comments.insert(1, " ".join(result.run.verification.comment.split()))
    evaluations = [
        *(encode_text(DCM.Comment, text) for text in comments),
        *_encode_mitosis_points(result, level),
    ]
    return [
        encode_code(DCM.LanguageOfContentItemAndDescendants, ENGLISH, MODIFIER),
        encode_code(DCM.ObserverType, DCM.Device, CONTEXT),
        encode_uid(DCM.DeviceObserverUID, DEVICE_UID),
        encode_text(DCM.DeviceObserverName, PRODUCT_NAME, CONTEXT),
        encode_text(DCM.DeviceObserverModelName, PRODUCT_NAME, CONTEXT),
        encode_code(DCM.SubjectClass, DCM.Specimen, CONTEXT),
        encode_uid(DCM.SpecimenUID, specimen_uid),
        encode_text(DCM.SpecimenIdentifier, specimen_identifier, CONTEXT),
        encode_text(
            DCM.SpecimenContainerIdentifier, str(header.get("ContainerIdentifier") or UNKNOWN_VALUE), CONTEXT
        ),
        encode_code(DCM.ProcedureReported, codes.PROCEDURE, MODIFIER),
        encode_container(
            DCM.ImagingMeasurements, list(_encode_groups(result, level)), ContinuityOfContent="CONTINUOUS"
        ),
        encode_container(EVALUATIONS, evaluations, ContinuityOfContent="SEPARATE"),
    ]


def _encode_groups(result: AnalysisResult, level: DicomLevel) -> Iterator[bytes]:
    """Yield the regions first, so that OHIF numbers them as the PDF does, and the slide last."""
    for number, (region, finding) in enumerate(result.regions, 1):
        content = _describe_finding(result, finding, [region.origin])
        yield _encode_group(
            result, level, number, f"region {number}: {region.label}", region.shape_um, 1, content
        )
    for number, hot_spot in enumerate(result.hot_spots, 1):
        name, content = f"hot spot {number}", _describe_finding(result, hot_spot.finding, [])
        content.label = build_private_code(name, f"Hot spot {number}: {hot_spot.verdict}, an area to examine")
        yield _encode_group(result, level, name, name, hot_spot.shape_um, 2, content)
    for area in result.excluded_areas:
        label = build_private_code("left out", "Left out of the vote")
        name, content = f"left out: {area.reason.text}", GroupContent(label, comments=[area.reason.text])
        yield _encode_group(result, level, name, name, area.shape_um, 2, content)
    if result.mitoses and result.mitoses.most_active_um:
        content = GroupContent(build_private_code("most active area", "Mitotically most active area"))
        name = "most active area"
        yield _encode_group(result, level, name, name, result.mitoses.most_active_um, 3, content)
    yield _encode_group(result, level, 0, "slide", compute_frame_um(result), 0, _describe_slide(result))


def _describe_finding(result: AnalysisResult, finding: Finding, origins: Sequence[str]) -> GroupContent:
    """Give the verdict and its statuses as codes, because Slim does not show a group's text."""
    method = result.method
    content = GroupContent(_build_word_code("measured"), comments=[get_headline(result, finding)])
    if not is_superseded(result, finding):
        statuses = ["provisional"] * finding.provisional + ["borderline"] * finding.borderline
        content.label = _build_label_code(finding, method.classes)
        content.evaluations.append(
            (build_private_code(method.analysis, method.title), _get_verdict_code(finding.verdict))
        )
        content.evaluations += [(STATUS, _build_word_code(status)) for status in statuses]
    if finding.count_vote:
        content.evaluations.append((COUNT_VOTE, _get_verdict_code(finding.count_vote)))
    content.evaluations += [(ORIGIN, _build_word_code(origin)) for origin in origins]
    counts = {
        Quantity(f"n_{name}", f"Count, {name}", "count"): count for name, count in finding.counts.items()
    }
    content.measurements = {**counts, **finding.measurements}
    return content


def _describe_slide(result: AnalysisResult) -> GroupContent:
    origins = sorted({region.origin for region, _ in result.regions})
    content = _describe_finding(result, result.finding, origins)
    content.parameters = [
        f"{key}={value}" for key, value in codes.list_algorithm_parameters(result.method).items()
    ]
    if verification := result.run.verification:
        content.label = _build_word_code(verification.verdict)
        content.evaluations.append((VERIFIED_VERDICT, _get_verdict_code(verification.verdict)))
        content.comments.append(format_review(result, verification))
    if count := find_mitotic_count(result):
        content.measurements |= count.list_measurements()
    return content


def _encode_group(
    result: AnalysisResult,
    level: DicomLevel,
    key: object,
    name: str,
    shape_um: Area,
    depth: int,
    content: GroupContent,
) -> bytes:
    """Encode a group (TID 1410) whose tracking UID derives from `key`. See `compute_outline_um` for `depth`.

    Viewers hide the whole report if any group lacks an image region, a tracking UID or a Finding.
    """
    outline_mm = _to_slide_mm(compute_outline_um(shape_um, result.run.number, depth), level)
    children = [
        encode_text(DCM.TrackingIdentifier, f"{PRODUCT_NAME} {name}".translate(SQUARE_BRACKETS), CONTEXT),
        encode_uid(DCM.TrackingUniqueIdentifier, derive_run_uid(result.run, "group", key)),
        encode_code(DCM.Finding, content.label),
        encode_text(DCM.AlgorithmName, codes.format_algorithm_name(result.method), MODIFIER),
        encode_text(DCM.AlgorithmVersion, result.method.software_version, MODIFIER),
        *(encode_text(DCM.AlgorithmParameters, text, MODIFIER) for text in content.parameters),
        *(_encode_measurement(*item) for item in content.measurements.items()),
        *(encode_code(*evaluation) for evaluation in content.evaluations),
        encode_coordinates(DCM.ImageRegion, "POLYGON", outline_mm, get_frame_of_reference_uid(level)),
        *(encode_text(DCM.Comment, text) for text in content.comments),
    ]
    template = encode_item(MappingResource="DCMR", TemplateIdentifier="1410")
    return encode_container(
        DCM.MeasurementGroup, children, ContinuityOfContent="CONTINUOUS", ContentTemplateSequence=[template]
    )


def _to_slide_mm(points_um: Points, level: DicomLevel) -> Points:
    return np.pad(level.convert_um_to_mm(points_um), ((0, 0), (0, 1)))


def _encode_mitosis_points(result: AnalysisResult, level: DicomLevel) -> Iterator[bytes]:
    """Yield the positions as multipoints. A group per figure would crowd a viewer's list."""
    if count := find_mitotic_count(result):
        points_mm = _to_slide_mm(count.positions_um, level)
        for start in range(0, len(points_mm), MAX_MULTIPOINT_SIZE):
            yield encode_coordinates(
                codes.MITOTIC_FIGURE,
                "MULTIPOINT",
                points_mm[start : start + MAX_MULTIPOINT_SIZE],
                get_frame_of_reference_uid(level),
            )


def _encode_measurement(quantity: Quantity, value: float) -> bytes:
    rounded = int(value) if quantity.unit == "count" else float(f"{value:.6g}")
    return encode_number(codes.get_quantity_code(quantity), rounded, codes.UNITS[quantity.unit])


def _build_label_code(finding: Finding, classes: tuple[str, ...]) -> Code:
    """Return the group's Finding. OHIF shows only its code value, which holds 16 characters."""
    verdict = finding.verdict
    if verdict in (INDETERMINATE, WITHHELD) or not finding.provisional:
        return _build_word_code(verdict)
    candidates = [f"{verdict} provisional", f"{capitalize_first_letter(verdict)}Provisional"]
    if sum(name[:3].lower() == verdict[:3].lower() for name in classes) == 1:
        candidates.append(f"{capitalize_first_letter(verdict[:3])}. provisional")
    value = next((text for text in candidates if len(text) <= MAX_CODE_VALUE_LENGTH), f"prov. {verdict}")
    return build_private_code(
        value, f"{capitalize_first_letter(truncate_dicom_text(verdict, 50))} (provisional)"
    )


def _get_verdict_code(verdict: str) -> Code:
    return codes.INDETERMINATE if verdict == INDETERMINATE else _build_word_code(verdict)


def _build_word_code(word: str) -> Code:
    return build_private_code(str(word), capitalize_first_letter(word))
