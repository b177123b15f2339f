"""A seeded training loop that resumes where it stopped, and the last step of every training command."""

import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from lymph_dicom.errors import ModelError
from lymph_dicom.inference.model_card import CHECKPOINT_FILE_NAME, README_FILE_NAME, write_model_card

CHECKPOINT_INTERVAL_S = 60
WARM_UP_FRACTION = 0.02
DECAY_FRACTION = 0.6

StepLoss = Callable[[int, np.random.Generator], torch.Tensor]  # the loss on that step's batch
StepCallback = Callable[[int, float], None]  # completed step count, last loss


def get_training_device() -> torch.device:
    """Return the GPU if PyTorch finds one, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def hash_arrays(*groups: Sequence[ArrayLike]) -> str:
    """Return a SHA-256 that identifies the training data in `groups`."""
    digest = sha256()
    for group in groups:
        for array in group:
            digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()


def fit_module(
    module: torch.nn.Module,
    step_loss: StepLoss,
    *,
    step_count: int,
    learning_rate: float,
    seed: int,
    output_directory: Path,
    training_config: Mapping[str, object],
    report_step: StepCallback,
) -> None:
    """Train `module` in place. A checkpoint in `output_directory` with the same `training_config` is resumed.

    Each step is seeded by its number, so an interrupted run ends with the same weights as a whole one.
    """
    device = get_training_device()
    module.to(device).train()
    optimizer = torch.optim.AdamW(module.parameters(), learning_rate, weight_decay=0.05, fused=True)
    checkpoint = output_directory / CHECKPOINT_FILE_NAME
    config_json = json.dumps(training_config, sort_keys=True, default=str)
    output_directory.mkdir(parents=True, exist_ok=True)
    first_step = _load_checkpoint(checkpoint, config_json, module, optimizer) if checkpoint.exists() else 0
    saved_at = time.monotonic()
    for step in range(first_step, step_count):
        torch.manual_seed(seed + step)
        optimizer.param_groups[0]["lr"] = learning_rate * _compute_rate_factor(step, step_count)
        with torch.autocast(device.type, torch.bfloat16, enabled=_has_bfloat16(device)):
            loss = step_loss(step, np.random.default_rng([seed, step]))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 2.0)
        optimizer.step()
        if not math.isfinite(loss.item()):
            raise ModelError(
                f"Training diverged at step {step}. Try a learning rate below {learning_rate:g}."
            )
        if step + 1 == step_count or time.monotonic() - saved_at > CHECKPOINT_INTERVAL_S:
            _save_checkpoint(checkpoint, {"recipe": config_json, "steps": str(step + 1)}, module, optimizer)
            saved_at = time.monotonic()
        report_step(step + 1, loss.item())
    module.cpu().eval()


def finalize_model(
    directory: Path, model_type: str, details: Mapping[str, Any], scores: Mapping[str, Any]
) -> None:
    """Write the card of `directory` and a README with the held-out `scores`, and delete the checkpoint."""
    name = directory.resolve().name
    rows = "".join(f"| `{key}` | {value:.4g} |\n" for key, value in scores.items() if value is not None)
    (directory / README_FILE_NAME).write_text(
        f"# {name}\n\nA `{model_type}` model for lymph-dicom. `card.json` holds its settings and checksums.\n"
        "Add here whose data it learned from, and on what terms. Editing this file changes nothing else.\n\n"
        "Scores on the held-out cases, which also set its thresholds:\n\n"
        f"| Measure | Value |\n|---|---|\n{rows}",
        "utf-8",
    )
    write_model_card(directory, model_type, name, details)
    (directory / CHECKPOINT_FILE_NAME).unlink()


def _compute_rate_factor(step: int, step_count: int) -> float:
    """Return the learning rate's factor: a short warm-up, a plateau, and a linear decay to 0."""
    return min(
        (step + 1) / (WARM_UP_FRACTION * step_count), 1.0, (step_count - step) / (DECAY_FRACTION * step_count)
    )


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported()
    return torch.cpu._is_avx512_bf16_supported()  # emulated, it is slower than float32


def _save_checkpoint(
    path: Path, metadata: dict[str, str], module: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> None:
    tensors = {f"module/{name}": tensor for name, tensor in module.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": tensor for name, tensor in state.items()}
    temporary_path = path.with_suffix(".partial")
    save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, temporary_path, metadata)
    temporary_path.replace(path)


def _load_checkpoint(
    path: Path, config_json: str, module: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> int:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise ModelError(f"{path} is damaged. Delete it to start again.") from error
    if metadata.get("recipe") != config_json:
        raise ModelError(
            f"{path.parent} holds a training run with other data or options. Choose another directory."
        )
    parts: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in load_file(path).items():
        part, _, name = key.partition("/")
        parts.setdefault(part, {})[name] = tensor
    module.load_state_dict(parts.pop("module"))
    parameters = list(module.parameters())
    # The fused optimizer walks memory in order, so each moment needs its parameter's own layout.
    state = {
        int(index): {
            name: tensor if name == "step" else torch.empty_like(parameters[int(index)]).copy_(tensor)
            for name, tensor in moments.items()
        }
        for index, moments in parts.items()
    }
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return int(metadata["steps"])
