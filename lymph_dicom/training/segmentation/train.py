"""Trains a nucleus segmenter from a manifest, and writes its model directory."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lymph_dicom.inference.architectures import build_module, load_module
from lymph_dicom.inference.model_card import ModelDirectory, open_model, validate_training_directory
from lymph_dicom.segmentation.unet import MODEL_TYPE, NETWORK_NAME
from lymph_dicom.slides.image_reader import read_image
from lymph_dicom.training.manifest import split_by_case
from lymph_dicom.training.segmentation.dataset import COLUMNS, read_labeled_image
from lymph_dicom.training.segmentation.export import export_segmenter
from lymph_dicom.training.segmentation.fitting import Teacher, fit_weights
from lymph_dicom.training.segmentation.loss import PLANE_COUNT
from lymph_dicom.training.segmentation.options import SegmenterTrainingOptions
from lymph_dicom.training.segmentation.sampling import CropSampler, LabeledCropSampler
from lymph_dicom.training.trainer import get_training_device, hash_arrays
from lymph_dicom.utils.manifest import read_manifest

MODEL_MPP = 0.25
VALIDATION_FRACTION = 0.15


def train_segmenter(
    manifest: Path,
    output_directory: Path,
    options: SegmenterTrainingOptions,
    progress: Callable[[int, int], None],
) -> dict[str, Any]:
    """Write a model to `output_directory`, and return its scores on the held-out cases of `manifest`."""
    validate_training_directory(output_directory)
    training_images, validation_images = (
        [read_labeled_image(row) for row in rows]
        for rows in split_by_case(read_manifest(manifest, COLUMNS), VALIDATION_FRACTION, options.seed)
    )
    unlabeled_rows = read_manifest(options.unlabeled, ["image", "mpp"]) if options.unlabeled else []
    unlabeled_images = [(read_image(row.resolve_path("image")), row.mpp) for row in unlabeled_rows]
    initial_model = open_model(options.start_from, MODEL_TYPE) if options.start_from else None
    teacher_models = [open_model(path, MODEL_TYPE) for path in options.teachers]

    torch.manual_seed(options.seed)
    if initial_model:
        network, module = initial_model.details["network"], _load_model_module(initial_model)
    else:
        network = {"architecture": options.architecture, "encoder": options.encoder, "outputs": PLANE_COUNT}
        module = build_module(network, options.pretrained)
    training_config = {
        "pretrained": options.pretrained,
        "start_from": initial_model and initial_model.sha256,
        "teachers": [model.sha256 for model in teacher_models],
        "steps": options.steps,
        "batch_size": options.batch_size,
        "crop_px": options.crop_px,
        "learning_rate": options.learning_rate,
        "seed": options.seed,
        "data_sha256": hash_arrays(
            *((image.pixels, image.labels, image.mpp) for image in [*training_images, *validation_images]),
            *unlabeled_images,
        ),
    }
    details = {
        "network": network,
        "mpp": MODEL_MPP,
        "training": training_config,
        "labelling": options.labeling,
    }

    device = get_training_device()
    labeled = LabeledCropSampler(training_images, MODEL_MPP, device)
    unlabeled = (
        CropSampler(unlabeled_images, np.ones(len(unlabeled_images)), MODEL_MPP, device)
        if unlabeled_images
        else None
    )
    teachers = [
        Teacher(_load_model_module(model).to(device), model.details["outline_logit"])
        for model in teacher_models
    ]
    fit_weights(
        module,
        labeled,
        unlabeled,
        teachers,
        options,
        output_directory,
        details,
        lambda step, _: progress(step, options.steps),
    )
    return export_segmenter(module, labeled, validation_images, output_directory, details)


def _load_model_module(model: ModelDirectory) -> torch.nn.Module:
    return load_module(model.details["network"], model.get_file(f"{NETWORK_NAME}.safetensors"))
