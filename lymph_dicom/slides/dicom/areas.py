"""Grouping of a scan's levels by the area of the slide that they show."""

from collections.abc import Iterable, Sequence

import numpy as np

from lymph_dicom.geometry.types import Points
from lymph_dicom.slides.dicom.instances import InstanceHeader, has_same_scale, list_tissue_levels
from lymph_dicom.slides.errors import AmbiguousSlideError

Area = list[list[InstanceHeader]]  # levels, finest first

_MIN_OVERLAP = 0.5  # intersection over the smaller image, at which two images show the same area


def group_by_area(instances: Iterable[InstanceHeader]) -> list[Area]:
    """Group the tissue levels of one scan by scanned area. The area with the finest level comes first."""
    areas: list[Area] = []
    for level in list_tissue_levels(instances):
        if area := _find_area(level[0], areas):
            area.append(level)
        else:
            areas.append([level])
    return areas


def can_combine(base: InstanceHeader, other: InstanceHeader) -> bool:
    """Return whether the areas of `base` and `other` can be read as one image."""
    return has_same_scale(base, other) and np.allclose(
        base.orientation or 0, other.orientation or 0, atol=1e-6
    )


def validate_unique_base(area: Area) -> None:
    """Raise AmbiguousSlideError if `area` was scanned more than once at its finest scale."""
    base = area[0][0]
    if other_images := [level[0] for level in area[1:] if _is_different_image(level[0], base)]:
        raise build_several_images_error([base, *other_images])


def build_several_images_error(instances: Sequence[InstanceHeader]) -> AmbiguousSlideError:
    file_names = ", ".join(instance.path.name for instance in instances)
    return AmbiguousSlideError(
        f"The slide has different images at one position and scale: {file_names}. Specify one of them."
    )


def find_integer_downsample(instance: InstanceHeader, base: InstanceHeader) -> int | None:
    """Return the integer factor above 1 between the sizes of `base` and `instance`, to within a pixel."""
    factor = round(base.width / instance.width)
    sides = (base.width, instance.width), (base.height, instance.height)
    return (
        factor
        if factor > 1 and all(abs(base_side / factor - side) < 1 for base_side, side in sides)
        else None
    )


def get_direction_cosines(instance: InstanceHeader) -> Points | None:
    """Return the row and column directions in the slide plane, or None if absent or not orthonormal."""
    if instance.orientation is None:
        return None
    directions = np.reshape(instance.orientation, (2, 3))[:, :2]
    return directions if np.allclose(directions @ directions.T, np.eye(2), atol=0.01) else None


def _find_area(instance: InstanceHeader, areas: Sequence[Area]) -> Area | None:
    """Return the area that `instance` shows, or None if it shows a new one."""
    overlaps = [_measure_overlap(instance, area[0][0]) for area in areas]
    if max(overlaps, default=0) >= _MIN_OVERLAP:
        return areas[overlaps.index(max(overlaps))]
    for area in areas:
        # In a frame of reference of its own, the origin of a downsampled level is not comparable.
        base = area[0][0]
        is_own_frame = instance.frame_of_reference_uid != base.frame_of_reference_uid
        if is_own_frame and not has_same_scale(instance, base) and find_integer_downsample(instance, base):
            return area
    return None


def _measure_overlap(instance: InstanceHeader, other: InstanceHeader) -> float:
    """Return the intersection as a fraction of the smaller image, or 1 if a position is unknown."""
    bounds, other_bounds = _compute_bounds_mm(instance), _compute_bounds_mm(other)
    if bounds is None or other_bounds is None or instance.origin_mm == other.origin_mm:
        return 1
    intersection_mm = np.minimum(bounds[1], other_bounds[1]) - np.maximum(bounds[0], other_bounds[0])
    min_area_mm2 = min(np.prod(maximum - minimum) for minimum, maximum in (bounds, other_bounds))
    return float(intersection_mm.clip(0).prod() / min_area_mm2)


def _compute_bounds_mm(instance: InstanceHeader) -> tuple[Points, Points] | None:
    directions = get_direction_cosines(instance)
    if directions is None or not instance.origin_mm or not instance.mpp or min(instance.mpp) <= 0:
        return None
    size_mm = np.multiply((instance.width, instance.height), instance.mpp) / 1000
    corners_mm = instance.origin_mm + np.array([(0, 0), (1, 0), (0, 1), (1, 1)]) * size_mm @ directions
    return corners_mm.min(axis=0), corners_mm.max(axis=0)


def _is_different_image(other: InstanceHeader, base: InstanceHeader) -> bool:
    if not has_same_scale(other, base):
        return False
    if (other.width, other.height) == (base.width, base.height):  # possibly the same image, retiled
        position_fields = "frame_of_reference_uid", "origin_mm", "orientation"
        return any(getattr(other, name) != getattr(base, name) for name in position_fields)
    # Some converters repeat the base level's spacing on the coarser levels.
    return find_integer_downsample(other, base) is None
