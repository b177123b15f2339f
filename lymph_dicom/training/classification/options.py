"""The options of classifier training. The CLI imports this module, so it imports no heavy library."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ClassifierTrainingOptions:
    """The defaults are the papers'. None selects a default that depends on the analysis."""

    species: str | None = None
    default_species: str = "dog"
    fold_count: int = 3
    seed: int = 0
    baseline_model: Path | None = None  # for DeLong's test
    # Networks
    encoders: Sequence[str] | None = None
    pretrained: bool = True
    frozen: bool = False
    epoch_count: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    patch_um: float | None = None
    input_px: int | None = None
    # round-cell and mast-cell-grade
    alexnet_weights: Path | None = None
    min_nuclear_cover: float = 0.2
    reference_image: Path | None = None
    # skin-tumour
    map_encoder: str = "resnet18.a1_in1k"
    map_mpp: float = 4.0
    map_tile_px: int = 512
    map_learning_rate: float = 1e-4
    # morphometry
    segmenter: Path | None = None
    search_count: int = 20
    # follicular-grade
    counted_class: str | None = None
    neighbor_count: int = 49
    max_block_count: int = 115
