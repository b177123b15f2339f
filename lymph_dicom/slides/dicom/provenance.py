"""The private element in which a converted slide records its source, as JSON.

ROI files drawn on the vendor file are in that file's coordinates, which the properties describe.
"""

import json
from collections.abc import Mapping, Sequence

from pydicom import Dataset

from lymph_dicom.slides.errors import UnsupportedFormatError

_GROUP, _CREATOR, _ELEMENT = 0x0009, "LYMPH-DICOM SOURCE", 0x01
_VERSION = 1


def write_provenance(dataset: Dataset, properties: Mapping[str, str], notes: Sequence[str]) -> None:
    """Store `properties` of the source file, and `notes` on how it was read, in `dataset`."""
    content = {"version": _VERSION, "properties": dict(properties), "notes": list(notes)}
    dataset.private_block(_GROUP, _CREATOR, create=True).add_new(_ELEMENT, "UT", json.dumps(content))


def read_provenance(header: Dataset) -> tuple[dict[str, str], list[str]]:
    """Return the source's properties and notes, which are empty unless `convert_slide` wrote `header`."""
    try:
        text = header.private_block(_GROUP, _CREATOR)[_ELEMENT].value
    except KeyError:
        return {}, []
    if not text:  # emptied by de-identification
        return {}, []
    content = json.loads(text)
    if content["version"] != _VERSION:
        raise UnsupportedFormatError(
            f"The slide's source record has version {content['version']}, and this release reads {_VERSION}. "
            "Upgrade lymph-dicom."
        )
    return dict(content["properties"]), list(content["notes"])
