"""Writing of regions as a viewer saves them: a TID 1500 report with a person observer."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from highdicom import UID, sr
from pydicom import Dataset

from lymph_dicom import PRODUCT_NAME
from lymph_dicom.geometry.types import Points
from lymph_dicom.roi.formats import dicom_sr
from lymph_dicom.roi.formats.dicom_graphics import get_first_item
from lymph_dicom.roi.polygons import Area, to_keyhole_rings
from lymph_dicom.roi.reader import project_annotations, read_annotation_files
from lymph_dicom.roi.selection import ProjectedShape, is_exclusion, is_region, subtract_exclusions
from lymph_dicom.roi.shapes import (
    AnnotationSet,
    CoordinateSystem,
    Shape,
    SkipReason,
    Unit,
    normalize_labels,
    parse_points,
)
from lymph_dicom.roi.types import Region
from lymph_dicom.slides.dicom.reader import DicomLevel, DicomReader
from lymph_dicom.utils.dicom import TYPE_2_KEYWORDS

EVALUATIONS = sr.CodedConcept("C0034375", "UMLS", "Qualitative Evaluations")
PROCEDURE = sr.CodedConcept("363679005", "SCT", "Imaging procedure")
LAST_STUDY_GROUP = 0x0020
MATCH_TOLERANCE = 0.001  # the fraction of its area by which a stored region may differ from its source
MAX_POINTS = 5_400  # explicit VR limits the coordinates to 64 kB


def build_roi_report(slide: DicomReader, regions: Sequence[Region], observer: str | None = None) -> Dataset:
    """Return an SR that marks `regions` on `slide`, in the name of `observer`."""
    shapes = [
        ProjectedShape(Shape([], normalize_labels(region.label)), region.shape_um, "") for region in regions
    ]
    return _build_report(slide, shapes, Counter(), observer)


def build_roi_report_from_files(
    slide: DicomReader,
    paths: Sequence[Path],
    observer: str | None = None,
    *,
    outlines_um: Sequence[Points] = (),
    omit_shapes_um: Sequence[Area] = (),
) -> Dataset:
    """Convert `outlines_um` and the ROI files `paths` to one SR that `read_regions` treats as it treats them.

    The SR keeps every label, the exclusions, the parts outside the image and the skipped counts, so the
    selection and its notes are the same, also in combination with other ROIs. A shape whose final region
    is one of `omit_shapes_um` is left out.
    """
    files = read_annotation_files(paths, slide)
    if len(outlines_um):
        system = CoordinateSystem(Unit.IMAGE_UM)
        shapes = [Shape([[parse_points(outline_um)]], (), system) for outline_um in outlines_um]
        files = {Path("The drawing"): AnnotationSet(shapes), **files}
    annotations = project_annotations(files, slide)
    exclusions = [item for item in annotations.shapes if is_exclusion(item.shape, ())]
    candidates = [item for item in annotations.shapes if is_region(item.shape, ())]
    omitted = {
        candidate
        for candidate, area_um, _ in subtract_exclusions(candidates, exclusions, slide)
        if any((area_um ^ other_um).area < MATCH_TOLERANCE * other_um.area for other_um in omit_shapes_um)
    }
    remaining = [item for item in annotations.shapes if item not in omitted]
    return _build_report(slide, remaining, annotations.skipped, observer)


def _build_report(
    slide: DicomReader, shapes: Sequence[ProjectedShape], skipped: Counter[SkipReason], observer: str | None
) -> Dataset:
    level = slide.levels[0]
    layers = list(dict.fromkeys(item.shape.layer for item in shapes))
    groups: list[Any] = [
        group
        for number, item in enumerate(shapes, 1)
        for group in _build_groups(item, number, layers.index(item.shape.layer), level)
    ]
    if not groups:  # TID 1500 needs one; such a report only withdraws its predecessors
        groups = [sr.MeasurementsAndQualitativeEvaluations(sr.TrackingIdentifier(UID(), "No regions"))]
    content = sr.MeasurementReport(_build_context(level.headers[0], observer), PROCEDURE, groups)
    if skipped:
        container = sr.ContainerContentItem(EVALUATIONS, relationship_type="CONTAINS")
        container.ContentSequence = sr.ContentSequence(
            [_build_text(reason.name, str(count), f"Skipped: {reason}") for reason, count in skipped.items()]
        )
        content[0].ContentSequence.append(container)
    return sr.Comprehensive3DSR(
        evidence=[_build_evidence(level.headers[0])],
        content=content,
        series_instance_uid=UID(),
        series_number=1,
        series_description="Regions of interest",
        sop_instance_uid=UID(),
        instance_number=1,
        manufacturer=PRODUCT_NAME,
        manufacturer_model_name="ROI report",  # the product's name here would mark it as a result
        specific_character_set="ISO_IR 192",
    )


def _build_evidence(header: Dataset) -> Dataset:
    """Copy the patient and study of `header` with decoded text, adding what highdicom requires."""
    identity = header[: (LAST_STUDY_GROUP + 1) << 16]
    evidence = Dataset.from_json(identity.to_json_dict(suppress_invalid_tags=True))
    for keyword in TYPE_2_KEYWORDS:
        evidence.setdefault(keyword, "")
    return evidence


def _build_context(header: Dataset, observer: str | None) -> sr.ObservationContext:
    person = sr.PersonObserverIdentifyingAttributes(_to_dicom_text(observer or "") or "Unknown^")
    subject = None
    specimen = get_first_item(header, "SpecimenDescriptionSequence")
    if specimen.get("SpecimenUID"):  # Slim shows a report only on the specimen that it names
        specimen_context = sr.SubjectContextSpecimen(
            specimen.SpecimenUID,
            specimen.get("SpecimenIdentifier") or None,
            header.get("ContainerIdentifier") or None,
        )
        subject = sr.SubjectContext(sr.CodedConcept("121027", "DCM", "Specimen"), specimen_context)
    return sr.ObservationContext(
        sr.ObserverContext(sr.CodedConcept("121006", "DCM", "Person"), person), None, subject
    )


def _build_groups(
    item: ProjectedShape, number: int, layer_index: int, level: DicomLevel
) -> Iterator[sr.PlanarROIMeasurementsAndQualitativeEvaluations]:
    """Yield one group per part of `item`, all with the same tracking UID."""
    shape, tracking_uid = item.shape, UID()
    role = dicom_sr.NEGATIVE_ROLE if shape.negative else "shape"
    attributes = [(dicom_sr.ROLE, role), *((dicom_sr.LABEL, label) for label in shape.labels)]
    if shape.free_text:
        attributes.append((dicom_sr.FREE_TEXT, shape.free_text))
    if shape.layer is not None:
        attributes.append((dicom_sr.LAYER, str(layer_index)))
    title = "Negative region" if shape.negative else _to_dicom_text(next(iter(shape.labels), "Region"))
    for ring_um in _list_rings(item.area_um):
        group = sr.PlanarROIMeasurementsAndQualitativeEvaluations(
            sr.TrackingIdentifier(tracking_uid, f"ROI #{number}"),
            referenced_region=_build_image_region(ring_um, level),
            finding_type=sr.CodedConcept(title, dicom_sr.ROI_SCHEME, title),  # OHIF displays the code value
        )
        group[0].ContentSequence.extend([_build_text(name, text, name) for name, text in attributes])
        yield group


def _build_text(code_value: str, text: str, meaning: str) -> sr.TextContentItem:
    return sr.TextContentItem(sr.CodedConcept(code_value, dicom_sr.ROI_SCHEME, meaning), text, "CONTAINS")


def _list_rings(shape_um: Area) -> list[Points]:
    rings_um, tolerance_um = list(to_keyhole_rings(shape_um)), 0.01
    while max(map(len, rings_um)) > MAX_POINTS and tolerance_um < 1:
        rings_um, tolerance_um = list(to_keyhole_rings(shape_um.simplify(tolerance_um))), tolerance_um * 2
    return rings_um


def _build_image_region(ring_um: Points, level: DicomLevel) -> sr.ImageRegion | sr.ImageRegion3D:
    if level.frame_of_reference_uid:
        ring_mm = np.column_stack([level.convert_um_to_mm(ring_um), np.zeros(len(ring_um))])
        return sr.ImageRegion3D("POLYGON", ring_mm, level.frame_of_reference_uid)
    image = sr.SourceImageForRegion(level.headers[0].SOPClassUID, level.headers[0].SOPInstanceUID)
    return sr.ImageRegion("POLYLINE", level.convert_um_to_px(ring_um), image, "VOLUME")


def _to_dicom_text(text: str) -> str:
    """Normalize `text` and replace backslashes, which separate DICOM values."""
    return "".join(normalize_labels(text)).replace("\\", "/")
