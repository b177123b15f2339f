"""Label images at the resolution of the source image."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shapely
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from lymph_dicom import PRODUCT_NAME
from lymph_dicom.errors import SlideError
from lymph_dicom.geometry.polygons import rasterize_polygons
from lymph_dicom.geometry.types import Outlines, Rgb
from lymph_dicom.segmentation.base import MAX_SEGMENTATION_MPP, Segmenter
from lymph_dicom.segmentation.postprocessing import Labels
from lymph_dicom.segmentation.tiling import find_nuclei
from lymph_dicom.slides.image_reader import ImageReader
from lymph_dicom.slides.validation import validate_resolution


def segment_image(pixels: Rgb, mpp: float, segmenter: Segmenter) -> Labels:
    """Segment `pixels` with the same code as a slide, so that evaluation scores what is reported."""
    slide = ImageReader(pixels, mpp)
    validate_resolution(slide, MAX_SEGMENTATION_MPP)
    nuclei = find_nuclei(slide, shapely.box(0, 0, *slide.size_um), segmenter)
    return create_label_image(nuclei.outlines, mpp, pixels.shape[:2])


def create_label_image(outlines: Outlines, mpp: float, shape: tuple[int, int]) -> Labels:
    """Rasterize `outlines` into an image of `shape`; outline i gets the label i + 1."""
    labels = np.arange(1, len(outlines) + 1, dtype=np.int32)
    return rasterize_polygons(outlines.points_um / mpp, outlines.starts, labels, *shape[::-1])


def get_label_paths(image_paths: Sequence[Path], output_directory: Path) -> list[Path]:
    """Return each image's output path. A file from another program may be ground truth, and is retained."""
    label_paths: dict[Path, Path] = {}
    for image_path in image_paths:
        path = output_directory / f"{image_path.stem}.png"
        if path in label_paths or (path.exists() and not _is_own_output(path)):
            raise SlideError(
                f"The labels of {image_path} would overwrite {path}. Rename it, or choose another directory.",
                parameter="output_directory",
            )
        label_paths[path] = image_path
    return list(label_paths)


def save_labels(labels: Labels, path: Path) -> None:
    """Write `labels` as a 16-bit PNG file."""
    if labels.max() > np.iinfo(np.uint16).max:
        raise SlideError(f"{path.stem} has {labels.max():,} nuclei, too many for 16-bit labels. Use analyze.")
    metadata = PngInfo()
    metadata.add_text("Software", PRODUCT_NAME)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(labels.astype(np.uint16)).save(path, compress_level=1, pnginfo=metadata)


def _is_own_output(path: Path) -> bool:
    with Image.open(path) as image:
        return image.info.get("Software") == PRODUCT_NAME
