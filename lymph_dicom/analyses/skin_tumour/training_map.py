"""Trains the Unet of the tissue map, oversampling the classes with the lowest IoU."""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from segmentation_models_pytorch.losses import DiceLoss

from lymph_dicom.analyses.common.regions import Indices
from lymph_dicom.analyses.skin_tumour.analysis import SkinSettings
from lymph_dicom.analyses.skin_tumour.training_annotations import (
    UNLABELED,
    Annotations,
    SlideCache,
    rasterize_annotations,
    sample_points,
)
from lymph_dicom.geometry.types import PixelBox, Rgb
from lymph_dicom.inference.architectures import build_module, normalize_pixels
from lymph_dicom.training.augmentation import augment_pixels
from lymph_dicom.training.classification.base import StageProgress
from lymph_dicom.training.classification.torch_utils import (
    ORIENTATION_COUNT,
    Schedule,
    apply_orientation,
    to_network,
)
from lymph_dicom.training.trainer import get_training_device

PATCHES_PER_SLIDE = 10  # in an epoch
SAMPLE_POINT_COUNT = 500  # per class and slide
MIN_SAMPLING_WEIGHT = 0.05  # a class with an IoU of 1 is still sampled


def compute_sampling_weights(ious: NDArray[np.floating]) -> NDArray[np.floating]:
    """Return each class's sampling probability from `ious`; NaN counts as 0."""
    weights = 1 - np.nan_to_num(ious) + MIN_SAMPLING_WEIGHT
    return weights / weights.sum()


class TissueMapTrainer:
    def __init__(
        self,
        settings: SkinSettings,
        slides: SlideCache,
        annotations: Sequence[Annotations],
        schedule: Schedule,
        pretrained: bool,
        progress: StageProgress,
    ) -> None:
        self._settings, self._slides, self._annotations = settings, slides, annotations
        self._schedule, self._seed, self._progress = schedule, schedule.seed, progress
        torch.manual_seed(schedule.seed)
        self._initial_module = build_module(settings.map.model_dump(), pretrained)
        rng = np.random.default_rng(schedule.seed)
        self._sample_points = [
            {
                settings.tissues.index(name): sample_points(area, SAMPLE_POINT_COUNT, rng)
                for name, area in areas.items()
            }
            for areas in annotations
        ]

    def fit(self, training: Indices, validation_rows: Indices) -> torch.nn.Module:
        """Fit a new Unet. The IoUs on `validation_rows` set each next epoch's sampling weights."""
        module, schedule, device = copy.deepcopy(self._initial_module), self._schedule, get_training_device()
        epoch_step_count = math.ceil(PATCHES_PER_SLIDE * len(training) / schedule.batch_size)
        weights = np.ones(len(self._settings.tissues))
        dice = DiceLoss("multiclass", ignore_index=UNLABELED)

        def compute_loss(_: int, rng: np.random.Generator) -> torch.Tensor:
            orientations = rng.integers(ORIENTATION_COUNT, size=schedule.batch_size).tolist()
            batch = [
                [
                    apply_orientation(image, orientation)
                    for image in self._sample_patch(rng.choice(training), weights, rng)
                ]
                for orientation in orientations
            ]
            pixels = torch.from_numpy(np.stack([augment_pixels(image, rng) for image, _ in batch])).to(device)
            labels = torch.from_numpy(np.stack([labels for _, labels in batch])).to(device).long()
            logits = module(normalize_pixels(pixels)).float().contiguous()
            cross_entropy = torch.nn.functional.cross_entropy(
                logits, labels, ignore_index=UNLABELED, reduction="sum"
            )
            return cross_entropy / (labels != UNLABELED).sum().clamp(min=1) + dice(logits, labels)

        def finish_step(completed_count: int, _: float) -> None:
            self._progress(
                "Training the tissue map", completed_count, schedule.epoch_count * epoch_step_count
            )
            if completed_count % epoch_step_count == 0:
                weights[:] = compute_sampling_weights(self.compute_ious(module, validation_rows))
                module.train()

        schedule.fit(module, epoch_step_count, compute_loss, finish_step)
        return module

    def compute_ious(self, module: torch.nn.Module, rows: Indices) -> NDArray[np.floating]:
        """Return each class's IoU on a fixed sample of patches from `rows`; NaN for absent classes."""
        class_count, network, rng = (
            len(self._settings.tissues),
            to_network(module),
            np.random.default_rng(self._seed),
        )
        confusion = np.zeros((class_count, class_count))
        for row in np.repeat(rows, PATCHES_PER_SLIDE).tolist():
            pixels, labels = self._sample_patch(row, np.ones(class_count), rng)
            labeled_mask, predicted = labels != UNLABELED, network(pixels[None])[0].argmax(axis=0)
            np.add.at(confusion, (labels[labeled_mask], predicted[labeled_mask]), 1)
        intersection, annotated = confusion.diagonal(), confusion.sum(axis=1)
        return intersection / np.where(
            annotated > 0, annotated + confusion.sum(axis=0) - intersection, np.nan
        )

    def _sample_patch(
        self, row: int, weights: NDArray[np.floating], rng: np.random.Generator
    ) -> tuple[Rgb, NDArray[np.uint8]]:
        settings, points_by_class = self._settings, self._sample_points[row]
        present, side_px = list(points_by_class), settings.map.input_px
        point_um = rng.choice(
            points_by_class[rng.choice(present, p=weights[present] / weights[present].sum())]
        )
        # A random offset keeps the network from learning that the class lies at the center.
        left, top = (point_um / settings.map_mpp - rng.uniform(0.1, 0.9, 2) * side_px).astype(int).tolist()
        box = PixelBox(left, top, side_px, side_px)
        with self._slides.open(row) as slide:
            pixels = slide.read_region(box, settings.map_mpp)
            labels = rasterize_annotations(self._annotations[row], settings.tissues, box, settings.map_mpp)
            y, x = (
                np.ogrid[box.top : box.bottom, box.left : box.right][axis] * settings.map_mpp
                for axis in (0, 1)
            )
            outside_scan = (x < 0) | (y < 0) | (x >= slide.size_um[0]) | (y >= slide.size_um[1])
            labels[outside_scan] = 0
        return pixels, labels
