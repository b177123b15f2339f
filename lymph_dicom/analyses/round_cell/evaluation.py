"""Applies a saved model to a cohort. Unlike training, this needs no PyTorch."""

from lymph_dicom.analyses.round_cell.analysis import RoundCell
from lymph_dicom.training.classification.base import MAIN_VARIANT, StageProgress, VariantPredictions
from lymph_dicom.training.classification.dataset import Cohort
from lymph_dicom.training.classification.predictions import Prediction


def predict_cohort(analysis: RoundCell, cohort: Cohort, progress: StageProgress) -> VariantPredictions:
    predictions = []
    for example in cohort.examples:
        with example.open_area() as (slide, area_um):
            predictions.append(Prediction.from_patches(analysis.predict_patches(slide, area_um)[1]))
        progress("Classifying images", len(predictions), len(cohort))
    return {MAIN_VARIANT: predictions}
