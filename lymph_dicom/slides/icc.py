"""Conversion of a scanner's colors to sRGB with the slide's ICC profile."""

from functools import lru_cache
from io import BytesIO

import cv2
import numpy as np
from PIL import Image, ImageCms

from lymph_dicom.geometry.types import Rgb

_PROFILE_ERRORS = (OSError, ValueError, ImageCms.PyCMSError)
_MAX_SRGB_DEVIATION = 2  # of 255; the rounding differences between versions of the sRGB profile


def resolve_icc_profile(profile: bytes | None) -> tuple[bytes | None, list[str]]:
    """Return `profile` if it is a usable RGB profile, or else None, and notes for the result."""
    if not profile:
        return None, []
    try:
        _build_transform(profile)
    except _PROFILE_ERRORS:
        return None, ["The slide's ICC profile is invalid, so its colors were read as sRGB."]
    return profile, []


def convert_to_srgb(pixels: Rgb, profile: bytes | None) -> Rgb:
    """Convert `pixels` from a `profile` that `resolve_icc_profile` accepted. sRGB pixels are not copied."""
    transform = _build_transform(profile) if profile else None
    return transform.convert_pixels(pixels) if transform else pixels


@lru_cache(maxsize=1)
def get_srgb_profile() -> bytes:
    """Return an sRGB profile whose bytes are the same on every call."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile[:24] + b"\x07\xd0\0\x01\0\x01" + bytes(6) + profile[36:]  # a fixed creation time


class _CachedTransform:
    """Applies `transform` through a table of all 24-bit colors, which is filled as the colors occur.

    The result is exact. A slide has few distinct colors, so most pixels cost one lookup.
    """

    def __init__(self, transform: ImageCms.ImageCmsTransform) -> None:
        self._transform = transform
        self._table = np.zeros(2**24, "<u4")  # RGBA, so 0 marks an unused entry

    def convert_pixels(self, pixels: Rgb) -> Rgb:
        colors = cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA).view("<u4").ravel()
        indices = colors & 0xFFFFFF
        converted = self._table.take(indices)
        missing = np.flatnonzero(converted == 0)
        if len(missing):
            image = Image.frombytes("RGBA", (len(missing), 1), colors[missing].tobytes())
            converted[missing] = np.frombuffer(self._transform.apply_in_place(image).tobytes(), "<u4")
            self._table[indices[missing]] = converted[missing]  # concurrent threads write equal values
        return np.asarray(
            cv2.cvtColor(converted.view(np.uint8).reshape(*pixels.shape[:2], 4), cv2.COLOR_RGBA2RGB)
        )


@lru_cache(maxsize=2)  # each table takes up to 64 MiB
def _build_transform(profile: bytes) -> _CachedTransform | None:
    """Return the transform from `profile` to sRGB, or None if `profile` is sRGB."""
    source = ImageCms.ImageCmsProfile(BytesIO(profile))
    # Converters embed the sRGB v4 preference profile to mean plain sRGB, although it remaps the gamut.
    if (source.profile.profile_description or "").startswith("sRGB"):
        return None
    transform = _CachedTransform(
        ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), "RGBA", "RGBA")
    )
    probe = (np.indices((6, 6, 6)).T.reshape(36, 6, 3) * 51).astype(np.uint8)
    deviation = np.abs(transform.convert_pixels(probe).astype(int) - probe).max()
    return transform if deviation > _MAX_SRGB_DEVIATION else None
