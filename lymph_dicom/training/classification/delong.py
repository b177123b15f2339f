"""The area under the ROC curve, with the variance of DeLong et al. 1988.

With more than two classes, it is the mean of each class's area against the rest.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.stats import norm, rankdata

Labels = NDArray[np.integer]
Scores = NDArray[np.floating]  # (n, classes)


def compute_auc(labels: Labels, scores: Scores) -> tuple[float, list[float]]:
    """Return the AUC and its 95% interval. `labels` must contain at least two classes."""
    auc, influence = _compute_auc_influence(labels, scores)
    half_width = norm.ppf(0.975) * np.sqrt(_compute_variance(labels, influence))
    return auc, np.clip([auc - half_width, auc + half_width], 0, 1).tolist()


def compare_aucs(labels: Labels, first: Scores, second: Scores) -> tuple[float, float, float]:
    """Return both AUCs on the same examples, and the two-sided p-value of their difference."""
    (first_auc, first_influence), (second_auc, second_influence) = (
        _compute_auc_influence(labels, first),
        _compute_auc_influence(labels, second),
    )
    standard_error = np.sqrt(_compute_variance(labels, first_influence - second_influence))
    return first_auc, second_auc, float(2 * norm.sf(abs(first_auc - second_auc) / max(standard_error, 1e-12)))


def _compute_auc_influence(labels: Labels, scores: Scores) -> tuple[float, NDArray[np.floating]]:
    """Return the AUC and each example's contribution to it."""
    areas, influences = [], []
    for label in np.unique(labels):
        positive, ranks = labels == label, rankdata(scores[:, label])
        positive_count, negative_count = positive.sum(), (~positive).sum()
        # The fraction of the opposite group against which each example is ordered correctly.
        structural_components = np.empty(len(labels))
        structural_components[positive] = (
            ranks[positive] - rankdata(scores[positive, label])
        ) / negative_count
        structural_components[~positive] = (
            1 - (ranks[~positive] - rankdata(scores[~positive, label])) / positive_count
        )
        areas.append(structural_components[positive].mean())
        influences.append(structural_components / np.where(positive, positive_count, negative_count))
    return float(np.mean(areas)), np.mean(influences, axis=0)


def _compute_variance(labels: Labels, influence: NDArray[np.floating]) -> float:
    groups = [influence[labels == label] for label in np.unique(labels)]
    return float(sum(len(group) * group.var(ddof=1) for group in groups if len(group) > 1))
