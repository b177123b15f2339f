"""GeoJSON in QuPath's pixels: a collection, a list of features, one feature or a bare geometry."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from lymph_dicom.geometry.types import Points
from lymph_dicom.roi import limits
from lymph_dicom.roi.errors import RoiFormatError
from lymph_dicom.roi.shapes import (
    AnnotationSet,
    CoordinateSystem,
    Shape,
    SkipReason,
    Unit,
    is_closed,
    normalize_labels,
    parse_points,
)

EMPTY_FEATURE = {"geometry": None}
# Since QuPath 0.3 a property gives the object type; earlier versions use the feature's id.
DETECTION_TYPES = {"detection", "cell", "tile", "pathdetectionobject", "pathcellobject", "pathtileobject"}
# Property names under which tools and scripts store a class, in lower case without separators.
CLASS_KEYS = ("classification", "class", "classname", "classlabel", "pathclass", "objectclass")
# These hold a class in some files, and a name or a layer in others.
LABEL_KEYS = ("label", "labels", "category", "group", "groupname", "tag", "tags", "term", "title", "type")
GENERIC_VALUES = {"annotation", "feature", "polygon", "polyline", "rectangle", "ellipse", "circle"}


class FeatureCompactor:
    """A JSON object hook that shrinks each feature as it is parsed, and enforces the limits.

    As Python lists, coordinates take over twenty times their size in the file.
    """

    def __init__(self, keep_detections: bool) -> None:
        self.keep_detections = keep_detections
        self.shape_count = self.vertex_count = self.dropped_count = 0

    def __call__(self, node: dict[str, Any]) -> dict[str, Any]:
        node.pop("measurements", None)
        if isinstance(node.get("coordinates"), list):
            node["coordinates"] = _to_arrays(node["coordinates"])
        if not isinstance(node.get("geometry"), dict):
            return node
        if not _is_detection(node):
            self.shape_count += 1
            self.vertex_count += _count_vertices(node["geometry"].get("coordinates", []))
            limits.validate_count(self.shape_count, limits.MAX_FILE_SHAPES, "or more shapes")
            limits.validate_count(self.vertex_count, limits.MAX_VERTICES, "or more vertices")
        elif not self.keep_detections:
            self.dropped_count += 1
            return EMPTY_FEATURE
        return node


def read_geojson(content: bytes, keep_detections: bool) -> AnnotationSet:
    _validate_geometry_sizes(content)
    compactor = FeatureCompactor(keep_detections)
    annotations = AnnotationSet()
    for feature in _iter_features(json.loads(content, object_hook=compactor)):
        is_detection = _is_detection(feature)
        geometry = (is_detection and feature.get("nucleusGeometry")) or feature.get("geometry")
        if geometry and (polygons := list(_iter_polygons(geometry, annotations))):
            shape = _build_shape(polygons, feature.get("properties") or {})
            (annotations.detections if is_detection else annotations.shapes).append(shape)
    annotations.skipped[SkipReason.DETECTION] = compactor.dropped_count
    return annotations


def _validate_geometry_sizes(content: bytes) -> None:
    """Reject a geometry that is too large to parse. No object hook runs before its last vertex."""
    object_starts = np.r_[0, np.flatnonzero(np.frombuffer(content, np.uint8) == ord("{")), len(content)]
    longest = int(np.diff(object_starts).argmax())
    # Each vertex is one array, and a valid ring adds at most two arrays to its three or more vertices.
    min_vertex_count = content.count(b"[", *object_starts[longest : longest + 2]) * 3 // 5
    limits.validate_count(min_vertex_count, limits.MAX_VERTICES, "or more vertices")


def _to_arrays(coordinates: list[Any]) -> Any:
    """Convert each innermost list of positions in `coordinates` to an array."""
    if not coordinates or not isinstance(coordinates[0], list):
        return coordinates
    if coordinates[0] and not isinstance(coordinates[0][0], list):
        return parse_points(coordinates)
    return [_to_arrays(part) for part in coordinates]


def _count_vertices(coordinates: Any) -> int:
    if isinstance(coordinates, list):
        return sum(map(_count_vertices, coordinates))
    return len(coordinates) if isinstance(coordinates, np.ndarray) else 0


def _is_detection(feature: dict[str, Any]) -> bool:
    properties = feature.get("properties") or {}
    object_type = properties.get("objectType") or properties.get("object_type") or feature.get("id")
    return str(object_type).lower() in DETECTION_TYPES


def _iter_features(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, list):
        for item in node:
            yield from _iter_features(item)
    elif "features" in node:
        yield from _iter_features(node["features"])
    elif "geometry" in node or "properties" in node:
        yield node
        yield from _iter_features((node.get("properties") or {}).get("childObjects", []))
    elif "type" in node:
        yield {"geometry": node}
    else:
        raise RoiFormatError(
            "The file is JSON but not GeoJSON. In QuPath, use File > Export objects as GeoJSON."
        )


def _iter_polygons(geometry: dict[str, Any], annotations: AnnotationSet) -> Iterator[list[Points]]:
    """Yield the polygons of `geometry`, and count its other parts in `annotations.skipped`."""
    match geometry["type"].lower():
        case "polygon":
            yield [parse_points(ring) for ring in geometry["coordinates"]]
        case "multipolygon":
            yield from ([parse_points(ring) for ring in rings] for rings in geometry["coordinates"])
        case "geometrycollection":
            for part in geometry["geometries"]:
                yield from _iter_polygons(part, annotations)
        case "linestring" if is_closed(line := parse_points(geometry["coordinates"])):
            yield [line]
        case "linestring" | "multilinestring":
            annotations.skipped[SkipReason.LINE] += 1
        case "point":
            annotations.skipped[SkipReason.POINT] += 1
        case "multipoint":
            annotations.skipped[SkipReason.POINT] += len(geometry["coordinates"])
        case _:
            raise RoiFormatError(f"{geometry['type']!r} is not a GeoJSON geometry. Export the regions again.")


def _build_shape(polygons: list[list[Points]], properties: dict[str, Any]) -> Shape:
    """Label `polygons` with name and classes. A derived class, "Tumor: Necrosis", also gives its parts."""
    values = {key.lower().replace("_", "").replace(" ", ""): value for key, value in properties.items()}
    class_names = [text for key in CLASS_KEYS for text in _iter_texts(values.get(key))]
    classes = normalize_labels(*class_names, *(part for name in class_names for part in name.split(":")))
    other_labels = [
        text
        for key in LABEL_KEYS
        for text in _iter_texts(values.get(key))
        if text.lower() not in GENERIC_VALUES
    ]
    names = normalize_labels(values.get("name"))
    return Shape(
        polygons,
        normalize_labels(*names, *classes, *other_labels),
        CoordinateSystem(Unit.QUPATH_PX),
        free_text=names[0] if names and classes and names[0] not in classes else None,
    )


def _iter_texts(value: Any) -> Iterator[str]:
    """Yield the texts of a property, which is a scalar, a list, or an object as in QuPath and HistomicsUI."""
    if isinstance(value, dict):
        yield from _iter_texts(value.get("name") or value.get("value") or ": ".join(value.get("names", [])))
    elif isinstance(value, list):
        for item in value:
            yield from _iter_texts(item)
    elif value not in (None, ""):
        yield str(value)
