"""Trains and evaluates the gradient-boosted trees."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lymph_dicom.analyses.common.regions import Indices
from lymph_dicom.analyses.common.voting import Probabilities
from lymph_dicom.analyses.morphometry.analysis import SEGMENTER_DIRECTORY_NAME, Morphometry, TreeSettings
from lymph_dicom.analyses.morphometry.anova import run_nested_anova
from lymph_dicom.analyses.morphometry.classifier import (
    MARKER_TREES_FILE_NAME,
    TREES_FILE_NAME,
    Pooling,
    append_markers,
    predict_pooled,
)
from lymph_dicom.analyses.morphometry.field_features import FEATURES, PAPER_MPP, Features, MeasuredNuclei
from lymph_dicom.analyses.morphometry.parameters import MARKERS, parse_marker_state
from lymph_dicom.segmentation.base import DEFAULT_SEGMENTER_DIRECTORY, Segmenter, load_segmenter
from lymph_dicom.training.classification.base import MAIN_VARIANT, StageProgress, VariantPredictions
from lymph_dicom.training.classification.dataset import Cohort, Example
from lymph_dicom.training.classification.delong import Labels
from lymph_dicom.training.classification.options import ClassifierTrainingOptions
from lymph_dicom.training.classification.predictions import Prediction, Predictions
from lymph_dicom.training.classification.splits import (
    compute_balanced_weights,
    split_case_folds,
    validate_class_coverage,
)

if TYPE_CHECKING:
    from xgboost import Booster

AVERAGED_FIELD_COUNT = 5
MARKER_VARIANT = "the same with markers"  # a key in held-out.json and in the report's comparisons


class MorphometryTrainer:
    extra_columns = ()

    def __init__(
        self, cohort: Cohort, options: ClassifierTrainingOptions, progress: StageProgress, _: Path
    ) -> None:
        self.settings = TreeSettings(
            classes=cohort.classes,
            mpp=cohort.compute_common_mpp(PAPER_MPP),
            markers=_list_markers(cohort),
            pooling="probabilities",
        )
        self.notes: list[str] = []
        self._cohort, self._options, self._progress = cohort, options, progress
        self._features = _measure_cohort(cohort, load_segmenter(options.segmenter), self.settings, progress)

    def run_fold(self, train_rows: Indices, test_rows: Indices) -> VariantPredictions:
        predictions = {}
        for variant, fields in self._features.items():
            booster, _ = self._search_and_fit(fields, train_rows)
            test_fields = [fields[row] for row in test_rows]
            predictions[variant] = _predict_rows(
                booster.inplace_predict, test_fields, self._cohort.cases[test_rows], self.settings.pooling
            )
        return predictions

    def save_model(self, directory: Path) -> dict[str, Any]:
        shutil.copytree(
            self._options.segmenter or DEFAULT_SEGMENTER_DIRECTORY, directory / SEGMENTER_DIRECTORY_NAME
        )
        all_rows = np.arange(len(self._cohort))
        column_names = [*(feature.key for feature in FEATURES), *self.settings.markers]
        report: dict[str, Any] = {}
        for variant, fields in self._features.items():
            file_name, suffix = (
                (TREES_FILE_NAME, "")
                if variant == MAIN_VARIANT
                else (MARKER_TREES_FILE_NAME, "_with_markers")
            )
            booster, report[f"search{suffix}"] = self._search_and_fit(fields, all_rows)
            booster.save_model(directory / file_name)
            gains = booster.get_score(importance_type="gain")
            report[f"gain{suffix}"] = {
                column_names[int(column[1:])]: gains[column] / sum(gains.values())
                for column in sorted(gains, key=gains.get, reverse=True)
            }
        stacked = self._stack_fields(self._features[MAIN_VARIANT], all_rows)
        return report | {"f_tests": run_nested_anova(*stacked, self._cohort.classes)}

    def _stack_fields(self, fields: Sequence[Features], rows: Indices) -> tuple[Features, Labels, Labels]:
        """Return the features, label and case of every field in `rows`."""
        field_rows = np.repeat(rows, [len(fields[row]) for row in rows])
        features = np.concatenate([fields[row] for row in rows])
        return features, self._cohort.labels[field_rows], self._cohort.cases[field_rows]

    def _search_and_fit(self, fields: Sequence[Features], rows: Indices) -> tuple["Booster", dict[str, Any]]:
        """Run a random hyperparameter search, scored by cross-validation within `rows`, and fit the best."""
        features, labels, cases = self._stack_fields(fields, rows)
        validate_class_coverage(labels, self._cohort.classes, "field with enough nuclei")
        rng, search_count = np.random.default_rng(self._options.seed), self._options.search_count
        features, labels, cases = _append_case_averages(features, labels, cases, rng)
        folds = split_case_folds(labels, cases, 3, self._options.seed)
        candidates = [_sample_hyperparameters(rng) for _ in range(search_count)]
        losses, weights = np.zeros(search_count), compute_balanced_weights(labels)
        for index, candidate in enumerate(candidates):
            for train, test in folds:
                probabilities = _fit_booster(features[train], labels[train], candidate).inplace_predict(
                    features[test]
                )
                losses[index] -= weights[test] @ np.log(probabilities[np.arange(len(test)), labels[test]])
            self._progress("Searching hyperparameters", index + 1, search_count)
        best = candidates[losses.argmin()]
        return _fit_booster(features, labels, best), best


def predict_cohort(analysis: Morphometry, cohort: Cohort, progress: StageProgress) -> VariantPredictions:
    assert analysis.model
    features = _measure_cohort(cohort, analysis.segmenter, analysis.model.settings, progress)
    classifiers = {MAIN_VARIANT: analysis.classifier, MARKER_VARIANT: analysis.marker_classifier}
    return {
        variant: _predict_rows(
            classifiers[variant].predict_probabilities, fields, cohort.cases, analysis.model.settings.pooling
        )
        for variant, fields in features.items()
    }


def _measure_cohort(
    cohort: Cohort, segmenter: Segmenter, settings: TreeSettings, progress: StageProgress
) -> dict[str, list[Features]]:
    """Return each row's fields by variant: with markers too, if the model and the manifest have them."""
    names = settings.markers if set(settings.markers) <= set(_list_markers(cohort)) else ()
    markers = [_read_markers(example, names) for example in cohort.examples]
    fields = []
    for example in cohort.examples:
        with example.open_area() as (slide, area_um):
            measured = MeasuredNuclei.from_slide(slide, area_um, segmenter, settings.mpp)
            fields.append(measured.compute_field_features(area_um))
        progress("Measuring nuclei", len(fields), len(cohort))
    if not names:
        return {MAIN_VARIANT: fields}
    return {
        MAIN_VARIANT: fields,
        MARKER_VARIANT: [append_markers(*row, names) for row in zip(fields, markers, strict=True)],
    }


