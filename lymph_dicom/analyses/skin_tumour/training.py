"""Trains the tissue map and the patch classifier from slides and their annotation files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lymph_dicom.analyses.common.patches import compute_overlap_um2, read_square
from lymph_dicom.analyses.common.regions import Indices
from lymph_dicom.analyses.common.trained_model import NetworkSpec
from lymph_dicom.analyses.skin_tumour.analysis import NON_NEOPLASTIC, SkinNetworks, SkinSettings
from lymph_dicom.analyses.skin_tumour.evaluation import predict_slides
from lymph_dicom.analyses.skin_tumour.tissue_map import BACKGROUND, TUMOUR
from lymph_dicom.analyses.skin_tumour.training_annotations import (
    Annotations,
    SlideCache,
    read_annotations,
    sample_points,
)
from lymph_dicom.analyses.skin_tumour.training_map import PATCHES_PER_SLIDE, TissueMapTrainer
from lymph_dicom.errors import ManifestError
from lymph_dicom.geometry.types import Points, Rgb
from lymph_dicom.roi.polygons import Area, merge_polygons
from lymph_dicom.training.classification.base import StageProgress, VariantPredictions
from lymph_dicom.training.classification.dataset import MAX_CLASS_COUNT, Cohort, normalize_label
from lymph_dicom.training.classification.options import ClassifierTrainingOptions
from lymph_dicom.training.classification.patch_classifier import build_classifier_spec, create_patch_trainer
from lymph_dicom.training.classification.splits import split_case_folds
from lymph_dicom.training.classification.torch_utils import PatchDataset, Schedule, save_network, to_network

PAPER_MPP, PAPER_PATCH_PX, PAPER_ENCODER = 0.25, 1024, "tf_efficientnet_b5.ra_in1k"
MIN_PURITY = 0.9  # the fraction of a training patch that is annotated as its class
FROZEN_PATCH_COUNT = 40  # per class and slide; a frozen encoder processes each patch only once


class SkinTumourTrainer:
    extra_columns = ("annotations",)

    def __init__(
        self, cohort: Cohort, options: ClassifierTrainingOptions, progress: StageProgress, _: Path
    ) -> None:
        for name in cohort.classes:
            if normalize_label(name) in (TUMOUR, normalize_label(NON_NEOPLASTIC)):
                raise ManifestError(
                    f"The label '{name}' in {cohort.manifest} is reserved. Name each tumour's type."
                )
        annotations = []
        for example in cohort.examples:
            annotations.append(read_annotations(example, cohort.classes, 2 * options.map_mpp))
            progress("Reading annotations", len(annotations), len(cohort))
        mpp, patch_um = cohort.compute_common_mpp(PAPER_MPP), options.patch_um or PAPER_MPP * PAPER_PATCH_PX
        (encoder,) = options.encoders or [PAPER_ENCODER]
        tissues = _collect_tissue_classes(annotations, cohort.manifest)
        self.settings = SkinSettings(
            classes=cohort.classes,
            mpp=mpp,
            tissues=tissues,
            map_mpp=options.map_mpp,
            map=NetworkSpec(
                name="map",
                architecture="tissue unet",
                encoder=options.map_encoder,
                outputs=len(tissues),
                input_px=options.map_tile_px,
            ),
            patch_um=patch_um,
            classifier=build_classifier_spec(
                "classifier", encoder, len(cohort.classes) + 1, options, round(patch_um / mpp)
            ),
        )
        self._cohort, self._seed, self._progress = cohort, options.seed, progress
        self._slides = SlideCache(cohort)
        schedule = Schedule(
            options.epoch_count or 100,
            options.batch_size or 4,
            options.learning_rate or 1e-3,
            options.seed,
            PATCHES_PER_SLIDE,
        )
        patch_count = FROZEN_PATCH_COUNT if options.frozen else PATCHES_PER_SLIDE * schedule.epoch_count
        self._patches = self._sample_patches(annotations, patch_count)
        self._patch_trainer = create_patch_trainer(
            self.settings.classifier, self._patches, schedule, options, progress
        )
        map_schedule = replace(schedule, learning_rate=options.map_learning_rate)
        self._map_trainer = TissueMapTrainer(
            self.settings, self._slides, annotations, map_schedule, options.pretrained, progress
        )
        self.notes = [f"The tissue classes are {', '.join(tissues)}.", *self._patch_trainer.notes]
        self._fold_ious: list[np.ndarray] = []

    def run_fold(self, train_rows: Indices, test_rows: Indices) -> VariantPredictions:
        unet, classifier = self._fit_networks(train_rows)
        self._fold_ious.append(self._map_trainer.compute_ious(unet, test_rows))
        networks = SkinNetworks(self.settings, to_network(unet), to_network(classifier))
        return predict_slides(networks, self._cohort.select_rows(test_rows), self._progress)

    def save_model(self, directory: Path) -> dict[str, Any]:
        unet, classifier = self._fit_networks(np.arange(len(self._cohort)))
        save_network(unet, self.settings.map, directory)
        save_network(classifier, self.settings.classifier, directory)
        ious = np.ma.masked_invalid(self._fold_ious).mean(axis=0).tolist()
        return {"tissue_iou": dict(zip(self.settings.tissues, ious, strict=True))}

    def _fit_networks(self, rows: Indices) -> tuple[torch.nn.Module, torch.nn.Module]:
        classifier = self._patch_trainer.fit(self._patches.find_patches(rows))
        folds = split_case_folds(self._cohort.labels[rows], self._cohort.cases[rows], 8, self._seed)
        train_rows, validation_rows = (rows[indices] for indices in folds[0]) if folds else (rows, rows)
        return self._map_trainer.fit(train_rows, validation_rows), classifier

    def _sample_patches(self, annotations: Sequence[Annotations], patch_count: int) -> PatchDataset:
        """Sample up to `patch_count` patches of tumour per slide, and as many of its other tissue."""
        settings, rng = self.settings, np.random.default_rng(self._seed)
        samples = []
        for row, areas in enumerate(annotations):
            other = merge_polygons([area for name, area in areas.items() if name not in (TUMOUR, BACKGROUND)])
            for label, area in ((self._cohort.labels[row], areas[TUMOUR]), (len(settings.classes), other)):
                centers_um = _sample_pure_centers(area, settings.patch_um, patch_count, rng)
                samples += [(row, label, center_um) for center_um in centers_um]

        def read_patch(index: int) -> Rgb:
            row, _, center_um = samples[index]
            with self._slides.open(row) as slide:
                return read_square(slide, center_um, settings.patch_um, settings.mpp)

        rows, labels = (np.array([sample[column] for sample in samples], int) for column in (0, 1))
        return PatchDataset(
            read_patch, (*settings.classes, NON_NEOPLASTIC), labels, rows, self._cohort.cases[rows]
        )


def _collect_tissue_classes(annotations: Sequence[Annotations], manifest: Path) -> tuple[str, ...]:
    others = sorted({name for areas in annotations for name in areas} - {BACKGROUND, TUMOUR})
    if not 1 <= len(others) <= MAX_CLASS_COUNT:
        raise ManifestError(
            f"The annotations of {manifest} have {len(others)} classes besides tumour; 1 to "
            f"{MAX_CLASS_COUNT} are required. Label them by tissue, such as epidermis, dermis or subcutis."
        )
    return BACKGROUND, *others, TUMOUR


def _sample_pure_centers(area: Area, patch_um: float, max_count: int, rng: np.random.Generator) -> Points:
    if not area:
        return np.empty((0, 2))
    centers_um = sample_points(area, 4 * max_count, rng)
    return centers_um[compute_overlap_um2(area, centers_um, patch_um, patch_um) >= MIN_PURITY * patch_um**2][
        :max_count
    ]
