"""The reader for a plain image of one field, as a camera or a viewer saves it."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from lymph_dicom.geometry.types import PixelBox, Rgb
from lymph_dicom.slides.base import Level
from lymph_dicom.slides.errors import (
    CorruptSlideError,
    SlideLimitError,
    UnsupportedFormatError,
    build_grayscale_error,
)
from lymph_dicom.slides.formats import FORMAT_HINT
from lymph_dicom.slides.icc import convert_to_srgb, resolve_icc_profile
from lymph_dicom.slides.resampling import PyramidReader
from lymph_dicom.slides.validation import (
    MAX_PLAIN_IMAGE_PIXELS,
    MAX_UNTILED_TAG_MPP,
    PYRAMID_HINT,
    RESOLUTION_TAGS_NOTE,
    Mpp,
    resolve_mpp,
    validate_untiled_size,
    validate_white_level,
)

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")


class ImageReader(PyramidReader[Level]):
    """A slide with one level, whose pixels are in memory."""

    def __init__(
        self, pixels: Rgb, mpp: float | None, name: str = "image", header_mpp: Mpp | None = None
    ) -> None:
        base_mpp, self.notes = resolve_mpp(name, header_mpp, mpp)
        self.name, self.override_mpp, self._pixels = name, mpp, pixels
        self.levels = [Level(pixels.shape[1], pixels.shape[0], *base_mpp)]

    def _read_level(self, level: Level, box: PixelBox) -> Rgb:
        return self._pixels[box.top : box.bottom, box.left : box.right].copy()

    def close(self) -> None:
        """Do nothing: no file is open."""


def open_image(path: Path, mpp: float | None) -> ImageReader:
    """Open the plain image at `path`. `mpp` overrides its resolution tags."""
    pixels, dpi = _decode_image(path)
    header_mpp = (25_400 / dpi[0], 25_400 / dpi[1]) if min(dpi) > 25_400 / MAX_UNTILED_TAG_MPP else None
    reader = ImageReader(pixels, mpp, path.name, header_mpp)
    reader.notes = reader.notes or [RESOLUTION_TAGS_NOTE]
    return reader


def read_image(path: Path) -> Rgb:
    """Decode the image at `path` to sRGB, ignoring its EXIF orientation. Transparent pixels become white."""
    return _decode_image(path)[0]


def _decode_image(path: Path) -> tuple[Rgb, list[float]]:
    """Return the pixels, and the (x, y) dots per inch or zeros."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            validate_untiled_size(path.name, image.width, image.height)
            icc_profile, _ = resolve_icc_profile(image.info.get("icc_profile"))
            pixels = convert_to_srgb(_convert_to_rgb(image, path.name), icc_profile)
            return pixels, [float(value) for value in image.info.get("dpi", (0, 0))]
    except UnidentifiedImageError as error:
        raise UnsupportedFormatError(f"{path.name} is not in a supported format. {FORMAT_HINT}") from error
    except Image.DecompressionBombError as error:
        message = f"{path.name} is over the limit of {MAX_PLAIN_IMAGE_PIXELS:,} pixels. {PYRAMID_HINT}"
        raise SlideLimitError(message) from error
    except (OSError, ValueError, SyntaxError) as error:
        raise CorruptSlideError(f"{path.name} is damaged: {error}. Copy or save the file again.") from error


def _convert_to_rgb(image: Image.Image, name: str) -> Rgb:
    if Image.getmodebase(image.mode) == "L" and image.mode != "P":
        raise build_grayscale_error(name)
    is_16_bit = any(";16" in str(tile.args) for tile in getattr(image, "tile", []))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    if is_16_bit:
        validate_white_level(name, pixels)
    return pixels
