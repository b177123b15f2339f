"""Finds candidate mitotic figures among segmented nuclei."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from lymph_dicom.geometry.types import Points, Rgb
from lymph_dicom.inference.model_card import BUNDLED_MODELS_DIRECTORY, open_model
from lymph_dicom.inference.runtime import Network, load_network
from lymph_dicom.inference.windows import score_windows

MODEL_TYPE = "mitoses"
SCREEN_NAME, VERIFIER_NAME = "screen", "verifier"
DEFAULT_MITOSIS_MODEL = BUNDLED_MODELS_DIRECTORY / "mitoses"
MODEL_MPP = 0.25
MAX_SLIDE_MPP = 0.3  # the model was validated on scans of 0.23 to 0.25 µm/px only
WINDOW_PX = 48
# The segmenter may split one figure, and the two plates of an anaphase lie this far apart.
MIN_SEPARATION_UM = 10.0


@dataclass(frozen=True)
class MitosisClassifier:
    """A small screening network scores every nucleus, and a larger one verifies the few that pass."""

    name: str
    sha256: str
    screen: Network
    verifier: Network
    screen_threshold: float
    verifier_threshold: float

    @classmethod
    def from_directory(cls, path: Path | None = None) -> "MitosisClassifier":
        """Load the directory `path` that `train mitoses` wrote, or the bundled model."""
        model = open_model(path or DEFAULT_MITOSIS_MODEL, MODEL_TYPE)
        screen, verifier = (load_network(model, name) for name in (SCREEN_NAME, VERIFIER_NAME))
        thresholds = (model.details[key] for key in ("screen_threshold", "verifier_threshold"))
        return cls(model.name, model.sha256, screen, verifier, *thresholds)

    def score_nuclei(self, pixels: Rgb, centroids_px: Points) -> NDArray[np.float32]:
        """Return a score for each of `centroids_px` (x, y) in `pixels`, which are at MODEL_MPP. Thread-safe.

        A score is the verifier's logit above its threshold, or -inf where the screen rejected the nucleus.
        """
        passed = score_windows(self.screen, pixels, centroids_px, WINDOW_PX) > self.screen_threshold
        scores = np.full(len(centroids_px), -np.inf, np.float32)
        scores[passed] = score_windows(self.verifier, pixels, centroids_px[passed], WINDOW_PX)
        return scores - np.float32(self.verifier_threshold)


def select_mitoses(centroids_um: Points, scores: NDArray[np.floating]) -> NDArray[np.intp]:
    """Return the indices of the positive `scores` that no other within MIN_SEPARATION_UM exceeds."""
    indices = np.flatnonzero(scores > 0)
    indices = indices[np.argsort(-scores[indices], kind="stable")]
    points = shapely.points(centroids_um[indices])
    stronger, weaker = shapely.STRtree(points).query(points, "dwithin", MIN_SEPARATION_UM)
    return np.sort(np.delete(indices, weaker[weaker > stronger]))
