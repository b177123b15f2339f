"""Inference with a trained network: on the CPU with OpenVINO, or on a CUDA GPU with PyTorch."""

import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from queue import LifoQueue
from types import ModuleType
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from lymph_dicom.errors import ModelError
from lymph_dicom.inference.model_card import ModelDirectory

# Maps 8-bit pixels (n, height, width, 3) to logits (n, k) or (n, k, height, width). Thread-safe.
Network = Callable[[NDArray[np.uint8]], NDArray[np.float32]]

CPU_COUNT = cv2.getNumberOfCPUs()  # respects the affinity mask and a container's quota
CPUS_PER_STREAM = 4  # one inference scales poorly to more cores, so several run concurrently
MAX_GPU_BATCH_PIXELS = 2**23

_TELEMETRY_MODULES = ("openvino_telemetry", "openvino.tools.ovc")
_IMPORT_LOCK = threading.Lock()


def load_network(
    model: ModelDirectory, name: str, network_config: Mapping[str, Any] | None = None
) -> Network:
    """Load `name`.onnx, or `name`.safetensors if there is a GPU and a `network_config` to build it from."""
    if network_config and has_gpu():
        from lymph_dicom.inference.architectures import load_torch_network

        return batch_concurrent_calls(
            load_torch_network(network_config, model.get_file(f"{name}.safetensors"), "cuda")
        )
    return load_cpu_network(model.get_file(f"{name}.onnx"))


def load_cpu_network(path: Path) -> Network:
    """Compile the ONNX file `path` for the CPU."""
    # By default OpenVINO uses bfloat16 on some processors, which changes the output.
    stream_count = -(-CPU_COUNT // CPUS_PER_STREAM)
    options = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False, "NUM_STREAMS": stream_count}
    try:
        compiled_model = _import_openvino().Core().compile_model(path, "CPU", options)
    except RuntimeError as error:
        raise ModelError(f"{path} is not a valid ONNX network. Train the model again.") from error
    idle_requests: LifoQueue[Any] = LifoQueue()
    for _ in range(stream_count):
        idle_requests.put(compiled_model.create_infer_request())

    def run(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        request = idle_requests.get()
        try:
            return request.infer([np.ascontiguousarray(pixels)])[0]
        finally:
            idle_requests.put(request)

    return run


def batch_concurrent_calls(network: Network) -> Network:
    """Return a network that merges the waiting calls of several threads into batches of equal image size."""
    pending: list[tuple[NDArray[np.uint8], Future[NDArray[np.float32]]]] = []
    lock = threading.Lock()

    def run_next_batch() -> None:
        shape = pending[0][0].shape[1:]
        indices = [index for index, (pixels, _) in enumerate(pending.copy()) if pixels.shape[1:] == shape]
        indices = indices[: max(1, MAX_GPU_BATCH_PIXELS // (shape[0] * shape[1]))]
        inputs, futures = zip(*(pending.pop(index) for index in reversed(indices)), strict=True)
        try:
            outputs = np.split(
                network(np.concatenate(inputs)), np.cumsum([len(pixels) for pixels in inputs[:-1]], dtype=int)
            )
        except Exception as error:
            for future in futures:
                future.set_exception(error)
        else:
            for future, output in zip(futures, outputs, strict=True):
                future.set_result(output)

    def run(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        future: Future[NDArray[np.float32]] = Future()
        pending.append((pixels, future))
        with lock:
            while not future.done():
                run_next_batch()
        return future.result()

    return run


def has_gpu() -> bool:
    # Importing PyTorch takes seconds, so check for the driver first.
    if not (Path("/dev/nvidiactl").exists() and find_spec("segmentation_models_pytorch")):
        return False
    import torch

    return torch.cuda.is_available()


def _import_openvino() -> ModuleType:
    """Import OpenVINO without its model converter, which sends telemetry when it is imported."""
    with _IMPORT_LOCK:
        blocked_names = [name for name in _TELEMETRY_MODULES if name not in sys.modules]
        sys.modules.update(dict.fromkeys(blocked_names))  # type: ignore[arg-type]
        try:
            return import_module("openvino")
        finally:
            for name in blocked_names:
                del sys.modules[name]
