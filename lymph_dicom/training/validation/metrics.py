"""Agreement between labels and verdicts, with 95% intervals that treat the case as the sampling unit."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from lymph_dicom.analyses.nuclear_size.classification import CLASSES
from lymph_dicom.result import INDETERMINATE

VERDICTS = (*CLASSES, INDETERMINATE)
TAIL_PROBABILITY = 0.025
BOOTSTRAP_COUNT = 4000
# Spread over the confusion matrix. Without it, perfect agreement on few cases has an interval of no width.
PRIOR_CASE_COUNT = 1

Estimate = dict[str, Any]  # "value" and "interval"; both are None if the statistic is undefined


def compute_exact_interval(proportion: float, case_count: int) -> tuple[float, float]:
    """Return the Clopper-Pearson 95% interval of `proportion` in `case_count` independent cases."""
    successes, failures = proportion * case_count, (1 - proportion) * case_count
    low = betaincinv(successes, failures + 1, TAIL_PROBABILITY) if successes > 0 else 0
    high = betaincinv(successes + 1, failures, 1 - TAIL_PROBABILITY) if failures > 0 else 1
    return float(low), float(high)


def compute_weighted_kappa(confusion: NDArray[np.floating], exponent: int) -> NDArray[np.floating]:
    """Return Cohen's kappa of matrices in the last two axes, with weights of distance ** `exponent`."""
    penalties = abs(np.subtract.outer(*[np.arange(confusion.shape[-1])] * 2)) ** exponent
    observed = confusion / confusion.sum(axis=(-2, -1), keepdims=True)
    expected = observed.sum(axis=-1, keepdims=True) * observed.sum(axis=-2, keepdims=True)
    return 1 - (penalties * observed).sum(axis=(-2, -1)) / (penalties * expected).sum(axis=(-2, -1))


def compute_agreement(labels: Sequence[str], verdicts: Sequence[str], cases: Sequence[str]) -> dict[str, Any]:
    """Return the confusion matrix of the images, and statistics in which every case has equal weight."""
    actual, predicted = (np.array([VERDICTS.index(name) for name in names]) for names in (labels, verdicts))
    case_indices = np.unique(cases, return_inverse=True)[1]
    classified = predicted < len(CLASSES)

    def estimate_proportion(events: NDArray[np.bool_], mask: NDArray[np.bool_]) -> Estimate:
        image_counts = np.bincount(case_indices[mask])
        case_count = int(np.count_nonzero(image_counts))
        if not case_count:
            return {"value": None, "interval": None, "cases": 0}
        value = float(np.average(events[mask], weights=1 / image_counts[case_indices[mask]]))
        return {"value": value, "interval": compute_exact_interval(value, case_count), "cases": case_count}

    all_images = np.ones(len(actual), bool)
    classified_images = actual[classified], predicted[classified], case_indices[classified]
    return {
        "confusion": {
            label: {
                verdict: int(np.sum((actual == row) & (predicted == column)))
                for column, verdict in enumerate(VERDICTS)
            }
            for row, label in enumerate(CLASSES)
        },
        "indeterminate_rate": estimate_proportion(~classified, all_images),
        "accuracy_with_indeterminate": estimate_proportion(predicted == actual, all_images),
        "accuracy": estimate_proportion(predicted == actual, classified),
        "undercall_rate": estimate_proportion(predicted < actual, classified & (actual > 0)),
        "weighted_kappa": _estimate_kappa(*classified_images, exponent=2),
        "linear_weighted_kappa": _estimate_kappa(*classified_images, exponent=1),
        "sensitivity": {
            name: estimate_proportion(predicted == index, classified & (actual == index))
            for index, name in enumerate(CLASSES)
        },
        "specificity": {
            name: estimate_proportion(predicted != index, classified & (actual != index))
            for index, name in enumerate(CLASSES)
        },
    }


def _estimate_kappa(
    actual: NDArray[np.integer], predicted: NDArray[np.integer], cases: NDArray[np.integer], exponent: int
) -> Estimate:
    """Return kappa with a Bayesian bootstrap interval over cases. It is undefined with only one label."""
    case_names, case_indices = np.unique(cases, return_inverse=True)
    if len(set(actual)) < 2:
        return {"value": None, "interval": None, "cases": len(case_names)}
    by_case = np.zeros((len(case_names), len(CLASSES), len(CLASSES)))
    np.add.at(by_case, (case_indices, actual, predicted), 1 / np.bincount(case_indices)[case_indices])
    rng = np.random.default_rng(0)
    samples = np.tensordot(rng.exponential(size=(BOOTSTRAP_COUNT, len(by_case))), by_case, 1)
    samples += rng.gamma(PRIOR_CASE_COUNT / len(CLASSES) ** 2, size=samples.shape)
    value = float(compute_weighted_kappa(by_case.sum(axis=0), exponent))
    low, high = np.quantile(
        compute_weighted_kappa(samples, exponent), [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY]
    ).tolist()
    return {"value": value, "interval": (min(low, value), max(high, value)), "cases": len(case_names)}
