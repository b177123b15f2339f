"""A segmenter written by `train nuclei`, including the bundled ones."""

from dataclasses import dataclass
from pathlib import Path

from lymph_dicom.geometry.types import Rgb
from lymph_dicom.inference.model_card import open_model
from lymph_dicom.inference.runtime import Network, load_network
from lymph_dicom.segmentation.postprocessing import LABELING_METHODS, Labels

MODEL_TYPE = "nuclei"
NETWORK_NAME = "network"


@dataclass(frozen=True)
class Unet:
    name: str
    sha256: str
    mpp: float
    network: Network
    labeling_method: str
    outline_logit: float  # the foreground threshold, which determines every diameter

    @classmethod
    def from_directory(cls, path: Path) -> "Unet":
        model = open_model(path, MODEL_TYPE)
        details = model.details
        network = load_network(model, NETWORK_NAME, details["network"])
        return cls(
            model.name, model.sha256, details["mpp"], network, details["labelling"], details["outline_logit"]
        )

    def label_nuclei(self, pixels: Rgb) -> Labels:
        maps = self.network(pixels[None])[0]
        return LABELING_METHODS[self.labeling_method](maps, pixels.shape[:2], self.outline_logit)
