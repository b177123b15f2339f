"""Applies a saved model to a manifest without scoring it on its own training data.

A model directory stores each training image's cross-validation prediction, which was made without that
image's case. It is used whenever a manifest lists the image again.
"""

from pathlib import Path
from pkgutil import resolve_name
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel

from lymph_dicom.analyses.base import AnalysisConfig
from lymph_dicom.analyses.common.trained_model import ModelSettings, TrainedModel
from lymph_dicom.analyses.registry import ANALYSES, load_analysis
from lymph_dicom.errors import ManifestError, ModelError
from lymph_dicom.inference.model_card import open_model
from lymph_dicom.training.classification.base import StageProgress, VariantPredictions
from lymph_dicom.training.classification.dataset import Cohort, normalize_label

RECORD_FILE_NAME = "held-out.json"


class CrossValidationRecord(BaseModel):
    """The content of held-out.json. Rows, images and cases are identified by digests."""

    format: Literal[1] = 1
    rows: list[str]
    images: list[str]
    cases: list[str]
    predictions: VariantPredictions  # each in the order of `rows`

    @classmethod
    def from_cohort(cls, cohort: Cohort, predictions: VariantPredictions) -> Self:
        return cls(
            rows=[example.row_digest for example in cohort.examples],
            images=sorted({example.image_digest for example in cohort.examples}),
            cases=sorted({example.case_digest for example in cohort.examples}),
            predictions=predictions,
        )


def open_trained_model(path: Path) -> TrainedModel[ModelSettings]:
    """Open a model of any trained analysis, with the settings that all of them share."""
    if (model_type := open_model(path).kind) not in ANALYSES:
        raise ModelError(f"{path} is a {model_type} model, which gives no class. Use an analysis's model.")
    return TrainedModel(AnalysisConfig(model_type, path), ModelSettings)


def predict_out_of_sample(
    model: TrainedModel[ModelSettings], cohort: Cohort, progress: StageProgress
) -> tuple[VariantPredictions, list[str]]:
    """Return held-out predictions for `cohort`, and notes on the rows that overlap the training data."""
    _validate_compatibility(model, cohort)
    record = CrossValidationRecord.model_validate_json(
        model.directory.get_file(RECORD_FILE_NAME).read_bytes()
    )
    indices_by_digest = {digest: index for index, digest in enumerate(record.rows)}
    record_indices = [indices_by_digest.get(example.row_digest) for example in cohort.examples]
    training_digests = {*record.images, *record.cases}
    new_rows = np.flatnonzero(
        [
            training_digests.isdisjoint([example.image_digest, example.case_digest])
            for example in cohort.examples
        ]
    )
    repeated_count = sum(index is not None for index in record_indices)
    if not repeated_count and not len(new_rows):
        raise ManifestError(
            f"Every case of {cohort.manifest} has the name of a training case of {model.path}. "
            "List other cases, under other names."
        )

    predictions = {
        variant: [None if index is None else recorded[index] for index in record_indices]
        for variant, recorded in record.predictions.items()
    }
    if len(new_rows):
        predict_cohort = resolve_name(str(ANALYSES[model.analysis_name].predictor_path))
        analysis = load_analysis(AnalysisConfig(model.analysis_name, model.path))
        new_predictions = predict_cohort(analysis, cohort.select_rows(new_rows), progress)
        predictions = {variant: predictions[variant] for variant in new_predictions}
        for variant, values in new_predictions.items():
            for row, prediction in zip(new_rows, values, strict=True):
                predictions[variant][row] = prediction
    notes = []
    if repeated_count:
        notes.append(
            f"{model.name} was trained on {repeated_count} of these images, so their predictions are those "
            "of its cross-validation."
        )
    if omitted_count := len(cohort) - repeated_count - len(new_rows):
        notes.append(
            f"{model.name} was trained on the cases of {omitted_count} other images, which are omitted."
        )
    return predictions, notes


def _validate_compatibility(model: TrainedModel[ModelSettings], cohort: Cohort) -> None:
    if list(map(normalize_label, model.settings.classes)) != list(map(normalize_label, cohort.classes)):
        raise ManifestError(
            f"The classes of {model.path} ({', '.join(model.settings.classes)}) differ from those of "
            f"{cohort.manifest}. Use a model that was trained on these labels."
        )
    if reason := model.check_species(cohort.resolve_species(None) or model.species):
        raise ManifestError(f"{model.path} does not apply to {cohort.manifest}: {reason.text}.")
    cohort.validate_resolution(model.settings.max_mpp)
