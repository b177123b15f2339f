"""Cuts random training crops on the training device, with the planes that a network should predict."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch

from lymph_dicom.geometry.types import Rgb
from lymph_dicom.training.image_stack import (
    ImageStack,
    build_grid,
    draw_linear_maps,
    draw_uniform,
    reflect_points,
)
from lymph_dicom.training.segmentation.dataset import LabeledImage

BLANK_FRACTION = 0.015  # of crops with no tissue
ENLARGED_FRACTION = 0.12  # stands in for the large, pale nuclei that the public sets have few of
WHITE_BALANCED_FRACTION = 0.6  # some sets were photographed dark, and a scanner balances the background
MIN_RADIUS_PX = 4


@dataclass(frozen=True)
class LabeledBatch:
    """Crops and their targets. Each plane is (n, height, width)."""

    pixels: torch.Tensor  # (n, height, width, 3), from 0 to 255
    foreground: torch.Tensor
    depth: torch.Tensor  # 0 on a nucleus's outline, and 1 near its center
    offsets_px: torch.Tensor  # (n, 2, height, width): x and y to the nucleus's centroid
    offset_weights: torch.Tensor  # 1 / radius on a nucleus, otherwise 0
    valid: torch.Tensor  # 0 where the crop reaches outside its image
    source_indices: torch.Tensor  # (n,)


class CropSampler:
    """Cuts rotated, mirrored and scaled crops at `mpp` from `images`, each chosen by its weight."""

    def __init__(
        self,
        images: Sequence[tuple[np.ndarray, float]],
        weights: np.ndarray,
        mpp: float,
        device: torch.device,
    ) -> None:
        self._stack = ImageStack([planes for planes, _ in images], device)
        self._scales = torch.tensor([mpp / image_mpp for _, image_mpp in images], device=device)
        self._weights = torch.tensor(weights, dtype=torch.float32, device=device)
        self._device = device

    def sample_pixels(self, count: int, size_px: int) -> torch.Tensor:
        """Return (count, size_px, size_px, channels) crops."""
        indices, _, points = self._draw_crops(count, size_px)
        return self._read_planes(indices, points)

    def _draw_crops(self, count: int, size_px: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return each crop's image index, its linear map, and its pixels' positions in the image."""
        indices = torch.multinomial(self._weights, count, replacement=True)
        zooms = torch.where(
            draw_uniform(0, 1, [count], self._device) < ENLARGED_FRACTION,
            draw_uniform(1.3, 2.1, [count], self._device),
            draw_uniform(-0.3, 0.25, [count], self._device).exp(),
        )
        scales = self._scales[indices] / zooms
        last_pixels = self._stack.last_pixels[indices]
        insets = (0.4 * size_px * scales[:, None]).minimum(last_pixels / 2)
        centers = insets + draw_uniform(0, 1, [count, 2], self._device) * (last_pixels - 2 * insets)
        linear_maps = draw_linear_maps(scales)
        return indices, linear_maps, centers[:, None, None] + build_grid(linear_maps, size_px)

    def _read_planes(self, indices: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
        last_pixels = self._stack.last_pixels[indices]
        return self._stack.read_bilinear(indices, reflect_points(points, 0 * last_pixels, last_pixels))


class LabeledCropSampler(CropSampler):
    """Cuts crops together with their targets."""

    def __init__(self, images: Sequence[LabeledImage], mpp: float, device: torch.device) -> None:
        sources, source_indices = np.unique([image.source for image in images], return_inverse=True)
        self.source_count = len(sources)
        planes, owners, nuclei = zip(*map(_compute_targets, images), strict=True)
        weights = _compute_image_weights(np.array([len(table) for table in nuclei]), source_indices)
        super().__init__(
            list(zip(planes, [image.mpp for image in images], strict=True)), weights, mpp, device
        )
        self._owners = ImageStack(owners, device)
        self._nuclei = torch.tensor(np.concatenate(nuclei), dtype=torch.float32, device=device)
        self._first_nuclei = torch.tensor(np.cumsum([0, *map(len, nuclei)]), device=device)
        self._source_indices = torch.tensor(source_indices, device=device)
        whites = np.array([_estimate_white(image.pixels) for image in images], np.float32)
        self._whites = torch.tensor(whites, device=device)

    def sample_batch(self, count: int, size_px: int) -> LabeledBatch:
        """Return `count` crops of `size_px`."""
        indices, linear_maps, points = self._draw_crops(count, size_px)
        pixels, foreground, depth = self._read_planes(indices, points).split([3, 1, 1], -1)
        inside = ((points >= 0) & (points <= self._stack.last_pixels[indices, None, None])).all(-1)
        owners = self._owners.read_nearest(indices, points)[..., 0]
        centroids, radii = self._nuclei[self._first_nuclei[indices, None, None] + owners].split([2, 1], -1)
        inverse_maps = torch.linalg.inv_ex(linear_maps).inverse
        radii_px = radii[..., 0] * torch.linalg.det(inverse_maps).abs().sqrt()[:, None, None]

        white = draw_uniform(225, 255, [count, 1, 1, 1], self._device)
        balanced = torch.rand_like(white) < WHITE_BALANCED_FRACTION
        pixels = torch.where(balanced, pixels * white / self._whites[indices, None, None], pixels)
        tissue = torch.rand_like(white) > BLANK_FRACTION
        return LabeledBatch(
            pixels=torch.where(tissue, pixels.clamp(max=255), white),
            foreground=(foreground * tissue)[..., 0] / 255,
            depth=(depth * tissue)[..., 0] / 255,
            offsets_px=torch.einsum("nij,nyxj->niyx", inverse_maps, centroids - points),
            offset_weights=((owners > 0) & inside & tissue[..., 0]) / radii_px.clamp(min=MIN_RADIUS_PX),
            valid=inside.float(),
            source_indices=self._source_indices[indices],
        )


def _compute_image_weights(nucleus_counts: np.ndarray, source_indices: np.ndarray) -> np.ndarray:
    """Weight by square roots, so that neither the largest source nor its densest images dominate."""
    weights = np.sqrt(nucleus_counts)
    source_weights = np.sqrt(np.bincount(source_indices, nucleus_counts))
    return weights * (source_weights / np.bincount(source_indices, weights))[source_indices]


def _estimate_white(pixels: Rgb) -> np.ndarray:
    return np.maximum(np.percentile(pixels[::4, ::4], 99.5, axis=(0, 1)), 160)


def _compute_targets(image: LabeledImage) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return 8-bit RGB, foreground and depth; each pixel's nucleus; and x, y and radius by label."""
    rows, columns = np.nonzero(image.labels)
    pixel_labels = image.labels[rows, columns]
    areas_px = np.maximum(np.bincount(pixel_labels, minlength=1), 1)
    x, y = (np.bincount(pixel_labels, axis, minlength=1) / areas_px for axis in (columns, rows))
    radii_px = np.sqrt(areas_px / np.pi)

    labels, foreground = image.labels.astype(np.float32), image.labels > 0  # OpenCV cannot dilate int32
    # A predicted outline may lie slightly outside the labeled one, and must point to the centroid there too.
    owners = np.where(foreground, labels, cv2.dilate(labels, np.ones((5, 5)))).astype(np.int32)
    cross = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    interior = foreground & (cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, cross) == 0)
    depth_px = cv2.distanceTransform(interior.astype(np.uint8), cv2.DIST_L2, 3)
    depth = np.minimum(depth_px / (0.7 * np.maximum(radii_px, MIN_RADIUS_PX)[owners]), 1)
    planes = np.dstack([image.pixels, *((255 * plane).astype(np.uint8) for plane in (foreground, depth))])
    return planes, owners[..., None], np.column_stack([x, y, radii_px])
