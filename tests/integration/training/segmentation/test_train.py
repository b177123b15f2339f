import json

import pytest

import lymph_dicom
from lymph_dicom.errors import ModelError
from lymph_dicom.inference.model_card import BUNDLED_MODELS_DIRECTORY, open_model
from lymph_dicom.segmentation.base import DEFAULT_SEGMENTER_DIRECTORY, load_segmenter
from lymph_dicom.training.segmentation.options import SegmenterTrainingOptions
from tests.support.environment import require_package, run_cli

require_package("segmentation_models_pytorch")

from lymph_dicom.inference.architectures import build_module  # noqa: E402
from lymph_dicom.training import trainer  # noqa: E402
from lymph_dicom.training.segmentation.train import train_segmenter  # noqa: E402


def ignore_progress(completed_count, total_count):
    pass


def analyze_last_image(manifest, model):
    image = manifest.parent / manifest.read_text().splitlines()[-1].split(",")[0]
    return lymph_dicom.analyze(image, mpp=0.25, model=model).to_dict()


def test_train_fine_tune_writes_usable_model(manifest, tmp_path):
    command = ["train", "nuclei", manifest, "--out", tmp_path / "lab", "--fine-tune", "--steps", 4, "--json"]
    assert json.loads(run_cli(*command).stdout)["dice"] > 0.7
    result = analyze_last_image(manifest, tmp_path / "lab")
    assert result["model"]["name"] == "lab"
    assert result["model"]["sha256"] != load_segmenter(None).sha256
    with pytest.raises(ModelError, match="finished model"):
        train_segmenter(manifest, tmp_path / "lab", SegmenterTrainingOptions(), ignore_progress)


def test_train_interrupted_distillation_resumes_to_same_weights(manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_S", 0)
    teacher = BUNDLED_MODELS_DIRECTORY / "nuclei-unet"
    options = SegmenterTrainingOptions(
        start_from=DEFAULT_SEGMENTER_DIRECTORY,
        steps=4,
        learning_rate=1e-4,
        batch_size=2,
        teachers=(teacher,),
        unlabeled=manifest,
    )
    completed_steps = []

    def interrupt_second_step(completed_count, total_count):
        completed_steps.append(completed_count)
        if completed_count == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_segmenter(manifest, tmp_path / "resumed", options, interrupt_second_step)
    with pytest.raises(ModelError, match="not a model"):
        load_segmenter(tmp_path / "resumed")
    train_segmenter(manifest, tmp_path / "resumed", options, interrupt_second_step)
    train_segmenter(manifest, tmp_path / "whole", options, ignore_progress)

    assert completed_steps == [1, 2, 3, 4]
    resumed, whole = ((tmp_path / run / "network.safetensors").read_bytes() for run in ("resumed", "whole"))
    assert resumed == whole != (DEFAULT_SEGMENTER_DIRECTORY / "network.safetensors").read_bytes()
    assert open_model(tmp_path / "whole").details["training"]["teachers"] == [open_model(teacher).sha256]


def test_train_untrained_weights_write_no_card(manifest, tmp_path):
    options = SegmenterTrainingOptions("compact", "", steps=1)
    with pytest.raises(ModelError, match="F1"):
        train_segmenter(manifest, tmp_path / "random", options, ignore_progress)
    assert not (tmp_path / "random/card.json").exists()


def test_train_unet_plus_plus_with_components_finds_nuclei(manifest, tmp_path):
    options = SegmenterTrainingOptions(
        "unet++", "tu-mobilenetv3_large_100.ra_in1k", labeling="components", steps=60, crop_px=96
    )
    assert train_segmenter(manifest, tmp_path / "paper", options, ignore_progress)["dice"] > 0.5
    assert sum(analyze_last_image(manifest, tmp_path / "paper")["counts"].values()) > 10


def test_build_module_paper_encoder_has_published_size():
    network = build_module({"architecture": "unet++", "encoder": "tu-regnety_120", "outputs": 4})
    assert sum(weights.numel() for weights in network.encoder.parameters()) > 45e6
