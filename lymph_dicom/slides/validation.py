"""Checks of a slide's size and pixel spacing. The spacing comes from the file or the user, never a guess."""

from collections.abc import Iterable

from lymph_dicom.geometry.types import Rgb
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.slides.errors import (
    LowResolutionError,
    PixelSpacingError,
    SlideLimitError,
    UnsupportedFormatError,
)

# Each limit is well above what scanners write.
MAX_SIDE_PX = 2_000_000
MAX_FRAMES = 4_000_000  # per level
MAX_FOCAL_PLANES = 100
MAX_TILE_SIDE_PX = 8192
MAX_FRAME_BYTES = 256 * 2**20
MAX_HEADER_BYTES = 2**30
MAX_PLAIN_IMAGE_PIXELS = 170_000_000
MIN_MPP, MAX_MPP = 0.05, 50.0
MAX_PIXEL_ASPECT_RATIO = 2.0
# The resolution tags of an untiled image are usually a print resolution, which is coarser than this.
MAX_UNTILED_TAG_MPP = 1.0

RETILE_HINT = "Export the slide with tiles of 256 to 1,024 pixels."
PYRAMID_HINT = "Save the image as a tiled, pyramidal TIFF."
RESOLUTION_TAGS_NOTE = "The scale is that of the image's resolution tags."
MPP_HINT = "Set mpp to the pixel size in µm (about 0.25 for a 40x scan, 0.5 for 20x)."

Mpp = tuple[float, float]  # x, y


def validate_limit(slide_name: str, quantity: str, value: int, limit: int, hint: str) -> None:
    """Raise SlideLimitError if `value`, a number of `quantity`, exceeds `limit`."""
    if value > limit:
        raise SlideLimitError(f"{slide_name} has {value:,} {quantity}, over the limit of {limit:,}. {hint}")


def validate_dimensions(slide_name: str, width: int, height: int) -> None:
    """Raise SlideLimitError if `width` or `height` exceeds MAX_SIDE_PX."""
    hint = "Export a part of the slide."
    validate_limit(slide_name, "pixels along one side", max(width, height), MAX_SIDE_PX, hint)


def validate_untiled_size(file_name: str, width: int, height: int) -> None:
    """Raise SlideLimitError if an image of `width` × `height` pixels is too large to decode at once."""
    validate_limit(file_name, "pixels", width * height, MAX_PLAIN_IMAGE_PIXELS, PYRAMID_HINT)


def validate_white_level(file_name: str, high_bytes: Rgb) -> None:
    """Raise UnsupportedFormatError if `high_bytes` shows that a 16-bit image uses only its low bits."""
    if high_bytes.max() < 64:
        raise UnsupportedFormatError(
            f"{file_name} uses 14 or fewer of its 16 bits, so its white level is unknown. Save it as 8-bit."
        )


def resolve_mpp(slide_name: str, header_mpp: Mpp | None, override_mpp: float | None) -> tuple[Mpp, list[str]]:
    """Return the base level's (x, y) spacing in µm/px, and notes for the result.

    `override_mpp` takes precedence over `header_mpp`. Raises PixelSpacingError if both are None, or if
    the selected value is implausible.
    """
    if override_mpp is not None:
        if not MIN_MPP <= override_mpp <= MAX_MPP:
            message = f"mpp must be between {MIN_MPP:g} and {MAX_MPP:g} µm/px, got {override_mpp:g}."
            raise PixelSpacingError(message, parameter="mpp")
        detail = (
            f"in place of the file's {format_mpp(header_mpp)}" if header_mpp else "since the file states none"
        )
        return (override_mpp, override_mpp), [
            f"The scale of {override_mpp:g} µm/px was given by hand, {detail}."
        ]
    if header_mpp is None:
        raise PixelSpacingError(f"{slide_name} states no pixel size. {MPP_HINT}", parameter="mpp")
    if not is_plausible_mpp(header_mpp):
        message = f"{slide_name} states an implausible pixel size, {format_mpp(header_mpp)}. {MPP_HINT}"
        raise PixelSpacingError(message, parameter="mpp")
    return header_mpp, []


def is_plausible_mpp(mpp: Mpp) -> bool:
    """Return whether `mpp` lies in [MIN_MPP, MAX_MPP] and within MAX_PIXEL_ASPECT_RATIO."""
    return min(mpp) >= MIN_MPP and max(mpp) <= min(MAX_MPP, MAX_PIXEL_ASPECT_RATIO * min(mpp))


def validate_resolution(slide: SlideReader, max_mpp: float) -> None:
    """Raise LowResolutionError if the base level of `slide` is coarser than `max_mpp`."""
    mpp = slide.levels[0].mpp_x, slide.levels[0].mpp_y
    if max(mpp) > max_mpp:
        message = (
            f"{slide.name} is too coarse to measure: its finest level has {format_mpp(mpp)}, and "
            f"{max_mpp:g} or finer is required. Scan the slide at a higher magnification, or set mpp if that "
            "pixel size is wrong."
        )
        raise LowResolutionError(" ".join([message, *slide.notes]), parameter="mpp")


def format_mpp(mpp: Iterable[float]) -> str:
    """Format `mpp` as "0.25 × 0.3 µm/px", or as one number if the pixels are square."""
    return " × ".join(dict.fromkeys(f"{spacing:.4g}" for spacing in mpp)) + " µm/px"
