"""Reads rectangular patches, and converts patches and masks to polygons."""

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from lymph_dicom.geometry.types import Outlines, PixelBox, Points, Rgb
from lymph_dicom.roi.polygons import Area, extract_polygons
from lymph_dicom.slides.base import SlideReader

MIN_CONTOUR_AREA_PX = 25  # smaller components and holes are ignored


def build_rectangle_outlines(centers_um: Points, width_um: float, height_um: float) -> Outlines:
    corners_um = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * (width_um / 2, height_um / 2)
    return Outlines.from_polygons(list(centers_um[:, None] + corners_um))


def build_rectangle_polygons(centers_um: Points, width_um: float, height_um: float) -> NDArray[np.object_]:
    x, y = centers_um.T
    return shapely.box(x - width_um / 2, y - height_um / 2, x + width_um / 2, y + height_um / 2)


def compute_overlap_um2(
    area_um: Area, centers_um: Points, width_um: float, height_um: float
) -> NDArray[np.floating]:
    """Return the area that `area_um` shares with the rectangle at each of `centers_um`."""
    bounds_um = shapely.bounds(build_rectangle_polygons(centers_um, width_um, height_um))
    return np.array([shapely.clip_by_rect(area_um, *bounds).area for bounds in bounds_um])


def read_centered_rectangle(
    slide: SlideReader, center_um: Points, width_px: int, height_px: int, mpp: float
) -> Rgb:
    left, top = np.round(np.asarray(center_um) / mpp - (width_px / 2, height_px / 2)).astype(int).tolist()
    return slide.read_region(PixelBox(left, top, width_px, height_px), mpp)


def read_square(slide: SlideReader, center_um: Points, side_um: float, mpp: float) -> Rgb:
    """Read at the resolution nearest to `mpp` at which `side_um` is a whole number of pixels."""
    side_px = round(side_um / mpp)
    return read_centered_rectangle(slide, center_um, side_px, side_px, side_um / side_px)


def convert_mask_to_polygons(mask: NDArray[np.bool_], box: PixelBox, mpp: float) -> Area:
    """Return the area, in µm, of the true pixels of `mask`, which covers `box`."""
    # Marking each pixel's four corners makes the contours follow pixel edges instead of pixel centers.
    corners = cv2.dilate(np.pad(mask.view(np.uint8), (0, 1)), np.ones((2, 2), np.uint8))
    contours, hierarchy = cv2.findContours(corners, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    rings: dict[int, list[Points]] = {}
    for index, contour in enumerate(contours):
        if cv2.contourArea(contour) >= MIN_CONTOUR_AREA_PX:
            parent = hierarchy[0, index, 3]
            ring_um = (contour[:, 0] + (box.left, box.top)) * mpp
            rings.setdefault(index if parent < 0 else parent, []).insert(0 if parent < 0 else 1, ring_um)
    polygons = shapely.make_valid([shapely.Polygon(shell, holes) for shell, *holes in rings.values()])
    return extract_polygons(shapely.GeometryCollection([extract_polygons(polygon) for polygon in polygons]))
