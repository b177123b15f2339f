"""Pixel statistics for tissue, focus and stain. docs/validation.md describes the data behind each limit."""

import cv2
import numpy as np
from numpy.typing import NDArray

from lymph_dicom.geometry.types import Rgb

Mask = NDArray[np.bool_]
Density = NDArray[np.float32]  # optical density in red, green and blue, along the last axis

DETAIL_MPP = 0.5  # tissue and focus are assessed at this resolution, whatever the scanner's
RED, GREEN, BLUE = range(3)
OPTICAL_DENSITY_TABLE = -np.log(np.arange(1, 257, dtype=np.float32) / 256)

MIN_STAINED_DENSITY = 0.15  # a lower density is background
MIN_CHROMA = 0.05  # the density difference between the densest and the palest channel
MIN_TEXTURE_STD = 3  # gray levels
FOCUS_SIGMAS_PX = (0.7, 1.4, 2.8, 5.6)
MIN_EDGE_RATIOS = (1.5, 1.8, 2.0)  # of the edge strength at each sigma to that at the next
NOISE_EDGE_STRENGTH = 0.3  # weaker edges at the second sigma are sensor noise


def compute_optical_density(pixels: Rgb) -> Density:
    return np.asarray(cv2.LUT(pixels, OPTICAL_DENSITY_TABLE), np.float32)


def is_stained(densities: Density) -> Mask:
    red, green, blue = np.moveaxis(densities, -1, 0)
    max_density = np.maximum(np.maximum(red, green), blue)
    min_density = np.minimum(np.minimum(red, green), blue)
    return (max_density > MIN_STAINED_DENSITY) & (max_density - min_density > MIN_CHROMA)


def compute_tissue_mask(pixels: Rgb) -> Mask:
    """Mark the pixels whose neighborhood is colored or textured. A dim background is neither."""
    kernel_size = (9, 9)
    gray = _to_gray(pixels)
    variance = cv2.blur(gray * gray, kernel_size) - cv2.blur(gray, kernel_size) ** 2
    smoothed = np.asarray(cv2.blur(pixels, kernel_size), np.uint8)
    return is_stained(compute_optical_density(smoothed)) | (variance > MIN_TEXTURE_STD**2)


def compute_sharpness(pixels: Rgb, mask: Mask) -> float:
    """Return the focus score of the `pixels` in `mask`. A score below 1 means blurred.

    The score compares edge strengths at four scales. Their ratios depend little on stain intensity
    or nuclear size, so no class is favored. The coarser ratios detect heavy blur, where noise and
    JPEG blocks would be mistaken for fine detail.
    """
    gray = _to_gray(pixels)
    strengths = np.array(
        [cv2.Laplacian(cv2.GaussianBlur(gray, (0, 0), sigma), -1)[mask].std() for sigma in FOCUS_SIGMAS_PX]
    )
    ratios = strengths[:-1] / (strengths[1:] + 1e-6)
    return float(min(*ratios / MIN_EDGE_RATIOS, strengths[1] / NOISE_EDGE_STRENGTH))


def sample_optical_densities(pixels: Rgb, mask: Mask) -> Density:
    """Return smoothed densities at every second pixel of `mask`, since JPEG subsamples the chroma."""
    return compute_optical_density(np.asarray(cv2.blur(pixels, (3, 3)), np.uint8))[::2, ::2][mask[::2, ::2]]


def _to_gray(pixels: Rgb) -> NDArray[np.float32]:
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
