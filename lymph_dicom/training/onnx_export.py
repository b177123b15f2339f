"""Converts a trained module to the ONNX file that the runtime loads."""

import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from onnxruntime import quantization

from lymph_dicom.inference.architectures import normalize_pixels


class _PixelInputModule(torch.nn.Module):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.module(normalize_pixels(pixels))


def export_onnx(module: torch.nn.Module, path: Path, size_px: int, dynamic_size: bool = False) -> None:
    """Write `module` in float32, for any number of images of `size_px`, or with `dynamic_size` any size."""
    axes = {0: "n", 1: "height", 2: "width"} if dynamic_size else {0: "n"}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _PixelInputModule(module).eval(),
            (torch.zeros((1, size_px, size_px, 3), dtype=torch.uint8),),
            path,
            input_names=["pixels"],
            output_names=["logits"],
            dynamic_axes={"pixels": axes},
            opset_version=17,
            dynamo=False,  # the other exporter writes the source's paths into the file
        )


class _CalibrationBatches(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[np.ndarray]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({"pixels": pixels} for pixels in self._batches), None)


def quantize_onnx(path: Path, batches: Iterable[np.ndarray]) -> None:
    """Quantize the network at `path` to int8 in place, with ranges from typical `batches` of pixels."""
    quantization.quant_pre_process(path, path, skip_optimization=True, skip_symbolic_shape=True)
    quantization.quantize_static(
        path,
        path,
        _CalibrationBatches(batches),
        op_types_to_quantize=["Conv"],
        per_channel=True,
        # 7-bit weights: without VNNI, a pair of 8-bit products overflows the processor's 16-bit sum.
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        extra_options={"OpTypesToExcludeOutputQuantization": ["Conv"], "CalibMovingAverage": True},
    )
