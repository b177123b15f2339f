"""Transforms from each format's coordinates to image micrometers. An uncertain mapping is rejected."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from lymph_dicom.geometry.types import Points
from lymph_dicom.roi.errors import RoiMismatchError
from lymph_dicom.roi.shapes import AnnotationSet, CoordinateSystem, Unit
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.slides.info import SlideInfo

if TYPE_CHECKING:
    from lymph_dicom.slides.dicom.reader import DicomLevel, DicomReader

Transform = Callable[[Points], Points]
SCALE_TOLERANCE = 0.1  # accepts a rounded mpp override, and rejects another magnification
# Manufacturers and models that indicate a conversion of an MRXS or SCN file.
CROPPED_SOURCE = re.compile(
    r"mirax|3dhistech|^leica\s*$|leica microsystems|\bscn|\bversa\b|\bariol\b", re.IGNORECASE
)


def build_transform_to_um(coordinate_system: CoordinateSystem, slide: SlideReader) -> Transform:
    """Return the transform from `coordinate_system` to micrometers on `slide`."""
    if coordinate_system.is_dicom:
        return _build_dicom_transform(coordinate_system, require_dicom_slide(slide))
    if coordinate_system.unit is Unit.IMAGE_UM:
        return lambda points_um: points_um
    if slide.area_count > 1:
        raise RoiMismatchError(
            f"{slide.name} has several scanned areas, and the ROI does not say which one it annotates. "
            "Specify one file of that area as the slide, or use a DICOM ROI."
        )
    if coordinate_system.unit is Unit.HAMAMATSU_NM:
        return _build_hamamatsu_transform(slide)
    origin_px = _find_origin_px(coordinate_system.unit, slide)
    return lambda points_px: (points_px + origin_px) * _get_mpp(slide)


def build_transform_to_qupath_px(slide: SlideInfo) -> Transform:
    """Return the transform from micrometers on `slide` to the pixels in which QuPath shows it."""
    return lambda points_um: points_um / _get_mpp(slide) - _get_qupath_origin_px(slide)


def validate_annotation_scale(annotations: AnnotationSet, slide: SlideReader) -> None:
    """Raise RoiMismatchError if `annotations` were made on an image with another pixel spacing."""
    # A viewer that does not know the spacing writes 1, or the TIFF's meaningless print resolution.
    if annotations.mpp is None or annotations.mpp >= 1:
        return
    mpp = slide.levels[0].mpp_x
    header_mpp = float(slide.properties.get("openslide.mpp-x", mpp))
    if all(abs(value / annotations.mpp - 1) > SCALE_TOLERANCE for value in (mpp, header_mpp)):
        raise RoiMismatchError(
            f"The ROI was drawn on an image of {annotations.mpp:g} µm/px, and {slide.name} has "
            f"{mpp:.4g} µm/px. Use the image that it was drawn on."
        )


def require_dicom_slide(slide: SlideReader) -> DicomReader:
    """Return `slide`, or raise RoiMismatchError if it is not DICOM."""
    from lymph_dicom.slides.dicom.reader import DicomReader  # pydicom is slow to import

    if not isinstance(slide, DicomReader):
        raise RoiMismatchError(
            f"A DICOM ROI needs a DICOM slide, and {slide.name} is not one. "
            "Use the DICOM slide that it was drawn on."
        )
    return slide


def _get_mpp(slide: SlideReader | SlideInfo) -> Points:
    return np.array([slide.levels[0].mpp_x, slide.levels[0].mpp_y])


def _find_property_pair(slide: SlideReader | SlideInfo, x_key: str, y_key: str) -> Points | None:
    if not {x_key, y_key} <= slide.properties.keys():
        return None
    return np.array([float(slide.properties[x_key]), float(slide.properties[y_key])])


def _get_offset_px(slide: SlideReader | SlideInfo, prefix: str) -> Points:
    return np.array([float(slide.properties.get(f"{prefix}-{axis}", 0)) for axis in "xy"])


def _get_source_origin_px(slide: SlideReader | SlideInfo) -> Points:
    """Return the corner of the vendor file's level 0. It is negative if `convert` cropped the image."""
    return -_get_offset_px(slide, "lymph-dicom.crop")


def _get_qupath_origin_px(slide: SlideReader | SlideInfo) -> Points:
    """Return the corner of the scanned area, to which QuPath crops MRXS and SCN files."""
    return _get_source_origin_px(slide) + _get_offset_px(slide, "openslide.bounds")


