"""Trains and evaluates the block classifier. Each image gives one block, cut from its center."""

from pathlib import Path
from typing import Any

import numpy as np

from lymph_dicom.analyses.common.patches import read_square
from lymph_dicom.analyses.common.regions import Indices
from lymph_dicom.analyses.follicular_grade.analysis import BLOCK_UM, BlockSettings, FollicularGrade
from lymph_dicom.analyses.follicular_grade.classifier import (
    EXAMPLES_FILE_NAME,
    Histograms,
    NeighborClassifier,
    compute_histograms,
)
from lymph_dicom.analyses.follicular_grade.grading import is_centroblast
from lymph_dicom.errors import ManifestError
from lymph_dicom.training.classification.base import MAIN_VARIANT, StageProgress, VariantPredictions
from lymph_dicom.training.classification.dataset import (
    Cohort,
    normalize_label,
    open_row_slide,
    translate_row_errors,
)
from lymph_dicom.training.classification.options import ClassifierTrainingOptions
from lymph_dicom.training.classification.predictions import Prediction

PAPER_MPP = 0.23
QUERY_BATCH_SIZE = 1000  # bounds the size of the distance matrix


class FollicularTrainer:
    extra_columns = ()

    def __init__(
        self, cohort: Cohort, options: ClassifierTrainingOptions, progress: StageProgress, _: Path
    ) -> None:
        self.settings = BlockSettings(
            classes=cohort.classes,
            mpp=cohort.compute_common_mpp(PAPER_MPP),
            counted_class=_resolve_counted_class(cohort, options.counted_class),
            neighbor_count=options.neighbor_count,
            max_block_count=options.max_block_count,
        )
        self.notes = [f"Blocks of the class '{self.settings.counted_class}' are counted in each field."]
        self._cohort = cohort
        self._histograms = _read_histograms(cohort, self.settings, progress)

    def run_fold(self, train_rows: Indices, test_rows: Indices) -> VariantPredictions:
        neighbor_count = self.settings.neighbor_count
        if len(train_rows) < 2 * neighbor_count:
            raise ManifestError(
                f"One fold of {self._cohort.manifest} has {len(train_rows)} training blocks, too few for "
                f"{neighbor_count} neighbors. Add blocks, or use fewer neighbors.",
                parameter="neighbours",
            )
        classifier = NeighborClassifier(self._histograms[train_rows], self._cohort.labels[train_rows])
        return _predict_blocks(classifier, self._histograms[test_rows], neighbor_count)

    def save_model(self, directory: Path) -> dict[str, Any]:
        NeighborClassifier(self._histograms, self._cohort.labels).write_file(directory / EXAMPLES_FILE_NAME)
        return {}


def predict_cohort(analysis: FollicularGrade, cohort: Cohort, progress: StageProgress) -> VariantPredictions:
    assert analysis.risk_analysis
    settings, classifier = analysis.risk_analysis.settings, analysis.risk_analysis.classifier
    return _predict_blocks(classifier, _read_histograms(cohort, settings, progress), settings.neighbor_count)


def _predict_blocks(
    classifier: NeighborClassifier, histograms: Histograms, neighbor_count: int
) -> VariantPredictions:
    batches = np.array_split(histograms, len(histograms) // QUERY_BATCH_SIZE + 1)
    probabilities = np.concatenate(
        [classifier.predict_probabilities(batch, neighbor_count) for batch in batches]
    )
    return {MAIN_VARIANT: [Prediction.from_scores(scores) for scores in probabilities]}


def _read_histograms(cohort: Cohort, settings: BlockSettings, progress: StageProgress) -> Histograms:
    histograms = []
    for example in cohort.examples:
        if min(example.size_um) < BLOCK_UM - example.mpp:
            raise example.row.build_error(
                f"the image is smaller than a block of {BLOCK_UM:.1f} µm. Use a larger crop."
            )
        with translate_row_errors(example.row), open_row_slide(example.row) as slide:
            pixels = read_square(slide, np.array(slide.size_um) / 2, BLOCK_UM, settings.mpp)
        histograms.append(compute_histograms(pixels, settings.block_px))
        progress("Reading blocks", len(histograms), len(cohort))
    return np.concatenate(histograms)


def _resolve_counted_class(cohort: Cohort, requested: str | None) -> str:
    """Return the `requested` class; by default the centroblast class, or else the rarest class."""
    if not requested:
        return next(
            filter(is_centroblast, cohort.classes), cohort.classes[np.bincount(cohort.labels).argmin()]
        )
    for name in cohort.classes:
        if normalize_label(name) == normalize_label(requested):
            return name
    raise ManifestError(
        f"{cohort.manifest} has no label '{requested}'. Count one of {', '.join(cohort.classes)}.",
        parameter="counted",
    )
