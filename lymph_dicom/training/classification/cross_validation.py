"""Trains an analysis's model with cross-validation by case, and evaluates a saved model."""

import json
import shutil
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from lymph_dicom.analyses.base import AnalysisConfig
from lymph_dicom.analyses.common.trained_model import (
    ModelSettings,
    TrainedModel,
    ValidationScores,
    write_trained_model_card,
)
from lymph_dicom.analyses.registry import get_analysis_spec
from lymph_dicom.errors import ManifestError, require_extra
from lymph_dicom.inference.model_card import validate_training_directory
from lymph_dicom.segmentation.base import MAX_SEGMENTATION_MPP
from lymph_dicom.slides.species import normalize_species
from lymph_dicom.training.classification.base import MAIN_VARIANT, StageProgress, Trainer, VariantPredictions
from lymph_dicom.training.classification.dataset import Cohort, read_cohort
from lymph_dicom.training.classification.held_out import (
    RECORD_FILE_NAME,
    CrossValidationRecord,
    open_trained_model,
    predict_out_of_sample,
)
from lymph_dicom.training.classification.options import ClassifierTrainingOptions
from lymph_dicom.training.classification.predictions import Predictions, build_outcomes, compare_predictions
from lymph_dicom.training.classification.splits import Split, split_case_folds

Report = dict[str, Any]


def train_classifier(
    analysis_name: str,
    manifest: Path,
    output_directory: Path,
    options: ClassifierTrainingOptions,
    progress: StageProgress,
) -> Report:
    """Report the cross-validated scores, and save a model that is then fitted to every case."""
    require_extra("train", "matplotlib")
    validate_training_directory(output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)  # fails before training if it is not writable
    with TemporaryDirectory() as temporary_directory:
        cohort, trainer, predictions, report = _cross_validate(
            analysis_name, manifest, options, progress, Path(temporary_directory)
        )
        (model_directory := Path(temporary_directory, "model")).mkdir()
        report |= trainer.save_model(model_directory)
        shutil.copytree(model_directory, output_directory, dirs_exist_ok=True)
    record = CrossValidationRecord.from_cohort(cohort, predictions)
    (output_directory / RECORD_FILE_NAME).write_text(record.model_dump_json(), "utf-8")
    scores = ValidationScores.model_validate(report)
    if reason := scores.check_performance():
        report["notes"].append(f"Every verdict will be indeterminate: {reason.text}. Add cases.")
    write_trained_model_card(output_directory, analysis_name, report["species"], trainer.settings, scores)
    report["model"] = str(output_directory)
    return _write_report(report, cohort, predictions[MAIN_VARIANT], output_directory)


def evaluate_classifier(
    analysis_name: str,
    manifest: Path,
    model_directory: Path | None,
    output_directory: Path | None,
    options: ClassifierTrainingOptions,
    progress: StageProgress,
) -> Report:
    """Score the model in `model_directory`; without one, cross-validate `options` and save no model."""
    if output_directory:
        require_extra("train", "matplotlib")
    if model_directory:
        model = TrainedModel(AnalysisConfig(analysis_name, model_directory), ModelSettings)
        cohort = read_cohort(manifest, classes=model.settings.classes)
        predictions, notes = predict_out_of_sample(model, cohort, progress)
        baseline, baseline_notes = _predict_baseline(options, cohort, progress)
        report = _build_report(analysis_name, cohort, predictions | baseline, notes + baseline_notes)
        report["model"] = str(model_directory)
    else:
        with TemporaryDirectory() as temporary_directory:
            cohort, _, predictions, report = _cross_validate(
                analysis_name, manifest, options, progress, Path(temporary_directory)
            )
    if output_directory:
        return _write_report(report, cohort, predictions[MAIN_VARIANT], output_directory)
    return report


