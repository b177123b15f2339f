"""Images with every nucleus outlined, read from the rows of a manifest."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from PIL import Image
from skimage.measure import label

from lymph_dicom.errors import RegionError, SlideError
from lymph_dicom.geometry.types import Outlines, Rgb
from lymph_dicom.roi.formats.detection import read_annotation_file
from lymph_dicom.roi.polygons import repair_polygons
from lymph_dicom.segmentation.base import MAX_SEGMENTATION_MPP
from lymph_dicom.segmentation.label_images import create_label_image
from lymph_dicom.segmentation.postprocessing import Labels
from lymph_dicom.slides.image_reader import read_image
from lymph_dicom.utils.manifest import ManifestRow

COLUMNS = ("image", "labels", "mpp", "case")
LABEL_IMAGE_SUFFIXES = (".png", ".tif", ".tiff")
MAX_NUCLEUS_AREA_UM2 = 1000  # a larger outline is the annotated region, not a nucleus


@dataclass(frozen=True, eq=False)
class LabeledImage:
    pixels: Rgb
    labels: Labels  # consecutive from 1
    mpp: float
    source: str


def read_labeled_image(row: ManifestRow) -> LabeledImage:
    if row.mpp > MAX_SEGMENTATION_MPP:
        raise row.build_error(
            f"{row.mpp:g} µm/px is too coarse for nuclei. Give {MAX_SEGMENTATION_MPP} or finer."
        )
    try:
        pixels = read_image(row.resolve_path("image"))
        if row.resolve_path("labels").suffix.lower() in LABEL_IMAGE_SUFFIXES:
            labels = _read_label_image(row, pixels.shape[:2])
        else:
            labels = _rasterize_outlines(
                row.resolve_path("labels"), row.resolve_path("image").name, row.mpp, pixels.shape[:2]
            )
    except (SlideError, RegionError, OSError) as error:
        raise row.build_error(str(error)) from error
    label_values = np.union1d(labels, [0])
    return LabeledImage(pixels, np.searchsorted(label_values, labels).astype(np.int32), row.mpp, row.source)


def _read_label_image(row: ManifestRow, shape: tuple[int, int]) -> np.ndarray:
    with Image.open(row.resolve_path("labels")) as image:
        labels = np.asarray(image)
    if labels.shape != shape or labels.min() < 0:
        raise row.build_error(
            f"{row['labels']} must have one channel and the image's size, {shape[1]} × {shape[0]}, "
            "with 0 for the background."
        )
    _, component_count = label(labels, return_num=True)
    if component_count > 2 * len(np.unique(labels)) or np.unique(labels).tolist() == [0, 255]:
        raise row.build_error(
            f"{row['labels']} is a binary mask or a map of classes. Give each nucleus a distinct label."
        )
    return labels


def _rasterize_outlines(path: Path, image_name: str, mpp: float, shape: tuple[int, int]) -> Labels:
    annotations = read_annotation_file(path, image_name)
    polygons = [
        repair_polygons(annotation.polygons)
        for annotation in (*annotations.detections, *annotations.shapes)
        if not annotation.negative
    ]
    nuclei = [part for part in shapely.get_parts(polygons) if 0 < part.area * mpp**2 < MAX_NUCLEUS_AREA_UM2]
    outlines_px = Outlines.from_polygons([np.asarray(nucleus.exterior.coords) for nucleus in nuclei])
    labels = create_label_image(outlines_px, mpp=1, shape=shape)
    if not labels.any():
        raise RegionError(
            f"{path.name} outlines no nucleus on {image_name}. Give outlines in that image's pixels."
        )
    return labels
