"""A writer of small synthetic DICOM slides, for the demo and the tests."""

from collections.abc import Sequence
from copy import deepcopy
from datetime import UTC, datetime
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

from lymph_dicom.geometry.types import Rgb
from lymph_dicom.slides.dicom.instances import DEFAULT_ORIENTATION
from lymph_dicom.slides.dicom.writer import (
    add_animal_attributes,
    build_slide_header,
    build_slide_position,
    build_specimen,
    set_compression_ratio,
    set_pixel_encoding,
)
from lymph_dicom.utils.dicom import TYPE_2_KEYWORDS, build_dataset

_PHOTOMETRIC = {uid.JPEGBaseline8Bit: "YBR_FULL_422", uid.JPEG2000Lossless: "YBR_RCT"}
_SCAN_KEYWORDS = (
    *TYPE_2_KEYWORDS, "StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID",
    "ContainerIdentifier", "SpecimenDescriptionSequence", "PatientSpeciesDescription",
    "PatientSpeciesCodeSequence",
)  # fmt: skip


def write_slide(path: Path, pixels: Rgb, mpp: float | tuple[float, float], **options: Any) -> Dataset:
    """Save `build_slide_dataset(pixels, mpp, **options)` at `path`, and return the dataset."""
    dataset = build_slide_dataset(pixels, mpp, **options)
    dataset.save_as(path, enforce_file_format=True)
    return dataset


def build_slide_dataset(
    pixels: Rgb,
    mpp: float | tuple[float, float],
    *,
    orientation: Sequence[float] = DEFAULT_ORIENTATION,
    origin_mm: tuple[float, float] = (0.0, 0.0),
    syntax: str = uid.ExplicitVRLittleEndian,
    tile_size: int = 256,
    matrix_size: tuple[int, int] | None = None,
    offset_px: tuple[int, int] = (0, 0),
    flavor: str = "VOLUME",
    like: Dataset | None = None,
    **attributes: Any,
) -> Dataset:
    """Build one instance from `pixels`. Pairs are (x, y). `syntax` is one that `encode_tile` supports.

    With `matrix_size` the level is sparse, and contains only `pixels`, at `offset_px`. With `like` it is
    another image of that instance's scan. `attributes` are DICOM keywords, such as PatientID; None
    removes one.
    """
    mpp_x, mpp_y = mpp if isinstance(mpp, tuple) else (mpp, mpp)
    width, height = matrix_size or (pixels.shape[1], pixels.shape[0])
    tiles = _split_tiles(pixels, offset_px, tile_size)
    now = datetime.now(UTC)
    dataset = build_slide_header(
        (width, height),
        (tile_size, tile_size),
        (mpp_x, mpp_y),
        now,
        flavor=flavor,
        origin_mm=origin_mm,
        orientation=orientation,
    )
    dataset.update(_build_identity())
    dataset.StudyTime = f"{now:%H%M%S}"
    if matrix_size:
        steps_mm = np.reshape(orientation, (2, 3))[:, :2] * [[mpp_x], [mpp_y]] / 1000
        _add_positions(dataset, {corner: origin_mm + np.array(corner) @ steps_mm for corner in tiles})
    _add_pixels(dataset, list(tiles.values()), uid.UID(syntax))
    if like is not None:
        attributes = {key: deepcopy(like.get(key)) for key in _SCAN_KEYWORDS} | attributes
    _set_attributes(dataset, attributes)
    return dataset


def encode_tile(tile: Rgb, syntax: str) -> bytes:
    """Encode `tile` in `syntax`: uncompressed, JPEG baseline, or lossless JPEG 2000 or JPEG-LS."""
    if syntax in (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian):
        return tile.tobytes()
    if syntax == uid.JPEGLSLossless:
        import jpeg_ls

        return bytes(jpeg_ls.encode_array(np.ascontiguousarray(tile), interleave_mode=2))
    formats: dict[str, dict[str, Any]] = {
        uid.JPEGBaseline8Bit: {"format": "JPEG", "quality": 92, "subsampling": "4:2:2"},
        uid.JPEG2000Lossless: {"format": "JPEG2000", "no_jp2": True, "mct": 1},
    }
    stream = BytesIO()
    Image.fromarray(tile).save(stream, **formats[syntax])
    return stream.getvalue()


