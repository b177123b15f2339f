"""What `train` and `evaluate` report, reject and save."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from lymph_dicom.analyses.common.trained_model import NetworkSpec
from lymph_dicom.errors import ManifestError, ModelError
from lymph_dicom.training.classification.cross_validation import evaluate_classifier, train_classifier
from lymph_dicom.training.classification.dataset import read_cohort
from lymph_dicom.training.classification.held_out import open_trained_model
from lymph_dicom.training.classification.options import ClassifierTrainingOptions
from tests.support import environment, tissue_examples
from tests.support.tissue_examples import MPP, make_cell_sheet, write_manifest


def ignore_progress(*_):
    pass


def run_evaluation(kind, manifest, model, **options):
    return evaluate_classifier(
        kind, manifest, model, None, ClassifierTrainingOptions(**options), ignore_progress
    )


@pytest.fixture(scope="module")
def new_cases(tmp_path_factory):
    return tissue_examples.write_sheets_manifest(
        tmp_path_factory.mktemp("new"), first_seed=50, cases=2, images=1
    )


def test_train_and_evaluate_commands_report_scores_and_plots(trained, tmp_path):
    manifest, model = trained("follicular-grade").manifest, tmp_path / "model"

    report = json.loads(
        environment.run_cli("train", "follicular-grade", manifest, "--out", model, "--json").stdout
    )
    table = environment.run_cli("evaluate", "follicular-grade", manifest, "--model", model).stdout

    assert min(report["auc"], report["accuracy"], *report["f1"].values()) > 0.9
    assert (report["cases"], report["unit"], report["by_image"]["count"]) == (4, "image", 216)
    assert [Image.open(path).format for path in report["pictures"]] == ["PNG", "PNG"]
    assert f"{report['auc']:.3f}" in table
    assert "trained on 216 of these images, so their predictions are those of its cross-validation" in table


def test_cross_validation_with_case_specific_labels_scores_at_chance(tmp_path):
    """Each case has a color of its own, so a split by image would score 1."""
    rows = []
    for case, color in enumerate(
        np.random.default_rng(0).permutation(np.indices((4, 4, 4)).reshape(3, -1).T)[:24]
    ):
        for number in range(6):
            pixels = np.full((32, 32, 3), 64 * color + number, np.uint8)
            Image.fromarray(pixels).save(tmp_path / (name := f"{case}-{number}.png"))
            rows.append(
                {"image": name, "label": "ab"[case % 2], "mpp": MPP, "case": f"{'cC'[number % 2]}{case}"}
            )

    report = run_evaluation(
        "follicular-grade", write_manifest(tmp_path / "cases.csv", rows), None, neighbor_count=3
    )

    assert (report["cases"], report["unit"]) == (24, "case")
    assert report["auc"] < 0.7


@pytest.mark.parametrize("kind", ["morphometry", "round-cell"])
def test_evaluate_saved_model_scores_new_cases_against_baseline(trained, new_cases, kind):
    other = trained("mast-cell-grade").model

    report = run_evaluation(kind, new_cases, trained(kind).model, baseline_model=other)

    assert (report["auc"], report["accuracy"], report["cases"], report["notes"]) == (1, 1, 4, [])
    assert report["comparisons"][str(other)]["by_image"]["count"] == 4


def test_evaluate_omits_new_images_of_training_cases(trained, new_cases):
    model, text = trained("round-cell").model, new_cases.read_text()
    (some := new_cases.with_name("some.csv")).write_text(text.replace("large cell 50.0", "Large Cell 1.0"))
    (every := new_cases.with_name("every.csv")).write_text(text.replace(" 50.", " 1."))

    assert run_evaluation("round-cell", some, model)["by_image"]["count"] == 3
    with pytest.raises(ManifestError, match="Every case"):
        run_evaluation("round-cell", every, model)


def test_morphometry_report_has_gains_f_tests_and_marker_comparison(trained):
    report = trained("morphometry").report

    tests = {test["feature"]: test for test in report["f_tests"]}
    assert len(tests) == 28
    assert tests["area_mean_um2"]["p"] < 1e-6 < tests["orientation_mean_deg"]["p"]
    assert sum(report["gain"].values()) == pytest.approx(1)
    assert "CD8" not in report["gain_with_markers"]  # every case is positive
    assert report["comparisons"]["the same with markers"]["by_case"]["count"] == 8


def test_ensemble_report_compares_each_member(trained):
    assert len(trained("mast-cell-grade").report["comparisons"]) == 2


def test_skin_report_has_iou_per_tissue_class(trained):
    assert list(trained("skin-tumour").report["tissue_iou"]) == ["background", "dermis", "tumour"]


def test_cpu_runtime_matches_pytorch(trained):
    model = open_trained_model(trained("round-cell").model)
    from lymph_dicom.inference.architectures import load_torch_network

    member = NetworkSpec(
        **json.loads((model.path / "card.json").read_text())["details"]["settings"]["members"][0]
    )
    pixels = np.stack([make_cell_sheet(kind)[:64, :64] for kind in tissue_examples.DIAMETERS_UM])

    expected = load_torch_network(
        member.model_dump(), model.directory.get_file("member-1.safetensors"), "cpu"
    )(pixels)
    assert model.load_network(member)(pixels) == pytest.approx(expected, abs=1e-2)


def test_fine_tuning_from_random_weights_separates_classes(sheets):
    environment.require_package("timm")
    options = {
        "encoders": ["test_resnet"],
        "pretrained": False,
        "patch_um": 56,
        "input_px": 48,
        "batch_size": 8,
    }

    report = run_evaluation(
        "round-cell", sheets, None, fold_count=2, epoch_count=15, learning_rate=3e-3, **options
    )

    assert report["by_image"]["auc"] > 0.9


def test_default_encoders_have_published_parameter_counts():
    environment.require_package("timm")
    import torch

    from lymph_dicom.analyses.round_cell.training import MastCellTrainer, RoundCellTrainer
    from lymph_dicom.analyses.skin_tumour.training import PAPER_ENCODER
    from lymph_dicom.inference.architectures import build_module
    from lymph_dicom.training.classification.patch_classifier import build_classifier_spec

    millions = []
    for encoder in (*RoundCellTrainer.paper_encoders, *MastCellTrainer.paper_encoders, PAPER_ENCODER):
        member = build_classifier_spec("network", encoder, 1000, ClassifierTrainingOptions())
        with torch.device("meta"):
            module = build_module(member.model_dump()).eval()
            assert module(torch.zeros(1, 3, member.input_px, member.input_px)).shape == (1, 1000)
        millions.append(round(sum(weights.numel() for weights in module.parameters()) / 1e6))

    assert millions == [61, 61, 24, 26, 30]  # as published for AlexNet, Inception v3, ResNet-50 and B5


def test_alexnet_loads_given_weights(tmp_path):
    environment.require_package("timm")
    import torchvision
    from safetensors.torch import save_file

    from lymph_dicom.training.classification.patch_classifier import (
        build_classifier_spec,
        create_patch_trainer,
    )
    from lymph_dicom.training.classification.torch_utils import PatchDataset, Schedule

    weights = {name: tensor.half() for name, tensor in torchvision.models.alexnet().state_dict().items()}
    save_file(weights, tmp_path / "alexnet.safetensors")
    options = ClassifierTrainingOptions(alexnet_weights=tmp_path / "alexnet.safetensors")
    patches = PatchDataset(None, ("a", "b"), *[np.arange(2)] * 3)
    member, no_steps = build_classifier_spec("network", "alexnet", 2, options), Schedule(0, 2, 1e-3, 0)

    started = create_patch_trainer(member, patches, no_steps, options, ignore_progress).fit(np.arange(2))

    assert started.body.features[0].weight.half().equal(weights["features.0.weight"])
    options.alexnet_weights.write_text("no weights")
    with pytest.raises(ModelError, match="safetensors"):
        create_patch_trainer(member, patches, no_steps, options, ignore_progress)


def test_load_analysis_imports_no_pytorch(trained):
    loads = [
        f"load_analysis(AnalysisConfig({kind!r}, Path({str(trained(kind).model)!r})))"
        for kind in ("morphometry", "round-cell")
    ]
    script = [
        "import sys; from pathlib import Path",
        "from lymph_dicom.analyses.registry import AnalysisConfig, load_analysis",
        *loads,
        "assert 'torch' not in sys.modules",
    ]

    subprocess.run([sys.executable, "-c", "\n".join(script)], check=True)


@pytest.fixture
def rows(tmp_path):
    for number in range(4):
        Image.fromarray(make_cell_sheet("small cell")[number : number + 40, :40]).save(
            tmp_path / f"{number}.png"
        )
    return [
        {"image": f"{n}.png", "label": "ab"[n // 2], "mpp": MPP, "case": n, "species": ""} for n in range(4)
    ]


def test_read_cohort_merges_label_spellings(tmp_path, rows):
    for row, label in zip(rows, ["Mast cell", "MAST-CELL", "CD20+", "cd20-"], strict=True):
        row["label"] = label

    cohort = read_cohort(write_manifest(tmp_path / "cases.csv", rows))

    assert [cohort.classes[label] for label in cohort.labels] == ["Mast cell", "Mast cell", "CD20+", "cd20-"]


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("follicular-grade", {"image": "0.png"}, "line 5: the image is the same as on line 2"),
        ("follicular-grade", {"case": 2}, "too few cases of 'b'"),
        ("follicular-grade", {"mpp": ""}, "line 5: 3.png .* mpp column"),
        ("follicular-grade", {"mpp": 2}, "line 5: the image has 2 µm/px"),
        ("follicular-grade", {"mpp": 0.25}, "line 5: the image is smaller than a block of 14.7 µm"),
        ("follicular-grade", {"label": "Indeterminate"}, "reserved"),
        ("follicular-grade", {"species": "Felis catus"}, "mixes the species cat and dog"),
        ("follicular-grade", {}, "too few for 49 neighbors"),
        ("morphometry", {"species": "dog"}, "no field with enough nuclei"),
        ("skin-tumour", {}, "no header with the columns image, label, case, annotations"),
    ],
)
def test_train_with_invalid_manifest_raises_and_writes_nothing(tmp_path, rows, kind, change, message):
    environment.require_package("timm")
    rows[-1] |= change

    with pytest.raises(ManifestError, match=message):
        train_classifier(
            kind,
            write_manifest(tmp_path / "cases.csv", rows),
            tmp_path / "out",
            ClassifierTrainingOptions(species="dog"),
            ignore_progress,
        )
    assert list((tmp_path / "out").iterdir()) == []


def test_saved_model_rejects_overwrite_and_unknown_class(trained, sheets):
    blocks = trained("follicular-grade")

    with pytest.raises(ModelError, match="finished model"):
        train_classifier(
            "follicular-grade", blocks.manifest, blocks.model, ClassifierTrainingOptions(), ignore_progress
        )
    with pytest.raises(ManifestError, match="no class 'small cell'"):
        run_evaluation("follicular-grade", sheets, blocks.model)


def test_train_command_queues_no_onnxruntime_telemetry(sheets, tmp_path):
    """Unless disabled, importing onnxruntime creates a device ID and an event queue in the user's cache."""
    environment.require_package("timm")
    variables = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    variables |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / ".cache")}
    options = ["--encoder", "test_resnet", "--no-pretrained", "--epochs", 1, "--input-px", 32, "--folds", 2]

    environment.run_cli("train", "round-cell", sheets, "--out", tmp_path / "model", *options, env=variables)

    assert (tmp_path / "model/member-1.onnx").exists()
    assert list(tmp_path.rglob("*onnxruntime*")) == []
