"""The pixel spacing and channel order that TIFF files state in their metadata."""

import re
from contextlib import suppress
from typing import Any
from xml.etree.ElementTree import Element

from defusedxml import ElementTree
from tifffile import RESUNIT, TiffFile

from lymph_dicom.slides.validation import MAX_UNTILED_TAG_MPP, RESOLUTION_TAGS_NOTE, Mpp

_UM_PER_UNIT = {
    "nm": 1e-3, "µm": 1.0, "μm": 1.0, "\\u00b5m": 1.0, "um": 1.0, "micron": 1.0, "microns": 1.0, "mm": 1e3,
    "cm": 1e4, "m": 1e6, "in": 25_400.0, "inch": 25_400.0,
}  # fmt: skip
_UM_PER_RESOLUTION_UNIT = {
    RESUNIT.INCH: 25_400.0,
    RESUNIT.CENTIMETER: 1e4,
    RESUNIT.MILLIMETER: 1e3,
    RESUNIT.MICROMETER: 1.0,
}
# Aperio's and other writers' descriptions, Ventana's XMP and Akoya's XML.
_MPP_ENTRY = re.compile(r"\b(?:mpp|ScanRes|PixelSizeMicrons)\"?\s*[=:>]\s*\"?(\d+[.,]\d+)", re.IGNORECASE)
_OME_COLORS = (0xFF0000, 0x00FF00, 0x0000FF)


def find_ome_pixels(tiff: TiffFile, size_px: tuple[int, int]) -> Element | None:
    """Return the OME-XML Pixels element of the image with `size_px` (width, height), if there is one."""
    elements = ElementTree.fromstring(tiff.ome_metadata).iterfind(".//{*}Pixels") if tiff.ome_metadata else ()
    size = tuple(map(str, size_px))
    return next((pixels for pixels in elements if (pixels.get("SizeX"), pixels.get("SizeY")) == size), None)


def get_channel_order(ome_pixels: Element | None) -> list[int]:
    """Return the indices of the red, green and blue channels, by name or color, or else in stored order."""
    channels = [] if ome_pixels is None else ome_pixels.findall("{*}Channel")
    initials = [channel.get("Name", "")[:1].lower() for channel in channels]
    if sorted(initials) == ["b", "g", "r"]:
        return [initials.index(initial) for initial in "rgb"]
    colors = [int(channel.get("Color", -1)) >> 8 & 0xFFFFFF for channel in channels]
    return [colors.index(color) for color in _OME_COLORS] if set(colors) == set(_OME_COLORS) else [0, 1, 2]


def read_tiff_mpp(tiff: TiffFile, page: Any) -> tuple[Mpp | None, list[str]]:
    """Return the pixel spacing of `page` in µm from the most specific metadata, and notes for the result."""
    if (pixels := find_ome_pixels(tiff, (page.imagewidth, page.imagelength))) is not None:
        with suppress(KeyError, ValueError):
            mpp_x, mpp_y = (
                float(pixels.attrib[name]) * _UM_PER_UNIT[pixels.get(f"{name}Unit", "µm")]
                for name in ("PhysicalSizeX", "PhysicalSizeY")
            )
            return (mpp_x, mpp_y), []
    first_page = tiff.pages.first
    if entry := _MPP_ENTRY.search(
        f"{page.description} {first_page.description} {first_page.tags.valueof('XMP')}"
    ):
        mpp = float(entry[1].replace(",", "."))
        return (mpp, mpp), []
    imagej_unit_um = _UM_PER_UNIT.get(str((tiff.imagej_metadata or {}).get("unit")).lower())
    unit_um = imagej_unit_um or _UM_PER_RESOLUTION_UNIT.get(page.resolutionunit)
    if not (unit_um and "XResolution" in page.tags and min(page.resolution) > 0):
        return None, []
    mpp_x, mpp_y = (unit_um / pixels_per_unit for pixels_per_unit in page.resolution)
    if not (page.is_tiled or max(mpp_x, mpp_y) < MAX_UNTILED_TAG_MPP):
        return None, []
    return (mpp_x, mpp_y), [RESOLUTION_TAGS_NOTE]
