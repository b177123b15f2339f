"""GeoJSON for QuPath: regions as annotations and objects as detections."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np
import orjson
import shapely

from lymph_dicom import PRODUCT_NAME
from lymph_dicom.geometry.polygons import Indices, take_outlines
from lymph_dicom.outputs.columns import iter_batches, list_exclusions, round_values
from lymph_dicom.outputs.mitoses import MITOSIS_COLOR, find_mitotic_count
from lymph_dicom.outputs.text import get_headline, list_statement_lines
from lymph_dicom.result import AnalysisResult, Detections, Finding
from lymph_dicom.roi.transforms import Transform, build_transform_to_qupath_px
from lymph_dicom.utils.text import escape_control_characters


def write_geojson(result: AnalysisResult, file: BinaryIO) -> None:
    """Write a feature collection in QuPath's pixel coordinates, streaming the detections."""
    to_px = build_transform_to_qupath_px(result.slide)
    notes = [escape_control_characters(line) for line in list_statement_lines(result)]
    annotations = list(_build_annotations(result, notes))
    for annotation in annotations:
        annotation["geometry"] = shapely.geometry.mapping(shapely.transform(annotation["geometry"], to_px))
    collection = {"type": "FeatureCollection", "notes": notes, "features": annotations}
    file.write(orjson.dumps(collection).removesuffix(b"]}"))
    for indices in iter_batches(result.objects):
        detections = list(_build_detections(result.objects, indices, to_px))
        file.write(b",\n" + orjson.dumps(detections, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1])
    file.write(b"]}\n")


def _build_annotations(result: AnalysisResult, notes: list[str]) -> Iterator[dict[str, Any]]:
    """Yield the regions, hot spots, excluded areas and mitotic figures, with geometries in µm."""

    def describe_finding(finding: Finding, **metadata: str) -> dict[str, Any]:
        counts = {f"Count, {name}": int(count) for name, count in finding.counts.items()}
        measurements = {quantity.key: float(value) for quantity, value in finding.measurements.items()}
        headline = escape_control_characters(get_headline(result, finding))
        description = "\n".join([f"This region: {headline}.", *notes])
        return {
            "measurements": counts | measurements,
            "metadata": {
                "source": PRODUCT_NAME,
                **metadata,
                "verdict": headline,
                "ANNOTATION_DESCRIPTION": description,
            },
        }

    for number, (region, finding) in enumerate(result.regions, 1):
        properties = describe_finding(finding, origin=region.origin.value, region_number=str(number))
        yield _build_feature(region.shape_um, region.label, **properties)
    for number, hot_spot in enumerate(result.hot_spots, 1):
        properties = describe_finding(hot_spot.finding)
        yield _build_feature(
            hot_spot.shape_um, f"Hot spot {number}", classification={"name": "Hot spot"}, **properties
        )
    for area in result.excluded_areas:
        # With this class, the area is subtracted if the file is used as an ROI.
        yield _build_feature(
            area.shape_um, f"Left out: {area.reason.text}", classification={"name": "Ignore*"}
        )
    if (count := find_mitotic_count(result)) and len(count.positions_um):
        classification = {"name": "Mitosis", "color": MITOSIS_COLOR}
        yield _build_feature(
            shapely.MultiPoint(count.positions_um), count.label, classification=classification
        )


def _build_feature(geometry_um: shapely.Geometry, name: str, **properties: Any) -> dict[str, Any]:
    properties = {"objectType": "annotation", "name": escape_control_characters(name), **properties}
    return {"type": "Feature", "geometry": geometry_um, "properties": properties}


def _build_detections(objects: Detections, indices: Indices, to_px: Transform) -> Iterator[dict[str, Any]]:
    """Yield features whose rings are arrays, which orjson encodes without a Python object per point."""
    outlines = take_outlines(objects.outlines, indices)
    points_px, starts = to_px(outlines.points_um).round(2), outlines.starts
    closed_px = np.insert(points_px, starts[1:], points_px[starts[:-1]], axis=0)
    classes = [{"name": category.name, "color": category.colour} for category in objects.categories]
    columns = {
        quantity.key: round_values(values[indices]) for quantity, values in objects.measurements.items()
    }
    categories, exclusions = objects.category[indices].tolist(), list_exclusions(objects, indices)
    for index, (start, end) in enumerate(pairwise((starts + np.arange(len(starts))).tolist())):
        properties = {
            "objectType": "detection",
            "classification": classes[categories[index]],
            "measurements": {
                key: values[index] for key, values in columns.items() if values[index] is not None
            },
        }
        if exclusions[index]:
            properties["name"] = exclusions[index]
        geometry = {"type": "Polygon", "coordinates": [closed_px[start:end]]}
        yield {"type": "Feature", "geometry": geometry, "properties": properties}
