"""Microscopy Bulk Simple Annotations: each object's outline and measurements, by category, and mitoses."""

from collections.abc import Iterator

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import MicroscopyBulkSimpleAnnotationsStorage

from lymph_dicom.geometry.polygons import Indices, compute_next_indices, take_outlines
from lymph_dicom.geometry.types import Points
from lymph_dicom.outputs.dicom import codes
from lymph_dicom.outputs.dicom.common import (
    build_base_dataset,
    build_instance_reference,
    build_overlay_attributes,
    derive_run_uid,
)
from lymph_dicom.outputs.mitoses import MITOSIS_COLOR, MitoticCount, find_mitotic_count
from lymph_dicom.outputs.text import list_statement_lines, truncate_dicom_text
from lymph_dicom.outputs.types import OutputType
from lymph_dicom.result import AnalysisResult, Category, Detections
from lymph_dicom.slides.dicom.reader import DicomLevel, DicomReader
from lymph_dicom.utils.dicom import build_dataset
from lymph_dicom.utils.text import escape_control_characters

MAX_GROUP_SIZE = 1000  # OHIF draws a larger group as clusters, without outlines
MARKER_RADIUS_UM, MARKER_VERTEX_COUNT = 4, 16


def build_ann(result: AnalysisResult, slide: DicomReader) -> Dataset:
    """Return the annotations of `result`, which must have at least one object."""
    level = slide.levels[0]
    ann = build_base_dataset(result, level, OutputType.ANN, MicroscopyBulkSimpleAnnotationsStorage)
    ann.update(build_overlay_attributes(result, level, OutputType.ANN))
    ann.AnnotationCoordinateType = "3D"
    ann.ReferencedImageSequence = [build_instance_reference(level.headers[0])]
    groups = [_build_polygon_group(result, level, *group) for group in _group_objects(result.objects)]
    if mitotic_count := find_mitotic_count(result):
        groups += _build_marker_groups(mitotic_count, level)
    description = escape_control_characters(" ".join(list_statement_lines(result)))
    algorithm = codes.build_algorithm_identification(result.method)
    for number, group in enumerate(groups, 1):
        group.update(
            build_dataset(
                AnnotationGroupNumber=number,
                AnnotationGroupUID=derive_run_uid(result.run, "annotations", number),
                AnnotationGroupDescription=description,
                AnnotationGroupGenerationType="AUTOMATIC",
                AnnotationGroupAlgorithmIdentificationSequence=algorithm,
            )
        )
    ann.AnnotationGroupSequence = groups
    return ann


def _group_objects(objects: Detections) -> Iterator[tuple[Category, str, Indices]]:
    """Yield (category, label, indices), sorted by region and then y so that a group is contiguous."""
    order = np.lexsort([objects.centroid_um[:, 1], objects.region])
    for category_index, category in enumerate(objects.categories):
        indices = order[objects.category[order] == category_index]
        for label, part in _split_group(category.name, len(indices)):
            yield category, label, indices[part]


def _split_group(name: str, annotation_count: int) -> Iterator[tuple[str, slice]]:
    """Yield the label and the range of each group of at most MAX_GROUP_SIZE annotations."""
    group_count = -(-annotation_count // MAX_GROUP_SIZE)
    for number, start in enumerate(range(0, annotation_count, MAX_GROUP_SIZE), 1):
        suffix = f" {number} of {group_count}" if group_count > 1 else ""
        yield truncate_dicom_text(name, 64 - len(suffix)) + suffix, slice(start, start + MAX_GROUP_SIZE)


def _build_group(
    label: str, properties: tuple[Code, Code], color: tuple[int, int, int], points_mm: Points, starts: Indices
) -> Dataset:
    # highdicom's AnnotationGroup is not used: it validates and keeps one array per annotation.
    return build_dataset(
        AnnotationGroupLabel=label,
        AnnotationPropertyCategoryCodeSequence=[hd.sr.CodedConcept.from_code(properties[0])],
        AnnotationPropertyTypeCodeSequence=[hd.sr.CodedConcept.from_code(properties[1])],
        RecommendedDisplayCIELabValue=list(hd.color.CIELabColor.from_rgb(*color).value),
        AnnotationAppliesToAllOpticalPaths="YES",
        AnnotationAppliesToAllZPlanes="NO",
        CommonZCoordinateValue=0.0,
        GraphicType="POLYGON",
        NumberOfAnnotations=len(starts) - 1,
        PointCoordinatesData=_to_clockwise(points_mm, starts).astype("<f4").tobytes(),
        LongPrimitivePointIndexList=(2 * starts[:-1] + 1).astype("<u4").tobytes(),
    )


def _build_marker_groups(count: MitoticCount, level: DicomLevel) -> Iterator[Dataset]:
    """Yield a ring around each mitosis. OHIF 3.13 draws nothing of an ANN that has a POINT group."""
    angles = np.linspace(0, 2 * np.pi, MARKER_VERTEX_COUNT, endpoint=False)
    ring_um = MARKER_RADIUS_UM * np.column_stack([np.cos(angles), np.sin(angles)])
    properties = codes.ANATOMICAL_STRUCTURE, codes.MITOTIC_FIGURE
    for label, part in _split_group(count.label, len(count.positions_um)):
        points_um = (count.positions_um[part, None] + ring_um).reshape(-1, 2)
        starts = np.arange(0, len(points_um) + 1, MARKER_VERTEX_COUNT)
        yield _build_group(label, properties, MITOSIS_COLOR, level.convert_um_to_mm(points_um), starts)


def _build_polygon_group(
    result: AnalysisResult, level: DicomLevel, category: Category, label: str, indices: Indices
) -> Dataset:
    outlines = take_outlines(result.objects.outlines, indices)
    points_mm = level.convert_um_to_mm(outlines.points_um.astype(np.float64))
    group = _build_group(
        label, codes.PROPERTIES[result.objects.kind], category.colour, points_mm, outlines.starts
    )
    measurements = [
        hd.ann.Measurements(codes.get_quantity_code(quantity), values[indices], codes.UNITS[quantity.unit])
        for quantity, values in result.objects.measurements.items()
        if not np.isnan(values[indices]).all()
    ]
    if measurements:
        group.MeasurementsSequence = measurements
    return group


def _to_clockwise(points_mm: Points, starts: Indices) -> Points:
    """Reverse the counterclockwise polygons. The standard requires clockwise, seen from above the slide."""
    (x, y), next_indices, lengths = points_mm.T, compute_next_indices(starts), np.diff(starts)
    needs_reversal = np.add.reduceat((x - x[next_indices]) * (y + y[next_indices]), starts[:-1]) > 0
    indices = np.arange(len(points_mm))
    reversed_indices = np.repeat(starts[:-1] + starts[1:] - 1, lengths) - indices
    return points_mm.take(np.where(np.repeat(needs_reversal, lengths), reversed_indices, indices), axis=0)
