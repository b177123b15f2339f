"""Conversion of a network's output maps to a label image."""

import cv2
import numpy as np
from numpy.typing import NDArray

Labels = NDArray[np.int32]
Maps = NDArray[np.float32]  # (channel, height, width), at the input's resolution or half of it

# The first output channels: the foreground logit, and the offset to the center of the nucleus.
FOREGROUND, OFFSET_X, OFFSET_Y = range(3)
OFFSET_UNIT_PX = 8

OFFSET_ITERATION_COUNT = 2  # more iterations change F1 by 0.01 at most
VOTING_LOGIT_MARGIN = 1.5  # pixels this far below the outline logit still vote for a center
MIN_PEAK_LOGIT = 2.0  # some pixel of a nucleus reaches it, and none of a smudge; more drops small nuclei
CENTER_SIGMA_PX = 2.0
MIN_CENTER_DENSITY = 1.5  # votes per pixel


def label_connected_components(maps: Maps, shape: tuple[int, int], outline_logit: float) -> Labels:
    """Label the binary mask as Haghofer et al. do: nuclei that touch are merged."""
    return np.asarray(cv2.connectedComponents(_threshold_foreground(maps, shape, outline_logit))[1], np.int32)


def label_by_offsets(maps: Maps, shape: tuple[int, int], outline_logit: float) -> Labels:
    """Give one label to all pixels whose offsets lead to the same center.

    Unlike a watershed, this does not split a large nucleus with a pale interior.
    """
    height, width = maps.shape[1:]
    stride = shape[1] / width
    sources = np.flatnonzero(maps[FOREGROUND] > outline_logit - VOTING_LOGIT_MARGIN)
    y, x = (axis.astype(np.float32) for axis in np.divmod(sources, width))
    targets = sources
    for _ in range(OFFSET_ITERATION_COUNT):
        x = (x + maps[OFFSET_X].ravel()[targets] * (OFFSET_UNIT_PX / stride)).clip(0, width - 1)
        y = (y + maps[OFFSET_Y].ravel()[targets] * (OFFSET_UNIT_PX / stride)).clip(0, height - 1)
        targets = np.rint(y).astype(np.intp) * width + np.rint(x).astype(np.intp)

    votes = np.bincount(targets, minlength=height * width).reshape(height, width).astype(np.float32)
    center_mask = cv2.GaussianBlur(votes, (0, 0), CENTER_SIGMA_PX / stride) > MIN_CENTER_DENSITY
    center_labels = cv2.connectedComponents(center_mask.view(np.uint8), connectivity=4)[1]
    source_labels = center_labels.ravel()[targets]
    is_confident = np.isin(source_labels, source_labels[maps[FOREGROUND].ravel()[sources] > MIN_PEAK_LOGIT])
    map_labels = np.zeros((height, width), np.float32)  # OpenCV does not dilate int32
    map_labels.ravel()[sources] = source_labels * is_confident
    # A pixel that reached no center lies between two nuclei or on a rim, and takes a neighbor's label.
    map_labels = np.where(map_labels > 0, map_labels, cv2.dilate(map_labels, np.ones((3, 3))))
    labels = cv2.resize(map_labels.astype(np.int32), shape[::-1], interpolation=cv2.INTER_NEAREST)
    return np.multiply(labels, _threshold_foreground(maps, shape, outline_logit), dtype=np.int32)


def _threshold_foreground(maps: Maps, shape: tuple[int, int], outline_logit: float) -> NDArray[np.uint8]:
    return (cv2.resize(maps[FOREGROUND], shape[::-1]) > outline_logit).view(np.uint8)


# The keys are stored in card.json.
LABELING_METHODS = {"offsets": label_by_offsets, "components": label_connected_components}
