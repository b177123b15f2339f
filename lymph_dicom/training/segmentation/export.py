"""Turns fitted weights into a model: quantizes them, sets the outline, scores it and writes its card."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lymph_dicom.errors import ModelError
from lymph_dicom.inference.architectures import load_module, save_weights
from lymph_dicom.inference.runtime import load_cpu_network
from lymph_dicom.segmentation.unet import MODEL_TYPE, NETWORK_NAME, Unet
from lymph_dicom.training.batch_augmentation import BatchAugmenter
from lymph_dicom.training.onnx_export import export_onnx, quantize_onnx
from lymph_dicom.training.segmentation.dataset import LabeledImage
from lymph_dicom.training.segmentation.metrics import average_scores, score_images
from lymph_dicom.training.segmentation.sampling import LabeledCropSampler
from lymph_dicom.training.trainer import finalize_model, get_training_device

MIN_F1 = 0.2
QUANTIZATION_BATCH_COUNT = 16
QUANTIZATION_CROP_PX = 128
TRIAL_LOGITS = (-1.0, 0.0, 1.0)


def export_segmenter(
    module: torch.nn.Module,
    sampler: LabeledCropSampler,
    validation_images: Sequence[LabeledImage],
    output_directory: Path,
    details: dict[str, Any],
) -> dict[str, Any]:
    """Write `module` to `output_directory`, and return its scores on `validation_images`."""
    weights_path, onnx_path = (
        output_directory / f"{NETWORK_NAME}.{suffix}" for suffix in ("safetensors", "onnx")
    )
    save_weights(module, weights_path)
    # From the saved half-precision weights, so that the CPU and CUDA start from the same numbers.
    export_onnx(
        load_module(details["network"], weights_path), onnx_path, QUANTIZATION_CROP_PX, dynamic_size=True
    )
    torch.manual_seed(0)
    crops = sampler.sample_batch(8 * QUANTIZATION_BATCH_COUNT, QUANTIZATION_CROP_PX).pixels
    crops = BatchAugmenter(get_training_device()).augment_pixels(crops)
    quantize_onnx(onnx_path, np.split(crops.byte().cpu().numpy(), QUANTIZATION_BATCH_COUNT))

    name = output_directory.resolve().name
    unet = Unet(name, "", details["mpp"], load_cpu_network(onnx_path), details["labelling"], outline_logit=0)
    unet = replace(unet, outline_logit=_find_unbiased_logit(unet, validation_images))
    scores = average_scores(score_images(validation_images, unet))
    if (f1 := scores["f1"] or 0) < MIN_F1:
        raise ModelError(
            f"F1 on the held-out cases is {f1:.2f}, below {MIN_F1}, so {output_directory} is not made a "
            "model. Check the outlines, and train for more steps in a new directory."
        )
    finalize_model(output_directory, MODEL_TYPE, details | {"outline_logit": unet.outline_logit}, scores)
    return scores


def _find_unbiased_logit(unet: Unet, images: Sequence[LabeledImage]) -> float:
    """Return the outline logit at which matched nuclei are as large as their labels.

    The bias is the median over the sources, so that one with an unusual outlining habit does not move it.
    """
    sources = [
        [image for image in images if image.source == name] for name in {image.source for image in images}
    ]
    median_biases = []
    for logit in TRIAL_LOGITS:
        scores = [
            average_scores(score_images(source, replace(unet, outline_logit=logit))) for source in sources
        ]
        biases = [bias for score in scores if (bias := score["matched_diameter_bias_percent"]) is not None]
        median_biases.append(np.median(biases or [0]))
    return round(float(np.interp(0, np.negative(median_biases), TRIAL_LOGITS)), 2)
