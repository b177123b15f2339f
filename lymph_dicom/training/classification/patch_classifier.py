"""Fits a patch classifier from its initial weights for each fold.

Early stopping and hyperparameter search use only the fold's training cases.
"""

import copy
import math
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import timm
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, make_scorer
from sklearn.model_selection import GridSearchCV

from lymph_dicom.analyses.common.regions import Indices
from lymph_dicom.analyses.common.trained_model import NetworkSpec
from lymph_dicom.analyses.common.voting import Probabilities, classify_patches, resize_patches
from lymph_dicom.errors import ModelError
from lymph_dicom.inference.architectures import ALEXNET, build_module, normalize_pixels
from lymph_dicom.training.augmentation import augment_pixels
from lymph_dicom.training.classification.base import StageProgress
from lymph_dicom.training.classification.options import ClassifierTrainingOptions
from lymph_dicom.training.classification.splits import (
    compute_balanced_weights,
    split_case_folds,
    validate_class_coverage,
)
from lymph_dicom.training.classification.torch_utils import (
    ORIENTATION_COUNT,
    PatchDataset,
    Schedule,
    apply_orientation,
    to_network,
)
from lymph_dicom.training.trainer import get_training_device

RANDOM_ALEXNET_NOTE = (
    "AlexNet was trained from random weights, since the model hub has none for it. "
    "With few cases, give --alexnet-weights, or --encoder resnet18.a1_in1k --frozen."
)
MAX_EPOCHS_WITHOUT_IMPROVEMENT = 10  # of the validation loss, for early stopping
MAX_VALIDATION_PATCH_COUNT = 1024
INVERSE_PENALTIES = (1e-2, 1e-1, 1)  # the values of C that a linear probe searches


@dataclass(eq=False)
class PatchTrainer(ABC):
    spec: NetworkSpec
    _initial_module: torch.nn.Module
    _patches: PatchDataset
    _schedule: Schedule
    _progress: StageProgress
    notes: list[str]

    def fit(self, indices: Indices) -> torch.nn.Module:
        """Return a new module that is fitted to the patches at `indices`."""
        validate_class_coverage(self._patches.labels[indices], self._patches.classes, "patch")
        module = copy.deepcopy(self._initial_module)
        self._update_weights(module, indices)
        return module.cpu().eval()

    @abstractmethod
    def _update_weights(self, module: torch.nn.Module, indices: Indices) -> None: ...

    @abstractmethod
    def predict(self, module: torch.nn.Module, indices: Indices) -> Probabilities: ...


class LinearProbeTrainer(PatchTrainer):
    """Fits the last layer by logistic regression. The features use no labels, so folds share them."""

    @cached_property
    def _features(self) -> NDArray[np.floating]:
        encoder = copy.deepcopy(self._initial_module)
        encoder.head = torch.nn.Identity()
        network, patch_count, features = to_network(encoder), len(self._patches.labels), []
        for batch in self._patches.iter_batches(np.arange(patch_count), self.spec.input_px):
            features += list(network(resize_patches(batch, self.spec.input_px)))
            self._progress(f"Encoding with {self.spec.encoder}", len(features), patch_count)
        return np.array(features)

    def _update_weights(self, module: torch.nn.Module, indices: Indices) -> None:
        features, labels = self._features[indices], self._patches.labels[indices]
        mean, std = features.mean(axis=0), features.std(axis=0) + 1e-3
        z_scores = (features - mean) / std
        regression = LogisticRegression(C=INVERSE_PENALTIES[0], class_weight="balanced", max_iter=1000)
        if folds := split_case_folds(labels, self._patches.cases[indices], 3, self._schedule.seed):
            scorer = make_scorer(
                log_loss, greater_is_better=False, response_method="predict_proba", labels=np.unique(labels)
            )
            search = GridSearchCV(regression, {"C": INVERSE_PENALTIES}, scoring=scorer, cv=folds, refit=False)
            regression.set_params(**search.fit(z_scores, labels).best_params_)
        weights = regression.fit(z_scores, labels).coef_ / std
        biases = regression.intercept_ - weights @ mean
        if len(weights) == 1:  # a binary regression has one row: the second class against the first
            weights, biases = np.vstack([0 * weights, weights]), np.append(0, biases)
        module.head.load_state_dict({"weight": torch.from_numpy(weights), "bias": torch.from_numpy(biases)})

    def predict(self, module: torch.nn.Module, indices: Indices) -> Probabilities:
        with torch.no_grad():
            return module.head(torch.from_numpy(self._features[indices])).softmax(dim=1).numpy()


class _EarlyStop(Exception):
    """Ends the training loop."""


