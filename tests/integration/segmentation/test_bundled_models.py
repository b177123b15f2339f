import json
import os
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image

from benchmarks.robustness import PERTURBATIONS, measure_median_um
from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.errors import ModelError
from lymph_dicom.inference.model_card import open_model
from lymph_dicom.inference.runtime import load_cpu_network
from lymph_dicom.segmentation.base import DEFAULT_SEGMENTER_DIRECTORY, load_segmenter
from lymph_dicom.segmentation.label_images import segment_image
from lymph_dicom.slides.image_reader import read_image
from lymph_dicom.training.segmentation.metrics import score_image
from tests.support.environment import require_package, run_cli


@pytest.fixture(scope="module")
def segmenter():
    return load_segmenter(None)


@pytest.fixture(scope="module")
def tissue(data):
    return read_image(data / "nuclei/consep/images/test_1.jpg")


def test_default_segmenter_is_under_fifteen_megabytes():
    assert sum(file.stat().st_size for file in DEFAULT_SEGMENTER_DIRECTORY.iterdir()) < 15e6


def test_default_segmenter_scores_on_monuseg(data):
    scores = json.loads(run_cli("evaluate", "nuclei", data / "nuclei/test-monuseg.csv", "--json").stdout)
    assert len(scores["images"]) == 14
    assert scores["dice"] > 0.78
    assert scores["f1"] > 0.78
    assert scores["matched_diameter_error_percent"] < 6


@pytest.mark.parametrize("background", [(255, 255, 255), (243, 241, 245), (215, 210, 220)])
def test_segmenter_finds_no_nuclei_in_background(segmenter, background):
    noisy = np.random.default_rng(0).normal(background, 3, (600, 600, 3)).clip(0, 255).astype(np.uint8)
    assert not segment_image(noisy, 0.25, segmenter).any()


def test_segmenter_does_not_split_large_pale_nuclei(segmenter):
    phantom = draw_phantom(768, 0.25, 11)
    depth = cv2.distanceTransform((phantom.labels > 0).astype(np.uint8), cv2.DIST_L2, 3)
    clearing = (0.55 * np.clip((depth - 3) / 4, 0, 1))[..., None]
    pixels = (phantom.pixels * (1 - clearing) + np.array([215, 200, 230]) * clearing).astype(np.uint8)
    score = score_image(phantom.labels, segment_image(pixels, 0.25, segmenter))
    assert score.f1 > 0.95
    assert score.all_diameter_ratio == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("perturbation", PERTURBATIONS)
def test_median_diameter_is_stable_under_perturbation(segmenter, tissue, perturbation):
    changed_um = measure_median_um(*PERTURBATIONS[perturbation](tissue, 0.275), segmenter)
    assert changed_um == pytest.approx(measure_median_um(tissue, 0.275, segmenter), rel=0.04)


def test_segmenter_without_vnni_finds_same_nuclei(data, tmp_path):
    image = data / "nuclei/consep/images/test_1.jpg"
    labels = []
    for instructions in ("ALL", "AVX2"):
        environment = os.environ | {"ONEDNN_MAX_CPU_ISA": instructions}
        run_cli("segment", image, "--mpp", 0.275, "--out", tmp_path / instructions, env=environment)
        labels.append(np.asarray(Image.open(tmp_path / instructions / "test_1.png")))
    assert (labels[0].dtype, labels[0].shape[::-1]) == (np.uint16, Image.open(image).size)
    assert score_image(*labels).pq > 0.98


def test_pytorch_backend_agrees_with_int8(segmenter, tissue):
    require_package("segmentation_models_pytorch")
    from dataclasses import replace

    from lymph_dicom.inference.architectures import load_torch_network
    from lymph_dicom.training.trainer import get_training_device

    model = open_model(DEFAULT_SEGMENTER_DIRECTORY, "nuclei")
    network = load_torch_network(
        model.details["network"], model.get_file("network.safetensors"), str(get_training_device())
    )
    int8 = replace(segmenter, network=load_cpu_network(model.get_file("network.onnx")))
    score = score_image(
        *(segment_image(tissue, 0.275, backend) for backend in (int8, replace(int8, network=network)))
    )
    assert score.f1 > 0.93
    assert score.matched_diameter_ratio == pytest.approx(1, abs=0.01)


def test_load_segmenter_does_not_import_telemetry(tmp_path):
    script = (
        "import sys; from lymph_dicom.segmentation.base import load_segmenter; load_segmenter(None);"
        "print(*(name for name, module in sys.modules.items() if module))"
    )
    environment = os.environ | {"HOME": str(tmp_path)}
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=environment
    ).stdout
    assert "openvino" in loaded
    assert "telemetry" not in loaded


@pytest.mark.parametrize("file", ["network.onnx", "network.safetensors", "card.json"])
def test_load_segmenter_with_corrupt_file_raises_model_error(tmp_path, file):
    model = shutil.copytree(DEFAULT_SEGMENTER_DIRECTORY, tmp_path / "model")
    (model / file).write_bytes((model / file).read_bytes()[:-9])
    with pytest.raises(ModelError, match=file):
        load_segmenter(model)


def test_segment_command_overwrites_only_its_own_outputs(tmp_path):
    Image.fromarray(draw_phantom(128, 0.25, 5).pixels).save(image := tmp_path / "field.png")
    assert "--out" in run_cli("segment", image, "--mpp", 0.25, "--out", tmp_path, status=1).stderr
    for _ in range(2):
        run_cli("segment", image, "--mpp", 0.25, "--out", tmp_path / "labels")
    assert "0.6" in run_cli("segment", image, "--mpp", 25, "--out", tmp_path / "x", status=1).stderr
