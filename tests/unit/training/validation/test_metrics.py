"""Agreement statistics, against SciPy, scikit-learn and simulation."""

import numpy as np
import pytest
from scipy.stats import binomtest

from lymph_dicom.analyses.nuclear_size.classification import CLASSES
from lymph_dicom.training.validation.metrics import (
    VERDICTS,
    compute_agreement,
    compute_exact_interval,
    compute_weighted_kappa,
)
from tests.support.environment import require_package

JOINT_PROBABILITIES = np.array([[25, 6, 1], [5, 22, 6], [1, 7, 27]]) / 100


def sample_pairs(case_count, rng):
    labels, verdicts = np.divmod(rng.choice(9, case_count, p=JOINT_PROBABILITIES.ravel()), 3)
    return np.take(CLASSES, labels), np.take(VERDICTS, verdicts)


@pytest.mark.parametrize("success_count", [0, 1, 7, 12])
def test_exact_interval_matches_scipy(success_count):
    assert compute_exact_interval(success_count / 12, 12) == pytest.approx(
        binomtest(success_count, 12).proportion_ci()
    )


def test_agreement_matches_scikit_learn_on_classified_images():
    require_package("sklearn")
    from sklearn import metrics

    labels, verdicts = sample_pairs(80, np.random.default_rng(0))
    verdicts[:8] = "indeterminate"

    report = compute_agreement(labels, verdicts, range(80))

    pairs = labels[8:], verdicts[8:]
    assert report["indeterminate_rate"]["value"] == pytest.approx(0.1)
    assert report["accuracy"]["value"] == pytest.approx(metrics.accuracy_score(*pairs))
    assert report["accuracy_with_indeterminate"]["value"] == pytest.approx(np.mean(labels == verdicts))
    for key, weights in (("weighted_kappa", "quadratic"), ("linear_weighted_kappa", "linear")):
        assert report[key]["value"] == pytest.approx(
            metrics.cohen_kappa_score(*pairs, labels=CLASSES, weights=weights)
        )
    for name, ((tn, fp), (fn, tp)) in zip(
        CLASSES, metrics.multilabel_confusion_matrix(*pairs, labels=CLASSES), strict=True
    ):
        assert report["sensitivity"][name]["value"] == pytest.approx(tp / (tp + fn))
        assert report["specificity"][name]["value"] == pytest.approx(tn / (tn + fp))


def test_intervals_repeated_case_images_do_not_narrow():
    labels, verdicts = sample_pairs(20, np.random.default_rng(1))
    once = compute_agreement(labels, verdicts, range(20))

    repeated = compute_agreement(np.tile(labels, 5), np.tile(verdicts, 5), [*range(20)] * 5)

    for key in ("accuracy", "weighted_kappa"):
        assert repeated[key]["interval"] == pytest.approx(once[key]["interval"])


def test_kappa_interval_covers_true_value():
    rng, expected = np.random.default_rng(2), compute_weighted_kappa(JOINT_PROBABILITIES, 2)

    reports = [compute_agreement(*sample_pairs(20, rng), range(20)) for _ in range(100)]

    low, high = np.array([report["weighted_kappa"]["interval"] for report in reports]).T
    assert np.mean((low <= expected) & (expected <= high)) >= 0.9


def test_kappa_interval_perfect_agreement_on_few_cases_is_wide():
    kappa = compute_agreement(CLASSES * 2, CLASSES * 2, range(6))["weighted_kappa"]

    assert kappa["value"] == kappa["interval"][1] == 1
    assert kappa["interval"][0] < 0.6


def test_statistics_without_cases_are_undefined():
    report = compute_agreement(["small", "large"], ["small", "indeterminate"], ["a", "b"])

    assert report["weighted_kappa"]["value"] is None
    assert report["sensitivity"]["large"] == {"value": None, "interval": None, "cases": 0}
