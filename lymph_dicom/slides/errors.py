"""The causes for which a slide is rejected."""

from lymph_dicom.errors import SlideError

RESEND_HINT = "Copy or send the file again, or export the slide again."


class NotASlideError(SlideError):
    """The input may be valid, but contains no tissue image."""


class UnsupportedFormatError(SlideError):
    """The file may be valid, but its format or pixel encoding is not supported."""


class CorruptSlideError(SlideError):
    """The file is truncated or malformed."""


class IncompleteSlideError(SlideError):
    """A file that belongs to the slide is missing."""


class AmbiguousSlideError(SlideError):
    """The input allows several slides, frame layouts or color spaces."""


class PixelSpacingError(SlideError):
    """The pixel spacing is missing or implausible. The `mpp` parameter overrides it."""


class LowResolutionError(SlideError):
    """The base level is too coarse for the analysis."""


class SlideLimitError(SlideError):
    """The slide exceeds a size limit."""


def build_grayscale_error(file_name: str) -> UnsupportedFormatError:
    return UnsupportedFormatError(
        f"{file_name} is a grayscale image. Specify a color image of the H&E slide."
    )
