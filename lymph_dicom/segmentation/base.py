"""The protocol that every segmenter implements, and the function that loads one."""

from pathlib import Path
from typing import Protocol

from lymph_dicom.geometry.types import Rgb
from lymph_dicom.inference.model_card import BUNDLED_MODELS_DIRECTORY
from lymph_dicom.segmentation.postprocessing import Labels

DEFAULT_SEGMENTER_DIRECTORY = BUNDLED_MODELS_DIRECTORY / "nuclei-compact"
MAX_SEGMENTATION_MPP = 0.6  # at a coarser spacing, a small nucleus is under seven pixels wide
SIZE_STEP_PX = 32  # the width and height of a segmenter's input are multiples of this


class Segmenter(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def sha256(self) -> str: ...

    @property
    def mpp(self) -> float: ...

    def label_nuclei(self, pixels: Rgb) -> Labels:
        """Return 0 for the background and a distinct positive label for each nucleus. Thread-safe."""


def load_segmenter(model: Path | None) -> Segmenter:
    """Load `model`: a directory from `train nuclei`, a StarDist directory or StarDist's pretrained name."""
    from lymph_dicom.segmentation.stardist import StarDist, is_stardist
    from lymph_dicom.segmentation.unet import Unet

    return (
        StarDist(model)
        if model and is_stardist(model)
        else Unet.from_directory(model or DEFAULT_SEGMENTER_DIRECTORY)
    )
