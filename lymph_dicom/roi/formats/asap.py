"""ASAP XML: annotations in nested groups, in pixels of the finest level."""

import re
from xml.etree.ElementTree import Element

import numpy as np

from lymph_dicom.geometry.types import Points
from lymph_dicom.roi.shapes import AnnotationSet, Shape, SkipReason, normalize_labels, parse_text_points

SPLINE_STEP_COUNT = 8
GENERATED_NAME = re.compile(r"Annotation \d+")


def read_asap(root: Element) -> AnnotationSet:
    annotations = AnnotationSet()
    parents = {group.get("Name"): group.get("PartOfGroup") for group in root.iter("Group")}
    for annotation in root.iter("Annotation"):
        vertices = sorted(annotation.iter("Coordinate"), key=lambda vertex: float(vertex.get("Order", 0)))
        points = parse_text_points((vertex.get("X"), vertex.get("Y")) for vertex in vertices)
        match annotation.get("Type", "").lower():
            case "dot" | "pointset":
                annotations.skipped[SkipReason.POINT] += len(points)
            case "measurement":
                annotations.skipped[SkipReason.LINE] += 1
            case shape_type:
                outline = _interpolate_spline(points) if shape_type == "spline" else points
                annotations.shapes.append(Shape([[outline]], _read_labels(annotation, parents)))
    return annotations


def _read_labels(annotation: Element, parents: dict[str | None, str | None]) -> tuple[str, ...]:
    """Return the name and all enclosing groups. A generated name comes last."""
    groups: list[str | None] = []
    group = annotation.get("PartOfGroup")
    while group not in (None, "None", *groups):
        groups.append(group)
        group = parents.get(group)
    name = annotation.get("Name", "")
    return (
        normalize_labels(*groups, name) if GENERATED_NAME.fullmatch(name) else normalize_labels(name, *groups)
    )


def _interpolate_spline(knots: Points) -> Points:
    """Return the closed Catmull-Rom curve through `knots`."""
    before, start, end, after = (np.roll(knots, shift, axis=0)[:, None] for shift in (1, 0, -1, -2))
    t = np.linspace(0, 1, SPLINE_STEP_COUNT, endpoint=False)[:, None]
    linear = end - before
    quadratic = 2 * before - 5 * start + 4 * end - after
    cubic = 3 * (start - end) + after - before
    return (start + (linear * t + quadratic * t**2 + cubic * t**3) / 2).reshape(-1, 2)
