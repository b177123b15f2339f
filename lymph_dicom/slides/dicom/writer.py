"""Construction of whole-slide image headers, and a writer that streams frames to a file."""

import struct
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, BinaryIO

import numpy as np
from pydicom import Dataset, FileMetaDataset, dcmwrite, uid
from pydicom.valuerep import format_number_as_ds

from lymph_dicom import PRODUCT_NAME, __version__
from lymph_dicom.slides.dicom.instances import DEFAULT_ORIENTATION
from lymph_dicom.slides.icc import get_srgb_profile
from lymph_dicom.slides.validation import Mpp
from lymph_dicom.utils.dicom import ANIMAL_TYPE_2_KEYWORDS, TYPE_2_KEYWORDS, build_dataset

MAX_BASIC_TABLE_BYTES = 2**32 - 1

_LOSSY_METHODS = {uid.JPEGBaseline8Bit: "ISO_10918_1", uid.JPEG2000: "ISO_15444_1"}
_PIXEL_DATA_START = b"\xe0\x7f\x10\0OB\0\0\xff\xff\xff\xff"
_PIXEL_DATA_END = b"\xfe\xff\xdd\xe0\0\0\0\0"
_ITEM_HEADER, _ITEM_TAG = struct.Struct("<4sI"), b"\xfe\xff\0\xe0"
_WRITE_CHUNK_SIZE = 2**20


