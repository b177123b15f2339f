"""Synthetic models written by release 0.1.0. The networks are single layers with random weights."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lymph_dicom.analyses.base import AnalysisConfig
from lymph_dicom.analyses.common.trained_model import TrainedModel
from lymph_dicom.analyses.morphometry.analysis import TreeSettings
from lymph_dicom.analyses.morphometry.classifier import TreeClassifier
from lymph_dicom.analyses.registry import load_analysis
from lymph_dicom.training.classification.cross_validation import evaluate_classifier
from lymph_dicom.training.classification.options import ClassifierTrainingOptions
from tests.support import environment

MODELS = Path(__file__).parents[2] / "data/golden/models"
ENCODER = "resnet18.a1_in1k"
RELEASED_MODELS = {
    "follicular-grade": (
        "bd4d52cc253b765feab75f8bb7a9fa54f0cde864489548efe6c0e2f84fd73973",
        {"counted_class": "centroblast", "neighbours": "3", "most_blocks": "115 of 693"},
    ),
    "round-cell": (
        "ebb578c41832aa0163d1fd4c58097a7410b97812fef11aa3a895fdf2b013ee33",
        {"networks": ENCODER, "patch_um": "56.0", "least_nuclear_cover": "20%"},
    ),
    "mast-cell-grade": (
        "6c5d157893a728d6d471c393b5e68196b786b8e1a668c0973b1ef5119866f46c",
        {"networks": ", ".join([ENCODER] * 3), "patch_um": "56.0", "least_nuclear_cover": "20%"},
    ),
    "skin-tumour": (
        "83edbaa3a7059884841ee339bfd503a794045eb55a40dc2d15830d6c6afe7407",
        {"networks": f"{ENCODER} Unet, {ENCODER}", "map_mpp": "4", "patch_um": "128.0"},
    ),
}


@pytest.mark.parametrize("name", RELEASED_MODELS)
def test_released_card_loads_with_its_checksum_and_parameters(name):
    sha256, parameters = RELEASED_MODELS[name]

    metadata = load_analysis(AnalysisConfig(name, MODELS / name)).method

    assert metadata.model_sha256 == sha256
    assert metadata.parameters == {"species": "dog", "mpp": "0.5", **parameters}


def test_released_morphometry_card_loads_with_its_checksum_and_trees():
    """The model's copy of the segmenter is omitted for its size."""
    environment.require_package("xgboost")

    model = TrainedModel(AnalysisConfig("morphometry", MODELS / "morphometry"), TreeSettings)

    assert model.sha256 == "773ab40572d3eeafc5501e160360ca4813f2ae8217aab4318b3f80a266cad8fc"
    assert (model.settings.classes, model.settings.markers) == (("large cell", "small cell"), ("CD8", "CD56"))
    probabilities = TreeClassifier(model.path / "trees.json").predict_probabilities(np.full((1, 28), 100.0))
    assert probabilities[0] == pytest.approx([0.50177056, 0.49822944])


def test_released_held_out_record_supplies_predictions_for_training_images(tmp_path):
    lines = ["image,label,mpp,case"]
    for index in range(16):
        pixels = np.full((32, 32, 3), (200, 120, 180), np.uint8)
        pixels[: 2 * index + 1] = 70, 40, 130
        Image.fromarray(pixels).save(tmp_path / f"{index}.bmp")
        label = "centroblast" if index in (5, 8, 9, 11, 12, 13, 14, 15) else "other"
        lines.append(f"{index}.bmp,{label},0.5,case-{index}")
    (manifest := tmp_path / "blocks.csv").write_text("\n".join(lines))

    model = MODELS / "follicular-grade"
    report = evaluate_classifier(
        "follicular-grade", manifest, model, None, ClassifierTrainingOptions(), lambda *_: None
    )

    assert report["auc"] == pytest.approx(0.8046875)
    assert report["by_image"]["confusion"] == [[7, 1, 0], [2, 6, 0]]
