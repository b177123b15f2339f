"""Fits the four cut-offs by exhaustive grid search, as Haghofer et al. 2023 do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lymph_dicom.analyses.nuclear_size.classification import CLASSES, MIN_NUCLEUS_COUNT, get_vote_weights
from lymph_dicom.analyses.nuclear_size.profile import VoteRule

# In hundredths of the reference diameter, so that a cut-off is also an index.
MIN_SMALL = np.arange(50, 101, 5)
MIN_INTERMEDIATE = np.arange(102, 181, 2)
MIN_LARGE = np.arange(120, 221, 2)
MAX_LARGE = np.arange(250, 351, 10)
NO_CLASS = len(CLASSES)
BATCH_CELL_COUNT = 2_000_000  # bounds the size of intermediate arrays


@dataclass(frozen=True)
class Fit:
    cut_offs: tuple[float, ...]  # multiples of the reference diameter
    f1: float  # the mean over the classes, on the training images


def build_grid() -> NDArray[np.integer]:
    """Return every increasing combination of cut-offs, one per row."""
    axes = np.meshgrid(MIN_SMALL, MIN_INTERMEDIATE, MIN_LARGE, MAX_LARGE, indexing="ij")
    combinations = np.stack(axes, axis=-1).reshape(-1, 4)
    return combinations[combinations[:, 1] < combinations[:, 2]]


class GridSearch:
    """Every image's verdict under every combination. It uses no labels, so all fits share it.

    `multiples` contains each image's diameters, divided by the reference diameter.
    """

    def __init__(self, multiples: Sequence[NDArray[np.floating]], rule: VoteRule) -> None:
        self._combinations = build_grid()
        verdicts = np.empty((len(self._combinations), len(multiples)), np.uint8)
        for index, image in enumerate(multiples):
            verdicts[:, index] = _compute_verdicts(image, rule, self._combinations)
        # Most combinations give the same verdicts as another one, so only distinct rows are scored.
        rows, self._row_indices = np.unique(verdicts.view(f"V{len(multiples)}").ravel(), return_inverse=True)
        self._verdicts = rows.view(np.uint8).reshape(len(rows), -1)

    def fit(self, labels: NDArray[np.integer], subsets: NDArray[np.bool_]) -> list[Fit]:
        """Maximize the mean F1 once for each row of `subsets`, which marks that fit's training images."""
        training = subsets.T.astype(np.float32)
        actual = training * _encode_one_hot(labels)[..., None]  # class, image, subset
        f1 = np.concatenate(
            [
                (
                    2
                    * (predicted @ actual)
                    / np.maximum(predicted @ training + actual.sum(axis=1, keepdims=True), 1)
                ).mean(axis=0)
                for predicted in self._iter_predictions(len(subsets))
            ]
        )
        return [self._select_central_fit(scores[self._row_indices]) for scores in f1.T]

    def compute_best_recalls(
        self, labelings: NDArray[np.integer], weights: NDArray[np.floating]
    ) -> NDArray[np.floating]:
        """Return the best mean recall on the grid for each row of `labelings`; images have `weights`."""
        actual = _encode_one_hot(labelings.T) * weights.astype(np.float32)[:, None]  # class, image, labeling
        actual = np.concatenate(actual / actual.sum(axis=1, keepdims=True) / len(CLASSES))
        return np.max(
            [
                (np.hstack(list(predicted)) @ actual).max(axis=0)
                for predicted in self._iter_predictions(len(labelings))
            ],
            axis=0,
        )

    def _iter_predictions(self, output_count: int) -> Iterator[NDArray[np.float32]]:
        """Yield batches of one-hot verdicts, with the axes (class, distinct row, image)."""
        batch_size = max(1, BATCH_CELL_COUNT // (self._verdicts.shape[1] + output_count))
        for start in range(0, len(self._verdicts), batch_size):
            yield _encode_one_hot(self._verdicts[start : start + batch_size])

    def _select_central_fit(self, f1: NDArray[np.floating]) -> Fit:
        """Many combinations tie; one at the edge of that plateau would lie right beside a training case."""
        best = self._combinations[f1 > f1.max() - 1e-6]
        central = best[np.square(best - best.mean(axis=0)).sum(axis=1).argmin()]
        return Fit(tuple((central / 100).tolist()), float(f1.max()))


def _encode_one_hot(class_indices: NDArray[np.integer]) -> NDArray[np.float32]:
    return np.stack([class_indices == index for index in range(len(CLASSES))], dtype=np.float32)


def _compute_verdicts(
    multiples: NDArray[np.floating], rule: VoteRule, combinations: NDArray[np.integer]
) -> NDArray[np.integer]:
    """Apply `classification.compute_vote` to one image for all `combinations`, by cumulative sums."""
    multiples = np.sort(multiples)
    counts_below = np.searchsorted(multiples, np.arange(MAX_LARGE[-1] + 1) / 100)
    cumulative_weights = np.append(0, np.cumsum(get_vote_weights(multiples, rule)))
    weights_below = cumulative_weights[counts_below].astype(np.float32)
    bounds = [weights_below[cut_offs] for cut_offs in combinations.T]
    small, intermediate, large = (upper - lower for lower, upper in pairwise(bounds))
    large_and_oversize = np.float32(cumulative_weights[-1]) - bounds[2]
    conditions = [
        counts_below[combinations[:, -1]] - counts_below[combinations[:, 0]] < MIN_NUCLEUS_COUNT,
        small > np.maximum(intermediate, large_and_oversize),
        intermediate > np.maximum(small, large_and_oversize),
        large > np.maximum(small, intermediate),
    ]
    return np.select(conditions, np.array([NO_CLASS, 0, 1, 2], np.uint8), np.uint8(NO_CLASS))
