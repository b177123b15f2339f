"""What the window classifiers share in training: cutting windows, and writing the int8 network."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from lymph_dicom.inference.runtime import Network, load_cpu_network
from lymph_dicom.training.image_stack import ImageStack, build_grid, draw_linear_maps, reflect_points
from lymph_dicom.training.onnx_export import export_onnx, quantize_onnx

VALIDATION_FRACTION = 0.2
LEARNING_RATE = 3e-3
QUANTIZATION_BATCH_COUNT = 8


def extract_windows(
    stack: ImageStack,
    indices: torch.Tensor,
    centers_px: torch.Tensor,
    scales: torch.Tensor,
    bounds_px: tuple[torch.Tensor, torch.Tensor],
    size_px: int,
) -> torch.Tensor:
    """Cut randomly rotated windows around `centers_px`, mirrored at the corners `bounds_px` of a box.

    Training images are often tiny crops. Mirroring every window at a box that is independent of its
    class keeps the network from learning where in its image, or from how large an image, it came.
    """
    points = centers_px[:, None, None] + build_grid(draw_linear_maps(scales), size_px)
    low, high = bounds_px
    return stack.read_bilinear(
        indices, reflect_points(points, low.clamp(min=0), high.minimum(stack.last_pixels[indices]))
    )


def export_network(
    module: torch.nn.Module, path: Path, sample_windows: Callable[[], torch.Tensor]
) -> Network:
    """Write `module` to `path` in int8, with ranges from batches of `sample_windows`, and load it."""
    torch.manual_seed(0)
    batches = [sample_windows().byte().cpu().numpy() for _ in range(QUANTIZATION_BATCH_COUNT)]
    export_onnx(module, path, np.shape(batches[0])[1])
    quantize_onnx(path, batches)
    return load_cpu_network(path)
