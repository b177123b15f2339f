"""Synthetic scanning and staining artifacts, applied to H&E pixels."""

import cv2
import numpy as np
from skimage.color import hed2rgb, rgb2hed


def add_noise(pixels):
    return (pixels + np.random.default_rng(0).normal(0, 2, pixels.shape)).clip(0, 255).astype(np.uint8)


def blur_pixels(pixels, sigma_um, mpp=0.5):
    return add_noise(cv2.GaussianBlur(pixels, (0, 0), sigma_um / mpp))


def replace_eosin(pixels, dab_strength):
    """Replace eosin with DAB at `dab_strength` times its concentration; 0 leaves hematoxylin alone."""
    stains = rgb2hed(pixels)
    stains[..., 2], stains[..., 1] = dab_strength * stains[..., 1], 0
    return (245 * hed2rgb(stains)).astype(np.uint8)


def add_fold(pixels, rows):
    """Lay a second layer of tissue, taken from the top of the image, over the slice `rows`."""
    folded = pixels.copy()
    second_layer = pixels[: rows.stop - rows.start, ::-1] / 245
    folded[rows] = (pixels[rows] * second_layer).clip(0, 255)
    return folded
