"""Images of any size in one tensor on the training device, so that a batch is cut with no Python loop."""

import math
from collections.abc import Sequence

import numpy as np
import torch


def draw_uniform(low: float, high: float, shape: Sequence[int], device: torch.device) -> torch.Tensor:
    """Return random numbers between `low` and `high`."""
    return torch.empty(tuple(shape), device=device).uniform_(low, high)


def draw_linear_maps(scales: torch.Tensor, aspect_spread: float = 0.08) -> torch.Tensor:
    """Return (n, 2, 2) maps from crop to image pixels: rotated, mirrored, stretched, and `scales` large."""
    angles = draw_uniform(0, 2 * math.pi, scales.shape, scales.device)
    aspects = (aspect_spread * torch.randn_like(scales)).exp()
    rotations = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).view(-1, 2, 2)
    mirrors = torch.where(torch.rand_like(scales) < 0.5, -1, 1)
    return rotations * torch.stack([scales * aspects * mirrors, scales / aspects], -1)[:, None]


def build_grid(linear_maps: torch.Tensor, size_px: int) -> torch.Tensor:
    """Return the (n, size_px, size_px, 2) x and y offsets of each crop pixel from the crop's center."""
    steps = torch.arange(size_px, device=linear_maps.device) - (size_px - 1) / 2
    x_axis, y_axis = linear_maps[:, None, None].unbind(-1)
    return steps[:, None] * x_axis + steps[:, None, None] * y_axis


def reflect_points(points: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    """Mirror (n, height, width, 2) `points` into the boxes from (n, 2) `low` to `high`."""
    low, span = low[:, None, None], (high - low).clamp(min=1e-3)[:, None, None]
    return low + span - ((points - low) % (2 * span) - span).abs()


class ImageStack:
    """Holds (height, width, channels) arrays of one type and channel count."""

    def __init__(self, images: Sequence[np.ndarray], device: torch.device) -> None:
        flat_images = [image.reshape(-1, image.shape[2]) for image in images]
        self._values = torch.from_numpy(np.concatenate(flat_images)).to(device)
        self._starts = torch.tensor(np.cumsum([0, *map(len, flat_images)]), device=device)
        self.last_pixels = torch.tensor([image.shape[1::-1] for image in images], device=device) - 1  # x, y

    def read_nearest(self, indices: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
        """Return the values at (n, height, width, 2) `points` of the images `indices`, clamped to each."""
        last_pixels = self.last_pixels[indices, None, None]
        x, y = points.round().long().clamp(min=0).minimum(last_pixels).unbind(-1)
        return self._values[self._starts[indices, None, None] + y * (last_pixels[..., 0] + 1) + x]

    def read_bilinear(self, indices: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
        """Return interpolated values, as floats. The arguments are those of `read_nearest`."""
        corners = points.floor()
        x_weights, y_weights = (points - corners).split(1, -1)
        x_step, y_step = torch.eye(2, device=points.device)
        top, bottom = (
            self.read_nearest(indices, row)
            .float()
            .lerp(self.read_nearest(indices, row + x_step).float(), x_weights)
            for row in (corners, corners + y_step)
        )
        return top.lerp(bottom, y_weights)
