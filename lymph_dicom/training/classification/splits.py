"""Cross-validation splits in which no case is on both sides."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lymph_dicom.analyses.common.regions import Indices
from lymph_dicom.errors import ManifestError

Split = tuple[Indices, Indices]  # training indices, test indices


def split_case_folds(
    labels: NDArray[np.integer], cases: NDArray[np.integer], fold_count: int, seed: int
) -> list[Split]:
    """Assign shuffled cases to folds, stratified by class. Omit folds whose training set lacks a class.

    scikit-learn's StratifiedGroupKFold would make `evaluate` depend on the `train` extra.
    """
    case_names, case_indices = np.unique(cases, return_inverse=True)
    has_class = np.zeros((len(case_names), labels.max() + 1), bool)
    has_class[case_indices, labels] = True
    rarest_class = np.where(has_class, has_class.sum(axis=0), np.inf).argmin(axis=1)
    shuffled = np.random.default_rng(seed).permutation(len(case_names))
    case_folds = np.empty(len(case_names), int)
    case_folds[shuffled[np.argsort(rarest_class[shuffled], kind="stable")]] = (
        np.arange(len(case_names)) % fold_count
    )
    folds = case_folds[case_indices]
    splits = [(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in range(fold_count)]
    return [(train, test) for train, test in splits if len(test) and set(labels[train]) == set(labels)]


def compute_balanced_weights(labels: NDArray[np.integer]) -> NDArray[np.floating]:
    """Return a weight for each example. The weights sum to 1, and to the same total in each class."""
    weights = 1 / np.bincount(labels)[labels]
    return weights / weights.sum()


def validate_class_coverage(labels: NDArray[np.integer], classes: Sequence[str], example_name: str) -> None:
    if missing := [name for label, name in enumerate(classes) if label not in labels]:
        raise ManifestError(
            f"One fold's training cases contain no {example_name} of the class '{missing[0]}'. "
            "Add cases of that class."
        )
