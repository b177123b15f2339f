"""Tells lymphoid tissue from other tissue, in square cells of 32 µm.

A cell's logit is the sum of two. A small network scores its texture, and a linear model scores how densely
round nuclei fill it. The second sees no pixel, so it carries over to other species, stains and scanners.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from lymph_dicom.geometry.types import Points, Rgb
from lymph_dicom.inference.model_card import BUNDLED_MODELS_DIRECTORY, open_model
from lymph_dicom.inference.runtime import Network, load_network
from lymph_dicom.inference.windows import score_windows

MODEL_TYPE = "tissue"
NETWORK_NAME = "network"
DEFAULT_TISSUE_MODEL = BUNDLED_MODELS_DIRECTORY / "lymphoid-tissue"
CELL_UM = 32.0
# Coarser than most scans, so that a scanner's finest detail and its compression barely reach the network.
MODEL_MPP = 0.5
CELL_PX = round(CELL_UM / MODEL_MPP)
ROUND_CIRCULARITY, IRREGULAR_CIRCULARITY = 0.8, 0.7


def compute_nucleus_features(
    areas_um2: NDArray[np.floating], circularities: NDArray[np.floating]
) -> np.ndarray:
    """Return a row for each nucleus. The linear model takes the rows' sum per µm² of tissue."""
    is_round, is_irregular = circularities > ROUND_CIRCULARITY, circularities < IRREGULAR_CIRCULARITY
    return np.column_stack(
        [np.ones_like(areas_um2), areas_um2, is_round, areas_um2 * is_round, areas_um2 * is_irregular]
    )


@dataclass(frozen=True)
class LymphoidClassifier:
    name: str
    sha256: str
    network: Network
    feature_weights: Sequence[float]
    bias: float

    @classmethod
    def from_directory(cls, path: Path | None = None) -> "LymphoidClassifier":
        """Load the directory `path` that `train tissue` wrote, or the bundled model."""
        model = open_model(path or DEFAULT_TISSUE_MODEL, MODEL_TYPE)
        network = load_network(model, NETWORK_NAME)
        return cls(model.name, model.sha256, network, model.details["feature_weights"], model.details["bias"])

    def score_cells(self, pixels: Rgb, mpp: float, centroids_um: Points, features: np.ndarray) -> np.ndarray:
        """Return a (rows, columns) grid of logits, positive for lymphoid tissue. Thread-safe.

        `centroids_um` are relative to `pixels`, and `features` is from `compute_nucleus_features`. One
        cell is noisy: average the logits of neighboring cells before deciding.
        """
        logits, size_um = self.score_texture(pixels, mpp), np.multiply(pixels.shape[:2], mpp)
        ranges_um = [(0, length_um) for length_um in size_um]
        weights = features @ self.feature_weights
        sums, _ = np.histogramdd(centroids_um[:, ::-1], logits.shape, ranges_um, weights=weights)
        return logits + sums * logits.size / size_um.prod() + self.bias

    def score_texture(self, pixels: Rgb, mpp: float) -> NDArray[np.float32]:
        """Return the network's logits for cells that divide `pixels` evenly and are about CELL_UM wide."""
        size_px = np.maximum(np.rint(np.array(pixels.shape[1::-1]) * mpp / MODEL_MPP), 1).astype(int)
        resized = np.asarray(cv2.resize(pixels, size_px.tolist(), interpolation=cv2.INTER_AREA), np.uint8)
        counts = np.maximum(np.rint(size_px / CELL_PX), 1).astype(int)
        centers_px = (np.indices(counts).T.reshape(-1, 2) + 0.5) * size_px / counts
        return score_windows(self.network, resized, centers_px, CELL_PX).reshape(counts[::-1])
