"""Nuclear cover and stain normalization on real images."""

import cv2
import numpy as np

from lymph_dicom.analyses.round_cell.patch_extraction import (
    compute_nuclear_mask,
)
from lymph_dicom.slides.image_reader import read_image
from lymph_dicom.tissue.stain_normalization import (
    DEFAULT_STAIN_VECTORS,
    estimate_stain_vectors,
    normalize_stain,
)
from lymph_dicom.training.augmentation import scale_stains
from lymph_dicom.utils.manifest import read_manifest

PATCH_UM = 480 * 0.233


def test_nuclear_mask_correlates_with_real_labels(data):
    rows = [row for row in read_manifest(data / "nuclei/train.csv", ["image"]) if row.source == "tnbc"]
    detected, labeled = [], []
    for row in rows:
        shrink = row.mpp / (PATCH_UM / 120)
        small = cv2.resize(
            read_image(row.resolve_path("image")), None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA
        )
        detected.append(compute_nuclear_mask(small).mean())
        labeled.append((cv2.imread(str(row.resolve_path("labels")), cv2.IMREAD_UNCHANGED) > 0).mean())

    assert np.corrcoef(detected, labeled)[0, 1] > 0.85
    assert np.abs(np.subtract(detected, labeled)).mean() < 0.06


def test_normalize_stain_halves_stain_difference(data):
    pixels = read_image(data / "labelled/lymph-node/reactive-031.jpg")
    stainings = [scale_stains(pixels, np.array(strengths)) for strengths in ((0.7, 1.4, 1), (1.3, 0.7, 1))]

    normalized = [
        normalize_stain(image, estimate_stain_vectors(image), DEFAULT_STAIN_VECTORS) for image in stainings
    ]

    assert cv2.absdiff(*normalized).mean() < cv2.absdiff(*stainings).mean() / 2
    assert normalized[0].std() > pixels.std() / 2
