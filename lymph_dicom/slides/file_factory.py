"""Selection of the reader for a file that is not DICOM: OpenSlide, the TIFF reader or Pillow."""

import re
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any

import openslide
from tifffile import TiffFile

from lymph_dicom.slides.dicom.header import translate_read_errors
from lymph_dicom.slides.errors import CorruptSlideError, IncompleteSlideError, UnsupportedFormatError
from lymph_dicom.slides.focus import UNREAD_PLANES_NOTE
from lymph_dicom.slides.formats import EXPORT_HINT, UNSUPPORTED_FORMATS
from lymph_dicom.slides.image_reader import open_image
from lymph_dicom.slides.mirax import open_mirax
from lymph_dicom.slides.openslide_reader import (
    OpenSlideReader,
    get_property_mpp,
    get_scanned_box,
    open_handle,
)
from lymph_dicom.slides.resampling import PyramidReader
from lymph_dicom.slides.tiff.layout import read_layout
from lymph_dicom.slides.tiff.metadata import read_tiff_mpp
from lymph_dicom.slides.tiff.reader import TiffReader

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_VENTANA_OVERLAP = re.compile(r"""Overlap[XY]=["']-?0*[1-9]""")


def open_non_dicom_file(
    path: Path, mpp: float | None, prefer_tiff_reader: bool = False
) -> PyramidReader[Any]:
    """Open the vendor file or plain image at `path`.

    With `prefer_tiff_reader`, every file that TiffReader reads correctly gets that reader, which exposes
    the compressed tiles.
    """
    vendor, suffix = openslide.OpenSlide.detect_format(path), path.suffix.lower()
    if suffix in UNSUPPORTED_FORMATS and vendor in (None, "generic-tiff"):
        message = f"{path.name} is in the {UNSUPPORTED_FORMATS[suffix]} format, which is not supported."
        raise UnsupportedFormatError(f"{message} {EXPORT_HINT}")
    if suffix == ".mrxs" and not vendor:  # the file itself is only a JPEG preview
        raise IncompleteSlideError(
            f"{path.name} needs the directory {path.stem}, with Slidedat.ini, beside it. Copy that too."
        )
    with path.open("rb") as file:
        is_tiff = file.read(4) in _TIFF_SIGNATURES
    handle, rejection = None, None
    if vendor not in (None, "generic-tiff"):
        try:
            handle = open_handle(path)
        except UnsupportedFormatError as error:
            rejection = error
    reader: PyramidReader[Any] | None = None
    if handle and vendor == "mirax":
        reader = open_mirax(path, handle, mpp)
    elif is_tiff:
        # A vendor file that tifffile cannot parse is still read by OpenSlide.
        with suppress(CorruptSlideError, UnsupportedFormatError) if handle else nullcontext():
            reader = _open_tiff(path, vendor, handle, mpp, prefer_tiff_reader)
    if reader is None:
        if rejection:
            raise rejection
        reader = OpenSlideReader(path, handle or open_handle(path), mpp) if vendor else open_image(path, mpp)
    reader.paths = (path.absolute(),)
    return reader


def _open_tiff(
    path: Path,
    vendor: str | None,
    handle: openslide.OpenSlide | None,
    mpp: float | None,
    prefer_tiff_reader: bool,
) -> PyramidReader[Any] | None:
    """Return a reader that uses the TIFF structure of `path`, or None if only another library can read it."""
    with translate_read_errors(path), ExitStack() as cleanup:
        # tifffile would take a BIF file's pages for a stitched image, and relies on the suffix of NDPI.
        tiff = cleanup.enter_context(
            TiffFile(path, is_bif=False, is_ndpi=vendor == "hamamatsu", _multifile=False)
        )
        box = get_scanned_box(handle.properties) if handle else None
        size_px = (box.width, box.height) if box else None
        layout = read_layout(tiff, size_px) if _has_whole_levels(tiff, vendor, handle) else None
        if handle and not (layout and (prefer_tiff_reader or len(layout.levels[0]) > 1)):
            reader = OpenSlideReader(path, handle, mpp, read_tiff_mpp(tiff, tiff.pages.first))
            if not layout and any("Z" in series.axes for series in tiff.series):
                reader.notes = [*reader.notes, UNREAD_PLANES_NOTE]
            return reader
        if layout is None:
            return None
        properties = dict(handle.properties) if handle else {"openslide.vendor": vendor} if vendor else {}
        # The pages contain only the scanned area of OpenSlide's image.
        properties |= {
            f"lymph-dicom.crop-{axis}": properties.get(f"openslide.bounds-{axis}", "0") for axis in "xy"
        }
        tiff_reader = TiffReader(tiff, layout, mpp, properties, get_property_mpp(properties))
        cleanup.pop_all()
        return tiff_reader


def _has_whole_levels(tiff: TiffFile, vendor: str | None, handle: openslide.OpenSlide | None) -> bool:
    """Return whether the pages of `tiff` are correct images without OpenSlide's stitching and positioning."""
    if vendor == "ventana":
        return not any(_VENTANA_OVERLAP.search(str(page.aspage().tags.valueof("XMP"))) for page in tiff.pages)
    if vendor == "leica":  # only OpenSlide tells the scanned area from the macro image
        return handle is not None
    return vendor in ("aperio", "hamamatsu", "philips", "generic-tiff", None)
