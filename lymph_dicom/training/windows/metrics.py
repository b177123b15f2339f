"""Scores the window classifiers on labeled cases. Needs no PyTorch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from scipy.stats import chi2

from lymph_dicom.geometry.types import Points
from lymph_dicom.segmentation.mitoses import MODEL_MPP, MitosisClassifier, select_mitoses
from lymph_dicom.tissue.lymphoid import LymphoidClassifier
from lymph_dicom.training.windows.dataset import MitosisImage, TissueCase

MATCH_DISTANCE_PX = 7.5 / MODEL_MPP  # 7.5 µm, as in the MIDOG challenges
SCORED_MARGIN_PX = 20  # a figure that the image's edge cuts may be unmarked


def score_tissue(cases: Sequence[TissueCase], classifier: LymphoidClassifier) -> dict[str, Any]:
    """Return how many `cases` of each label pass as lymphoid, by the mean logit of all their cells."""
    lymphoid, other = (
        [case.compute_logit(classifier) > 0 for case in cases if case.is_lymphoid == expected]
        for expected in (True, False)
    )
    recalls = [np.mean(hits) for hits in (lymphoid, np.logical_not(other)) if len(hits)]
    return {
        "lymphoid_cases": len(lymphoid),
        "lymphoid_cases_declined": lymphoid.count(False),
        "other_cases": len(other),
        "other_cases_accepted": other.count(True),
        "balanced_accuracy": float(np.mean(recalls)),
    }


def score_mitoses(images: Sequence[MitosisImage], classifier: MitosisClassifier) -> dict[str, Any]:
    """Return recall, and false detections per mm² of the tissue that lies away from every mitosis.

    Training crops hold far more mitoses than a slide does, so their precision would mislead.
    """
    hits, false_count, area_px = [], 0, 0
    for image in images:
        scores = classifier.score_nuclei(image.pixels, image.nuclei_px)
        detections_px = image.nuclei_px[select_mitoses(image.nuclei_px * MODEL_MPP, scores)]
        matches = cdist(image.mitoses_px, detections_px) <= MATCH_DISTANCE_PX
        hits += matches.any(1)[_is_scored(image, image.mitoses_px)].tolist()
        false_count += int(np.sum(~matches.any(0) & _is_scored(image, detections_px)))
        tissue_px = np.argwhere(image.pixels[::2, ::2].max(2).T > 8) * 2.0  # black is padding
        is_free = cdist(tissue_px, image.mitoses_px).min(1, initial=np.inf) > MATCH_DISTANCE_PX
        area_px += 4 * int(np.sum(is_free & _is_scored(image, tissue_px)))
    area_mm2 = max(area_px, 1) * (MODEL_MPP / 1000) ** 2
    return {
        "cases": len({image.row.case for image in images}),
        "mitoses": len(hits),
        "recall": sum(hits) / max(len(hits), 1),
        "false_detections": false_count,
        "searched_area_mm2": area_mm2,
        "false_detections_per_mm2": false_count / area_mm2,
        "false_detections_per_mm2_upper_95": float(chi2.ppf(0.975, 2 * false_count + 2) / 2 / area_mm2),
    }


def find_threshold(images: Sequence[MitosisImage], classifier: MitosisClassifier, recall: float) -> float:
    """Return the score that a share `recall` of the mitoses exceed, or else the lowest finite one."""
    best_scores = []
    for image in images:
        scores = classifier.score_nuclei(image.pixels, image.nuclei_px)
        matches = (
            cdist(image.mitoses_px[_is_scored(image, image.mitoses_px)], image.nuclei_px) <= MATCH_DISTANCE_PX
        )
        best_scores += np.where(matches, scores, -np.inf).max(1, initial=-np.inf).tolist()
    lowest = min(filter(np.isfinite, best_scores), default=0)
    return round(float(np.quantile(np.maximum(best_scores, lowest), 1 - recall)), 3)


def _is_scored(image: MitosisImage, points_px: Points) -> np.ndarray:
    margins_px = np.minimum(points_px, np.subtract(image.pixels.shape[1::-1], points_px))
    return margins_px.min(1) >= SCORED_MARGIN_PX
