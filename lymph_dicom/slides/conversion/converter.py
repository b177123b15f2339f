"""Conversion of one slide to a DICOM pyramid.

wsidicomizer does the same job, but pins libraries that cannot be installed beside this package. Here
tifffile locates the compressed tiles, and they are streamed to the output one at a time.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import openslide
from pydicom import Dataset
from pydicom.misc import is_dicom
from tifffile import COMPRESSION

from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.slides.conversion.frames import FrameSource, copy_frames, encode_frames
from lymph_dicom.slides.conversion.identity import (
    SlideIdentity,
    build_identity_dataset,
    derive_container_id,
    derive_uid,
    hash_slide_files,
    parse_acquisition_time,
)
from lymph_dicom.slides.dicom.header import translate_read_errors
from lymph_dicom.slides.dicom.instances import read_instance_header
from lymph_dicom.slides.dicom.provenance import write_provenance
from lymph_dicom.slides.dicom.reader import DicomReader
from lymph_dicom.slides.dicom.writer import build_slide_header, set_pixel_encoding, write_instance
from lymph_dicom.slides.errors import RESEND_HINT, CorruptSlideError, UnsupportedFormatError
from lymph_dicom.slides.file_factory import open_non_dicom_file
from lymph_dicom.slides.image_reader import ImageReader
from lymph_dicom.slides.openslide_reader import OpenSlideReader, get_scanned_box, open_handle
from lymph_dicom.slides.resampling import PyramidReader
from lymph_dicom.slides.tiff.image import JPEG_2000_COMPRESSIONS
from lymph_dicom.slides.tiff.reader import TiffReader
from lymph_dicom.utils.files import open_atomic_writer

_TILE_SIZE_PX = 512, 512
_MAX_LEVEL_STEP = 4
_MAX_TOP_LEVEL_SIDE_PX = 1024
_LOSSY_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG, *JPEG_2000_COMPRESSIONS)
_ASSOCIATED_FLAVORS = {"label": "LABEL", "macro": "OVERVIEW"}  # a macro image usually shows the label too
# Other properties can name a patient or an operator.
_GEOMETRY_PROPERTY_PREFIXES = (
    "openslide.vendor", "openslide.bounds-", "openslide.mpp-", "openslide.level[0].width",
    "openslide.level[0].height", "hamamatsu.XOffset", "hamamatsu.YOffset", "lymph-dicom.crop-",
)  # fmt: skip


def convert_slide(
    slide: str | PathLike[str],
    output_directory: str | PathLike[str],
    *,
    patient_id: str = "",
    patient_name: str = "",
    accession: str = "",
    species: str = "",
    mpp: float | None = None,
    container_id: str | None = None,
    include_label: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> list[Path]:
    """Convert a slide to a DICOM pyramid, as `lymph-dicom convert` does.

    JPEG and JPEG 2000 tiles are copied without recompression where DICOM allows it. The UIDs derive from
    the file's content and the arguments, so converting it again gives the same instances.

    Parameters
    ----------
    slide : path
        A vendor file, a TIFF or a plain image. It is not modified.
    output_directory : path
        Created if it does not exist. Each file is named after its SOP Instance UID.
    patient_id, patient_name, accession, species : str, optional
        Written to the header, where they are empty by default. Slides with the same patient and
        `accession` form one study.
    mpp : float, optional
        The pixel spacing in µm. Overrides the value in the file; required if the file has none.
    container_id : str, optional
        The slide's identifier. By default, the file's name without its suffix.
    include_label : bool
        Whether to write the label and macro images, which may show a patient's name.
    progress : callable, optional
        Called with the completed and the total number of megapixels.

    Returns
    -------
    list of pathlib.Path
        The files that were written, finest level first.

    Raises
    ------
    SlideError, SettingsError
        If the slide cannot be read, or DICOM does not allow one of the identifiers.
    """
    slide, output_directory = Path(slide), Path(output_directory)
    identifiers = patient_id, patient_name, accession, species, container_id or derive_container_id(slide)
    identity = SlideIdentity(*(identifier.strip() for identifier in identifiers))
    with translate_read_errors(slide):
        if is_dicom(slide):
            raise UnsupportedFormatError(f"{slide.name} is a DICOM file already, and needs no conversion.")
    with ExitStack() as cleanup:
        reader = cleanup.enter_context(open_non_dicom_file(slide, mpp, prefer_tiff_reader=True))
        if isinstance(reader, TiffReader) and reader.levels[0].image.is_truncated:
            raise CorruptSlideError(f"{slide.name} is truncated. {RESEND_HINT}")
        output_directory.mkdir(parents=True, exist_ok=True)
        # The files appear together, so that a failed conversion leaves no partial pyramid.
        staging_directory = Path(cleanup.enter_context(TemporaryDirectory(prefix=".", dir=output_directory)))
        # Hashing takes about as long as copying, so the two run concurrently.
        content_hashes = cleanup.enter_context(ThreadPoolExecutor(1)).submit(hash_slide_files, slide)

        def get_identity(is_final: bool) -> Dataset:
            return build_identity_dataset(content_hashes.result() if is_final else [], identity, mpp)

        writer = _PyramidWriter(reader, get_identity, staging_directory, progress)
        writer.write_levels()
        if include_label and openslide.OpenSlide.detect_format(slide):
            writer.write_associated_images(cleanup.enter_context(open_handle(slide)))
        return [path.replace(output_directory / path.name) for path in writer.paths]


class _PyramidWriter:
    def __init__(
        self,
        reader: PyramidReader[Any],
        get_identity: Callable[[bool], Dataset],
        directory: Path,
        progress: Callable[[int, int], None] | None,
    ) -> None:
        self.paths: list[Path] = []
        self._reader, self._directory = reader, directory
        self._get_identity, self._progress = get_identity, progress
        self._base_level = reader.levels[0]
        self._properties = {
            key: value
            for key, value in reader.properties.items()
            if key.startswith(_GEOMETRY_PROPERTY_PREFIXES)
        }
        self._properties["lymph-dicom.source-name"] = reader.name
        self._box = PixelBox(0, 0, self._base_level.width, self._base_level.height)
        if isinstance(reader, OpenSlideReader):
            # OpenSlide's MRXS and SCN images are as large as the whole slide, and mostly empty.
            self._box = get_scanned_box(reader.properties)
            self._properties |= {
                "lymph-dicom.crop-x": str(self._box.left),
                "lymph-dicom.crop-y": str(self._box.top),
            }
        self._completed_px = 0

    def write_levels(self) -> None:
        """Write the base level, the coarser levels that can be copied, and those that are missing."""
        sources = self._list_copyable_levels()
        base, downsample = sources.pop(1, None) or self._encode_base_level(), 1
        self._write_image(base, "VOLUME")
        # wsidicom ignores a level whose tile size differs from the base level's.
        sources = {
            factor: source for factor, source in sources.items() if source.tile_size_px == base.tile_size_px
        }
        while sources or max(base.size_px) > downsample * _MAX_TOP_LEVEL_SIDE_PX:
            downsample = min([*sources, downsample * _MAX_LEVEL_STEP])
            source = sources.pop(downsample, None) or self._encode_coarser_level(base, downsample)
            self._write_image(source, "VOLUME", downsample)

    def write_associated_images(self, handle: openslide.OpenSlide) -> None:
        for name in sorted(_ASSOCIATED_FLAVORS.keys() & handle.associated_images.keys()):
            image = handle.associated_images[name].convert("RGB")
            source = encode_frames(
                ImageReader(np.asarray(image), 1), PixelBox(0, 0, *image.size), 1, image.size
            )
            self._write_image(source, _ASSOCIATED_FLAVORS[name])

    def _list_copyable_levels(self) -> dict[int, FrameSource]:
        """Return the levels by downsample factor. Viewers expect powers of two."""
        levels = self._reader.levels if isinstance(self._reader, TiffReader) else []
        factors = (level.mpp_x / self._base_level.mpp_x for level in levels)
        return {
            round(factor): source
            for level, factor in zip(levels, factors, strict=True)
            if math.log2(factor).is_integer()
            and not level.image.is_truncated
            and (source := copy_frames(level.image))
        }

    def _encode_base_level(self) -> FrameSource:
        reader = self._reader
        if isinstance(reader, TiffReader):
            is_lossless = reader.levels[0].image.page.compression not in _LOSSY_COMPRESSIONS
        else:
            is_lossless = isinstance(reader, ImageReader)
        return encode_frames(_view_stored_pixels(reader), self._box, 1, _TILE_SIZE_PX, is_lossless)

    def _encode_coarser_level(self, base: FrameSource, factor: int) -> FrameSource:
        """Downsample the source or the levels written so far, whichever has the coarser sufficient level."""
        readers: list[PyramidReader[Any]] = [
            DicomReader([read_instance_header(path) for path in self.paths], mpp=1)
        ]
        if isinstance(self._reader, TiffReader):  # OpenSlide's levels are not aligned with the cropped image
            readers.append(self._reader)
        reader = max(map(_view_stored_pixels, readers), key=lambda view: view.select_level(factor).mpp_x)
        box = PixelBox(0, 0, *(max(1, math.ceil(side / factor - 0.5)) for side in base.size_px))
        # A corrupt tile stays corrupt in the base level, where it fails only a run that needs it.
        return encode_frames(reader.tolerate_corruption(), box, factor, base.tile_size_px)

    def _write_image(self, source: FrameSource, flavor: str, downsample: int = 1) -> None:
        mpp_x, mpp_y = self._base_level.mpp_x, self._base_level.mpp_y
        is_tissue = flavor == "VOLUME"
        header = build_slide_header(
            source.size_px,
            source.tile_size_px,
            (mpp_x * downsample, mpp_y * downsample),
            parse_acquisition_time(self._reader.properties),
            flavor=flavor,
            is_resampled=downsample > 1,
            # Vendor files do not state a position in these coordinates. This one keeps them positive.
            origin_mm=(self._box.height * mpp_y / 1000, self._box.width * mpp_x / 1000),
            icc_profile=self._reader.icc_profile if is_tissue else None,
        )
        header.InstanceNumber = len(self.paths) + 1
        set_pixel_encoding(header, source.syntax, source.photometric)
        if is_tissue:
            write_provenance(header, self._properties, self._reader.notes)
        elif flavor == "LABEL":
            header.BarcodeValue = header.LabelText = ""

        def set_identity(is_final: bool) -> None:
            header.update(self._get_identity(is_final))
            header.SOPInstanceUID = derive_uid(header.SeriesInstanceUID, f"{flavor} {downsample}")

        def iter_frames() -> Iterator[bytes]:
            yield from self._report_progress(source)
            set_identity(is_final=True)

        set_identity(is_final=False)
        with open_atomic_writer(path := self._directory / "instance") as file:
            write_instance(file, header, iter_frames(), source.max_size)
        self.paths.append(path.rename(path.with_name(f"{header.SOPInstanceUID}.dcm")))

    def _report_progress(self, source: FrameSource) -> Iterator[bytes]:
        """Yield the frames of `source`. Progress is in megapixels, of which the base level has nearly all."""
        total_count = math.ceil(self._box.width * self._box.height / 1e6)
        for frame in source.frames:
            yield frame
            previous_count = self._completed_px // 10**6
            self._completed_px += source.tile_size_px[0] * source.tile_size_px[1]
            if self._progress and (completed_count := self._completed_px // 10**6) > previous_count:
                self._progress(min(completed_count, total_count), total_count)


def _view_stored_pixels(reader: PyramidReader[Any]) -> PyramidReader[Any]:
    """Return a view in which `mpp` is a downsample factor, and whose colors are not converted to sRGB."""
    view, base_level = copy(reader), reader.levels[0]
    view.icc_profile = None
    view.levels = [
        replace(level, mpp_x=level.mpp_x / base_level.mpp_x, mpp_y=level.mpp_y / base_level.mpp_y)
        for level in reader.levels
    ]
    return view
