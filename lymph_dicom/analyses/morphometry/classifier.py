"""Classifies a case from its features and optional markers with gradient-boosted trees."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lymph_dicom.analyses.common.voting import Probabilities
from lymph_dicom.analyses.morphometry.field_features import Features
from lymph_dicom.errors import require_extra

TREES_FILE_NAME, MARKER_TREES_FILE_NAME = "trees.json", "trees-with-markers.json"

Pooling = Literal["features", "probabilities"]  # what is averaged over a slide's fields


def predict_pooled(
    predict: Callable[[Features], Probabilities], fields: Features, pooling: Pooling
) -> NDArray[np.floating]:
    """Return one probability per class for all `fields`.

    Averaging the features, as the paper does, passes a single point through the trees' step functions.
    Averaging each field's probabilities uses every field's evidence, and ranks cases better.
    """
    return predict(fields.mean(axis=0, keepdims=True) if pooling == "features" else fields).mean(axis=0)


def append_markers(features: Features, markers: Mapping[str, bool], names: Sequence[str]) -> Features:
    """Append a column of 0 or 1 to `features` for each marker in `names`."""
    return np.hstack([features, np.tile([float(markers[name]) for name in names], (len(features), 1))])


class TreeClassifier:
    def __init__(self, path: Path) -> None:
        require_extra("morphometry", "xgboost")
        import xgboost

        self._booster = xgboost.Booster({"nthread": 1}, model_file=path)

    def predict_probabilities(self, features: Features) -> Probabilities:
        return self._booster.inplace_predict(features)
