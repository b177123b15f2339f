"""Splits and scores, against scikit-learn, SciPy and the formulas written out in full."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lymph_dicom.analyses.morphometry.anova import run_nested_anova
from lymph_dicom.training.classification.delong import compare_aucs, compute_auc
from lymph_dicom.training.classification.predictions import Outcomes
from lymph_dicom.training.classification.splits import split_case_folds
from tests.support import environment


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 12)), min_size=1, max_size=60), st.integers(2, 6))
def test_case_folds_are_disjoint_by_case_and_row(rows, fold_count):
    labels, cases = np.array(rows).T

    folds = split_case_folds(labels, cases, fold_count, seed=0)

    for training, test_indices in folds:
        assert set(cases[training]).isdisjoint(cases[test_indices])
        assert set(labels[training]) == set(labels)
    test_values = [row for _, test_indices in folds for row in test_indices]
    assert len(test_values) == len(set(test_values))


def test_case_folds_are_stratified():
    labels, cases = np.repeat([0, 1], [60, 15]), np.arange(75) // 5

    test_values = [
        np.bincount(labels[test_indices]).tolist()
        for _, test_indices in split_case_folds(labels, cases, 3, seed=4)
    ]

    assert test_values == [[20, 5]] * 3


def test_delong_matches_pairwise_definition():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1], [40, 25])
    shared = rng.normal(size=65)
    first, second = (np.round(gap * labels + shared + rng.normal(size=65), 1) for gap in (2, 1))  # with ties
    wins = np.array(
        [(np.sign(values[labels == 1, None] - values[labels == 0]) + 1) / 2 for values in (first, second)]
    )
    aucs = wins.mean(axis=(1, 2))
    covariance = np.cov(wins.mean(axis=2)) / 25 + np.cov(wins.mean(axis=1)) / 40
    z = (aucs[0] - aucs[1]) / np.sqrt(np.array([1, -1]) @ covariance @ [1, -1])
    scores = [np.column_stack([-values, values]) for values in (first, second)]

    auc, interval = compute_auc(labels, scores[0])

    assert auc == pytest.approx(aucs[0])
    assert interval == pytest.approx(stats.norm.interval(0.95, aucs[0], np.sqrt(covariance[0, 0])))
    assert compare_aucs(labels, *scores) == pytest.approx((*aucs, 2 * stats.norm.sf(abs(z))))
    assert compare_aucs(labels, scores[0], scores[0])[2] == 1


def test_multiclass_metrics_match_scikit_learn():
    environment.require_package("sklearn")
    from sklearn import metrics

    rng = np.random.default_rng(1)
    labels = rng.integers(3, size=90)
    scores = rng.dirichlet([1, 1, 1], 90) / 2 + np.eye(3)[np.where(rng.random(90) < 0.6, labels, 0)] / 2
    verdicts = np.where(np.arange(90) < 5, 3, scores.argmax(axis=1))

    metric_values = Outcomes(labels, scores, verdicts).compute_metrics("abc")

    assert metric_values["auc"] == pytest.approx(metrics.roc_auc_score(labels, scores, multi_class="ovr"))
    assert metric_values["accuracy"] == pytest.approx(metrics.accuracy_score(labels, verdicts))
    assert list(metric_values["f1"].values()) == pytest.approx(
        metrics.f1_score(labels, verdicts, labels=[0, 1, 2], average=None)
    )
    assert metric_values["confusion"] == metrics.confusion_matrix(labels, verdicts)[:3].tolist()


def test_nested_anova_counts_each_case_once():
    rng = np.random.default_rng(2)
    by_case = rng.normal(size=(2, 6, 1, 28)) + 0.1 * rng.normal(
        size=(2, 6, 10, 28)
    )  # class, case, field, feature
    by_case[1, ..., 0] += 5
    labels, cases = np.repeat([0, 1], 60), np.repeat(np.arange(12), 10)

    tests = run_nested_anova(by_case.reshape(120, 28), labels, cases, ("a", "b"))

    of_class, of_case = by_case.mean(axis=(1, 2), keepdims=True), by_case.mean(axis=2, keepdims=True)
    between = 60 * ((of_class - of_class.mean(axis=0)) ** 2).sum(axis=(0, 1, 2)) / 1
    among_cases = 10 * ((of_case - of_class) ** 2).sum(axis=(0, 1, 2)) / 10
    assert [test["f"] for test in tests] == pytest.approx(between / among_cases)
    assert [test["p"] for test in tests] == pytest.approx(stats.f_oneway(*of_case[:, :, 0]).pvalue)
    as_if_independent = stats.f_oneway(*by_case.reshape(2, 60, 28)).pvalue
    assert sum(test["p"] < 0.01 for test in tests) <= 2 < sum(as_if_independent < 0.01)
