"""Explicit VR Little Endian encoding of long sequences.

A pydicom Dataset costs about 0.3 ms per item to build and write. That would dominate the SEG's
per-frame groups and the SR's content tree, so their items are encoded here (benchmarks/outputs.py).
"""

from functools import cache
from struct import pack
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

NUMERIC_TYPES = {"US": "<u2", "UL": "<u4", "SL": "<i4", "FL": "<f4", "FD": "<f8"}


def encode_item(**attributes: Any) -> bytes:
    """Encode one sequence item. Each of `attributes` is text, numbers, or a list of encoded items."""
    elements = sorted(_encode_element(keyword, value) for keyword, value in attributes.items())
    content = b"".join(element for _, element in elements)
    return pack("<HHI", 0xFFFE, 0xE000, len(content)) + content


def set_encoded_sequence(dataset: Dataset, keyword: str, items: list[bytes]) -> None:
    """Set the sequence `keyword` of `dataset`, whose character set must be UTF-8, to `items`."""
    tag, content = Tag(keyword), b"".join(items)
    dataset[tag] = RawDataElement(tag, "SQ", len(content), content, 0, False, True)
    dataset.set_original_encoding(False, True, ["UTF8"])  # makes pydicom write the bytes unchanged


def _encode_element(keyword: str, value: Any) -> tuple[int, bytes]:
    tag, vr, prefix = _look_up_keyword(keyword)
    if vr == "SQ":
        content = b"".join(value)
    elif vr in NUMERIC_TYPES:
        content = np.asarray(value, NUMERIC_TYPES[vr]).tobytes()
    else:
        content = (f"{value:.9g}" if vr == "DS" else value).encode()
        content += (b"\0" if vr == "UI" else b" ") * (len(content) % 2)
    return tag, prefix + pack("<2xI" if vr in ("SQ", "UT") else "<H", len(content)) + content


@cache
def _look_up_keyword(keyword: str) -> tuple[int, str, bytes]:
    """Return the tag and the VR of `keyword`, and their encoding."""
    tag = Tag(keyword)
    vr = dictionary_VR(tag)
    return int(tag), vr, pack("<HH2s", tag.group, tag.element, vr.encode())
