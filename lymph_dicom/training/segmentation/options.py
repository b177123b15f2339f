"""Options of `train nuclei`."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class SegmenterTrainingOptions:
    architecture: str = "unet"
    encoder: str = "tu-resnet18.a1_in1k"
    pretrained: bool = True
    start_from: Path | None = None  # a model to fine-tune; its network replaces the three fields above
    labeling: str = "offsets"
    steps: int = 18_000
    learning_rate: float = 2e-3
    seed: int = 0
    batch_size: int = 8
    crop_px: int = 128
    teachers: tuple[Path, ...] = ()  # models whose mean output replaces the labels
    unlabeled: Path | None = None  # a manifest of images in the stain that the model will be used on


FINE_TUNING_OPTIONS = SegmenterTrainingOptions(steps=1500, learning_rate=3e-4)