def _find_origin_px(unit: Unit, slide: SlideReader) -> Points:
    """Return the pixel of `slide` that is (0, 0) in the tool that uses `unit`."""
    if unit is Unit.QUPATH_PX:
        return _get_qupath_origin_px(slide)
    hint = "Draw the regions in QuPath and export them as GeoJSON, or draw them on the review page."
    if _is_cropped_by_other_converter(slide):
        raise RoiMismatchError(
            f"{slide.name} appears to be another program's conversion of an MRXS or SCN file, which is "
            f"usually cropped by an unrecorded offset, so the ROI's pixels cannot be mapped to it. {hint}"
        )
    is_rotated = slide.properties.get("openslide.vendor") == "leica"
    if unit is Unit.VIEWER_PX and (is_rotated or _get_offset_px(slide, "openslide.bounds").any()):
        raise RoiMismatchError(
            f"ImageScope and HALO rotate or crop the format of {slide.name}, and their files do not "
            f"record how, so the ROI's pixels cannot be mapped to it. {hint}"
        )
    return _get_source_origin_px(slide)


def _is_cropped_by_other_converter(slide: SlideReader) -> bool:
    if not slide.instance_uids or "openslide.vendor" in slide.properties:
        return False
    header = require_dicom_slide(slide).levels[0].headers[0]
    keywords = "Manufacturer", "ManufacturerModelName"
    return any(CROPPED_SOURCE.search(str(header.get(keyword) or "")) for keyword in keywords)


def _build_hamamatsu_transform(slide: SlideReader) -> Transform:
    offset_nm = _find_property_pair(
        slide, "hamamatsu.XOffsetFromSlideCentre", "hamamatsu.YOffsetFromSlideCentre"
    )
    # The viewer used the file's own spacing, regardless of an mpp override.
    header_mpp = _find_property_pair(slide, "openslide.mpp-x", "openslide.mpp-y")
    if offset_nm is None or header_mpp is None:
        raise RoiMismatchError(
            f"NDPA coordinates are relative to the center of the physical slide, and {slide.name} does not "
            "record its position. Use the NDPI file that was annotated, or export the regions as GeoJSON."
        )
    size_px = _find_property_pair(slide, "openslide.level[0].width", "openslide.level[0].height")
    if size_px is None:
        size_px = np.array([slide.levels[0].width, slide.levels[0].height])
    center_px = _get_source_origin_px(slide) + size_px / 2
    return lambda points_nm: ((points_nm - offset_nm) / 1000 / header_mpp + center_px) * _get_mpp(slide)


def _build_dicom_transform(coordinate_system: CoordinateSystem, slide: DicomReader) -> Transform:
    level = _find_level(coordinate_system, slide)
    if coordinate_system.unit is Unit.SLIDE_MM:
        return level.convert_mm_to_um
    corner_px = _find_frame_corner_px(coordinate_system, level)
    return lambda points_px: level.convert_px_to_um(points_px + corner_px)


def _find_level(coordinate_system: CoordinateSystem, slide: DicomReader) -> DicomLevel:
    """Return the finest matching level. Frames of reference and origins can differ between levels."""
    if level := slide.find_level(coordinate_system.frame_of_reference_uid, coordinate_system.image_uid):
        return level
    if coordinate_system.image_uid:
        target = f"image {coordinate_system.image_uid}, which is not a level of {slide.name}"
    else:
        actual = "another" if any(level.frame_of_reference_uid for level in slide.levels) else "none"
        target = (
            f"frame of reference {coordinate_system.frame_of_reference_uid}, and {slide.name} has {actual}"
        )
    raise RoiMismatchError(
        f"The ROI references {target}. Use the slide that it was drawn on, with all its levels."
    )


def _find_frame_corner_px(coordinate_system: CoordinateSystem, level: DicomLevel) -> tuple[int, int]:
    if coordinate_system.frame_number is None:
        return 0, 0
    has_one_frame = sum(instance.frame_count for instance in level.instances) == 1
    frame_number = coordinate_system.frame_number or int(has_one_frame)
    corner_px = level.find_frame_corner_px(coordinate_system.image_uid, frame_number)
    if corner_px is None:
        raise RoiMismatchError(
            "The ROI's pixels are relative to a frame, but it does not name one frame of the image. "
            "Save it relative to the whole image (Pixel Origin Interpretation VOLUME)."
        )
    return corner_px
