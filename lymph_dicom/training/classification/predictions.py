"""Held-out predictions, and their metrics by image and by case."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lymph_dicom.analyses.common.voting import PatchPredictions
from lymph_dicom.errors import ManifestError
from lymph_dicom.training.classification.dataset import Cohort
from lymph_dicom.training.classification.delong import Labels, Scores, compare_aucs, compute_auc


@dataclass(frozen=True)
class Prediction:
    """The prediction for one manifest row. The field names are keys of held-out.json."""

    scores: Sequence[float]  # one for each class
    verdict: int | None  # None on a tie
    case_scores: Sequence[float] | None = None  # if they differ from the mean of the case's rows

    @classmethod
    def from_patches(cls, patches: PatchPredictions) -> Self | None:
        return (
            cls(patches.probabilities.mean(axis=0).tolist(), patches.majority_index) if len(patches) else None
        )

    @classmethod
    def from_scores(cls, scores: NDArray[np.floating], case_scores: Sequence[float] | None = None) -> Self:
        return cls(scores.tolist(), int(scores.argmax()), case_scores)


Predictions = list[Prediction | None]  # None for a row that contains nothing to classify


@dataclass(frozen=True, eq=False)
class Outcomes:
    """The label and the prediction of each image or of each case."""

    labels: Labels
    scores: Scores
    verdicts: Labels  # the class count stands for a tie, which counts as wrong

    @property
    def confusion(self) -> NDArray[np.integer]:
        """A row for each label, and a column for each verdict followed by one for ties."""
        class_count = self.scores.shape[1]
        matrix = np.zeros((class_count, class_count + 1), int)
        np.add.at(matrix, (self.labels, self.verdicts), 1)
        return matrix

    def compute_metrics(self, classes: Sequence[str]) -> dict[str, Any]:
        confusion = self.confusion
        correct, actual, predicted = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)[:-1]
        auc, interval = compute_auc(self.labels, self.scores)
        return {
            "count": len(self.labels),
            "auc": auc,
            "auc_95_interval": interval,
            "accuracy": float(correct.sum() / actual.sum()),
            "balanced_accuracy": float(np.mean(correct[actual > 0] / actual[actual > 0])),
            "f1": {
                name: float(2 * correct_count / total) if total else None
                for name, correct_count, total in zip(classes, correct, actual + predicted, strict=True)
            },
            "confusion": confusion.tolist(),
        }


def build_outcomes(cohort: Cohort, predictions: Predictions) -> dict[str, Outcomes]:
    """Return outcomes by "image", preceded by outcomes by "case" if each case has one label."""
    scored_cohort = cohort.select_rows(np.flatnonzero([prediction is not None for prediction in predictions]))
    scored, labels = [prediction for prediction in predictions if prediction], scored_cohort.labels
    if len(set(labels)) < 2:
        raise ManifestError(
            f"{cohort.manifest} gave held-out predictions for {len(scored)} of its {len(cohort)} images, "
            "and an AUC requires at least two classes among them. Add cases of another class."
        )
    scores = np.array([prediction.scores for prediction in scored])
    verdicts = np.array([len(cohort.classes) if row.verdict is None else row.verdict for row in scored])
    by_image = {"image": Outcomes(labels, scores, verdicts)}
    rows_by_case = [np.flatnonzero(scored_cohort.cases == case) for case in np.unique(scored_cohort.cases)]
    if any(len(set(labels[rows])) > 1 for rows in rows_by_case) or len(rows_by_case) == len(scored):
        return by_image
    row_scores = np.array([prediction.case_scores or prediction.scores for prediction in scored])
    case_scores = np.array([row_scores[rows].mean(axis=0) for rows in rows_by_case])
    case_labels = labels[[rows[0] for rows in rows_by_case]]
    return {"case": Outcomes(case_labels, case_scores, case_scores.argmax(axis=1))} | by_image


def compare_predictions(cohort: Cohort, predictions: Predictions, baseline: Predictions) -> dict[str, Any]:
    """Return the scores of `baseline` and DeLong's paired test, on the images that both classified."""
    pairs = [pair if all(pair) else (None, None) for pair in zip(predictions, baseline, strict=True)]
    first, second = (build_outcomes(cohort, list(column)) for column in zip(*pairs, strict=True))
    comparison = {}
    for unit, outcomes in first.items():
        auc, baseline_auc, p_value = compare_aucs(outcomes.labels, outcomes.scores, second[unit].scores)
        comparison[f"by_{unit}"] = {
            "count": len(outcomes.labels),
            "auc": baseline_auc,
            "accuracy": second[unit].compute_metrics(cohort.classes)["accuracy"],
            "auc_of_this_model": auc,
            "p": p_value,
        }
    return comparison
