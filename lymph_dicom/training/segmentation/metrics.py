"""Metrics that compare predicted nuclei with the ground truth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lymph_dicom.segmentation.base import Segmenter
from lymph_dicom.segmentation.label_images import segment_image
from lymph_dicom.segmentation.postprocessing import Labels
from lymph_dicom.training.segmentation.dataset import LabeledImage


@dataclass(frozen=True)
class ImageScore:
    """The field names are the keys of `evaluate nuclei --json`."""

    dice: float
    f1: float  # a match is an intersection over union above 0.5
    pq: float
    matched_diameter_ratio: float | None  # the median of predicted / true over the matches
    all_diameter_ratio: float | None  # the median predicted diameter / the median true diameter


def score_image(expected: Labels, predicted: Labels) -> ImageScore:
    expected_px, predicted_px = np.bincount(expected.ravel()), np.bincount(predicted.ravel())
    expected_areas, predicted_areas = (areas[1:][areas[1:] > 0] for areas in (expected_px, predicted_px))
    if not len(expected_areas) or not len(predicted_areas):
        agreement = float(len(expected_areas) == len(predicted_areas))
        return ImageScore(agreement, agreement, agreement, None, None)
    overlap = (expected > 0) & (predicted > 0)
    pairs, overlap_px = np.unique(
        expected[overlap].astype(np.int64) * len(predicted_px) + predicted[overlap], return_counts=True
    )
    pair_expected_px, pair_predicted_px = (
        expected_px[pairs // len(predicted_px)],
        predicted_px[pairs % len(predicted_px)],
    )
    iou = overlap_px / (pair_expected_px + pair_predicted_px - overlap_px)
    is_match = iou > 0.5
    mean_count = (len(expected_areas) + len(predicted_areas)) / 2
    return ImageScore(
        dice=float(2 * overlap.sum() / (expected_areas.sum() + predicted_areas.sum())),
        f1=float(is_match.sum() / mean_count),
        pq=float(iou[is_match].sum() / mean_count),
        matched_diameter_ratio=float(np.median(np.sqrt(pair_predicted_px / pair_expected_px)[is_match]))
        if is_match.any()
        else None,
        all_diameter_ratio=float(np.median(np.sqrt(predicted_areas)) / np.median(np.sqrt(expected_areas))),
    )


def score_images(
    images: Sequence[LabeledImage],
    segmenter: Segmenter,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> list[ImageScore]:
    scores = []
    for image in images:
        scores.append(score_image(image.labels, segment_image(image.pixels, image.mpp, segmenter)))
        progress(len(scores), len(images))
    return scores


def average_scores(scores: Sequence[ImageScore]) -> dict[str, float | None]:
    """Average `scores` over the images. An error is unsigned, and a bias is signed."""
    means: dict[str, float | None] = {
        name: float(np.mean([getattr(score, name) for score in scores])) for name in ("dice", "f1", "pq")
    }
    for nuclei in ("matched", "all"):
        ratios = [getattr(score, f"{nuclei}_diameter_ratio") for score in scores]
        percent = np.array([100 * (ratio - 1) for ratio in ratios if ratio is not None])
        means[f"{nuclei}_diameter_error_percent"] = float(np.abs(percent).mean()) if len(percent) else None
        means[f"{nuclei}_diameter_bias_percent"] = float(percent.mean()) if len(percent) else None
    return means
