"""The interface between cross-validation and the trainer of each analysis."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Protocol

from lymph_dicom.analyses.common.regions import Indices
from lymph_dicom.analyses.common.trained_model import ModelSettings
from lymph_dicom.training.classification.dataset import Cohort
from lymph_dicom.training.classification.options import ClassifierTrainingOptions
from lymph_dicom.training.classification.predictions import Predictions

MAIN_VARIANT = "model"  # the variant that gives the verdict; a key in held-out.json
StageProgress = Callable[[str, int, int], None]  # stage name, completed count, total count
VariantPredictions = dict[str, Predictions]  # MAIN_VARIANT, and any variants to compare with it


class Trainer(Protocol):
    """Reads the cohort's images once, and then fits any subset of its rows."""

    extra_columns: ClassVar[tuple[str, ...]]  # required in the manifest
    settings: ModelSettings
    notes: list[str]

    def __init__(
        self,
        cohort: Cohort,
        options: ClassifierTrainingOptions,
        progress: StageProgress,
        temporary_directory: Path,
    ) -> None: ...

    def run_fold(self, train_rows: Indices, test_rows: Indices) -> VariantPredictions:
        """Fit on `train_rows` and predict `test_rows`."""

    def save_model(self, directory: Path) -> dict[str, Any]:
        """Fit on all rows, write the model's files in `directory`, and return extra report entries."""