def _predict_rows(
    predict: Callable[[Features], Probabilities], fields: Sequence[Features], cases: Labels, pooling: Pooling
) -> Predictions:
    """Predict from each row's fields, and from all fields of its case."""

    def predict_group(rows: Sequence[int] | Indices) -> NDArray[np.floating]:
        return predict_pooled(predict, np.concatenate([fields[row] for row in rows]), pooling)

    measured_rows = [row for row, features in enumerate(fields) if len(features)]
    case_scores = {
        case: predict_group(np.flatnonzero(cases == case)).tolist() for case in set(cases[measured_rows])
    }
    predictions = {
        row: Prediction.from_scores(predict_group([row]), case_scores[cases[row]]) for row in measured_rows
    }
    return [predictions.get(row) for row in range(len(fields))]


def _append_case_averages(
    features: Features, labels: Labels, cases: Labels, rng: np.random.Generator
) -> tuple[Features, Labels, Labels]:
    """For each field, append the mean of a few fields of its case, as data augmentation."""
    averages = []
    for case, label in zip(cases, labels, strict=True):
        indices = rng.choice(np.flatnonzero((cases == case) & (labels == label)), AVERAGED_FIELD_COUNT)
        averages.append(features[indices].mean(axis=0))
    return np.vstack([features, averages]), np.tile(labels, 2), np.tile(cases, 2)


def _sample_hyperparameters(rng: np.random.Generator) -> dict[str, Any]:
    return {
        "rounds": int(rng.integers(50, 300)),
        "max_depth": int(rng.integers(1, 6)),
        "learning_rate": float(10 ** rng.uniform(-1.7, -0.7)),
        "subsample": float(rng.uniform(0.5, 1)),
        # Few features per tree: with few cases, some feature always separates the classes by chance.
        "colsample_bytree": float(rng.uniform(0.07, 0.25)),
        "min_child_weight": float(10 ** rng.uniform(-1.5, 0)),
        "reg_lambda": float(10 ** rng.uniform(-0.5, 1.3)),
    }


def _fit_booster(features: Features, labels: Labels, hyperparameters: dict[str, Any]) -> "Booster":
    import xgboost

    parameters = {
        "objective": "multi:softprob",
        "num_class": labels.max() + 1,
        "tree_method": "exact",  # splits midway between cases; the default splits at a case's own value
        "nthread": 1,
        **hyperparameters,
    }
    round_count = parameters.pop("rounds")
    data = xgboost.DMatrix(features, labels, weight=compute_balanced_weights(labels) * len(labels))
    return xgboost.train(parameters, data, round_count)


def _list_markers(cohort: Cohort) -> tuple[str, ...]:
    return tuple(
        name for name in MARKERS if any(example.row.cells.get(name.lower()) for example in cohort.examples)
    )


def _read_markers(example: Example, names: Sequence[str]) -> dict[str, bool]:
    markers = {}
    for name in names:
        cell = example.row.cells.get(name.lower(), "")
        if (positive := parse_marker_state(cell)) is None:
            raise example.row.build_error(
                f"{name} is '{cell}'. Write positive or negative, or remove the column."
            )
        markers[name] = positive
    return markers
