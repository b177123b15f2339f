"""The trained analyses on real data: python -m benchmarks.methods [PART]...

With no part named, runs the quick ones: registration and timings. The others train models, and take
minutes each on a CPU. The images come from the directory that LYMPH_DICOM_TEST_DATA names.
"""

import os
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import cv2
import numpy as np
from PIL import Image

import lymph_dicom
from lymph_dicom.analyses.follicular_grade.registration import register_sections
from lymph_dicom.cli.classifier_scores import print_scores
from lymph_dicom.slides.image_reader import read_image
from lymph_dicom.training.classification.cross_validation import evaluate_classifier, train_classifier
from lymph_dicom.training.classification.options import ClassifierTrainingOptions
from lymph_dicom.utils.manifest import read_manifest

PAIRS = [("Izd2-29-041-w35_HE", "Izd2-29-041-w35_proSPC"), ("Rat-Kidney_HE", "Rat-Kidney_PanCytokeratin")]
LYMPH_NODE, MITOSES = "labelled/lymph-node.csv", "labelled/mitoses.csv"
RESNET_18 = "resnet18.a1_in1k"
FROZEN_RESNET = {"encoders": [RESNET_18], "frozen": True, "min_nuclear_cover": 0}
SPLITS = [(3, 0), (3, 1), (3, 2), (10, 1), (10, 0)]  # fold count, seed
REPEAT_COUNT = 5


def read_section(data, name):
    """Return the image and its landmarks."""
    stem = data / "registration" / name
    return read_image(stem.with_suffix(".jpg")), np.loadtxt(f"{stem}.csv", delimiter=",", skiprows=1)[:, 1:]


def compute_landmark_error_percent(to_moving, fixed, landmarks, targets):
    """Return the median error relative to the diagonal. One kidney section has two extra landmarks."""
    count = min(len(landmarks), len(targets))
    errors_px = np.linalg.norm(to_moving(landmarks[:count]) - targets[:count], axis=1)
    return 100 * np.median(errors_px) / np.hypot(*fixed.shape[:2])


def measure_seconds(function, *arguments):
    """Return the median duration, after one warm-up run."""
    times = []
    for _ in range(REPEAT_COUNT + 1):
        start = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - start)
    return median(times[1:])


def register_by_sift(fixed, moving):
    """Register with OpenCV's standard SIFT and RANSAC pipeline."""
    (points, features), (others, other_features) = (
        cv2.SIFT.create().detectAndCompute(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), None)
        for image in (fixed, moving)
    )
    pairs = cv2.BFMatcher().knnMatch(features, other_features, k=2)
    matches = np.array(
        [(points[a.queryIdx].pt, others[a.trainIdx].pt) for a, b in pairs if a.distance < 0.8 * b.distance]
    )
    affine, _ = cv2.estimateAffine2D(matches[:, 0].copy(), matches[:, 1].copy(), ransacReprojThreshold=10)
    return lambda points_px: points_px @ affine[:, :2].T + affine[:, 2]


def benchmark_registration(data, _):
    for pair in PAIRS:
        (fixed, landmarks), (moving, targets) = (read_section(data, name) for name in pair)
        before, after, sift = (
            compute_landmark_error_percent(to_moving, fixed, landmarks, targets)
            for to_moving in (
                np.asarray,
                register_sections(fixed, moving).to_moving,
                register_by_sift(fixed, moving),
            )
        )
        elapsed_s, sift_s = (
            measure_seconds(function, fixed, moving) for function in (register_sections, register_by_sift)
        )
        print(
            f"{pair[0]}: error {before:.2f}% of the diagonal before; {after:.2f}% in {elapsed_s:.2f} s; "
            f"SIFT with RANSAC {sift:.2f}% in {sift_s:.2f} s ({sift_s / elapsed_s:.1f}x as long)"
        )


def write_mosaic(data, path, label, first, size_px, mpp):
    """Real lymph node patches side by side, enlarged to this scale."""
    columns, rows = np.ceil(np.multiply(size_px, mpp) / (224 * 0.46)).astype(int)
    tiles = [
        read_image(data / f"labelled/lymph-node/{label}-{first + n:03}.jpg") for n in range(rows * columns)
    ]
    pixels = np.reshape(tiles, (rows, columns, 224, 224, 3)).swapaxes(1, 2).reshape(rows * 224, -1, 3)
    pixels = cv2.resize(pixels, None, fx=0.46 / mpp, fy=0.46 / mpp, interpolation=cv2.INTER_CUBIC)
    Image.fromarray(pixels[: size_px[1], : size_px[0]]).save(path, quality=92)
    return path


