"""Losses of a nucleus network's four planes, against labels or against teacher networks."""

import torch
from torch.nn import functional

from lymph_dicom.segmentation.postprocessing import FOREGROUND, OFFSET_UNIT_PX, OFFSET_X, OFFSET_Y
from lymph_dicom.training.segmentation.sampling import LabeledBatch

OFFSETS = slice(OFFSET_X, OFFSET_Y + 1)
DEPTH = OFFSET_Y + 1  # unused in labeling; learning it teaches the network where neighbors touch
PLANE_COUNT = DEPTH + 1
# A student averages over what it cannot see in a changed crop, which flattens its logits unless the
# teachers' are sharpened.
TEACHER_SHARPENING = 1.3


def resize_maps(maps: torch.Tensor, size: torch.Size) -> torch.Tensor:
    """Return `maps` in float32 at `size`: some networks answer at half resolution."""
    return functional.interpolate(maps.float().contiguous(), size, mode="bilinear")


def compute_supervised_loss(
    maps: torch.Tensor, batch: LabeledBatch, outline_biases: torch.Tensor
) -> torch.Tensor:
    """Compare `maps` with the labels. `outline_biases` holds each source's offset of the foreground logit."""
    maps = resize_maps(maps, batch.foreground.shape[1:])
    logits = maps[:, FOREGROUND] + outline_biases[batch.source_indices, None, None]
    probabilities, foreground = logits.sigmoid() * batch.valid, batch.foreground * batch.valid
    dice = (2 * (probabilities * foreground).sum() + 1) / (probabilities.sum() + foreground.sum() + 1)
    errors_px = _measure_distances(maps[:, OFFSETS] * OFFSET_UNIT_PX, batch.offsets_px)
    error_in_radii = (errors_px * batch.offset_weights).sum() / (batch.offset_weights.count_nonzero() + 1)
    return (
        functional.binary_cross_entropy_with_logits(logits, foreground, batch.valid)
        + (1 - dice)
        + functional.binary_cross_entropy_with_logits(maps[:, DEPTH], batch.depth, batch.valid)
        + 2 * error_in_radii
    )


def compute_distillation_loss(maps: torch.Tensor, teacher_maps: torch.Tensor) -> torch.Tensor:
    """Compare `maps` with `teacher_maps` of the same size."""
    maps = maps.float()
    expected = (TEACHER_SHARPENING * teacher_maps[:, FOREGROUND]).sigmoid()
    weights = (teacher_maps[:, FOREGROUND] + 1.5).sigmoid()  # labeling follows offsets just outside too
    errors_px = _measure_distances(
        maps[:, OFFSETS] * OFFSET_UNIT_PX, teacher_maps[:, OFFSETS] * OFFSET_UNIT_PX
    )
    return 3 * functional.binary_cross_entropy_with_logits(maps[:, FOREGROUND], expected) + 0.25 * (
        errors_px * weights
    ).sum() / (weights.sum() + 1)


def _measure_distances(actual_px: torch.Tensor, expected_px: torch.Tensor) -> torch.Tensor:
    return ((actual_px - expected_px).square().sum(1) + 0.25).sqrt()