def _cross_validate(
    analysis_name: str,
    manifest: Path,
    options: ClassifierTrainingOptions,
    progress: StageProgress,
    temporary_directory: Path,
) -> tuple[Cohort, Trainer, VariantPredictions, Report]:
    spec = get_analysis_spec(analysis_name)
    assert spec.trainer_path
    if spec.training_module:
        require_extra("train", spec.training_module)
    trainer_type: type[Trainer] = resolve_name(spec.trainer_path)
    cohort = read_cohort(manifest, trainer_type.extra_columns)
    cohort.validate_resolution(MAX_SEGMENTATION_MPP)
    folds = _split_cohort(cohort, options)
    species, notes = cohort.resolve_species(options.species), []
    if not species:
        species = normalize_species(options.default_species)
        notes.append(f"No species is specified, so the model is for the default species, {species}.")
    baseline, baseline_notes = _predict_baseline(options, cohort, progress)

    trainer = trainer_type(cohort, options, progress, temporary_directory)
    predictions: VariantPredictions = {}
    for train_rows, test_rows in folds:
        for variant, fold_predictions in trainer.run_fold(train_rows, test_rows).items():
            for row, prediction in zip(test_rows, fold_predictions, strict=True):
                predictions.setdefault(variant, [None] * len(cohort))[row] = prediction
    report = _build_report(
        analysis_name, cohort, predictions | baseline, notes + baseline_notes + trainer.notes
    )
    report |= {"folds": len(folds), "species": species, "mpp": trainer.settings.mpp}
    return cohort, trainer, predictions, report


def _split_cohort(cohort: Cohort, options: ClassifierTrainingOptions) -> list[Split]:
    folds = split_case_folds(cohort.labels, cohort.cases, options.fold_count, options.seed)
    if sum(len(test_rows) for _, test_rows in folds) < len(cohort):
        case_counts = [len(set(cohort.cases[cohort.labels == label])) for label in range(len(cohort.classes))]
        raise ManifestError(
            f"{cohort.manifest} has too few cases of '{cohort.classes[np.argmin(case_counts)]}' "
            f"({min(case_counts)}) for both training and testing. Add cases, or correct the label."
        )
    return folds


def _predict_baseline(
    options: ClassifierTrainingOptions, cohort: Cohort, progress: StageProgress
) -> tuple[VariantPredictions, list[str]]:
    """Return the predictions of `options.baseline_model`, if there is one, and notes on them."""
    if not options.baseline_model:
        return {}, []
    predictions, notes = predict_out_of_sample(open_trained_model(options.baseline_model), cohort, progress)
    return {str(options.baseline_model): predictions[MAIN_VARIANT]}, notes


def _build_report(
    analysis_name: str, cohort: Cohort, predictions: VariantPredictions, notes: list[str]
) -> Report:
    """The top-level metrics are by case if cases have one label and several images, else by image."""
    main = predictions[MAIN_VARIANT]
    metrics = {
        unit: outcomes.compute_metrics(cohort.classes)
        for unit, outcomes in build_outcomes(cohort, main).items()
    }
    main_unit = next(iter(metrics))
    scored_mask = np.array([prediction is not None for prediction in main])
    if unscored_count := int((~scored_mask).sum()):
        notes = [*notes, f"{unscored_count:,} of the {len(cohort):,} images got no class and are not scored."]
    return {
        "analysis": analysis_name,
        "unit": main_unit,
        **{key: metrics[main_unit][key] for key in ("auc", "auc_95_interval", "accuracy", "f1")},
        "classes": cohort.classes,
        "cases": len(set(cohort.cases[scored_mask])),
        "images": len(cohort),
        "unscored_images": unscored_count,
        **{f"by_{unit}": values for unit, values in metrics.items()},
        "comparisons": {
            variant: compare_predictions(cohort, main, other)
            for variant, other in predictions.items()
            if variant != MAIN_VARIANT
        },
        "notes": notes,
    }


def _write_report(report: Report, cohort: Cohort, predictions: Predictions, directory: Path) -> Report:
    from lymph_dicom.training.classification.plots import write_plots

    plot_paths = write_plots(build_outcomes(cohort, predictions), cohort.classes, directory)
    report = report | {"pictures": list(map(str, plot_paths))}
    (directory / "scores.json").write_text(json.dumps(report, indent=2, ensure_ascii=False) + "\n", "utf-8")
    return report
