"""Whether the tissue check depends on the scanner, the JPEG quality or the seams of a mosaic.

python -m benchmarks.tissue_check MANIFEST_DIRECTORY

MANIFEST_DIRECTORY is from `benchmarks.split_cases`. Each test case is analyzed as a slide: a MIDOG++ case
as a mosaic of its crops. Lymphoma, lung carcinoma and sarcoma share one scanner model.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

import lymph_dicom
from benchmarks.mosaics import tile_images
from lymph_dicom.reasons import ReasonCode
from lymph_dicom.slides.image_reader import ImageReader, read_image
from lymph_dicom.training.augmentation import recompress_jpeg, scale_stains
from lymph_dicom.utils.manifest import read_manifest

MOSAIC_CROP_COUNT = 16
PERTURBATIONS = {
    "unchanged": lambda pixels: pixels,
    "JPEG 50": lambda pixels: recompress_jpeg(pixels, 50),
    "seams through each cell": lambda pixels: np.roll(pixels, (64, 64), (0, 1)),
    "other stain": lambda pixels: scale_stains(pixels, np.array([1.2, 0.7, 1])),
}


def is_accepted(pixels, mpp):
    result = lymph_dicom.analyze(ImageReader(pixels, mpp))
    return result.finding.reason_code != ReasonCode.NOT_LYMPHOID


def main(manifest_directory):
    cases = defaultdict(list)
    for row in read_manifest(manifest_directory / "tissue-test.csv", ["image", "mpp", "case"]):
        cases[row.source, row.case].append(row)
    outcomes = defaultdict(list)
    for (source, case), rows in cases.items():
        images = [read_image(row.resolve_path("image")) for row in rows[:MOSAIC_CROP_COUNT]]
        is_mosaic = case.startswith("midog")
        pixels = (
            tile_images([images[i % len(images)] for i in range(MOSAIC_CROP_COUNT)])
            if is_mosaic
            else images[0]
        )
        outcomes[source].append(
            [is_accepted(perturb(pixels), rows[0].mpp) for perturb in PERTURBATIONS.values()]
        )
    print("Cases accepted as lymphoid:", ", ".join(PERTURBATIONS))
    for source, table in outcomes.items():
        print(f"{source}: {', '.join(map(str, np.sum(table, axis=0)))} of {len(table)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
