"""Trains the patch classifier of round-cell, or the ensemble of mast-cell-grade."""

from pathlib import Path
from typing import Any

import numpy as np

from lymph_dicom.analyses.common.regions import Indices
from lymph_dicom.analyses.common.voting import PatchPredictions, Probabilities
from lymph_dicom.analyses.round_cell.analysis import PatchSettings
from lymph_dicom.analyses.round_cell.patch_extraction import find_dense_patches, read_normalized_patches
from lymph_dicom.errors import ManifestError
from lymph_dicom.slides.image_reader import read_image
from lymph_dicom.tissue.stain_normalization import DEFAULT_STAIN_VECTORS, estimate_stain_vectors
from lymph_dicom.training.classification.base import MAIN_VARIANT, StageProgress, VariantPredictions
from lymph_dicom.training.classification.dataset import Cohort
from lymph_dicom.training.classification.options import ClassifierTrainingOptions
from lymph_dicom.training.classification.patch_classifier import build_classifier_spec, create_patch_trainer
from lymph_dicom.training.classification.predictions import Prediction, Predictions
from lymph_dicom.training.classification.torch_utils import PatchDataset, Schedule, save_network

PAPER_MPP, PAPER_PATCH_PX = 0.233, 480


class RoundCellTrainer:
    extra_columns = ()
    paper_encoders: tuple[str, ...] = ("alexnet",)

    def __init__(
        self,
        cohort: Cohort,
        options: ClassifierTrainingOptions,
        progress: StageProgress,
        temporary_directory: Path,
    ) -> None:
        self.notes: list[str] = []
        patch_um = options.patch_um or PAPER_MPP * PAPER_PATCH_PX
        median_side_um = float(np.median([min(example.size_um) for example in cohort.examples]))
        if median_side_um < patch_um and not options.patch_um:
            self.notes.append(
                f"Patches are {median_side_um:.1f} µm, since the images are under {patch_um:.1f}."
            )
            patch_um = median_side_um
        reference = DEFAULT_STAIN_VECTORS
        if options.reference_image:
            reference = estimate_stain_vectors(read_image(options.reference_image))
        self.settings = PatchSettings(
            classes=cohort.classes,
            mpp=cohort.compute_common_mpp(PAPER_MPP),
            patch_um=patch_um,
            min_nuclear_cover=options.min_nuclear_cover,
            reference=reference,
            members=tuple(
                build_classifier_spec(f"member-{number}", encoder, len(cohort.classes), options)
                for number, encoder in enumerate(options.encoders or self.paper_encoders, start=1)
            ),
        )
        self._patches = _extract_patches(cohort, self.settings, temporary_directory / "patches", progress)
        schedule = Schedule(
            options.epoch_count or 30, options.batch_size or 32, options.learning_rate or 1e-3, options.seed
        )
        self._trainers = [
            create_patch_trainer(member, self._patches, schedule, options, progress)
            for member in self.settings.members
        ]
        self.notes += [note for trainer in self._trainers for note in trainer.notes]

    def run_fold(self, train_rows: Indices, test_rows: Indices) -> VariantPredictions:
        train, test = self._patches.find_patches(train_rows), self._patches.find_patches(test_rows)
        by_member = [trainer.predict(trainer.fit(train), test) for trainer in self._trainers]

        def predict_rows(member_probabilities: list[Probabilities]) -> Predictions:
            patches = PatchPredictions.from_ensemble(member_probabilities)
            return [Prediction.from_patches(patches[self._patches.rows[test] == row]) for row in test_rows]

        predictions = {MAIN_VARIANT: predict_rows(by_member)}
        if len(by_member) > 1:
            for member, probabilities in zip(self.settings.members, by_member, strict=True):
                predictions[f"{member.name} ({member.encoder})"] = predict_rows([probabilities])
        return predictions

    def save_model(self, directory: Path) -> dict[str, Any]:
        patch_count = len(self._patches.labels)
        for trainer in self._trainers:
            save_network(trainer.fit(np.arange(patch_count)), trainer.spec, directory)
        return {"patches": patch_count}


class MastCellTrainer(RoundCellTrainer):
    paper_encoders = ("alexnet", "inception_v3.tv_in1k", "resnet50.a1_in1k")


def _extract_patches(
    cohort: Cohort, settings: PatchSettings, path: Path, progress: StageProgress
) -> PatchDataset:
    """Write the patches to the file `path` and memory-map it, since they may not fit in memory."""
    rows = []
    with path.open("wb") as file:
        for row, example in enumerate(cohort.examples):
            with example.open_area() as (slide, area_um):
                for group in find_dense_patches(
                    slide, area_um, settings.patch_um, settings.min_nuclear_cover
                ):
                    patches = read_normalized_patches(
                        slide, group, settings.patch_um, settings.read_mpp, settings.reference
                    )
                    file.write(np.stack(patches).tobytes())
                    rows += [row] * len(patches)
            progress("Extracting patches", row + 1, len(cohort))
    if not rows:
        raise ManifestError(
            f"No image of {cohort.manifest} contains a patch of {settings.patch_um:.0f} µm with "
            f"{settings.min_nuclear_cover:.0%} nuclear cover. Check the mpp column, or reduce the patch size "
            "or the minimum cover.",
            parameter="least_cover",
        )
    pixels = np.memmap(path, np.uint8, "r", shape=(len(rows), *patches[0].shape))
    return PatchDataset(
        lambda index: np.array(pixels[index]),
        cohort.classes,
        cohort.labels[rows],
        np.array(rows),
        cohort.cases[rows],
    )
