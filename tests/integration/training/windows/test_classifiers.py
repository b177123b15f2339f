import json
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import split_cases
from lymph_dicom.errors import ModelError
from lymph_dicom.segmentation.mitoses import MitosisClassifier
from lymph_dicom.slides.image_reader import read_image
from lymph_dicom.tissue.lymphoid import LymphoidClassifier
from lymph_dicom.training.windows.dataset import read_mitosis_images
from lymph_dicom.training.windows.metrics import score_mitoses
from lymph_dicom.utils.manifest import read_manifest
from tests.support.environment import require_package, run_cli


@pytest.fixture(scope="module")
def sample_manifest(data, tmp_path_factory):
    """Return a function that writes every `step`th row of a manifest of `split_cases`."""
    directory = tmp_path_factory.mktemp("manifests")
    split_cases.main(data, directory)

    def write_sample(name, step):
        header, *rows = (directory / f"{name}.csv").read_text().splitlines()
        (path := directory / f"{name}-{step}.csv").write_text("\n".join([header, *rows[::step]]))
        return path

    return write_sample


@pytest.fixture
def points(data):
    return data / "lymphoma/midog-points.csv"


def ignore_progress(completed_count, total_count):
    pass


def test_split_cases_shares_no_case_between_training_and_test(sample_manifest):
    training_cases, test_cases = (
        {row.case for row in read_manifest(sample_manifest(name, 1), ["case"])}
        for name in ("tissue-train", "tissue-test")
    )
    assert len(test_cases) > 100
    assert not training_cases & test_cases


def test_evaluate_tissue_bundled_model_separates_test_cases(sample_manifest):
    scores = json.loads(run_cli("evaluate", "tissue", sample_manifest("tissue-test", 5), "--json").stdout)
    assert scores["lymphoid_cases"] == 12
    assert scores["balanced_accuracy"] > 0.85


def test_evaluate_mitoses_bundled_model_finds_held_out_figures(sample_manifest, points):
    manifest = sample_manifest("midog-test-lymphoma", 4)
    scores = json.loads(run_cli("evaluate", "mitoses", manifest, "--points", points, "--json").stdout)
    assert scores["mitoses"] > 150
    assert scores["recall"] > 0.6
    assert scores["false_detections_per_mm2"] < 150


def test_score_mitoses_counts_unmarked_figure_as_false_detection(sample_manifest, points):
    rows = read_manifest(sample_manifest("midog-test-lymphoma", 30), ["image"])
    images = read_mitosis_images(rows, points, ignore_progress)
    classifier = MitosisClassifier.from_directory()
    marked = score_mitoses(images, classifier)
    for image in images:
        image.mitoses_px[:] = -100
    unmarked = score_mitoses(images, classifier)
    assert (
        unmarked["false_detections"] - marked["false_detections"]
        >= 0.9 * marked["recall"] * marked["mitoses"]
        > 5
    )
    assert unmarked["searched_area_mm2"] == pytest.approx(len(rows) * 0.022**2, rel=0.05)


def test_score_nuclei_is_independent_of_position(data):
    crops = [read_image(path) for path in sorted((data / "lymphoma/midog").glob("245-*.jpg"))[:10]]
    classifier = replace(MitosisClassifier.from_directory(), screen_threshold=-np.inf)
    centered = np.concatenate([classifier.score_nuclei(crop, np.array([[64.0, 64]])) for crop in crops])
    mosaic = np.pad(np.hstack(crops), [(5, 300), (211, 0), (0, 0)])
    shifted = classifier.score_nuclei(mosaic, np.array([[275.0 + 128 * index, 69] for index in range(10)]))
    assert np.ptp(centered) > 1
    assert shifted == pytest.approx(centered, abs=0.01)


def test_train_tissue_writes_usable_model(sample_manifest, tmp_path):
    require_package("segmentation_models_pytorch")
    from lymph_dicom.training.windows.tissue import train_tissue_classifier

    scores = train_tissue_classifier(
        sample_manifest("tissue-train", 6), tmp_path / "lab", 150, 32, 0, ignore_progress
    )
    assert scores["balanced_accuracy"] > 0.8
    assert LymphoidClassifier.from_directory(tmp_path / "lab").name == "lab"


def test_train_mitoses_untrained_weights_write_no_card(sample_manifest, points, tmp_path):
    require_package("segmentation_models_pytorch")
    from lymph_dicom.training.windows.mitoses import train_mitosis_classifier

    with pytest.raises(ModelError, match="false detections"):
        train_mitosis_classifier(
            sample_manifest("midog-train", 30), points, tmp_path / "lab", 2, 16, 0, ignore_progress
        )
    assert not (tmp_path / "lab/card.json").exists()
