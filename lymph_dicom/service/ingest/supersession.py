"""The rules by which a later image of a slide replaces an earlier one.

Images at one scale normally add up, as focal planes or scanned areas. They are alternatives only if they
show the same plane and area, and either come from different scans or one of them is damaged.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import combinations

from lymph_dicom.slides.dicom.areas import group_by_area
from lymph_dicom.slides.dicom.instances import InstanceHeader, describe_missing_frames

SCALE_TOLERANCE = 0.05


def is_same_scale(mpp: float | None, other_mpp: float | None) -> bool:
    return math.isclose(mpp or 0, other_mpp or 0, rel_tol=SCALE_TOLERANCE)


def drop_superseded(headers: Sequence[InstanceHeader], suspect_uids: Collection[str]) -> list[InstanceHeader]:
    """Return those of one slide's `headers`, which are in order of arrival, that are not replaced.

    `suspect_uids` are the instances of a run that failed on corrupt data. Focal planes that state no Z
    offset look like copies of each other, so within a level of one series only a suspect is replaced.
    """
    superseded: set[InstanceHeader] = set()
    for area in group_by_area(headers):
        members = {header for level in area for header in level}
        area_headers = [header for header in headers if header in members]
        superseded.update(_find_superseded(area_headers, area[0][0], suspect_uids))
    return [header for header in headers if header not in superseded]


def _find_superseded(
    area_headers: Sequence[InstanceHeader], base: InstanceHeader, suspect_uids: Collection[str]
) -> Iterator[InstanceHeader]:
    images = defaultdict(list)  # a concatenation is one image
    for header in area_headers:
        images[header.concatenation_uid or header.uid].append(header)
    for old_parts, new_parts in combinations(images.values(), 2):
        old, new = old_parts[0], new_parts[0]
        if (
            old.plane_key != new.plane_key
            or not _has_same_scale(old, new)
            or describe_missing_frames(new_parts)
        ):
            continue
        is_other_series, is_other_geometry = old.series_uid != new.series_uid, not old.is_same_level(new)
        if is_other_series and is_other_geometry and _has_same_scale(old, base):
            # The coarser levels of the old scan do not align with the new one.
            yield from (header for header in area_headers if header.series_uid == old.series_uid)
        elif is_other_series or is_other_geometry or old.uid in suspect_uids:
            yield from old_parts


def _has_same_scale(header: InstanceHeader, other: InstanceHeader) -> bool:
    if header.mpp and other.mpp:
        return is_same_scale(max(header.mpp), max(other.mpp))
    return header.is_same_level(other)
