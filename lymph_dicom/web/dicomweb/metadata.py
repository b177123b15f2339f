"""Converts headers to DICOM JSON. A long binary value becomes a BulkDataURI that encodes its path."""

import json
import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydicom import Dataset, dcmread
from pydicom.errors import BytesLengthException
from pydicom.filereader import read_partial
from pydicom.tag import Tag

from lymph_dicom.slides.dicom.header import translate_read_errors

Json = dict[str, Any]

MAX_INLINE_BYTES = 1024
FIRST_LARGE_TAG = Tag("ContentSequence")  # elements from this tag on can be many megabytes long
UTF8_CHARACTER_SET = {"00080005": {"vr": "CS", "Value": ["ISO_IR 192"]}}


def format_tag(keyword_or_tag: str) -> str:
    return f"{Tag(keyword_or_tag):08X}"


@lru_cache(maxsize=16)  # parsing the frame positions of a sparse level takes seconds
def read_metadata_json(path: Path, instance_url: str) -> bytes:
    with translate_read_errors(path):
        header = dcmread(path, stop_before_pixels=True)
        attributes = _convert_to_json(header, f"{instance_url}/bulkdata") | UTF8_CHARACTER_SET
    transfer_syntax = {"vr": "UI", "Value": [header.file_meta.TransferSyntaxUID]}
    attributes[format_tag("AvailableTransferSyntaxUID")] = transfer_syntax
    return json.dumps(attributes, sort_keys=True, separators=(",", ":")).encode()


@lru_cache(maxsize=4096)
def read_searchable_attributes(path: Path) -> Json:
    """Return the top-level attributes before FIRST_LARGE_TAG, without sequences and bulk data."""
    with translate_read_errors(path), path.open("rb") as file:
        header = read_partial(file, stop_when=lambda tag, *_: tag >= FIRST_LARGE_TAG)
        attributes = _convert_to_json(header, "")
    return {
        tag: value for tag, value in attributes.items() if value["vr"] != "SQ" and "BulkDataURI" not in value
    }


def read_bulk_value(path: Path, element_path: Sequence[str]) -> bytes | None:
    """Return the binary value at `element_path`: a tag and an item index for each sequence, then a tag."""
    with translate_read_errors(path):
        dataset = dcmread(path, stop_before_pixels=True)
        try:
            for tag, index in zip(element_path[:-1:2], element_path[1::2], strict=True):
                dataset = dataset[Tag(tag)].value[int(index)]
            value = dataset[Tag(element_path[-1])].value
        except (LookupError, TypeError, ValueError, OverflowError):
            return None
    return value if isinstance(value, bytes) else None


def _convert_to_json(dataset: Dataset, bulk_data_url: str) -> Json:
    attributes: Json = {}
    for tag in list(dataset.keys()):
        key = f"{tag:08X}"
        element_url = f"{bulk_data_url}/{key}"
        try:
            element = dataset[tag]
            if element.VR == "SQ":
                items = [
                    _convert_to_json(item, f"{element_url}/{index}")
                    for index, item in enumerate(element.value)
                ]
                attributes[key] = {"vr": "SQ", "Value": items}
            elif isinstance(element.value, bytes) and len(element.value) > MAX_INLINE_BYTES:
                attributes[key] = {"vr": element.VR, "BulkDataURI": element_url}
            elif _is_finite(attribute := element.to_json_dict(None, 0)):
                attributes[key] = attribute
        except (ValueError, TypeError, BytesLengthException):
            continue  # JSON cannot represent a malformed value, which must not hide the whole instance
    return attributes


def _is_finite(attribute: Json) -> bool:
    return all(math.isfinite(value) for value in attribute.get("Value", ()) if isinstance(value, float))
