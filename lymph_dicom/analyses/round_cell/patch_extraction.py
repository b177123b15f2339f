"""Finds the patches that are dense with nuclei, and reads them with normalized stain."""

import math
from collections.abc import Iterator

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from lymph_dicom.analyses.common.patches import read_square
from lymph_dicom.geometry.types import PixelBox, Points, Rgb
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.slides.resampling import split_box
from lymph_dicom.tissue.features import RED, compute_optical_density, is_stained
from lymph_dicom.tissue.stain_normalization import StainVectors, estimate_stain_vectors, normalize_stain

STEPS_PER_PATCH = 10  # the stride after a rejected patch is a tenth of its side
STEP_PX = 12  # sets the resolution at which nuclear cover is measured
BLOCK_STEPS = 160  # the side of a block that shares one threshold
MAX_NUCLEUS_RED = 200
GROUP_SIZE = 64  # patches that share one estimate of the stain vectors


def find_dense_patches(
    slide: SlideReader, area_um: shapely.Geometry, patch_um: float, min_nuclear_cover: float
) -> list[Points]:
    """Return the centers of disjoint patches that lie inside `area_um`, in groups of neighbors."""
    groups = []
    for polygon_um in shapely.get_parts(area_um):
        centers_um = _find_patches_in_polygon(slide, polygon_um, patch_um, min_nuclear_cover)
        groups += (
            np.array_split(centers_um, math.ceil(len(centers_um) / GROUP_SIZE)) if len(centers_um) else []
        )
    return groups


def read_normalized_patches(
    slide: SlideReader, centers_um: Points, patch_um: float, mpp: float, reference: StainVectors
) -> list[Rgb]:
    patches = [read_square(slide, center_um, patch_um, mpp) for center_um in centers_um]
    step = max(1, len(patches[0]) * math.isqrt(len(patches)) // 200)
    stain_vectors = estimate_stain_vectors(
        np.concatenate([patch[::step, ::step] for patch in patches]), reference
    )
    return [normalize_stain(patch, stain_vectors, reference) for patch in patches]


def compute_nuclear_mask(pixels: Rgb) -> NDArray[np.bool_]:
    """Apply Otsu's threshold to red, which hematoxylin absorbs and eosin transmits."""
    red, sample = pixels[..., RED], np.ascontiguousarray(pixels[::2, ::2])
    stained = sample[..., RED][is_stained(compute_optical_density(sample))]
    if not len(stained):
        return np.zeros(red.shape, bool)
    return red <= min(cv2.threshold(stained, 0, 1, cv2.THRESH_OTSU)[0], MAX_NUCLEUS_RED)


def select_patch_origins(qualifies: NDArray[np.bool_]) -> Iterator[tuple[int, int]]:
    """Yield (column, row) of each selected patch. The stride is one patch after it, else one step."""
    next_free_rows = np.zeros(qualifies.shape[1], int)
    for row, qualifying in enumerate(qualifies):
        for column in np.flatnonzero(qualifying & (next_free_rows <= row)).tolist():
            if next_free_rows[column] <= row:
                next_free_rows[max(0, column - STEPS_PER_PATCH + 1) : column + STEPS_PER_PATCH] = (
                    row + STEPS_PER_PATCH
                )
                yield column, row


def _find_patches_in_polygon(
    slide: SlideReader, polygon_um: shapely.Polygon, patch_um: float, min_nuclear_cover: float
) -> Points:
    mpp = patch_um / STEPS_PER_PATCH / STEP_PX
    left, top, right, bottom = np.round(np.array(polygon_um.bounds) / mpp).astype(int).tolist()
    steps = PixelBox(0, 0, (right - left) // STEP_PX, (bottom - top) // STEP_PX)
    if min(steps.width, steps.height) < STEPS_PER_PATCH:
        return np.empty((0, 2))
    shapely.prepare(polygon_um)
    y, x = np.ogrid[: steps.height, : steps.width]
    polygon_mask = shapely.contains_xy(
        polygon_um, (left + (x + 0.5) * STEP_PX) * mpp, (top + (y + 0.5) * STEP_PX) * mpp
    )
    cover = np.zeros(polygon_mask.shape)
    for block in split_box(steps, BLOCK_STEPS, BLOCK_STEPS):
        window = np.s_[block.top : block.bottom, block.left : block.right]
        if polygon_mask[window].any():
            corner = left + block.left * STEP_PX, top + block.top * STEP_PX
            mask = compute_nuclear_mask(
                slide.read_region(PixelBox(*corner, block.width * STEP_PX, block.height * STEP_PX), mpp)
            )
            cover[window] = mask.reshape(block.height, STEP_PX, block.width, STEP_PX).mean(axis=(1, 3))
    qualifies = (_compute_patch_means(polygon_mask) > 0.999) & (
        _compute_patch_means(cover) >= min_nuclear_cover - 1e-9
    )
    corners = np.array(list(select_patch_origins(qualifies))).reshape(-1, 2)
    return ((left, top) + corners * STEP_PX) * mpp + patch_um / 2


def _compute_patch_means(step_values: NDArray[np.floating] | NDArray[np.bool_]) -> NDArray[np.floating]:
    """Return the mean over the patch whose top-left corner is at each step."""
    means = cv2.blur(step_values.astype(float), (STEPS_PER_PATCH, STEPS_PER_PATCH), anchor=(0, 0))
    return np.asarray(means[: 1 - STEPS_PER_PATCH, : 1 - STEPS_PER_PATCH], float)
