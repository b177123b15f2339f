import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from lymph_dicom.errors import ModelError
from lymph_dicom.segmentation.base import load_segmenter
from lymph_dicom.segmentation.stardist import normalize_intensities
from lymph_dicom.slides.image_reader import read_image
from lymph_dicom.training.segmentation.metrics import score_image
from lymph_dicom.utils.manifest import read_manifest
from tests.support.environment import require_package, run_cli

require_package("stardist")


def test_stardist_segmenter_matches_stardist_package(manifest, tmp_path):
    from stardist.models import StarDist2D

    train = [sys.executable, "-m", "benchmarks.train_stardist", manifest, tmp_path / "star", "60"]
    subprocess.run(train, check=True, capture_output=True)
    image = read_manifest(manifest, ["image"])[0].resolve_path("image")
    run_cli("segment", image, "--mpp", 0.25, "--model", tmp_path / "star", "--out", tmp_path / "labels")

    (actual,) = (np.asarray(Image.open(path)) for path in (tmp_path / "labels").iterdir())
    expected, _ = StarDist2D(None, "star", tmp_path).predict_instances(
        normalize_intensities(read_image(image))
    )
    assert expected.any()
    assert score_image(expected, actual).dice > 0.9

    for weights in (tmp_path / "star").glob("*.h5"):
        weights.unlink()
    with pytest.raises(ModelError, match="no weights"):
        load_segmenter(tmp_path / "star")
