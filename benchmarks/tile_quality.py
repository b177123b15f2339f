"""Error rates and CPU time of the tile quality check: python -m benchmarks.tile_quality

Prints the percentage of 128 µm blocks that fail, on real H&E images and on copies with synthetic artifacts.
"""

import os
import time
from itertools import product
from pathlib import Path

import cv2
import numpy as np

from lymph_dicom.reasons import ReasonCode
from lymph_dicom.slides.image_reader import read_image
from lymph_dicom.tissue.tile_quality import assess_tile
from lymph_dicom.utils.manifest import read_manifest
from tests.support.artifacts import add_fold, blur_pixels, replace_eosin

MANIFESTS = (
    "labelled/lymph-node.csv",
    "lymphoma/midog.csv",
    "lymphoma/human.csv",
    "nuclei/train.csv",
    "nuclei/test-monuseg.csv",
    "nuclei/test-consep.csv",
)
MPP, BLOCK_PX, MAX_CLEAN_COUNT, MAX_COPY_COUNT = 0.5, 256, 600, 30
ARTIFACTS = {
    "blur 1 µm": lambda pixels: blur_pixels(pixels, 1),
    "blur 1.5 µm": lambda pixels: blur_pixels(pixels, 1.5),
    "hematoxylin": lambda pixels: replace_eosin(pixels, 0),
    "with DAB": lambda pixels: replace_eosin(pixels, 1),
    "swapped": lambda pixels: np.ascontiguousarray(pixels[..., ::-1]),
}


def read_images(manifest, max_count):
    rows = read_manifest(manifest, ["image", "mpp"])
    for row in rows[:: -(-len(rows) // max_count)]:
        zoom = row.mpp / MPP
        yield cv2.resize(
            read_image(row.resolve_path("image")), None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA
        )


def format_failure_rate(images, max_blocks_per_side=None):
    failures = []
    for pixels in images:
        quality = assess_tile(pixels, MPP)
        starts = (
            range(0, max(1, side - BLOCK_PX // 2), BLOCK_PX)[:max_blocks_per_side]
            for side in pixels.shape[:2]
        )
        for top, left in product(*starts):
            reason = quality.check_block(left, top, left + BLOCK_PX, top + BLOCK_PX)
            if not reason or reason.code != ReasonCode.NO_TISSUE:
                failures.append(bool(reason))
    return f"{np.mean(failures):.1%} of {len(failures)}" if failures else "n/a"


def main():
    cv2.setNumThreads(1)
    data = Path(os.environ["LYMPH_DICOM_TEST_DATA"])
    for manifest in MANIFESTS:
        rates = {"clean": format_failure_rate(read_images(data / manifest, MAX_CLEAN_COUNT))}
        images = [pixels[:512, :512] for pixels in read_images(data / manifest, MAX_COPY_COUNT)]
        rates |= {name: format_failure_rate(map(apply, images)) for name, apply in ARTIFACTS.items()}
        folded = [add_fold(pixels, slice(100, 180)) for pixels in images if len(pixels) >= 200]
        rates["40 µm fold"] = format_failure_rate(folded, max_blocks_per_side=1)
        print(manifest, *(f"{name}: {rate}" for name, rate in rates.items()), sep=" | ", flush=True)
    tile, start_s = cv2.resize(images[0], (1024, 1024)), time.process_time()
    for _ in range(100):
        assess_tile(tile, 0.25)
    print(f"{10 * (time.process_time() - start_s):.1f} ms of CPU time for 1024² px")


if __name__ == "__main__":
    main()
