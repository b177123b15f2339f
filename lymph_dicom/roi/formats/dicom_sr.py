"""Structured reports (TID 1500): SCOORD3D in millimeters, and SCOORD in a level's pixels."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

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
    is_slide_reference,
)
from lymph_dicom.roi.shapes import (
    AnnotationSet,
    CoordinateSystem,
    Shape,
    SkipReason,
    Unit,
    normalize_labels,
    parse_points,
)

# Code values in the DCM scheme.
MEASUREMENT_GROUP = "125007"
TRACKING_IDENTIFIER = "112039"
TRACKING_UID = "112040"
FINDING = "121071"
ALGORITHM_NAME = "111001"
PERSON_OBSERVER_NAME = "121008"
DEVICE_OBSERVER_UID = "121012"
# Slim renames the regions that it saves again, but keeps their codes, which are in the results' scheme.
RESULT_SCHEME_PREFIX = "99LYMPH"
# The scheme of the ROI reports that roi.writer builds, and its code values for a shape's attributes.
ROI_SCHEME = "99ROILABEL"
ROLE, LABEL, FREE_TEXT, LAYER = "role", "label", "free_text", "layer"
NEGATIVE_ROLE = "negative"
GENERATED_IDENTIFIER = re.compile(r"(planar )?ROI[ #_]*\d*( measurements)?|cornerstone.*", re.IGNORECASE)


def read_sr(report: Dataset) -> tuple[AnnotationSet, frozenset[str]]:
    """Return the shapes that users drew, and their tracking UIDs."""
    annotations, tracking_uids = AnnotationSet(), set()
    # A group holds one outline, so a region with several parts is several groups with one tracking UID.
    shapes: dict[tuple[object, CoordinateSystem, Sequence[str]], Shape] = {}
    layers: dict[str, object] = defaultdict(object)
    is_about_slides = _is_about_slides(report)
    groups = list(_iter_groups(report))
    limits.validate_count(len(groups), limits.MAX_SHAPES, "measurement groups")
    for group in groups:
        skip_reason = _find_skip_reason(group) if is_about_slides else SkipReason.NOT_ON_A_SLIDE
        tracking_uid = _get_child_value(group, TRACKING_UID, "UID")
        for item in _iter_descendants(group):
            if item.get("ValueType") not in ("SCOORD", "SCOORD3D"):
                continue
            outline = skip_reason or convert_graphic(item.GraphicType, _read_points(item))
            if isinstance(outline, SkipReason):
                annotations.skipped[outline] += 1
            elif coordinate_system := _find_coordinate_system(item, report):
                shape = _read_shape(group, outline, coordinate_system, layers)
                key = tracking_uid or object(), coordinate_system, shape.labels
                earlier_parts = shapes[key].polygons if key in shapes else []
                shapes[key] = replace(shape, polygons=[*earlier_parts, *shape.polygons])
                tracking_uids.add(tracking_uid)
            else:
                annotations.skipped[SkipReason.NOT_ON_A_SLIDE] += 1
    annotations.shapes = list(shapes.values())
    for container in _get_children(report):
        for reason in SkipReason:
            for count in _list_roi_texts(container, reason.name):
                annotations.skipped[reason] += int(count)
    return annotations, frozenset(tracking_uids - {""})


def has_only_device_observer(report: Dataset) -> bool:
    """Return whether `report` names a device and no person. Viewers always name a person."""
    concepts = {_get_concept(item) for item in _get_children(report)}
    return DEVICE_OBSERVER_UID in concepts and PERSON_OBSERVER_NAME not in concepts


def _get_children(item: Dataset) -> Sequence[Dataset]:
    return item.get("ContentSequence") or []


def _iter_descendants(item: Dataset) -> Iterator[Dataset]:
    for child in _get_children(item):
        yield child
        yield from _iter_descendants(child)


def _iter_groups(item: Dataset) -> Iterator[Dataset]:
    for child in _get_children(item):
        if _get_concept(child) == MEASUREMENT_GROUP:
            yield child
        else:
            yield from _iter_groups(child)


def _get_concept(item: Dataset) -> str:
    return get_first_item(item, "ConceptNameCodeSequence").get("CodeValue", "")


def _get_child_value(item: Dataset, concept: str, keyword: str) -> str:
    """Return the attribute `keyword` of the first child of `item` that is named `concept`, or ""."""
    children = (child for child in _get_children(item) if _get_concept(child) == concept)
    return str(next(children, Dataset()).get(keyword) or "")


def _is_about_slides(report: Dataset) -> bool:
    """Check only the SOP classes of the evidence, because it sometimes names the wrong slide."""
    references = [
        reference
        for keyword in ("CurrentRequestedProcedureEvidenceSequence", "PertinentOtherEvidenceSequence")
        for study in report.get(keyword) or []
        for series in study.get("ReferencedSeriesSequence") or []
        for reference in series.get("ReferencedSOPSequence") or []
    ]
    return not references or any(map(is_slide_reference, references))


def _find_skip_reason(group: Dataset) -> SkipReason | None:
    schemes = [
        str(get_first_item(item, keyword).get("CodingSchemeDesignator"))
        for item in _get_children(group)
        for keyword in ("ConceptNameCodeSequence", "ConceptCodeSequence")
    ]
    identifier = _get_child_value(group, TRACKING_IDENTIFIER, "TextValue")
    if identifier.startswith(PRODUCT_NAME) or any(name.startswith(RESULT_SCHEME_PREFIX) for name in schemes):
        return SkipReason.EARLIER_RESULT
    # An algorithm named under a measurement only measured; one named by the group drew the outline.
    return SkipReason.ALGORITHM if _get_child_value(group, ALGORITHM_NAME, "TextValue") else None


def _list_roi_texts(item: Dataset, code_value: str) -> list[str]:
    """Return the texts of the children of `item` that are named `code_value` in ROI_SCHEME."""
    return [
        str(child.TextValue)
        for child in _get_children(item)
        if _get_concept(child) == code_value
        and child.ConceptNameCodeSequence[0].get("CodingSchemeDesignator") == ROI_SCHEME
        and "TextValue" in child
    ]


def _read_shape(
    group: Dataset, outline: Points, coordinate_system: CoordinateSystem, layers: dict[str, object]
) -> Shape:
    """Return the shape of `group`, with the attributes of the file that it was converted from, if any."""
    if not (roles := _list_roi_texts(group, ROLE)):
        return Shape([[outline]], _read_labels(group), coordinate_system)
    return Shape(
        [[outline]],
        normalize_labels(*_list_roi_texts(group, LABEL)),
        coordinate_system,
        negative=roles == [NEGATIVE_ROLE],
        layer=next((layers[name] for name in _list_roi_texts(group, LAYER)), None),
        free_text=next(iter(_list_roi_texts(group, FREE_TEXT)), None),
    )


def _read_labels(group: Dataset) -> tuple[str, ...]:
    """Return the tracking identifier, the Finding and other codes. A generated identifier comes last."""
    code_items = [item for item in _get_children(group) if item.get("ValueType") == "CODE"]
    code_items.sort(key=lambda item: _get_concept(item) != FINDING)
    meanings = [get_first_item(item, "ConceptCodeSequence").get("CodeMeaning") for item in code_items]
    identifier = _get_child_value(group, TRACKING_IDENTIFIER, "TextValue")
    if GENERATED_IDENTIFIER.fullmatch(identifier):
        return normalize_labels(*meanings, identifier)
    return normalize_labels(identifier, *meanings)


def _read_points(item: Dataset) -> Points:
    values = item.GraphicData
    if isinstance(values, bytes):  # explicit VR can store more than 64 kB only as UN
        values = np.frombuffer(values, "<f4")
    return parse_points(np.reshape(values, (-1, 3 if item.ValueType == "SCOORD3D" else 2)))


def _find_coordinate_system(item: Dataset, report: Dataset) -> CoordinateSystem | None:
    """Return the coordinate system of `item`, or None if it references an image that is not a slide."""
    if item.ValueType == "SCOORD3D":
        if not (uid := item.get("ReferencedFrameOfReferenceUID")):
            raise RoiFormatError(
                "A region in millimeters has no ReferencedFrameOfReferenceUID. Save it with the slide's."
            )
        return CoordinateSystem(Unit.SLIDE_MM, frame_of_reference_uid=str(uid))
    sources = [_resolve_reference(child, report) for child in _get_children(item)]
    images = [image for source in sources for image in source.get("ReferencedSOPSequence") or []]
    if not all(map(is_slide_reference, images)):
        return None
    return get_pixel_coordinate_system(images, item.get("PixelOriginInterpretation"))


def _resolve_reference(item: Dataset, report: Dataset) -> Dataset:
    """Follow a by-reference relationship, such as one to an entry of the image library."""
    if (tree_path := item.get("ReferencedContentItemIdentifier")) is None:
        return item
    target = report
    for number in np.atleast_1d(tree_path)[1:]:
        target = _get_children(target)[int(number) - 1]
    return target
