"""Trains the two networks that find mitotic figures among segmented nuclei."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch.nn import functional

from lymph_dicom.errors import ModelError
from lymph_dicom.inference.architectures import normalize_pixels
from lymph_dicom.inference.compact_networks import build_window_classifier
from lymph_dicom.inference.model_card import validate_training_directory
from lymph_dicom.segmentation.mitoses import (
    MODEL_TYPE,
    SCREEN_NAME,
    VERIFIER_NAME,
    WINDOW_PX,
    MitosisClassifier,
)
from lymph_dicom.training.batch_augmentation import BatchAugmenter
from lymph_dicom.training.image_stack import ImageStack, draw_uniform
from lymph_dicom.training.manifest import split_by_case
from lymph_dicom.training.trainer import finalize_model, fit_module, get_training_device, hash_arrays
from lymph_dicom.training.windows.dataset import MITOSIS_COLUMNS, MitosisImage, read_mitosis_images
from lymph_dicom.training.windows.fitting import (
    LEARNING_RATE,
    VALIDATION_FRACTION,
    export_network,
    extract_windows,
)
from lymph_dicom.training.windows.metrics import MATCH_DISTANCE_PX, find_threshold, score_mitoses
from lymph_dicom.utils.manifest import read_manifest

MIN_EDGE_DISTANCE_PX = 10  # a nucleus nearer to its image's edge is mostly cut off
MIN_NEGATIVE_DISTANCE_PX = 36  # the plates of a late figure lie beyond MATCH_DISTANCE_PX from its mark
POSITIVE_FRACTION = 0.35
# Hard negative mining: a negative is drawn in proportion to this plus its last predicted probability, so
# training soon concentrates on pyknotic and apoptotic nuclei and on dark lymphocytes.
BASE_NEGATIVE_WEIGHT = 0.015
SCREEN_RECALL, FINAL_RECALL = 0.95, 0.78
MAX_FALSE_DETECTIONS_PER_MM2 = 150


class _WindowSampler:
    """Cuts augmented windows around mitoses and around other nuclei."""

    def __init__(self, images: Sequence[MitosisImage], device: torch.device) -> None:
        self._stack = ImageStack([image.pixels for image in images], device)
        self._augmenter = BatchAugmenter(device)
        positives, negatives = [], []
        for index, image in enumerate(images):
            distances_px = cdist(image.nuclei_px, image.mitoses_px)
            # Inference centers windows on centroids, so a figure is learned at its mark and at its centroid.
            on_figure = distances_px.min(1, initial=np.inf) < MATCH_DISTANCE_PX / 2
            positives += [(index, *point) for point in [*image.mitoses_px, *image.nuclei_px[on_figure]]]
            off_figure = distances_px.min(1, initial=np.inf) > MIN_NEGATIVE_DISTANCE_PX
            negatives += [(index, *point) for point in image.nuclei_px[off_figure]]
        self._positives, self._negatives = (
            self._drop_edge_rows(rows, device) for rows in (positives, negatives)
        )

    def _drop_edge_rows(self, rows: list[tuple[float, ...]], device: torch.device) -> torch.Tensor:
        table = torch.tensor(rows, dtype=torch.float32, device=device).view(-1, 3)
        margins_px = table[:, 1:].minimum(self._stack.last_pixels[table[:, 0].long()] - table[:, 1:])
        return table[margins_px.amin(1) >= MIN_EDGE_DISTANCE_PX]

    @property
    def negative_count(self) -> int:
        return len(self._negatives)

    def sample_windows(self, positive_count: int, negative_indices: torch.Tensor) -> torch.Tensor:
        """Return `positive_count` windows of mitoses, followed by those of the negatives."""
        count, device = positive_count + len(negative_indices), self._positives.device
        positives = self._positives[torch.randint(len(self._positives), [positive_count], device=device)]
        negatives = self._negatives[negative_indices]
        rows = torch.cat([positives, negatives])
        # Crops are often centered on their mitosis. Each positive therefore gets the distances to the
        # image's edges of a negative in the batch, and so the same mirroring.
        templates = torch.cat(
            [negatives[torch.randint(len(negatives), [positive_count], device=device)], negatives]
        )
        low_px = rows[:, 1:] - templates[:, 1:]
        bounds_px = (low_px, low_px + self._stack.last_pixels[templates[:, 0].long()])
        centers_px = rows[:, 1:] + 1.5 * torch.randn(count, 2, device=device)
        scales = draw_uniform(-0.2, 0.2, [count], device).exp()
        pixels = extract_windows(self._stack, rows[:, 0].long(), centers_px, scales, bounds_px, WINDOW_PX)
        return self._augmenter.augment_pixels(pixels, color_strength=0.5, max_blur_px=0.6)


def train_mitosis_classifier(
    manifest: Path,
    points_path: Path,
    output_directory: Path,
    step_count: int,
    batch_size: int,
    seed: int,
    progress: Callable[[int, int], None],
) -> dict[str, Any]:
    """Write a model to `output_directory`, and return its scores on the held-out cases of `manifest`."""
    validate_training_directory(output_directory)
    training_images, validation_images = (
        read_mitosis_images(rows, points_path, progress)
        for rows in split_by_case(read_manifest(manifest, MITOSIS_COLUMNS), VALIDATION_FRACTION, seed)
    )
    device = get_training_device()
    sampler = _WindowSampler(training_images, device)
    positive_count = max(1, round(POSITIVE_FRACTION * batch_size))
    torch.manual_seed(seed)
    modules = torch.nn.ModuleDict(
        {
            SCREEN_NAME: build_window_classifier(4, (16, 32, 32), head_size=3),
            VERIFIER_NAME: build_window_classifier(
                2, (32, 48, 96, 128), residual_widths=(48, 96), head_size=3
            ),
        }
    )

    # A buffer, so that a checkpoint holds it.
    modules.register_buffer("difficulties", torch.full([sampler.negative_count], 0.5))

    def compute_step_loss(_step: int, _rng: np.random.Generator) -> torch.Tensor:
        difficulties = modules.get_buffer("difficulties")
        negative_count = min(batch_size - positive_count, len(difficulties))
        indices = torch.multinomial(difficulties + BASE_NEGATIVE_WEIGHT, negative_count)
        with torch.autocast(device.type, enabled=False):
            inputs = normalize_pixels(sampler.sample_windows(positive_count, indices))
        logits = torch.cat([modules[name](inputs) for name in (SCREEN_NAME, VERIFIER_NAME)], 1).float()
        difficulties[indices] = (
            difficulties[indices] + 2 * logits[positive_count:, 1].detach().sigmoid()
        ) / 3
        labels = torch.arange(len(logits), device=device)[:, None] < positive_count
        return functional.binary_cross_entropy_with_logits(logits, labels.float().expand_as(logits))

    data_sha256 = hash_arrays(*((image.pixels, image.mitoses_px) for image in training_images))
    config = {"steps": step_count, "batch_size": batch_size, "seed": seed, "data_sha256": data_sha256}
    fit_module(
        modules,
        compute_step_loss,
        step_count=step_count,
        learning_rate=LEARNING_RATE,
        seed=seed,
        output_directory=output_directory,
        training_config=config,
        report_step=lambda step, _: progress(step, step_count),
    )
    screen, verifier = (
        export_network(
            module,
            output_directory / f"{name}.onnx",
            lambda: sampler.sample_windows(32, torch.randint(sampler.negative_count, [96], device=device)),
        )
        for name, module in modules.items()
    )
    # Recall sets both thresholds: held-out cases have hundreds of mitoses, but only a few false detections.
    classifier = MitosisClassifier("", "", screen, screen, screen_threshold=-np.inf, verifier_threshold=0)
    screen_threshold = find_threshold(validation_images, classifier, SCREEN_RECALL)
    classifier = replace(classifier, verifier=verifier, screen_threshold=screen_threshold)
    classifier = replace(
        classifier, verifier_threshold=find_threshold(validation_images, classifier, FINAL_RECALL)
    )
    scores = score_mitoses(validation_images, classifier)
    if scores["false_detections_per_mm2"] > MAX_FALSE_DETECTIONS_PER_MM2:
        raise ModelError(
            f"Held-out cases get {scores['false_detections_per_mm2']:.0f} false detections per mm², above "
            f"{MAX_FALSE_DETECTIONS_PER_MM2}, so {output_directory} is not made a model. Add cases or steps."
        )
    thresholds = {"screen_threshold": screen_threshold, "verifier_threshold": classifier.verifier_threshold}
    finalize_model(output_directory, MODEL_TYPE, {"training": config, **thresholds}, scores)
    return scores
