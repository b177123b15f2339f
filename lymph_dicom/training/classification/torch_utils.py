"""Patch datasets, training schedules and network export, shared by the PyTorch trainers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file

from lymph_dicom.analyses.common.regions import Indices
from lymph_dicom.analyses.common.trained_model import NetworkSpec
from lymph_dicom.geometry.types import Rgb
from lymph_dicom.inference.architectures import normalize_pixels
from lymph_dicom.inference.runtime import Network
from lymph_dicom.training.onnx_export import export_onnx
from lymph_dicom.training.trainer import StepCallback, StepLoss, fit_module, get_training_device

INFERENCE_BATCH_PIXEL_COUNT = 2**20
ORIENTATION_COUNT = 8  # four rotations, each also mirrored


@dataclass(frozen=True, eq=False)
class PatchDataset:
    read_patch: Callable[[int], Rgb]
    classes: tuple[str, ...]
    labels: NDArray[np.integer]
    rows: NDArray[np.integer]  # each patch's manifest row
    cases: NDArray[np.integer]

    def find_patches(self, rows: Indices) -> Indices:
        return np.flatnonzero(np.isin(self.rows, rows))

    def iter_batches(self, indices: Indices, input_px: int) -> Iterator[list[Rgb]]:
        batch_size = max(1, INFERENCE_BATCH_PIXEL_COUNT // input_px**2)
        for start in range(0, len(indices), batch_size):
            yield [self.read_patch(index) for index in indices[start : start + batch_size]]


@dataclass(frozen=True)
class Schedule:
    epoch_count: int
    batch_size: int
    learning_rate: float
    seed: int
    patches_per_row: int | None = None  # in one epoch; None for all patches

    def fit(
        self, module: torch.nn.Module, epoch_step_count: int, step_loss: StepLoss, on_step: StepCallback
    ) -> None:
        with TemporaryDirectory() as checkpoint_directory:
            fit_module(
                module,
                step_loss,
                step_count=self.epoch_count * epoch_step_count,
                learning_rate=self.learning_rate,
                seed=self.seed,
                output_directory=Path(checkpoint_directory),
                training_config={},
                report_step=on_step,
            )


def to_network(module: torch.nn.Module) -> Network:
    """Put `module` in evaluation mode, and wrap it as a Network."""
    device = get_training_device()
    module.to(device).eval()

    def compute_logits(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        with torch.no_grad():
            return module(normalize_pixels(torch.tensor(pixels, device=device))).cpu().numpy()

    return compute_logits


def save_network(module: torch.nn.Module, spec: NetworkSpec, directory: Path) -> None:
    """Write ONNX for CPUs and safetensors for GPUs, in float32: float16 degrades a regression's layer."""
    export_onnx(module.cpu(), directory / f"{spec.name}.onnx", spec.input_px)
    tensors = {name: tensor.contiguous() for name, tensor in module.state_dict().items()}
    save_file(tensors, directory / f"{spec.name}.safetensors")


def apply_orientation(image: NDArray[np.uint8], orientation: int) -> NDArray[np.uint8]:
    """Rotate and mirror `image` into one of the ORIENTATION_COUNT orientations."""
    return np.ascontiguousarray(np.rot90(image[::-1] if orientation >= 4 else image, orientation))