def build_slide_header(
    size_px: tuple[int, int],
    tile_size_px: tuple[int, int],
    mpp: Mpp,
    acquired_at: datetime,
    *,
    flavor: str = "VOLUME",
    is_resampled: bool = False,
    origin_mm: Sequence[float] = (0.0, 0.0),
    orientation: Sequence[float] = DEFAULT_ORIENTATION,
    icc_profile: bytes | None = None,
) -> Dataset:
    """Return a TILED_FULL brightfield header without UIDs, specimen or pixel encoding. Pairs are (x, y)."""
    image_type = [
        "DERIVED" if is_resampled else "ORIGINAL",
        "PRIMARY",
        flavor,
        "RESAMPLED" if is_resampled else "NONE",
    ]
    shows_label = "YES" if flavor in ("LABEL", "OVERVIEW") else "NO"
    optical_path = build_dataset(
        OpticalPathIdentifier="1",
        IlluminationTypeCodeSequence=[_build_code("111744", "DCM", "Brightfield illumination")],
        IlluminationColorCodeSequence=[_build_code("414298005", "SCT", "Full Spectrum")],
        ICCProfile=icc_profile or get_srgb_profile(),
    )
    measures = build_dataset(
        PixelSpacing=_format_decimals(mpp[1] / 1000, mpp[0] / 1000), SliceThickness="0.001"
    )
    shared_groups = build_dataset(
        PixelMeasuresSequence=[measures],
        WholeSlideMicroscopyImageFrameTypeSequence=[build_dataset(FrameType=image_type)],
        OpticalPathIdentificationSequence=[build_dataset(OpticalPathIdentifier="1")],
    )
    return build_dataset(
        **dict.fromkeys(TYPE_2_KEYWORDS, "") | {"StudyDate": f"{acquired_at:%Y%m%d}"},
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        Modality="SM",
        SeriesNumber=1,
        InstanceNumber=1,
        PositionReferenceIndicator="SLIDE_CORNER",
        IssuerOfTheContainerIdentifierSequence=[],
        ContainerTypeCodeSequence=[_build_code("433466003", "SCT", "Microscope slide")],
        Manufacturer=PRODUCT_NAME,
        ManufacturerModelName="Slide writer",  # the product's name here would identify a result object
        DeviceSerialNumber="1",
        SoftwareVersions=__version__,
        ContentDate=f"{acquired_at:%Y%m%d}",
        ContentTime=f"{acquired_at:%H%M%S}",
        AcquisitionDateTime=f"{acquired_at:%Y%m%d%H%M%S}",
        AcquisitionContextSequence=[],
        ImageType=image_type,
        VolumetricProperties="VOLUME",
        SpecimenLabelInImage=shows_label,
        BurnedInAnnotation=shows_label,
        FocusMethod="AUTO",
        ExtendedDepthOfField="NO",
        NumberOfOpticalPaths=1,
        OpticalPathSequence=[optical_path],
        TotalPixelMatrixColumns=size_px[0],
        TotalPixelMatrixRows=size_px[1],
        TotalPixelMatrixFocalPlanes=1,
        TotalPixelMatrixOriginSequence=[build_slide_position(origin_mm)],
        ImageOrientationSlide=_format_decimals(*orientation),
        ImagedVolumeWidth=size_px[0] * mpp[0] / 1000,
        ImagedVolumeHeight=size_px[1] * mpp[1] / 1000,
        ImagedVolumeDepth=1.0,
        Columns=tile_size_px[0],
        Rows=tile_size_px[1],
        NumberOfFrames=-(-size_px[0] // tile_size_px[0]) * -(-size_px[1] // tile_size_px[1]),
        DimensionOrganizationType="TILED_FULL",
        SharedFunctionalGroupsSequence=[shared_groups],
    )


def build_specimen(identifier: str, specimen_uid: str) -> Dataset:
    return build_dataset(
        SpecimenIdentifier=identifier,
        SpecimenUID=specimen_uid,
        IssuerOfTheSpecimenIdentifierSequence=[],
        SpecimenPreparationSequence=[],
    )


def build_slide_position(position_mm: Sequence[float], **attributes: Any) -> Dataset:
    x, y = _format_decimals(*position_mm)
    return build_dataset(XOffsetInSlideCoordinateSystem=x, YOffsetInSlideCoordinateSystem=y, **attributes)


def add_animal_attributes(dataset: Dataset) -> None:
    """Add, empty, the attributes that the standard requires of a patient with a species."""
    for keyword in ANIMAL_TYPE_2_KEYWORDS:
        if keyword not in dataset:
            setattr(dataset, keyword, None)


def set_pixel_encoding(dataset: Dataset, syntax: str, photometric: str) -> None:
    """Describe 8-bit color frames in the transfer `syntax`."""
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.UID(syntax)
    dataset.PhotometricInterpretation = photometric
    dataset.SamplesPerPixel, dataset.PlanarConfiguration, dataset.PixelRepresentation = 3, 0, 0
    dataset.BitsAllocated, dataset.BitsStored, dataset.HighBit = 8, 8, 7
    dataset.LossyImageCompression = "01" if syntax in _LOSSY_METHODS else "00"
    if syntax in _LOSSY_METHODS:
        dataset.LossyImageCompressionMethod = _LOSSY_METHODS[uid.UID(syntax)]


def set_compression_ratio(dataset: Dataset, compressed_size: int) -> None:
    """Record the ratio of a lossy image whose frames total `compressed_size` bytes, at a fixed width."""
    if dataset.LossyImageCompression == "01":
        ratio = 3 * dataset.Rows * dataset.Columns * dataset.NumberOfFrames / compressed_size
        dataset.LossyImageCompressionRatio = f"{ratio:016.2f}"


def write_instance(file: BinaryIO, header: Dataset, frames: Iterable[bytes], max_size: int) -> None:
    """Write `header` and the compressed `frames` to the seekable `file` as a stream.

    `max_size` is an upper bound on the bytes of `frames`. Above MAX_BASIC_TABLE_BYTES the extended offset
    table is written, which older software does not know. The header is written again after the last frame,
    so until then its values may be replaced by others of the same length.
    """
    frame_count = header.NumberOfFrames
    offsets, lengths = np.zeros((2, frame_count), "<u8")
    is_extended = max_size + (_ITEM_HEADER.size + 1) * frame_count > MAX_BASIC_TABLE_BYTES

    def write_header() -> None:
        """Write everything before the first frame. Its length does not depend on the frames."""
        if is_extended:
            header.ExtendedOffsetTable, header.ExtendedOffsetTableLengths = (
                offsets.tobytes(),
                lengths.tobytes(),
            )
        set_compression_ratio(header, max(1, int(lengths.sum())))
        file.seek(0)
        dcmwrite(file, header, enforce_file_format=True)
        basic_table = b"" if is_extended else offsets.astype("<u4").tobytes()
        file.write(_PIXEL_DATA_START + _ITEM_HEADER.pack(_ITEM_TAG, len(basic_table)) + basic_table)

    write_header()
    header_size = file.tell()
    buffer = bytearray()
    for index, frame in zip(range(frame_count), frames, strict=True):
        lengths[index] = length = len(frame) + len(frame) % 2
        buffer += _ITEM_HEADER.pack(_ITEM_TAG, length)
        buffer += frame.ljust(length, b"\0")
        if len(buffer) > _WRITE_CHUNK_SIZE:
            file.write(buffer)
            buffer = bytearray()
    file.write(buffer + _PIXEL_DATA_END)
    offsets[1:] = np.cumsum(lengths + _ITEM_HEADER.size)[:-1]
    write_header()
    assert file.tell() == header_size


def _format_decimals(*values: float) -> list[str]:
    return [format_number_as_ds(round(float(value), 12)) for value in values]


def _build_code(value: str, scheme: str, meaning: str) -> Dataset:
    return build_dataset(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)
