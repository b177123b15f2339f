"""Applies the two networks to a cohort. Unlike training, this needs no PyTorch."""

from lymph_dicom.analyses.skin_tumour.analysis import SkinNetworks, SkinTumour, select_neoplastic
from lymph_dicom.training.classification.base import MAIN_VARIANT, StageProgress, VariantPredictions
from lymph_dicom.training.classification.dataset import Cohort
from lymph_dicom.training.classification.predictions import Prediction


def predict_cohort(analysis: SkinTumour, cohort: Cohort, progress: StageProgress) -> VariantPredictions:
    return predict_slides(analysis.networks, cohort, progress)


def predict_slides(networks: SkinNetworks, cohort: Cohort, progress: StageProgress) -> VariantPredictions:
    predictions = []
    for example in cohort.examples:
        with example.open_area(whole_slide=True) as (slide, area_um):
            _, patches = networks.predict_patches(slide, networks.map_tissue(slide, area_um))
        predictions.append(Prediction.from_patches(select_neoplastic(patches)))
        progress("Classifying slides", len(predictions), len(cohort))
    return {MAIN_VARIANT: predictions}
