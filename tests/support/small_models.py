"""A model for each analysis that trains in seconds. The data are synthetic or stand-ins."""

from types import SimpleNamespace

from lymph_dicom.training.classification.cross_validation import train_classifier
from lymph_dicom.training.classification.options import ClassifierTrainingOptions
from tests.support import environment, tissue_examples

RESNET_18, MOBILENET = "resnet18.a1_in1k", "mobilenetv3_large_100.ra_in1k"
SMALL_PATCHES = {"patch_um": 56, "input_px": 64, "frozen": True}


def train_small_model(kind, directory, sheets):
    """Return the `.model` directory, its training `.manifest` and the training `.report`."""
    environment.require_package("timm")
    manifest = sheets
    match kind:
        case "morphometry":
            options = {"search_count": 2}
        case "round-cell":
            options = {"encoders": [RESNET_18], **SMALL_PATCHES}
        case "mast-cell-grade":
            options = {"encoders": [RESNET_18, MOBILENET], **SMALL_PATCHES}
        case "follicular-grade":
            manifest, options = tissue_examples.write_blocks_manifest(directory), {"neighbor_count": 15}
        case "skin-tumour":
            manifest = tissue_examples.write_mosaics_manifest(directory, environment.require_test_data())
            options = {"encoders": [RESNET_18], **SMALL_PATCHES, "patch_um": tissue_examples.TILE_UM}
            options |= {"map_tile_px": 64, "map_learning_rate": 2e-3, "epoch_count": 3}
    report = train_classifier(
        kind,
        manifest,
        directory / "model",
        ClassifierTrainingOptions(fold_count=2, **options),
        lambda *_: None,
    )
    return SimpleNamespace(model=directory / "model", manifest=manifest, report=report)
