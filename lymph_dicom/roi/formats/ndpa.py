"""Hamamatsu NDP.view annotations, in nanometers from the center of the physical slide."""

from xml.etree.ElementTree import Element

from lymph_dicom.geometry.types import Points
from lymph_dicom.roi.errors import RoiFormatError
from lymph_dicom.roi.shapes import (
    AnnotationSet,
    CoordinateSystem,
    SkipReason,
    Unit,
    build_circle,
    normalize_labels,
    parse_text_points,
)


def read_ndpa(root: Element) -> AnnotationSet:
    annotations = AnnotationSet()
    for state in root.iter("ndpviewstate"):
        if (unit := state.findtext("coordformat", "nanometers").strip()).lower() != "nanometers":
            raise RoiFormatError(f"coordformat is {unit!r}, not nanometers. Save the file with NDP.view 2.")
        labels = normalize_labels(state.findtext("title"))
        for annotation in state.iter("annotation"):
            annotations.add_outline(_read_outline(annotation), labels, CoordinateSystem(Unit.HAMAMATSU_NM))
    return annotations


def _read_outline(annotation: Element) -> Points | SkipReason:
    match annotation.get("type", "").lower():
        case "freehand" if annotation.findtext("closed", "1").strip() != "0":  # includes rectangles
            points = annotation.iter("point")
            return parse_text_points((point.findtext("x"), point.findtext("y")) for point in points)
        case "circle":
            x, y, radius = map(annotation.findtext, ("x", "y", "radius"))
            center, radii = parse_text_points([(x, y), (radius, radius)])
            return build_circle(center, radii[0])
        case "freehand" | "linearmeasure" | "pointer":
            return SkipReason.LINE
        case "pin":
            return SkipReason.POINT
    return SkipReason.EMPTY
