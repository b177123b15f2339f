"""Trains the classifier that tells lymphoid tissue from other tissue."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn import functional

from lymph_dicom.errors import ManifestError, ModelError
from lymph_dicom.inference.architectures import normalize_pixels
from lymph_dicom.inference.compact_networks import build_window_classifier
from lymph_dicom.inference.model_card import validate_training_directory
from lymph_dicom.tissue.lymphoid import CELL_PX, MODEL_TYPE, NETWORK_NAME, LymphoidClassifier
from lymph_dicom.training.batch_augmentation import BatchAugmenter
from lymph_dicom.training.image_stack import ImageStack, draw_uniform
from lymph_dicom.training.manifest import split_by_case
from lymph_dicom.training.trainer import finalize_model, fit_module, get_training_device, hash_arrays
from lymph_dicom.training.windows.dataset import (
    TISSUE_COLUMNS,
    TissueCase,
    is_lymphoid,
    measure_tissue_cases,
    read_resampled_image,
)
from lymph_dicom.training.windows.fitting import (
    LEARNING_RATE,
    VALIDATION_FRACTION,
    export_network,
    extract_windows,
)
from lymph_dicom.training.windows.metrics import score_tissue
from lymph_dicom.utils.manifest import ManifestRow, read_manifest

WINDOW_PX = 2 * CELL_PX  # one cell in a training image, which is at 0.25 µm/px
LABEL_SMOOTHING = 0.03  # stroma in a lymphoma, and lymphocytes in a carcinoma, carry their image's label
# Sets the threshold. Declining a lymphoma is the worse error, so a few other cases are let through.
ACCEPTED_OTHER_FRACTION = 0.05
MIN_CASE_ACCURACY = 0.8


class _WindowSampler:
    """Cuts augmented windows, half of them lymphoid."""

    def __init__(self, rows: Sequence[ManifestRow], device: torch.device) -> None:
        images = [read_resampled_image(row) for row in rows]
        labels = np.array([is_lymphoid(row) for row in rows])
        if len(set(labels)) < 2:
            raise ManifestError(f"{rows[0].manifest} needs several cases of each label, lymphoid and other.")
        self.data_sha256 = hash_arrays(images, labels.tolist())
        self._stack, self._augmenter = ImageStack(images, device), BatchAugmenter(device)
        self._labels = torch.tensor(labels, dtype=torch.float32, device=device)
        self._weights = torch.tensor(_compute_row_weights(rows, labels), device=device)

    def sample_windows(self, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `count` windows of CELL_PX, and their labels."""
        device = self._labels.device
        indices = torch.multinomial(self._weights, count, replacement=True)
        slack_px = (self._stack.last_pixels[indices] + 1 - WINDOW_PX).clamp(min=0)
        corners_px = draw_uniform(0, 1, [count, 2], device) * slack_px
        centers_px = corners_px + draw_uniform(0.25, 0.75, [count, 2], device) * WINDOW_PX
        # Both classes are scaled, so nuclear size cannot decide: large-cell lymphomas must pass too.
        scales = draw_uniform(-0.45, 0.35, [count], device).exp()
        bounds_px = (corners_px, corners_px + WINDOW_PX - 1)
        pixels = extract_windows(
            self._stack, indices, centers_px, scales * WINDOW_PX / CELL_PX, bounds_px, CELL_PX
        )
        # Another window's stain, whatever its class, so that a laboratory's colors predict nothing.
        pixels = self._augmenter.transfer_stains(pixels, pixels.roll(1, 0), probability=0.5)
        return self._augmenter.augment_pixels(pixels, max_blur_px=1.3), self._labels[indices]


def train_tissue_classifier(
    manifest: Path,
    output_directory: Path,
    step_count: int,
    batch_size: int,
    seed: int,
    progress: Callable[[int, int], None],
) -> dict[str, Any]:
    """Write a model to `output_directory`, and return its scores on the held-out cases of `manifest`."""
    validate_training_directory(output_directory)
    training_rows, validation_rows = split_by_case(
        read_manifest(manifest, TISSUE_COLUMNS), VALIDATION_FRACTION, seed
    )
    device = get_training_device()
    sampler = _WindowSampler(training_rows, device)
    torch.manual_seed(seed)
    module = build_window_classifier(2, (16, 32, 48, 96), residual_widths=[48])

    def compute_step_loss(_step: int, _rng: np.random.Generator) -> torch.Tensor:
        with torch.autocast(device.type, enabled=False):
            pixels, labels = sampler.sample_windows(batch_size)
        expected = labels.clamp(LABEL_SMOOTHING, 1 - LABEL_SMOOTHING)
        return functional.binary_cross_entropy_with_logits(
            module(normalize_pixels(pixels))[:, 0].float(), expected
        )

    config = {"steps": step_count, "batch_size": batch_size, "seed": seed, "data_sha256": sampler.data_sha256}
    fit_module(
        module,
        compute_step_loss,
        step_count=step_count,
        learning_rate=LEARNING_RATE,
        seed=seed,
        output_directory=output_directory,
        training_config=config,
        report_step=lambda step, _: progress(step, step_count),
    )
    path = output_directory / f"{NETWORK_NAME}.onnx"
    network = export_network(module, path, lambda: sampler.sample_windows(32)[0])
    classifier = LymphoidClassifier("", "", network, feature_weights=(), bias=0)
    classifier = replace(
        classifier, feature_weights=_fit_feature_weights(measure_tissue_cases(training_rows, classifier))
    )
    validation_cases = measure_tissue_cases(validation_rows, classifier)
    other_logits = [case.compute_logit(classifier) for case in validation_cases if not case.is_lymphoid]
    if not other_logits:
        raise ManifestError(f"No held-out case of {manifest} has the label other. Add cases.")
    classifier = replace(
        classifier, bias=-round(float(np.quantile(other_logits, 1 - ACCEPTED_OTHER_FRACTION)), 3)
    )
    scores = score_tissue(validation_cases, classifier)
    if scores["balanced_accuracy"] < MIN_CASE_ACCURACY:
        raise ModelError(
            f"Balanced accuracy on the held-out cases is {scores['balanced_accuracy']:.2f}, below "
            f"{MIN_CASE_ACCURACY}, so {output_directory} is not made a model. Check the labels, or add steps."
        )
    details = {"training": config, "feature_weights": classifier.feature_weights, "bias": classifier.bias}
    finalize_model(output_directory, MODEL_TYPE, details, scores)
    return scores


def _fit_feature_weights(cases: Sequence[TissueCase]) -> list[float]:
    """Fit a regularized logistic regression to the nuclear features of `cases`, and return its weights."""
    features = np.array([case.features_per_um2 for case in cases])
    scales = features.std(0) + 1e-9
    regression = LogisticRegression(C=0.3, class_weight="balanced")
    regression.fit((features - features.mean(0)) / scales, [case.is_lymphoid for case in cases])
    return (regression.coef_[0] / scales).round(3).tolist()


def _compute_row_weights(rows: Sequence[ManifestRow], labels: np.ndarray) -> np.ndarray:
    """Give each label half the weight, each source the square root of its cases, and each case the same."""
    cases = [(row.source, label, row.case) for row, label in zip(rows, labels, strict=True)]
    row_counts = Counter(cases)
    case_counts = Counter(case[:2] for case in row_counts)
    weights = np.array([1 / (row_counts[case] * np.sqrt(case_counts[case[:2]])) for case in cases])
    return weights / np.bincount(labels, weights)[labels.astype(int)]
