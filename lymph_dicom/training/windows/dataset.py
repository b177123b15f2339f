"""Reads the manifests of the window classifiers."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import shapely

from lymph_dicom.geometry.types import Points, Rgb
from lymph_dicom.segmentation.base import load_segmenter
from lymph_dicom.segmentation.mitoses import MAX_SLIDE_MPP, MODEL_MPP
from lymph_dicom.segmentation.tiling import find_nuclei
from lymph_dicom.slides.image_reader import ImageReader, read_image
from lymph_dicom.tissue.lymphoid import LymphoidClassifier, compute_nucleus_features
from lymph_dicom.utils.manifest import ManifestRow, read_manifest

TISSUE_COLUMNS = ("image", "label", "mpp", "case")
MITOSIS_COLUMNS = ("image", "mpp", "case")
TISSUE_LABELS = ("other", "lymphoid")
EDGE_MARGIN_UM = 5  # the fragments of nuclei at an image's edge would inflate the density


@dataclass(frozen=True, eq=False)
class TissueCase:
    """The means over all the images of one case and label."""

    is_lymphoid: bool
    texture_logit: float
    features_per_um2: np.ndarray

    def compute_logit(self, classifier: LymphoidClassifier) -> float:
        return float(
            self.texture_logit + self.features_per_um2 @ classifier.feature_weights + classifier.bias
        )


@dataclass(frozen=True, eq=False)
class MitosisImage:
    """An image at MODEL_MPP in which every mitotic figure is marked."""

    row: ManifestRow
    pixels: Rgb
    mitoses_px: Points
    nuclei_px: Points  # centroids, from the default segmenter


def read_resampled_image(row: ManifestRow) -> Rgb:
    """Return the image of `row` at MODEL_MPP."""
    scale = row.mpp / MODEL_MPP
    pixels = read_image(row.resolve_path("image"))
    return np.asarray(cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_LINEAR), np.uint8)


def is_lymphoid(row: ManifestRow) -> bool:
    """Return whether the `label` of `row` is "lymphoid"."""
    label = row["label"].casefold()
    if label not in TISSUE_LABELS:
        raise row.build_error(f"label is '{row['label']}'. Expected {' or '.join(TISSUE_LABELS)}.")
    return label == "lymphoid"


def measure_tissue_cases(rows: Sequence[ManifestRow], classifier: LymphoidClassifier) -> list[TissueCase]:
    """Segment the images of `rows`, score their texture with `classifier`, and pool them by case."""
    segmenter, measurements = load_segmenter(None), defaultdict(list)
    for row in rows:
        pixels = read_image(row.resolve_path("image"))
        slide = ImageReader(pixels, row.mpp)
        area_um = shapely.box(0, 0, *slide.size_um).buffer(-EDGE_MARGIN_UM)
        if area_um.is_empty:
            raise row.build_error(f"{row['image']} is under {2 * EDGE_MARGIN_UM} µm wide. Check its mpp.")
        nuclei = find_nuclei(slide, area_um, segmenter)
        features = compute_nucleus_features(nuclei.area_um2, nuclei.circularity).sum(0)
        texture_sum = classifier.score_texture(pixels, row.mpp).mean() * area_um.area
        measurements[is_lymphoid(row), row.case].append([area_um.area, texture_sum, *features])
    sums = [(label, np.sum(table, axis=0)) for (label, _), table in measurements.items()]
    return [TissueCase(label, totals[1] / totals[0], totals[2:] / totals[0]) for label, totals in sums]


def read_mitosis_images(
    rows: Sequence[ManifestRow], points_path: Path, progress: Callable[[int, int], None]
) -> list[MitosisImage]:
    """Read and segment the images of `rows`, with their marks from the CSV file `points_path`."""
    marks_px = _read_marks(points_path)
    segmenter, images = load_segmenter(None), []
    for row in rows:
        if row.mpp > MAX_SLIDE_MPP:
            raise row.build_error(f"mpp is {row.mpp:g}. Mitoses need {MAX_SLIDE_MPP} µm/px or finer.")
        pixels = read_resampled_image(row)
        slide = ImageReader(pixels, MODEL_MPP)
        nuclei = find_nuclei(slide, shapely.box(0, 0, *slide.size_um), segmenter)
        mitoses_px = np.reshape(marks_px[row.resolve_path("image").resolve()], (-1, 2)) * row.mpp / MODEL_MPP
        images.append(MitosisImage(row, pixels, mitoses_px, nuclei.centroid_um / MODEL_MPP))
        progress(len(images), len(rows))
    if not any(len(image.mitoses_px) for image in images):
        raise rows[0].build_error(f"{points_path} marks no mitosis in this or the other images.")
    return images


def _read_marks(path: Path) -> dict[Path, list[tuple[float, float]]]:
    """Return the x and y of each mitosis by image. Rows with another `label` are ordinary negatives."""
    marks_px = defaultdict(list)
    for row in read_manifest(path, ["image", "x", "y"]):
        try:
            x, y = (float(row[axis].replace(",", ".")) for axis in "xy")
        except ValueError:
            raise row.build_error(f"x and y are '{row['x']}' and '{row['y']}'. Expected pixels.") from None
        if (row.cells.get("label") or "mitosis").casefold() == "mitosis":
            marks_px[row.resolve_path("image").resolve()].append((x, y))
    return marks_px
