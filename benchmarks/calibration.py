"""The speed of the cut-off search, and how often it accepts random labels: python -m benchmarks.calibration

The second part needs the images in the directory that LYMPH_DICOM_TEST_DATA names.
"""

import os
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from lymph_dicom.analyses.base import AnalysisConfig
from lymph_dicom.analyses.nuclear_size.classification import CLASSES
from lymph_dicom.analyses.nuclear_size.profile import BUILT_IN_PROFILES
from lymph_dicom.training.calibration.fitting import ChanceLevelError, calibrate_species
from lymph_dicom.training.calibration.grid_search import GridSearch, build_grid
from lymph_dicom.training.calibration.samples import measure_samples

PROFILE = BUILT_IN_PROFILES["default"]
IMAGE_COUNT, NUCLEUS_COUNT, LOOPED_COUNT = 89, 1500, 200  # the paper had 89 images
MEDIANS = np.array([1.05, 1.35, 1.8])  # of each class, in reference diameters
DRAW_COUNTS = {9: 300, 30: 100}  # by case count


def benchmark_search():
    rng, labels = np.random.default_rng(0), np.arange(IMAGE_COUNT) % len(CLASSES)
    multiples = [median * rng.lognormal(0, 0.15, NUCLEUS_COUNT) for median in MEDIANS[labels]]
    start_s = time.process_time()
    GridSearch(multiples, PROFILE.vote).fit(labels, np.ones((1, IMAGE_COUNT), bool))
    search_s = time.process_time() - start_s

    combinations, start_s = build_grid() / 100, time.process_time()
    for cut_offs in combinations[:LOOPED_COUNT]:
        np.argmax([np.histogram(image, cut_offs, weights=image**2)[0] for image in multiples], axis=1)
    loop_s = (time.process_time() - start_s) * len(combinations) / LOOPED_COUNT
    print(f"{len(combinations):,} combinations: {search_s:.2f} s of CPU time")
    print(f"A loop, extrapolated from {LOOPED_COUNT}: {loop_s:.0f} s, {loop_s / search_s:,.0f} times as long")


def benchmark_random_labels(data):
    """Assign balanced random classes to real reactive lymph node patches, and calibrate."""
    paths = sorted(data.glob("labelled/lymph-node/reactive-*.jpg"))[:: 300 // max(DRAW_COUNTS)]
    with tempfile.TemporaryDirectory() as directory:
        lines = ["image,label,mpp,case", *(f"{path},small,0.46,{path.stem}" for path in paths)]
        (manifest := Path(directory, "cases.csv")).write_text("\n".join(lines))
        all_samples = measure_samples(manifest, AnalysisConfig(), "dog", lambda *_: None)
    rng = np.random.default_rng(0)
    for case_count, draw_count in DRAW_COUNTS.items():
        accepted_count = 0
        for _ in range(draw_count):
            indices = rng.permutation(len(all_samples))[:case_count]
            samples = [
                replace(all_samples[index], label=CLASSES[order % 3]) for order, index in enumerate(indices)
            ]
            with suppress(ChanceLevelError):
                calibrate_species(samples, "dog", PROFILE.species["dog"], PROFILE.vote)
                accepted_count += 1
        print(
            f"{case_count} cases with random labels: {accepted_count} of {draw_count} draws accepted",
            flush=True,
        )


if __name__ == "__main__":
    benchmark_search()
    benchmark_random_labels(Path(os.environ["LYMPH_DICOM_TEST_DATA"]))
