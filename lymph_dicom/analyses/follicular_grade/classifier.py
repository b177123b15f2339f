"""Classifies blocks by the nearest neighbors of their color histograms."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lymph_dicom.analyses.common.voting import Probabilities
from lymph_dicom.geometry.types import Rgb

BIN_COUNT = 64  # four levels each of red, green and blue
EXAMPLES_FILE_NAME = "blocks.npz"

Histograms = NDArray[np.float32]  # (n, BIN_COUNT); each row sums to 1


def compute_histograms(pixels: Rgb, block_px: int) -> Histograms:
    """Return each block's histogram in row-major order. The sides of `pixels` are multiples of `block_px`."""
    levels = pixels >> 6
    bins = levels[..., 0] * 16 + levels[..., 1] * 4 + levels[..., 2]
    row_count, column_count = (side_px // block_px for side_px in bins.shape)
    blocks = bins.reshape(row_count, block_px, column_count, block_px).swapaxes(1, 2).reshape(-1, block_px**2)
    return np.array([np.bincount(block, minlength=BIN_COUNT) / block.size for block in blocks], np.float32)


@dataclass(frozen=True, eq=False)
class NeighborClassifier:
    examples: Histograms
    labels: NDArray[np.integer]

    @classmethod
    def from_file(cls, path: Path) -> Self:
        with np.load(path, allow_pickle=False) as arrays:
            return cls(arrays["examples"], arrays["labels"])

    def write_file(self, path: Path) -> None:
        np.savez_compressed(path, examples=self.examples, labels=self.labels)

    def predict_probabilities(self, histograms: Histograms, neighbor_count: int) -> Probabilities:
        """Return each class's vote fraction. Classes have equal weight, as in the paper's balanced data."""
        # The squared distance without the query's own norm, which does not affect the order.
        distances = (self.examples**2).sum(axis=1) - 2 * histograms @ self.examples.T
        nearest = np.argpartition(distances, neighbor_count - 1, axis=1)[:, :neighbor_count]
        votes = np.diag(1 / np.bincount(self.labels))[self.labels[nearest]].sum(axis=1)
        return votes / votes.sum(axis=1, keepdims=True)
