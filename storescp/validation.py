"""Validates a received file, and computes the fingerprint that identifies its content."""

import hashlib
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from pydicom import Dataset
from pydicom.datadict import tag_for_keyword
from pydicom.dataelem import RawDataElement
from pydicom.errors import BytesLengthException, InvalidDicomError
from pydicom.tag import Tag
from pydicom.uid import ImplicitVRLittleEndian
from pynetdicom.dsutils import split_dataset

from storescp.errors import DATASET_MISMATCH, MalformedDatasetError, StoreError
from storescp.parser import PIXEL_DATA_TAG, Element, iter_elements
from storescp.sop_classes import SLIDE_SOP_CLASS, STORAGE_SYNTAXES

HASH_CHUNK_SIZE = 1 << 20

_UID_KEYWORDS = ("SOPClassUID", "SOPInstanceUID", "StudyInstanceUID", "SeriesInstanceUID")
_SUMMARY_KEYWORDS = (
    *_UID_KEYWORDS,
    *("SpecificCharacterSet", "PatientID", "AccessionNumber", "ManufacturerModelName"),
    *("Rows", "Columns", "SamplesPerPixel", "BitsAllocated", "NumberOfFrames", "PhotometricInterpretation"),
)
# An archive may add or rewrite these attributes without creating another instance.
_VOLATILE_KEYWORDS = (
    *("RetrieveAETitle", "InstanceAvailability", "InstanceCoercionDateTime"),
    *("ExtendedOffsetTable", "ExtendedOffsetTableLengths", "DataSetTrailingPadding"),
)
_SUMMARY_TAGS = frozenset(map(tag_for_keyword, _SUMMARY_KEYWORDS))
_VOLATILE_TAGS = frozenset(map(tag_for_keyword, _VOLATILE_KEYWORDS))


@dataclass(frozen=True)
class InstanceSummary:
    header: Dataset  # only the top-level attributes in _SUMMARY_KEYWORDS
    file_meta: Dataset
    pixel_bytes: int
    fragment_count: int | None  # None unless the pixel data is encapsulated

    def get_text(self, keyword: str) -> str:
        return str(self.header.get(keyword) or "")


@contextmanager
def _open_elements(
    path: Path, enter_sequences: bool
) -> Iterator[tuple[BinaryIO, Dataset, Iterator[Element]]]:
    try:
        file_meta, offset = split_dataset(path)
    except (InvalidDicomError, struct.error) as error:
        raise MalformedDatasetError("The file is not DICOM") from error
    is_implicit_vr = file_meta.get("TransferSyntaxUID") == ImplicitVRLittleEndian
    with path.open("rb", buffering=4096) as file:
        file.seek(offset)
        yield file, file_meta, iter_elements(file, is_implicit_vr, enter_sequences=enter_sequences)


def read_instance_summary(path: Path) -> InstanceSummary:
    """Parse the file at `path` to its end. Raises StoreError if it is truncated or malformed."""
    header, pixel_bytes, item_count = Dataset(), 0, 0
    with _open_elements(path, enter_sequences=False) as (file, file_meta, elements):
        for tag, offset, length, parent_tags in elements:
            if parent_tags:
                item_count += parent_tags == (PIXEL_DATA_TAG,)
            elif tag == PIXEL_DATA_TAG:
                pixel_bytes = length
            elif tag in _SUMMARY_TAGS:
                file.seek(offset)
                value = file.read(min(length, 256))
                header[tag] = RawDataElement(Tag(tag), None, len(value), value, offset, True, True)
    # The first item is the offset table.
    return InstanceSummary(header, file_meta, pixel_bytes, item_count - 1 if item_count else None)


def is_uid(text: str) -> bool:
    """Test `text` more loosely than the standard, which scanners break. A match is safe in a path or URL."""
    return bool(re.fullmatch(r"[0-9][0-9.]{0,63}", text))


def validate_instance(summary: InstanceSummary) -> None:
    """Raise StoreError unless `summary` has valid UIDs, a supported encoding and all of its frames."""
    for keyword in _UID_KEYWORDS:
        if not is_uid(value := summary.get_text(keyword)):
            cause = f"{keyword} is {'not a UID' if value else 'missing or empty'}"
            raise StoreError(DATASET_MISMATCH, cause, "Make the sender write up to 64 digits and dots")
    for keyword in ("SOPClassUID", "SOPInstanceUID"):
        if summary.get_text(keyword) != summary.file_meta.get(f"MediaStorage{keyword}"):
            cause = f"{keyword} differs from the command or file meta header"
            raise StoreError(DATASET_MISMATCH, cause, "Repair the file or the sender")
    sop_class_uid = summary.get_text("SOPClassUID")
    if summary.file_meta.get("TransferSyntaxUID") not in STORAGE_SYNTAXES.get(sop_class_uid, ()):
        cause = "The SOP class or transfer syntax is not supported"
        raise StoreError(DATASET_MISMATCH, cause, "Use one that the conformance statement lists")
    if sop_class_uid == SLIDE_SOP_CLASS:
        _validate_pixel_data(summary)


def _validate_pixel_data(summary: InstanceSummary) -> None:
    header = summary.header
    try:
        frame_count = int(header.get("NumberOfFrames") or 1)
        frame_bits = (
            int(header.Rows) * int(header.Columns) * int(header.SamplesPerPixel) * int(header.BitsAllocated)
        )
    except (AttributeError, TypeError, ValueError, OverflowError, BytesLengthException) as error:
        raise MalformedDatasetError("The frame size or NumberOfFrames is missing or malformed") from error
    if summary.fragment_count is not None:
        if summary.fragment_count < frame_count:
            raise MalformedDatasetError(f"PixelData has {summary.fragment_count} of {frame_count} frames")
        return
    if header.get("PhotometricInterpretation") == "YBR_FULL_422":
        frame_bits = frame_bits * 2 // 3
    expected_bytes = frame_count * frame_bits // 8
    if summary.pixel_bytes < max(expected_bytes, 1):
        raise MalformedDatasetError(f"PixelData has {summary.pixel_bytes} of {expected_bytes} bytes")


def compute_fingerprint(path: Path) -> str:
    """Return the SHA-256 of the standard attributes and pixels at `path`, ignoring length and VR encoding.

    The database stores this value for purged instances, so the hashed bytes must not change.
    """
    digest = hashlib.sha256()
    with _open_elements(path, enter_sequences=True) as (file, _, elements):
        previous_parent_tags: tuple[int, ...] = ()
        for tag, offset, length, parent_tags in elements:
            is_offset_table = parent_tags[-1:] == (PIXEL_DATA_TAG,) and parent_tags != previous_parent_tags
            previous_parent_tags = parent_tags
            if is_offset_table or not length or any(map(_is_volatile, (tag, *parent_tags))):
                continue
            digest.update(tag.to_bytes(4))
            file.seek(offset)
            while length > 0:
                chunk = file.read(min(length, HASH_CHUNK_SIZE))
                length -= HASH_CHUNK_SIZE
                digest.update(chunk if length > 0 else chunk.rstrip(b" \0"))
    return digest.hexdigest()


def _is_volatile(tag: int) -> bool:
    is_private, is_group_length = tag >> 16 & 1, tag & 0xFFFF == 0
    return bool(is_private) or is_group_length or tag in _VOLATILE_TAGS