def benchmark_analyses(data, directory):
    """Time each analysis from the JPEG file to the result, with the model loaded."""

    def print_timing(title, paper_s, image, **options):
        analyze = partial(lymph_dicom.analyze, image, **options)
        elapsed_s, object_count = measure_seconds(analyze), len(analyze().objects.outlines)
        print(f"{title} ({object_count:,} objects): {elapsed_s:.2f} s, {paper_s / elapsed_s:.1f}x the paper")

    field = write_mosaic(data, directory / "field.jpg", "reactive", 1, (2304, 2304), 0.15)
    print_timing("28 features of a 346 µm field", 2.22, field, analysis="morphometry", mpp=0.15)

    # The paper's network and sizes. The weights do not affect the time, so one epoch is enough.
    lines = ["image,label,mpp,case"]
    for label, first in product(("follicular-lymphoma", "reactive"), (1, 101)):
        image = write_mosaic(data, directory / f"{label}-{first}.jpg", label, first, (960, 960), 0.233)
        lines.append(f"{image},{label},0.233,{image.stem}")
    (manifest := directory / "four.csv").write_text("\n".join(lines))
    model = directory / "alexnet"
    cross_validate(
        "round-cell", manifest, model, epoch_count=1, batch_size=4, fold_count=2, min_nuclear_cover=0
    )
    image = write_mosaic(data, directory / "image.jpg", "reactive", 121, (2560, 1920), 0.233)
    options = {"analysis": "round-cell", "model": model, "mpp": 0.233, "species": "human"}
    print_timing("round-cell on a 2560×1920 image", 2.63, image, **options)


def cross_validate(name, manifest, model_directory=None, species="human", **options):
    """Return the report. With a `model_directory`, also save the model."""
    options = ClassifierTrainingOptions(species=species, **options)
    if model_directory:
        return train_classifier(name, manifest, model_directory, options, lambda *_: None)
    return evaluate_classifier(name, manifest, None, None, options, lambda *_: None)


def print_validation(name, manifest, model_directory=None, **options):
    start_s = time.process_time()
    print(f"\n{manifest.name}: {options}")
    print_scores(cross_validate(name, manifest, model_directory, **options))
    print(f"{time.process_time() - start_s:.0f} s of CPU time", flush=True)


def benchmark_patches(data, _):
    for fold_count, seed in SPLITS:
        print_validation("round-cell", data / LYMPH_NODE, fold_count=fold_count, seed=seed, **FROZEN_RESNET)
    print_validation(
        "round-cell", data / LYMPH_NODE, fold_count=10, **FROZEN_RESNET | {"min_nuclear_cover": 0.2}
    )


def benchmark_canine(data, directory):
    """Cross-validate on the first 16 crops of each canine case, and again on one scanner's cases."""
    rows_by_case = defaultdict(list)
    for row in read_manifest(data / "lymphoma/midog.csv", ["image"]):
        if row["label"].startswith("canine"):
            rows_by_case[row.case].append(row)
    for name, scanner in (("all-scanners", ""), ("one-scanner", "3D Histech")):
        lines = [
            f"{row.resolve_path('image')},{row['label'].removeprefix('canine ')},{row.mpp},{case}"
            for case, rows in rows_by_case.items()
            for row in rows[:16]
            if scanner in row["scanner"]
        ]
        (manifest := directory / f"{name}.csv").write_text("\n".join(["image,label,mpp,case", *lines]))
        print_validation("round-cell", manifest, species="dog", input_px=128, fold_count=5, **FROZEN_RESNET)


def benchmark_ensemble(data, _):
    print_validation("mast-cell-grade", data / LYMPH_NODE, frozen=True, min_nuclear_cover=0, epoch_count=8)


def benchmark_mitoses(data, directory):
    print_validation("follicular-grade", data / MITOSES, directory / "blocks")
    options = {"encoders": [RESNET_18], "min_nuclear_cover": 0, "input_px": 64, "epoch_count": 4}
    print_validation("round-cell", data / MITOSES, baseline_model=directory / "blocks", **options)


def benchmark_morphometry(data, _):
    for fold_count, seed in SPLITS:
        print_validation("morphometry", data / LYMPH_NODE, fold_count=fold_count, seed=seed)


PARTS = {
    "registration": benchmark_registration,
    "timings": benchmark_analyses,
    "patches": benchmark_patches,
    "canine": benchmark_canine,
    "ensemble": benchmark_ensemble,
    "mitoses": benchmark_mitoses,
    "morphometry": benchmark_morphometry,
}

if __name__ == "__main__":
    names = sys.argv[1:] or ["registration", "timings"]
    if not set(names) <= set(PARTS):
        sys.exit(f"Choose from {', '.join(PARTS)}.")
    with tempfile.TemporaryDirectory() as directory:
        for name in names:
            PARTS[name](Path(os.environ["LYMPH_DICOM_TEST_DATA"]), Path(directory))