class FineTuningTrainer(PatchTrainer):
    """Trains every layer, and keeps the epoch with the lowest loss on a fifth of the cases."""

    def _update_weights(self, module: torch.nn.Module, indices: Indices) -> None:
        patches, schedule = self._patches, self._schedule
        training, validation = self._split_validation(indices)
        epoch_size = len(set(patches.rows[training])) * (schedule.patches_per_row or 0) or len(training)
        epoch_step_count = math.ceil(epoch_size / schedule.batch_size)
        sampling_weights, device = compute_balanced_weights(patches.labels[training]), get_training_device()
        losses: list[float] = []
        best_weights = {}

        def compute_loss(_: int, rng: np.random.Generator) -> torch.Tensor:
            batch_indices = rng.choice(training, schedule.batch_size, p=sampling_weights)
            batch = [
                augment_pixels(
                    apply_orientation(patches.read_patch(index), int(rng.integers(ORIENTATION_COUNT))), rng
                )
                for index in batch_indices
            ]
            pixels = torch.from_numpy(resize_patches(batch, self.spec.input_px)).to(device)
            labels = torch.from_numpy(patches.labels[batch_indices]).to(device)
            return torch.nn.functional.cross_entropy(module(normalize_pixels(pixels)), labels)

        def finish_step(completed_count: int, _: float) -> None:
            self._progress(
                f"Training {self.spec.encoder}", completed_count, schedule.epoch_count * epoch_step_count
            )
            if completed_count % epoch_step_count or not len(validation):
                return
            labels = patches.labels[validation]
            likelihoods = self.predict(module, validation)[np.arange(len(validation)), labels]
            losses.append(-float(compute_balanced_weights(labels) @ np.log(likelihoods + 1e-3)))
            if losses[-1] == min(losses):
                best_weights.update(copy.deepcopy(module.state_dict()))
            elif len(losses) - np.argmin(losses) > MAX_EPOCHS_WITHOUT_IMPROVEMENT:
                raise _EarlyStop
            module.train()

        with suppress(_EarlyStop):
            schedule.fit(module, epoch_step_count, compute_loss, finish_step)
        if best_weights:
            module.load_state_dict(best_weights)

    def _split_validation(self, indices: Indices) -> tuple[Indices, Indices]:
        """Return training and validation patches; the latter is empty if a class has no case to spare."""
        labels, seed = self._patches.labels[indices], self._schedule.seed
        for training, validation in split_case_folds(labels, self._patches.cases[indices], 5, seed):
            if set(labels[validation]) == set(labels):
                shuffled = np.random.default_rng(seed).permutation(indices[validation])
                return indices[training], shuffled[:MAX_VALIDATION_PATCH_COUNT]
        return indices, indices[:0]

    def predict(self, module: torch.nn.Module, indices: Indices) -> Probabilities:
        network, input_px = to_network(module), self.spec.input_px
        batches = [
            classify_patches(network, batch, input_px)
            for batch in self._patches.iter_batches(indices, input_px)
        ]
        return np.concatenate([np.empty((0, self.spec.outputs)), *batches])


def build_classifier_spec(
    name: str, encoder: str, class_count: int, options: ClassifierTrainingOptions, input_px: int | None = None
) -> NetworkSpec:
    """Only a pretrained encoder is frozen. `input_px` defaults to the encoder's pretraining size."""
    frozen = options.frozen and options.pretrained and encoder != ALEXNET
    pretraining = timm.is_model(encoder) and timm.get_pretrained_cfg(encoder.partition(".")[0])
    input_px = options.input_px or input_px or (pretraining.input_size[-1] if pretraining else 224)
    architecture = "probe" if frozen else "classifier"
    return NetworkSpec(
        name=name, architecture=architecture, encoder=encoder, outputs=class_count, input_px=input_px
    )


def create_patch_trainer(
    spec: NetworkSpec,
    patches: PatchDataset,
    schedule: Schedule,
    options: ClassifierTrainingOptions,
    progress: StageProgress,
) -> PatchTrainer:
    torch.manual_seed(schedule.seed)
    module, notes = build_module(spec.model_dump(), options.pretrained), []
    if spec.encoder == ALEXNET and options.alexnet_weights:
        _load_alexnet_weights(module.body, options.alexnet_weights)
    elif spec.encoder == ALEXNET:
        # The papers' learning rate is for pretrained networks.
        schedule = replace(schedule, learning_rate=options.learning_rate or schedule.learning_rate / 10)
        notes = [RANDOM_ALEXNET_NOTE]
    trainer_type = LinearProbeTrainer if spec.architecture == "probe" else FineTuningTrainer
    return trainer_type(spec, module, patches, schedule, progress, notes)


def _load_alexnet_weights(alexnet: torch.nn.Module, path: Path) -> None:
    """Load all layers from `path` except the last, whose outputs are ImageNet's classes."""
    try:
        alexnet.load_state_dict(load_file(path) | alexnet.classifier[-1].state_dict(prefix="classifier.6."))
    except (SafetensorError, RuntimeError) as error:
        raise ModelError(
            f"{path} is not a safetensors file with the state dict of torchvision's AlexNet.",
            parameter="alexnet_weights",
        ) from error
