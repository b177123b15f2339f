import numpy as np
import pytest
from defusedxml import ElementTree
from PIL import Image
from skimage.measure import regionprops

from lymph_dicom.geometry.types import Outlines, PixelBox
from lymph_dicom.segmentation.label_images import create_label_image
from lymph_dicom.segmentation.measurement import measure_nuclei

IMAGE = "TCGA-HT-8564-01Z-00-DX1"


def measure_labels(labels, mpp=0.25):
    image = PixelBox(0, 0, *labels.shape[::-1])
    return measure_nuclei(labels.astype(np.int32), image, mpp, image)


def test_circularity_matches_scikit_image(data):
    labels = np.asarray(Image.open(data / f"nuclei/monuseg/labels/{IMAGE}.png"))
    pairs = [
        (
            measure_labels(np.pad(nucleus.image, 1)).circularity[0],
            (nucleus.solidity + nucleus.area / (np.pi / 4 * nucleus.feret_diameter_max**2)) / 2,
        )
        for nucleus in regionprops(labels)
        if nucleus.area > 100
    ]
    difference = np.subtract(*np.transpose(pairs))
    assert abs(difference.mean()) < 0.035
    assert difference.std() < 0.02


def test_area_matches_imagescope(data):
    root = ElementTree.parse(data / f"roi/imagescope/{IMAGE}.xml").getroot()
    ratios = []
    for region in root.iter("Region"):
        outline = np.array([[float(vertex.get(axis)) for axis in "XY"] for vertex in region.iter("Vertex")])
        if float(region.get("AreaMicrons")) > 10:
            labels = create_label_image(
                Outlines.from_polygons([outline - np.floor(outline.min(axis=0)) + 2]), 1, (150, 150)
            )
            area_um2 = measure_labels(labels, float(root.get("MicronsPerPixel"))).area_um2[0]
            ratios.append(area_um2 / float(region.get("AreaMicrons")))
    assert len(ratios) > 200
    assert np.median(ratios) == pytest.approx(1, abs=0.005)
    assert ratios == pytest.approx(np.ones(len(ratios)), abs=0.06)