def _split_tiles(pixels: Rgb, offset_px: tuple[int, int], size: int) -> dict[tuple[int, int], Rgb]:
    """Return padded tiles on the matrix's grid, keyed by top-left pixel, in row-major order."""
    (left, top), (height, width) = offset_px, pixels.shape[:2]
    padding = (top % size, -(top + height) % size), (left % size, -(left + width) % size), (0, 0)
    padded = np.pad(pixels, padding, constant_values=255)
    return {
        (left - left % size + x, top - top % size + y): padded[y : y + size, x : x + size]
        for y in range(0, padded.shape[0], size)
        for x in range(0, padded.shape[1], size)
    }


def _build_identity() -> Dataset:
    uid_keywords = "SOPInstanceUID", "StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"
    return build_dataset(
        **{keyword: uid.generate_uid() for keyword in uid_keywords},
        PatientID="PATIENT-1",
        ContainerIdentifier="SLIDE-1",
        SpecimenDescriptionSequence=[build_specimen("SPECIMEN-1", uid.generate_uid())],
        DimensionOrganizationSequence=[build_dataset(DimensionOrganizationUID=uid.generate_uid())],
    )


def _add_positions(dataset: Dataset, positions_mm: dict[tuple[int, int], Any]) -> None:
    dataset.DimensionOrganizationType = "TILED_SPARSE"
    dataset.DimensionIndexSequence = [
        build_dataset(
            DimensionOrganizationUID=dataset.DimensionOrganizationSequence[0].DimensionOrganizationUID,
            DimensionIndexPointer=f"{axis}PositionInTotalImagePixelMatrix",
            FunctionalGroupPointer="PlanePositionSlideSequence",
        )
        for axis in ("Row", "Column")
    ]
    first_left, first_top = min(positions_mm)
    dataset.PerFrameFunctionalGroupsSequence = []
    for (left, top), position_mm in positions_mm.items():
        position = build_slide_position(
            position_mm,
            ZOffsetInSlideCoordinateSystem="0",
            ColumnPositionInTotalImagePixelMatrix=left + 1,
            RowPositionInTotalImagePixelMatrix=top + 1,
        )
        index = [(top - first_top) // dataset.Rows + 1, (left - first_left) // dataset.Columns + 1]
        content = build_dataset(DimensionIndexValues=index)
        dataset.PerFrameFunctionalGroupsSequence.append(
            build_dataset(FrameContentSequence=[content], PlanePositionSlideSequence=[position])
        )


def _add_pixels(dataset: Dataset, tiles: list[Rgb], syntax: uid.UID) -> None:
    frames = [encode_tile(tile, syntax) for tile in tiles]
    dataset.NumberOfFrames = len(frames)
    set_pixel_encoding(dataset, syntax, _PHOTOMETRIC.get(syntax, "RGB"))
    set_compression_ratio(dataset, sum(map(len, frames)))
    dataset.add_new("PixelData", "OB", encapsulate(frames) if syntax.is_encapsulated else b"".join(frames))
    dataset["PixelData"].is_undefined_length = syntax.is_encapsulated


def _set_attributes(dataset: Dataset, attributes: dict[str, Any]) -> None:
    if (
        attributes.get("PatientSpeciesDescription") is not None
        or attributes.get("PatientSpeciesCodeSequence") is not None
    ):
        add_animal_attributes(dataset)
    for keyword, value in attributes.items():
        if value is None:
            dataset.pop(keyword, None)
        else:
            setattr(dataset, keyword, value)
    dataset.file_meta.MediaStorageSOPClassUID = dataset.get("SOPClassUID")
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.get("SOPInstanceUID")
