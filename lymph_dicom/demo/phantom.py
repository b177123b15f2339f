"""Synthetic H&E images with known nuclear diameters, for the demo and the tests."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from lymph_dicom.geometry.types import Rgb

# Optical density of each stain in red, green and blue.
HEMATOXYLIN = np.array([0.65, 0.70, 0.29], np.float32)
EOSIN = np.array([0.07, 0.99, 0.35], np.float32)
DIAMETER_CV = 0.15  # standard deviation of the diameters, divided by their mean
GAP_UM = 0.5  # minimum distance between two nuclei
OPTICAL_BLUR_UM = 0.17


@dataclass(frozen=True, eq=False)
class Phantom:
    pixels: Rgb
    labels: NDArray[np.int32]  # nucleus i has the label i + 1
    diameters_um: NDArray[np.floating]  # of the circle with the same area


def draw_phantom(size_px: int, mpp: float, diameter_um: float, seed: int = 0) -> Phantom:
    """Draw a square of elliptical nuclei with mean `diameter_um`. None touches another or the image edge."""
    random = np.random.default_rng(seed)
    diameters_um = _sample_diameters(random, size_px * mpp, diameter_um)
    labels = np.zeros((size_px, size_px), np.int32)
    chromatin = np.zeros((size_px, size_px), np.float32)
    inserted_diameters_um = []
    for nucleus_diameter_um in diameters_um:
        coverage, clearance = _draw_ellipse(random, nucleus_diameter_um / mpp / 2, GAP_UM / mpp)
        if window := _find_free_window(random, labels, clearance):
            inserted_diameters_um.append(nucleus_diameter_um)
            labels[window][coverage >= 0.5] = len(inserted_diameters_um)
            chromatin[window] += coverage * random.uniform(0.85, 1.15)
    return Phantom(_render_stains(random, chromatin, mpp), labels, np.array(inserted_diameters_um))


def _sample_diameters(random: np.random.Generator, side_um: float, mean_um: float) -> NDArray[np.floating]:
    """Sample enough diameters to cover a third of the image, largest first so that all can be placed."""
    nucleus_count = round(side_um**2 / 3 / (np.pi / 4 * (mean_um + GAP_UM) ** 2))
    return np.sort(mean_um * (1 + DIAMETER_CV * random.standard_normal(nucleus_count).clip(-2.5, 2.5)))[::-1]


def _draw_ellipse(
    random: np.random.Generator, radius_px: float, gap_px: float
) -> tuple[NDArray[np.floating], NDArray[np.bool_]]:
    """Return the nucleus's coverage of each pixel, and the mask of pixels that must be unoccupied."""
    stretch, angle = random.uniform(1, 1.13), random.uniform(0, np.pi)
    half_size = int(radius_px * stretch + gap_px) + 2
    y, x = np.ogrid[-half_size : half_size + 1, -half_size : half_size + 1]
    rotated = (x + random.uniform(-0.5, 0.5) + 1j * (y + random.uniform(-0.5, 0.5))) * np.exp(1j * angle)
    depth_px = radius_px - np.hypot(rotated.real / stretch, rotated.imag * stretch)
    return (depth_px + 0.5).clip(0, 1), depth_px > -gap_px


def _find_free_window(
    random: np.random.Generator, labels: NDArray[np.int32], clearance: NDArray[np.bool_]
) -> tuple[slice, slice] | None:
    side = len(clearance)
    for top, left in random.integers(0, len(labels) - side, (100, 2)):
        window = np.s_[top : top + side, left : left + side]
        if not labels[window][clearance].any():
            return window
    return None


def _render_stains(random: np.random.Generator, chromatin: NDArray[np.floating], mpp: float) -> Rgb:
    def make_texture(grain_um: float) -> NDArray[np.floating]:
        noise = cv2.GaussianBlur(random.standard_normal(chromatin.shape, np.float32), (0, 0), grain_um / mpp)
        return noise / noise.std()

    hematoxylin = 0.16 + 0.03 * make_texture(1.5) + chromatin * (1.2 + 0.2 * make_texture(0.35))
    eosin = (0.36 + 0.07 * make_texture(1.2) + 0.04 * make_texture(0.3)) * (1 - 0.3 * chromatin)
    density = hematoxylin[..., None] * HEMATOXYLIN + eosin[..., None] * EOSIN
    intensity = cv2.GaussianBlur(245 * np.exp(-density), (0, 0), OPTICAL_BLUR_UM / mpp)
    return (intensity + random.normal(0, 2, intensity.shape)).clip(0, 255).astype(np.uint8)
