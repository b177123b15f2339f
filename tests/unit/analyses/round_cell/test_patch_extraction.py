"""Which patches round-cell takes, how their stain is normalized, and how they vote."""

import cv2
import numpy as np
import pytest
import shapely

from lymph_dicom.analyses.common.patches import build_rectangle_polygons, convert_mask_to_polygons
from lymph_dicom.analyses.common.voting import PatchPredictions, count_votes
from lymph_dicom.analyses.round_cell.patch_extraction import (
    find_dense_patches,
    select_patch_origins,
)
from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.slides.image_reader import ImageReader
from lymph_dicom.tissue.stain_normalization import (
    DEFAULT_STAIN_VECTORS,
    estimate_stain_vectors,
    normalize_stain,
)
from tests.support.tissue_examples import MPP, make_cell_sheet

PATCH_UM = 480 * 0.233


def test_patch_stride_is_full_after_selection_else_one_step():
    qualifies = np.zeros((14, 40), bool)
    qualifies[0, 3:16] = qualifies[0, 27] = qualifies[4, :] = qualifies[12, 0] = True

    assert list(select_patch_origins(qualifies)) == [(3, 0), (13, 0), (27, 0), (37, 4), (0, 12)]


def test_dense_image_of_paper_size_has_twenty_patches():
    pixels = cv2.resize(np.tile(make_cell_sheet("large cell"), (4, 6, 1))[:, :1193], (2560, 1920))
    slide = ImageReader(pixels, 0.233)

    (centers_um,) = find_dense_patches(slide, shapely.box(0, 0, *slide.size_um), PATCH_UM, 0.2)

    assert centers_um / PATCH_UM == pytest.approx(np.indices((4, 5)).reshape(2, -1).T[:, ::-1] + 0.5)


def test_dense_patches_are_disjoint_and_inside_region():
    pixels = np.tile(make_cell_sheet("large cell"), (5, 8, 1))
    pixels[:, :400], pixels[:, 1400:] = (235, 170, 205), 245  # stroma, and background
    region = shapely.Point(450, 280).buffer(275) - shapely.box(440, 270, 460, 290)

    centers_um = np.concatenate(find_dense_patches(ImageReader(pixels, MPP), region, PATCH_UM, 0.2))

    patches = build_rectangle_polygons(centers_um, PATCH_UM, PATCH_UM)
    assert len(patches) >= 6
    assert shapely.union_all(patches).area == pytest.approx(len(patches) * PATCH_UM**2)
    assert shapely.covers(region.buffer(PATCH_UM / 10), patches).all()
    assert (shapely.area(patches & shapely.box(200, 0, 700, 560)) > 0.55 * PATCH_UM**2).all()
    assert find_dense_patches(ImageReader(pixels, MPP), shapely.box(0, 0, 195, 560), PATCH_UM, 0.2) == []


def test_normalize_stain_to_own_vectors_is_identity():
    pixels = make_cell_sheet("small cell").copy()
    pixels[:5, :5], pixels[-5:] = (90, 60, 30), 255
    own = estimate_stain_vectors(pixels)

    assert cv2.absdiff(normalize_stain(pixels, own, own), pixels).max() <= 1
    assert estimate_stain_vectors(np.full((50, 50, 3), 250, np.uint8)) == DEFAULT_STAIN_VECTORS


def test_ensemble_uses_majority_then_mean_probability():
    members = [
        np.array([[0.4, 0.3, 0.3], [0.5, 0.3, 0.2]]),
        np.array([[0.4, 0.3, 0.3], [0.3, 0.4, 0.3]]),
        np.array([[0.0, 1.0, 0.0], [0.0, 0.1, 0.9]]),
    ]

    assert PatchPredictions.from_ensemble(members).class_indices.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("counts", "verdict", "headline"),
    [
        ((1, 9, 4, 2), "b", "B (9 of 16 patches); differentials: c (4), d (2)"),
        ((0, 10, 11, 0), "c", "C (11 of 21 patches, borderline); differentials: b (10)"),
        ((3, 0, 3, 1), "indeterminate", "Indeterminate: a tie between a and c"),
        ((0, 0, 0, 0), "indeterminate", "Indeterminate: no patch"),
    ],
)
def test_count_votes_returns_most_frequent_class(counts, verdict, headline):
    finding = count_votes(
        "abcd",
        PatchPredictions.from_ensemble([np.repeat(np.eye(4), counts, axis=0)]),
        "no patch",
        differential_count=2,
    )

    assert (finding.verdict, finding.headline, tuple(finding.counts.values())) == (verdict, headline, counts)


def test_mask_polygons_follow_pixel_edges_with_holes():
    mask = np.zeros((100, 120), bool)
    mask[10:90, 0:100], mask[20:80, 20:80], mask[40:50, 40:50], mask[95, 110] = True, False, True, True

    area = convert_mask_to_polygons(mask, PixelBox(1000, 0, 120, 100), 4)

    expected = shapely.box(0, 10, 100, 90) - shapely.box(20, 20, 80, 80) | shapely.box(40, 40, 50, 50)
    assert (shapely.transform(area, lambda um: um / 4 - (1000, 0)) ^ expected).area <= 2
