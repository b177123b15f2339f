"""Fits a nucleus network's weights, to labels or to teacher networks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from numpy.random import Generator

from lymph_dicom.inference.architectures import normalize_pixels
from lymph_dicom.segmentation.postprocessing import FOREGROUND, OFFSET_X, OFFSET_Y
from lymph_dicom.training.batch_augmentation import BatchAugmenter
from lymph_dicom.training.segmentation.loss import (
    compute_distillation_loss,
    compute_supervised_loss,
    resize_maps,
)
from lymph_dicom.training.segmentation.options import SegmenterTrainingOptions
from lymph_dicom.training.segmentation.sampling import CropSampler, LabeledCropSampler
from lymph_dicom.training.trainer import StepCallback, fit_module, get_training_device

FROZEN_STATISTICS_FRACTION = 0.15  # of the last steps, which use batch normalization as inference does
MIN_STATISTICS_BATCH_SIZE = 32  # smaller batches would spoil a trained model's batch statistics
STAIN_TRANSFER_PROBABILITY = 0.3


@dataclass(frozen=True)
class Teacher:
    module: torch.nn.Module
    outline_logit: float

    @torch.no_grad()
    def predict_maps(self, pixels: torch.Tensor, size: torch.Size) -> torch.Tensor:
        """Return the mean maps of `pixels` and of their half turn, with the outline at a logit of 0."""
        maps, turned_maps = resize_maps(
            self.module(normalize_pixels(torch.cat([pixels, pixels.flip(1, 2)]))), size
        ).chunk(2)
        turned_maps[:, OFFSET_X : OFFSET_Y + 1] *= -1
        maps = (maps + turned_maps.flip(2, 3)) / 2
        maps[:, FOREGROUND] -= self.outline_logit
        return maps


def fit_weights(
    module: torch.nn.Module,
    labeled: LabeledCropSampler,
    unlabeled: CropSampler | None,
    teachers: Sequence[Teacher],
    options: SegmenterTrainingOptions,
    output_directory: Path,
    training_config: Mapping[str, Any],
    report_step: StepCallback,
) -> None:
    """Train `module` in place.

    Some `labeled` crops take the stain of `unlabeled` ones. With `teachers`, half of each batch is
    `unlabeled`. Teachers see a crop unchanged and `module` sees it augmented, so it learns outlines that
    stain, gamma and compression do not move.
    """
    device = get_training_device()
    augmenter = BatchAugmenter(device)
    # Each source has its own outlining habit. A learned offset for each keeps them from blurring the outline.
    biases = torch.nn.Embedding.from_pretrained(torch.zeros(labeled.source_count, 1), freeze=False)
    keeps_statistics = options.start_from is not None and options.batch_size < MIN_STATISTICS_BATCH_SIZE

    def compute_step_loss(step: int, _: Generator) -> torch.Tensor:
        module.train(not keeps_statistics and step < (1 - FROZEN_STATISTICS_FRACTION) * options.steps)
        with torch.autocast(device.type, enabled=False):
            count = max(1, options.batch_size // (2 if teachers and unlabeled else 1))
            batch = labeled.sample_batch(count, options.crop_px)
            pixels = inputs = batch.pixels
            if unlabeled:
                references = unlabeled.sample_pixels(count, options.crop_px)
                inputs = augmenter.transfer_stains(pixels, references, STAIN_TRANSFER_PROBABILITY)
                if teachers:
                    pixels, inputs = torch.cat([pixels, references]), torch.cat([inputs, references])
            inputs = normalize_pixels(augmenter.augment_pixels(inputs))
        maps = module(inputs)
        if teachers:
            teacher_maps = [teacher.predict_maps(pixels, maps.shape[2:]) for teacher in teachers]
            return compute_distillation_loss(maps, torch.stack(teacher_maps).mean(0))
        return compute_supervised_loss(maps, batch, biases.weight[:, 0] - biases.weight.mean())

    fit_module(
        torch.nn.ModuleDict({"network": module, "outline_biases": biases}),
        compute_step_loss,
        step_count=options.steps,
        learning_rate=options.learning_rate,
        seed=options.seed,
        output_directory=output_directory,
        training_config=training_config,
        report_step=report_step,
    )
