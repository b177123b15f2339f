"""What SR and ANN share: graphic types, and references to the annotated image."""

from collections.abc import Sequence

import numpy as np
from pydicom import Dataset
from pydicom.uid import VLWholeSlideMicroscopyImageStorage

from lymph_dicom.geometry.types import Points
from lymph_dicom.roi.errors import RoiFormatError
from lymph_dicom.roi.shapes import CoordinateSystem, SkipReason, build_circle, build_ellipse, is_closed


def convert_graphic(graphic_type: str, points: Points) -> Points | SkipReason:
    """Return the outline of a graphic, or the reason why it has none."""
    match graphic_type, len(points):
        case "POLYGON" | "RECTANGLE", _:
            return points
        case "POLYLINE", _:
            return points if is_closed(points) else SkipReason.LINE
        case "ELLIPSE", 4:
            return build_ellipse(points)
        case "CIRCLE", 2:
            return build_circle(points[0], float(np.linalg.norm(points[1] - points[0])))
        case "POINT" | "MULTIPOINT", _:
            return SkipReason.POINT
    return SkipReason.EMPTY


def is_slide_reference(reference: Dataset) -> bool:
    """Return whether `reference` may name a slide. One without a SOP class may."""
    return reference.get("ReferencedSOPClassUID") in (VLWholeSlideMicroscopyImageStorage, None, "")


def get_pixel_coordinate_system(references: Sequence[Dataset], pixel_origin: str | None) -> CoordinateSystem:
    """Return the pixel grid of the one image in `references`. `pixel_origin` is VOLUME, FRAME or absent."""
    image_uids = {str(reference.get("ReferencedSOPInstanceUID") or "") for reference in references} - {""}
    if len(image_uids) != 1:
        raise RoiFormatError(
            f"A shape in pixels references {len(image_uids)} images instead of one. "
            "Save it with a reference to the level that it was drawn on."
        )
    frames = np.atleast_1d(references[0].get("ReferencedFrameNumber") or [])
    # The default origin is a frame's corner, which is meaningful only if a frame is referenced.
    if pixel_origin == "VOLUME" or (not pixel_origin and not len(frames)):
        return CoordinateSystem(image_uid=image_uids.pop())
    frame_number = int(frames[0]) if len(frames) == 1 else 0
    return CoordinateSystem(image_uid=image_uids.pop(), frame_number=frame_number)


def get_first_item(dataset: Dataset, keyword: str) -> Dataset:
    """Return the first item of the sequence `keyword`, or an empty dataset."""
    return (dataset.get(keyword) or [Dataset()])[0]
