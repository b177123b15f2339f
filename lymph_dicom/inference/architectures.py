"""The networks as PyTorch modules, for training and for CUDA. Needs the `train` extra."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import segmentation_models_pytorch as smp
import timm
import torch
import torchvision
from safetensors.torch import load_file, save_file

from lymph_dicom.errors import ModelError
from lymph_dicom.inference.compact_networks import CompactUnet

# One offset and one scale for all three channels, so that 8-bit pixels pass into int8 without loss.
PIXEL_OFFSET = 128
PIXEL_SCALE = 1 / 64
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
ALEXNET = "alexnet"  # the one architecture of the papers that timm and the model hub lack


def _build_half_unet(encoder: str, output_count: int, pretrained: bool) -> torch.nn.Module:
    """Build a Unet that stops at half resolution: a full-size stage adds a third of the time for no gain."""
    unet = smp.Unet(
        encoder,
        encoder_depth=4,
        encoder_weights=_get_encoder_weights(encoder, pretrained),
        decoder_channels=(64, 48, 32, 32),
        classes=output_count,
    )
    del unet.decoder.blocks[-1]
    return unet


def _build_unet_plus_plus(encoder: str, output_count: int, pretrained: bool) -> torch.nn.Module:
    weights = _get_encoder_weights(encoder, pretrained)
    return smp.UnetPlusPlus(encoder, encoder_weights=weights, classes=output_count)


def _get_encoder_weights(encoder: str, pretrained: bool) -> str | bool | None:
    if not pretrained:
        return None
    return True if encoder.startswith("tu-") else "imagenet"


class _NormalizedModule(torch.nn.Module):
    """Rescales the input to the channel `mean` and `std` with which `body` was pretrained."""

    def __init__(self, body: torch.nn.Module, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.body = body
        pixel_mean, pixel_std = (255 * torch.tensor(values).view(1, 3, 1, 1) for values in (mean, std))
        self.register_buffer("gain", 1 / (PIXEL_SCALE * pixel_std), persistent=False)
        self.register_buffer("shift", (PIXEL_OFFSET - pixel_mean) / pixel_std, persistent=False)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.body(pixels * self.gain + self.shift)


def _build_classifier(encoder: str, output_count: int, pretrained: bool) -> torch.nn.Module:
    if encoder == ALEXNET:
        alexnet = torchvision.models.alexnet(num_classes=output_count)
        for layer in alexnet.features:
            if isinstance(layer, torch.nn.Conv2d):  # the default initialization stalls for many steps
                torch.nn.init.kaiming_normal_(layer.weight)
        return _NormalizedModule(alexnet, IMAGENET_MEAN, IMAGENET_STD)
    body = timm.create_model(encoder, pretrained=pretrained, num_classes=output_count)
    return _NormalizedModule(body, body.pretrained_cfg["mean"], body.pretrained_cfg["std"])


class _LinearProbe(torch.nn.Module):
    """One layer on the mean of every stage of an encoder. The early stages encode a tissue's texture."""

    def __init__(self, encoder: str, output_count: int, pretrained: bool) -> None:
        super().__init__()
        stages = timm.create_model(encoder, pretrained=pretrained, features_only=True)
        self.stages = _NormalizedModule(stages, stages.pretrained_cfg["mean"], stages.pretrained_cfg["std"])
        self.head = torch.nn.Linear(sum(stages.feature_info.channels()), output_count)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.head(torch.cat([stage.mean(dim=(2, 3)) for stage in self.stages(pixels)], dim=1))


def _build_tissue_unet(encoder: str, output_count: int, pretrained: bool) -> torch.nn.Module:
    unet = smp.Unet(f"tu-{encoder}", encoder_weights=pretrained or None, classes=output_count)
    return _NormalizedModule(unet, IMAGENET_MEAN, IMAGENET_STD)


# The keys are stored in card.json.
ARCHITECTURES: dict[str, Callable[[str, int, bool], torch.nn.Module]] = {
    "compact": lambda _encoder, output_count, _pretrained: CompactUnet(output_count),
    "unet": _build_half_unet,
    "unet++": _build_unet_plus_plus,
    "classifier": _build_classifier,
    "probe": _LinearProbe,
    "tissue unet": _build_tissue_unet,
}


def build_module(network: Mapping[str, Any], pretrained: bool = False) -> torch.nn.Module:
    """Build the module that `network` describes by `architecture`, `encoder` and `outputs`.

    With `pretrained`, the encoder's ImageNet weights are downloaded.
    """
    architecture, encoder = network["architecture"], network["encoder"]
    if architecture not in ARCHITECTURES:
        raise ModelError(
            f"Unknown architecture '{architecture}'. Expected one of {', '.join(ARCHITECTURES)}."
        )
    try:
        module = ARCHITECTURES[architecture](encoder, network["outputs"], pretrained)
    except Exception as error:  # smp, timm and the model hub share no base class
        reason = str(error).partition("\n")[0][:160]
        raise ModelError(
            f"The encoder '{encoder}' could not be built ({reason}). Name one that timm or "
            "segmentation-models-pytorch lists. If its weights cannot be downloaded, turn pretrained off."
        ) from error
    return module.to(memory_format=torch.channels_last)


def normalize_pixels(pixels: torch.Tensor) -> torch.Tensor:
    """Convert `pixels` (n, height, width, 3), from 0 to 255, to a module's input."""
    return (pixels.permute(0, 3, 1, 2).float() - PIXEL_OFFSET) * PIXEL_SCALE


def save_weights(module: torch.nn.Module, path: Path) -> None:
    """Write the weights of `module` to `path` in half precision, which halves the file."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in module.state_dict().items()}
    save_file({name: t.half() if t.is_floating_point() else t for name, t in tensors.items()}, path)


def load_module(network: Mapping[str, Any], weights: Path) -> torch.nn.Module:
    """Build `network`, load the file `weights` into it, and return it in evaluation mode."""
    module = build_module(network)
    module.load_state_dict(load_file(weights))
    return module.eval()


def load_torch_network(
    network: Mapping[str, Any], weights: Path, device: str
) -> Callable[[np.ndarray], np.ndarray]:
    """Return the float network on `device`, with the same inputs and outputs as its ONNX file."""
    module = load_module(network, weights).to(device)

    @torch.inference_mode()
    def run_network(pixels: np.ndarray) -> np.ndarray:
        return module(normalize_pixels(torch.tensor(pixels, device=device))).contiguous().cpu().numpy()

    return run_network
