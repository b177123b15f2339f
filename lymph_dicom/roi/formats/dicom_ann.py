"""Microscopy Bulk Simple Annotations, in a level's pixels (2D) or in millimeters (3D)."""

import numpy as np
from pydicom import Dataset

from lymph_dicom import PRODUCT_NAME
from lymph_dicom.geometry.types import Points
from lymph_dicom.roi import limits
from lymph_dicom.roi.errors import RoiFormatError
from lymph_dicom.roi.formats.dicom_graphics import (
    convert_graphic,
    get_first_item,
    get_pixel_coordinate_system,
)
from lymph_dicom.roi.shapes import (
    AnnotationSet,
    CoordinateSystem,
    SkipReason,
    Unit,
    normalize_labels,
    parse_points,
)

MAX_FOCUS_DEPTH_MM = 0.05


def read_ann(dataset: Dataset) -> tuple[AnnotationSet, frozenset[str]]:
    """Return the shapes that users drew, and the UIDs of their groups, which serve as tracking UIDs."""
    annotations, group_uids = AnnotationSet(), set()
    is_3d = dataset.AnnotationCoordinateType == "3D"
    for group in dataset.get("AnnotationGroupSequence") or []:
        if skip_reason := _find_skip_reason(group):
            annotations.skipped[skip_reason] += group.get("NumberOfAnnotations") or 1
            continue
        values = _read_coordinates(group)
        dimension_count = 3 if is_3d and _has_z_values(values, group.get("CommonZCoordinateValue")) else 2
        points = parse_points(values.reshape(-1, dimension_count))
        if group.GraphicType == "POINT":
            annotations.skipped[SkipReason.POINT] += len(points)
            continue
        starts, previous_count = _find_starts(group, points, dimension_count), len(annotations.shapes)
        limits.validate_count(previous_count + len(starts), limits.MAX_SHAPES, "shapes")
        property_type = get_first_item(group, "AnnotationPropertyTypeCodeSequence").get("CodeMeaning")
        labels = normalize_labels(group.get("AnnotationGroupLabel"), property_type)
        coordinate_system = _get_coordinate_system(dataset, is_3d)
        for graphic in np.split(points, starts[1:]):
            annotations.add_outline(convert_graphic(group.GraphicType, graphic), labels, coordinate_system)
        if len(annotations.shapes) > previous_count:
            group_uids.add(str(group.get("AnnotationGroupUID") or ""))
    return annotations, frozenset(group_uids - {""})


def _find_skip_reason(group: Dataset) -> SkipReason | None:
    """Decide by how `group` was generated, not by its property type: viewers call anything a nucleus."""
    algorithm = get_first_item(group, "AnnotationGroupAlgorithmIdentificationSequence").get("AlgorithmName")
    if any(str(name).startswith(PRODUCT_NAME) for name in (algorithm, group.get("AnnotationGroupLabel"))):
        return SkipReason.EARLIER_RESULT
    return SkipReason.ALGORITHM if group.get("AnnotationGroupGenerationType") == "AUTOMATIC" else None


def _read_coordinates(group: Dataset) -> np.ndarray:
    if doubles := group.get("DoublePointCoordinatesData"):
        return np.frombuffer(doubles, "<f8")
    return np.frombuffer(group.get("PointCoordinatesData") or b"", "<f4")


def _has_z_values(values: np.ndarray, common_z: float | None) -> bool:
    """Return whether 3D coordinates are triplets, judging by the values that would then be z.

    The standard implies triplets exactly if CommonZCoordinateValue is absent, but wsidicom writes pairs
    without it, and other writers add it to triplets.
    """
    if len(values) % 3 or len(values) % 2:
        return len(values) % 3 == 0
    z_values = values[2::3]
    if len(z_values) > 2 and np.ptp(z_values) == 0:
        return True
    return common_z is None and bool((np.abs(z_values) < MAX_FOCUS_DEPTH_MM).all())


def _find_starts(group: Dataset, points: Points, dimension_count: int) -> np.ndarray:
    """Return the index of each annotation's first point. Some viewers write a wrong NumberOfAnnotations."""
    if group.GraphicType in ("POLYGON", "POLYLINE"):
        # The list holds 1-based indices of coordinate values, not of points.
        offsets = (
            np.frombuffer(group.get("LongPrimitivePointIndexList") or b"\1\0\0\0", "<u4").astype(int) - 1
        )
        starts, remainders = np.divmod(offsets, dimension_count)
        if starts[0] == 0 and not remainders.any() and (np.diff([*starts, len(points)]) > 0).all():
            return starts
    elif len(points) % 5 == 0 and np.array_equal(points[::5], points[4::5]):
        return np.arange(0, len(points), 5)  # rectangles that repeat their first corner
    elif len(points) % 4 == 0 or len(points) < 4:
        return np.arange(0, len(points), 4)
    raise RoiFormatError(
        f"The points of annotation group {group.get('AnnotationGroupNumber')} cannot be divided into shapes. "
        "Save the file again from the viewer."
    )


def _get_coordinate_system(dataset: Dataset, is_3d: bool) -> CoordinateSystem:
    if is_3d and (uid := dataset.get("FrameOfReferenceUID")):
        return CoordinateSystem(Unit.SLIDE_MM, frame_of_reference_uid=str(uid))
    pixel_system = get_pixel_coordinate_system(
        dataset.get("ReferencedImageSequence") or [], dataset.get("PixelOriginInterpretation")
    )
    return CoordinateSystem(Unit.SLIDE_MM, image_uid=pixel_system.image_uid) if is_3d else pixel_system
