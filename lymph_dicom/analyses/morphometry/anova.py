"""Tests which features differ between classes, allowing for repeated fields of one case."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import f as f_distribution

from lymph_dicom.analyses.morphometry.field_features import FEATURES, Features


def run_nested_anova(
    fields: Features, labels: NDArray[np.integer], cases: NDArray[np.integer], classes: tuple[str, ...]
) -> list[dict[str, Any]]:
    """Return each feature's F-test of class against the variation between the cases of one class.

    Cases are nested in classes, so a case with many fields counts once. Where a case has fields of
    two classes, that model does not hold, and the result is empty.
    """
    case_masks = [cases == case for case in np.unique(cases)]
    degrees_of_freedom = len(classes) - 1, len(case_masks) - len(classes)
    if any(len(set(labels[mask])) > 1 for mask in case_masks) or degrees_of_freedom[1] < 1:
        return []
    means = np.array([fields[mask].mean(axis=0) for mask in case_masks])
    case_labels = np.array([labels[mask][0] for mask in case_masks])
    groups = [means[case_labels == label] for label in range(len(classes))]
    between = (
        sum(len(group) * (group.mean(axis=0) - means.mean(axis=0)) ** 2 for group in groups)
        / degrees_of_freedom[0]
    )
    within = sum(len(group) * group.var(axis=0) for group in groups) / degrees_of_freedom[1]
    statistics = between / np.maximum(within, 1e-30)
    return [
        {
            "feature": feature.key,
            "f": float(statistics[column]),
            "degrees_of_freedom": degrees_of_freedom,
            "p": float(f_distribution.sf(statistics[column], *degrees_of_freedom)),
            "means": {
                name: float(group[:, column].mean()) for name, group in zip(classes, groups, strict=True)
            },
        }
        for column, feature in enumerate(FEATURES)
    ]
