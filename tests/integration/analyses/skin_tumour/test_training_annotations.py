"""From annotation files to the tissue classes that the map learns."""

import numpy as np
import pytest
from PIL import Image

from lymph_dicom.analyses.skin_tumour.training_annotations import (
    UNLABELED,
    rasterize_annotations,
    read_annotations,
)
from lymph_dicom.errors import ManifestError
from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.training.classification.dataset import read_cohort
from tests.support import environment
from tests.support.tissue_examples import write_annotations, write_manifest

DIAGNOSES = ("melanoma", "Mast cell tumour")


def read_test_annotations(directory, **boxes_px):
    pixels = np.full((400, 600, 3), (220, 150, 190), np.uint8)
    pixels[:, 480:] = 250
    Image.fromarray(pixels).save(directory / "slide.png")
    write_annotations(directory / "marks.json", **boxes_px)
    row = {"image": "slide.png", "annotations": "marks.json", "label": DIAGNOSES[1], "mpp": 0.5, "case": 1}
    (example,) = read_cohort(write_manifest(directory / "slides.csv", [row]), classes=DIAGNOSES).examples
    return read_annotations(example, DIAGNOSES, background_mpp=2)


def test_read_annotations_layers_small_shapes_and_marks_background(tmp_path):
    boxes_px = {
        "Inflamm/Necrosis": (120, 120, 160, 160),
        "mast-cell tumour": (80, 80, 280, 280),
        "Dermis": (0, 0, 400, 400),
    }
    tissues = ["background", "dermis", "inflammation or necrosis", "tumour"]

    annotations = read_test_annotations(tmp_path, **boxes_px)

    areas_px = [annotations[name].area / 0.5**2 for name in tissues]
    assert areas_px == pytest.approx([120 * 400, 400**2 - 200**2, 40**2, 200**2 - 40**2])
    labels = rasterize_annotations(annotations, tissues, PixelBox(0, 0, 150, 100), 2)
    assert labels[35, [5, 25, 35, 110, 140]].tolist() == [1, 3, 2, UNLABELED, 0]


@pytest.mark.parametrize(("label", "message"), [("Dermis", "marks no tumour"), ("Melanoma", "contradicts")])
def test_read_annotations_rejects_label_conflict(tmp_path, label, message):
    with pytest.raises(ManifestError, match=message):
        read_test_annotations(tmp_path, **{label: (0, 0, 100, 100)})


def test_sampling_weights_increase_with_error():
    environment.require_package("timm")
    from lymph_dicom.analyses.skin_tumour.training_map import compute_sampling_weights

    perfect, fair, poor, absent = compute_sampling_weights(np.array([1, 0.7, 0.2, np.nan]))

    assert 0 < perfect < fair < poor < absent
