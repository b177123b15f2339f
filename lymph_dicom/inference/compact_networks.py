"""Small PyTorch networks with dense convolutions only, which int8 CPU kernels run near peak speed."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional


def _build_convolution(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Sequential:
    """Return convolution, batch normalization and ReLU, padded so that only `stride` changes the size."""
    padding = (kernel_size - stride + 1) // 2
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


class _ResidualBlock(nn.Module):
    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.first = _build_convolution(channel_count, channel_count)
        self.second = _build_convolution(channel_count, channel_count)[:-1]

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return functional.relu(features + self.second(self.first(features)))


class CompactUnet(nn.Module):
    """A Unet at strides 4, 8 and 16 that returns `output_count` planes at half resolution.

    The last layer predicts 2 × 2 output pixels for each position, so no layer runs at stride 2.
    """

    def __init__(self, output_count: int) -> None:
        super().__init__()
        self.encoder4 = nn.Sequential(_build_convolution(3, 48, 8, 4), _ResidualBlock(48))
        self.encoder8 = nn.Sequential(_build_convolution(48, 96, stride=2), _ResidualBlock(96))
        self.encoder16 = nn.Sequential(
            _build_convolution(96, 128, stride=2),
            _ResidualBlock(128),
            _ResidualBlock(128),
            _build_convolution(128, 96, 1),
        )
        self.decoder8 = nn.Sequential(_build_convolution(96, 96), _build_convolution(96, 48, 1))
        self.decoder4 = nn.Sequential(_build_convolution(48, 48), _build_convolution(48, 48))
        self.head = nn.Conv2d(48, 4 * output_count, 3, padding=1)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        stride4 = self.encoder4(pixels)
        stride8 = self.encoder8(stride4)
        stride8 = stride8 + functional.interpolate(self.encoder16(stride8), scale_factor=2.0)
        stride4 = stride4 + functional.interpolate(self.decoder8(stride8), scale_factor=2.0)
        return functional.pixel_shuffle(self.head(self.decoder4(stride4)), 2)


def build_window_classifier(
    stem_stride: int, widths: Sequence[int], residual_widths: Sequence[int] = (), head_size: int = 1
) -> nn.Sequential:
    """Build a network that gives one logit for a small square window.

    Each width after the first halves the resolution, and those in `residual_widths` get a residual block.
    The head sees `head_size` × `head_size` positions: 1 makes it indifferent to where a feature lies.
    """
    layers: list[nn.Module] = [_build_convolution(3, widths[0], 4, stem_stride)]
    for in_channels, out_channels in pairwise(widths):
        layers.append(_build_convolution(in_channels, out_channels, stride=2))
        if out_channels in residual_widths:
            layers.append(_ResidualBlock(out_channels))
    return nn.Sequential(
        *layers,
        nn.AdaptiveAvgPool2d(1) if head_size == 1 else nn.Identity(),
        nn.Conv2d(widths[-1], 1, head_size),
        nn.Flatten(),
    )
