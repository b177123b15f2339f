"""How far the median diameter moves when the same tissue is scanned, saved or tiled differently.

python -m benchmarks.robustness MANIFEST [MODEL_DIRECTORY]
"""

import sys
from pathlib import Path

import cv2
import numpy as np
import shapely

from lymph_dicom.analyses.nuclear_size import classification
from lymph_dicom.analyses.nuclear_size.profile import BUILT_IN_PROFILES
from lymph_dicom.segmentation.base import load_segmenter
from lymph_dicom.segmentation.tiling import find_nuclei
from lymph_dicom.slides.image_reader import ImageReader, read_image
from lymph_dicom.training.augmentation import recompress_jpeg, scale_stains
from lymph_dicom.utils.manifest import read_manifest


def apply_gamma(pixels, exponent):
    return cv2.LUT(pixels, np.rint(255 * (np.arange(256) / 255) ** exponent).astype(np.uint8))


PERTURBATIONS = {
    "JPEG 50": lambda pixels, mpp: (recompress_jpeg(pixels, 50), mpp),
    "encoded with gamma 1.8, not 2.2": lambda pixels, mpp: (apply_gamma(pixels, 2.2 / 1.8), mpp),
    "exponent 1.8": lambda pixels, mpp: (apply_gamma(pixels, 1.8), mpp),
    "both stains +20%": lambda pixels, mpp: (scale_stains(pixels, np.array([1.2, 1.2, 1.2])), mpp),
    "both stains -20%": lambda pixels, mpp: (scale_stains(pixels, np.array([0.8, 0.8, 0.8])), mpp),
    "hematoxylin +20%, eosin -20%": lambda pixels, mpp: (scale_stains(pixels, np.array([1.2, 0.8, 1])), mpp),
    "hematoxylin -20%, eosin +20%": lambda pixels, mpp: (scale_stains(pixels, np.array([0.8, 1.2, 1])), mpp),
    "15% darker": lambda pixels, mpp: (cv2.convertScaleAbs(pixels, alpha=0.85), mpp),
    "15% brighter": lambda pixels, mpp: (cv2.convertScaleAbs(pixels, alpha=1.15), mpp),
    "rotated 90°": lambda pixels, mpp: (np.rot90(pixels), mpp),
    "grid shifted by 7 and 13 px": lambda pixels, mpp: (pixels[13:, 7:], mpp),
    "half the resolution": lambda pixels, mpp: (
        cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA),
        2 * mpp,
    ),
}


def measure_median_um(pixels, mpp, segmenter):
    """Return the median diameter of the included nuclei, as a result reports it."""
    slide = ImageReader(pixels, mpp)
    nuclei = find_nuclei(slide, shapely.box(0, 0, *slide.size_um), segmenter)
    included = (
        classification.classify_nuclei(nuclei, BUILT_IN_PROFILES["default"].species["dog"])
        != classification.EXCLUDED
    )
    return np.median(nuclei.diameter_um[included])


def main(manifest, model=None):
    segmenter = load_segmenter(model)
    images = [
        (read_image(row.resolve_path("image")), row.mpp) for row in read_manifest(manifest, ["image", "mpp"])
    ]
    before = np.array([measure_median_um(*image, segmenter) for image in images])
    for name, perturb in PERTURBATIONS.items():
        percent = 100 * np.abs(
            [measure_median_um(*perturb(*image), segmenter) for image in images] / before - 1
        )
        print(f"{name}: mean {percent.mean():.1f}%, worst image {percent.max():.1f}%")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
