"""Applies a classifier network to small square windows of an image."""

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from lymph_dicom.geometry.types import Points, Rgb
from lymph_dicom.inference.runtime import Network

WINDOW_BATCH_SIZE = 512


def score_windows(network: Network, pixels: Rgb, centers_px: Points, size_px: int) -> NDArray[np.float32]:
    """Return the logit of the window of `size_px` around each of `centers_px` (x, y).

    `pixels` is mirrored at its edges, as the windows were in training.
    """
    radius_px = size_px // 2
    padded = cv2.copyMakeBorder(pixels, radius_px, radius_px, radius_px, radius_px, cv2.BORDER_REFLECT_101)
    windows = sliding_window_view(padded, (size_px, size_px, 3))[:, :, 0]
    x, y = np.rint(centers_px).astype(np.intp).clip(0, pixels.shape[1::-1]).T
    logits = np.empty(len(centers_px), np.float32)
    for start in range(0, len(logits), WINDOW_BATCH_SIZE):
        batch = slice(start, start + WINDOW_BATCH_SIZE)
        logits[batch] = network(windows[y[batch], x[batch]])[:, 0]
    return logits
