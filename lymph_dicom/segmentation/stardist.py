"""StarDist (Schmidt et al. 2018), through its own package. Requires the `stardist` extra."""

import json
import sys
import threading
from contextlib import redirect_stdout
from hashlib import sha256
from pathlib import Path

import numpy as np

from lymph_dicom.errors import ModelError, require_extra
from lymph_dicom.geometry.types import Rgb
from lymph_dicom.segmentation.postprocessing import Labels

PRETRAINED_NAME = "2D_versatile_he"
MIN_CONTRAST = 80  # gray levels; a larger stretch makes StarDist detect nuclei in background noise


def is_stardist(model: Path) -> bool:
    return model.name == PRETRAINED_NAME or (model / "config.json").is_file()


def normalize_intensities(pixels: Rgb) -> np.ndarray:
    """Stretch `pixels` between the percentiles that StarDist uses."""
    low, high = np.percentile(pixels[::2, ::2], [1, 99.8]).tolist()
    return (pixels - np.float32(high)) / max(high - low, MIN_CONTRAST) + 1


class StarDist:
    mpp = 0.25  # a StarDist directory stores no resolution; this is that of 2D_versatile_he

    def __init__(self, model: Path) -> None:
        require_extra("stardist", "stardist")
        if model.is_dir() and not any(model.glob("*.h5")):
            raise ModelError(
                f"{model} has no weights (*.h5). Give a StarDist directory whose training finished."
            )
        from stardist.models import StarDist2D

        try:
            with redirect_stdout(sys.stderr):  # it prints progress, and standard output may be JSON
                self._model = (
                    StarDist2D(None, name=model.resolve().name, basedir=model.resolve().parent)
                    if model.is_dir()
                    else StarDist2D.from_pretrained(PRETRAINED_NAME)
                )
        except Exception as error:  # Keras raises plain Exception for a failed download
            cause = str(error).partition("\n")[0][:160]
            raise ModelError(
                f"StarDist could not load {model.name} ({cause}). Give a complete StarDist directory."
            ) from error
        if self._model.config.n_channel_in != 3:
            raise ModelError(f"{model} is not for color images. Give a StarDist trained on H&E.")
        self.name = f"StarDist {model.name}"
        digest = sha256(json.dumps([float(threshold) for threshold in self._model.thresholds]).encode())
        for weights in self._model.keras_model.get_weights():
            digest.update(weights.tobytes())
        self.sha256 = digest.hexdigest()
        self._lock = threading.Lock()

    def label_nuclei(self, pixels: Rgb) -> Labels:
        with self._lock:
            labels, _ = self._model.predict_instances(normalize_intensities(pixels), show_tile_progress=False)
        return labels.astype(np.int32)
