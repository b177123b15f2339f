"""Image augmentations that simulate differences between laboratories and scanners."""

import cv2
import numpy as np
from numpy.random import Generator

from lymph_dicom.geometry.types import Rgb
from lymph_dicom.tissue.features import OPTICAL_DENSITY_TABLE

# Optical density of hematoxylin and eosin (Ruifrok and Johnston 2001), and a residual axis.
_HEMATOXYLIN, _EOSIN = np.array([0.65, 0.70, 0.29]), np.array([0.07, 0.99, 0.11])
STAINS = np.stack([_HEMATOXYLIN, _EOSIN, np.cross(_HEMATOXYLIN, _EOSIN)], axis=1)
_DECONVOLUTION_MATRIX = np.linalg.inv(STAINS)


def scale_stains(pixels: Rgb, strengths: np.ndarray, stains: np.ndarray = STAINS) -> Rgb:
    """Multiply each stain's concentration by `strengths`, and recombine them with the vectors `stains`."""
    density = cv2.transform(
        cv2.LUT(pixels, OPTICAL_DENSITY_TABLE), stains * strengths @ _DECONVOLUTION_MATRIX
    )
    return _clip_to_uint8(256 * np.exp(-density) - 1)


def recompress_jpeg(pixels: Rgb, quality: int) -> Rgb:
    _, stream = cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
    return np.asarray(cv2.imdecode(stream, cv2.IMREAD_COLOR_RGB), np.uint8)


def reduce_resolution(pixels: Rgb, factor: float) -> Rgb:
    """Downsample `pixels` by `factor` and upsample them to the original size."""
    coarse = cv2.resize(pixels, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
    return np.asarray(cv2.resize(coarse, pixels.shape[1::-1], interpolation=cv2.INTER_LINEAR), np.uint8)


def augment_pixels(pixels: Rgb, rng: Generator) -> Rgb:
    """Randomize stain, illumination, focus, noise and compression. The geometry is unchanged."""
    if rng.random() < 0.9:
        strengths = np.exp(rng.normal(0, [0.22, 0.35, 0.3]) + rng.normal(0, 0.18))
        pixels = scale_stains(pixels, strengths, STAINS + rng.normal(0, 0.06, (3, 3)))
    if rng.random() < 0.7:
        gain = np.exp(rng.normal(0, 0.07) + rng.normal(0, 0.025, 3))
        pixels = _clip_to_uint8(255 * (pixels / np.float32(255)) ** np.exp(rng.normal(0, 0.2)).item() * gain)
    focus = rng.random()
    if focus < 0.15:
        pixels = reduce_resolution(pixels, rng.uniform(1.5, 2.2))
    elif focus < 0.3:
        pixels = _clip_to_uint8(cv2.GaussianBlur(pixels, (0, 0), rng.uniform(0.5, 1.5)))
    elif focus < 0.55:
        amount, blurred = rng.uniform(0.3, 1.5), cv2.GaussianBlur(pixels, (0, 0), rng.uniform(1, 2.5))
        pixels = _clip_to_uint8(cv2.addWeighted(pixels, 1 + amount, blurred, -amount, 0))
    if rng.random() < 0.25:
        pixels = _clip_to_uint8(pixels + rng.uniform(1, 7) * rng.standard_normal(pixels.shape, np.float32))
    if rng.random() < 0.4:
        pixels = recompress_jpeg(pixels, int(rng.integers(40, 95)))
    return pixels


def _clip_to_uint8(values: np.ndarray) -> Rgb:
    return np.clip(values + np.float32(0.5), 0, 255).astype(np.uint8)
