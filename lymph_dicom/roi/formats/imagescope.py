"""Aperio ImageScope XML and its HALO dialect: layers of regions, in pixels of the finest level."""

from xml.etree.ElementTree import Element

from lymph_dicom.geometry.types import Points
from lymph_dicom.roi.shapes import (
    AnnotationSet,
    CoordinateSystem,
    Shape,
    SkipReason,
    Unit,
    build_ellipse,
    build_ellipse_in_box,
    build_rectangle,
    is_closed,
    normalize_labels,
    parse_text_points,
)

VERTEX_TAGS = ("Vertex", "V")
# ImageScope numbers its types and HALO names them. Any other type is a polygon.
SHAPE_TYPES = {
    "1": "rectangle", "2": "ellipse", "3": "line", "4": "line", "5": "points",
    "Rectangle": "rectangle", "Ellipse": "ellipse", "Ruler": "line", "Pin": "points",
}  # fmt: skip


def read_imagescope(root: Element) -> AnnotationSet:
    annotations = AnnotationSet(mpp=float((root.get("MicronsPerPixel") or "0").replace(",", ".")) or None)
    for layer in root.iter("Annotation"):
        regions = list(layer.iter("Region"))
        # The negative pen applies to its own layer. A layer with nothing else must apply to the others.
        layer_id = None if all(map(_is_negative, regions)) else object()
        for region in regions:
            vertices = (element for element in region.iter() if element.tag in VERTEX_TAGS)
            points = parse_text_points((vertex.get("X"), vertex.get("Y")) for vertex in vertices)
            # Converters that add GeoShape use other type numbers.
            shape_type = region.get("GeoShape", SHAPE_TYPES.get(region.get("Type", "0"), "polygon")).lower()
            if shape_type == "points":
                annotations.skipped[SkipReason.POINT] += len(points)
            elif shape_type == "line" or (region.get("HasEndcaps") == "1" and not is_closed(points)):
                annotations.skipped[SkipReason.LINE] += 1
            else:
                outline, labels = _build_outline(shape_type, points), _read_labels(region, layer)
                annotations.shapes.append(
                    Shape(
                        [[outline]], labels, CoordinateSystem(Unit.VIEWER_PX), _is_negative(region), layer_id
                    )
                )
    return annotations


def _is_negative(region: Element) -> bool:
    return region.get("NegativeROA", "0").strip().lower() in ("1", "true")


def _build_outline(shape_type: str, points: Points) -> Points:
    match shape_type, len(points):
        case "ellipse", 2:
            return build_ellipse_in_box(points)
        case "ellipse", 4:
            return build_ellipse(points[[0, 2, 1, 3]])
        case "rectangle", 2:
            return build_rectangle(points)
    return points


def _read_labels(region: Element, layer: Element) -> tuple[str, ...]:
    texts = [region.get("Text"), layer.get("Name")]
    for attribute in region.findall("Attributes/Attribute") + layer.findall("Attributes/Attribute"):
        texts.append(attribute.get("Value") or attribute.get("Name"))
    return normalize_labels(*(text for text in texts if text not in ("null", "Description")))
