"""Checks whether a slide or a region can be classified, from its header and a bounded pixel sample."""

from collections.abc import Iterator

import numpy as np
import shapely
from numpy.typing import NDArray

from lymph_dicom.geometry.types import PixelBox, Points, Rgb
from lymph_dicom.reasons import Reason, ReasonCode
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.slides.stain import Stain
from lymph_dicom.tissue.features import DETAIL_MPP, Mask, compute_tissue_mask
from lymph_dicom.tissue.tile_quality import CELL_UM, FOCUS_WINDOW_CELLS, TileIssue, assess_tile, select_reason

MAX_PATCH_UM = 128  # a patch is at least half as wide, unless the region is narrower
MIN_PATCH_UM = FOCUS_WINDOW_CELLS * CELL_UM  # a smaller patch is read with its surroundings
PATCHES_PER_MM2, MIN_PATCH_COUNT, MAX_PATCH_COUNT = 30, 3, 45
MARGIN_PX = 6  # the radius of the tissue filter, so that tissue outside the region is not counted
# A loose outline around a small biopsy is mostly background too, and must pass.
MIN_TISSUE_FRACTION, SUFFICIENT_TISSUE_UM2 = 0.1, 20_000
MAX_REGION_FAILURE_FRACTION = 0.5
OBJECT_TILE_UM = 256


def check_header_stain(slide: SlideReader) -> Reason | None:
    """Return a reason if the header of `slide` specifies a stain other than H&E."""
    if slide.stain in (Stain.HE, Stain.UNSTATED):
        return None
    stain = "a CD20 immunostain" if slide.stain is Stain.CD20 else "an immunostain or special stain"
    return Reason(ReasonCode.WRONG_STAIN, f"the slide's header states {stain}, not H&E")


def check_region_quality(slide: SlideReader, shape_um: shapely.Geometry) -> Reason | None:
    """Return the reason that the region `shape_um` cannot be classified, or None if it can."""
    if reason := check_header_stain(slide):
        return reason
    mpp = _select_mpp(slide)
    assessed_px, tissue_px, issue_counts = 0, 0, np.zeros(len(TileIssue), int)
    for patch_um in _sample_patches(shape_um):
        pixels, mask = _read_patch(slide, patch_um, mpp)
        assessed_px += int(mask.sum())
        tissue_px += int((mask & compute_tissue_mask(pixels)).sum())
        issue_counts += assess_tile(pixels, mpp, mask).count_issues(np.s_[:, :])
    fraction = tissue_px / assessed_px if assessed_px else 1
    if fraction < MIN_TISSUE_FRACTION and fraction * shape_um.area < SUFFICIENT_TISSUE_UM2:
        return Reason(ReasonCode.NO_TISSUE, f"the region is nearly empty ({fraction:.0%} tissue)")
    return select_reason(issue_counts, MAX_REGION_FAILURE_FRACTION)


def find_failed_objects(slide: SlideReader, centers_um: Points, size_um: tuple[float, float]) -> Mask:
    """Mark the rectangles of `size_um` at `centers_um` that are blurred, folded or wrongly stained."""
    mpp, failed = _select_mpp(slide), np.zeros(len(centers_um), bool)
    bounds_um = np.hstack([centers_um - np.divide(size_um, 2), centers_um + np.divide(size_um, 2)])
    tile_keys = (centers_um // OBJECT_TILE_UM) @ (1, 2**20)
    order = np.argsort(tile_keys)
    for indices in np.split(order, np.flatnonzero(np.diff(tile_keys[order])) + 1) if len(order) else ():
        low_um, high_um = bounds_um[indices, :2].min(axis=0), bounds_um[indices, 2:].max(axis=0)
        box = _clip_box(slide, low_um - MIN_PATCH_UM / 2, high_um + MIN_PATCH_UM / 2, mpp)
        quality = assess_tile(slide.read_region(box, mpp), mpp)
        failed[indices] = quality.find_failed_boxes(bounds_um[indices] / mpp - (box.left, box.top) * 2)
    return failed


def _select_mpp(slide: SlideReader) -> float:
    return max(DETAIL_MPP, slide.levels[0].mpp_x, slide.levels[0].mpp_y)


def _clip_box(slide: SlideReader, low_um: Points, high_um: Points, mpp: float) -> PixelBox:
    """Return the box between two corners, without padding, which would be detected as a sharp edge."""
    end_um = np.maximum(np.floor(np.divide(slide.size_um, mpp)), 1) * mpp
    return PixelBox.from_bounds([*np.clip(low_um, 0, end_um - mpp), *np.minimum(high_um, end_um)], mpp)


def _sample_patches(shape_um: shapely.Geometry) -> Iterator[shapely.Geometry]:
    patch_count = int(np.clip(shape_um.area / 1e6 * PATCHES_PER_MM2, MIN_PATCH_COUNT, MAX_PATCH_COUNT))
    return _split_shape(shape_um, (np.arange(patch_count) + 0.5) / patch_count * shape_um.area)


def _split_shape(shape_um: shapely.Geometry, offsets_um2: NDArray[np.floating]) -> Iterator[shapely.Geometry]:
    """Bisect `shape_um` into patches, and yield those in which the cumulative area crosses an offset.

    This distributes the sample evenly over any shape, however thin or fragmented.
    """
    if not len(offsets_um2) or shape_um.is_empty:
        return
    left, top, right, bottom = shape_um.bounds
    if max(right - left, bottom - top) <= MAX_PATCH_UM:
        yield shape_um
        return
    if right - left >= bottom - top:
        halves = (left, top, (left + right) / 2, bottom), ((left + right) / 2, top, right, bottom)
    else:
        halves = (left, top, right, (top + bottom) / 2), (left, (top + bottom) / 2, right, bottom)
    # buffer(0) removes the lines where the shape only touches the box.
    first, second = ((shape_um & shapely.box(*half)).buffer(0) for half in halves)
    yield from _split_shape(first, offsets_um2[offsets_um2 < first.area])
    yield from _split_shape(second, offsets_um2[offsets_um2 >= first.area] - first.area)


def _read_patch(slide: SlideReader, patch_um: shapely.Geometry, mpp: float) -> tuple[Rgb, Mask]:
    """Return the pixels around `patch_um`, and the mask of its interior."""
    low_um, high_um = np.reshape(patch_um.bounds, (2, 2))
    margin_um = np.maximum(MIN_PATCH_UM - (high_um - low_um), 0) / 2
    box = _clip_box(slide, low_um - margin_um, high_um + margin_um, mpp)
    step = 4  # the mask need not be finer than the margin
    y, x = np.ogrid[box.top : box.bottom : step, box.left : box.right : step]
    interior_um = patch_um.buffer(-MARGIN_PX * mpp, quad_segs=2) or patch_um.buffer(step * mpp / 2)
    shapely.prepare(interior_um)
    mask = shapely.contains_xy(interior_um, (x + step / 2) * mpp, (y + step / 2) * mpp)
    mask = mask.repeat(step, axis=0).repeat(step, axis=1)[: box.height, : box.width]
    return slide.read_region(box, mpp), mask
