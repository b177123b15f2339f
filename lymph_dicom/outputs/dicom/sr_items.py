"""Encoded SR content items, one function per value type."""

from functools import lru_cache
from typing import Any

from pydicom.sr.coding import Code

from lymph_dicom.geometry.types import Points
from lymph_dicom.outputs.dicom.encoding import encode_item
from lymph_dicom.utils.text import escape_control_characters

CONTAINS = "CONTAINS"
CONTEXT = "HAS OBS CONTEXT"
MODIFIER = "HAS CONCEPT MOD"


def encode_container(name: Code, children: list[bytes], **attributes: Any) -> bytes:
    return _encode_content_item("CONTAINER", name, CONTAINS, ContentSequence=children, **attributes)


def encode_text(name: Code, text: str, relationship: str = CONTAINS) -> bytes:
    return _encode_content_item("TEXT", name, relationship, TextValue=escape_control_characters(text))


def encode_code(name: Code, value: Code, relationship: str = CONTAINS) -> bytes:
    return _encode_content_item("CODE", name, relationship, ConceptCodeSequence=[_encode_concept(*value[:3])])


def encode_uid(name: Code, uid: str) -> bytes:
    return _encode_content_item("UIDREF", name, CONTEXT, UID=uid)


def encode_number(name: Code, value: float, unit: Code) -> bytes:
    measured_value = encode_item(
        MeasurementUnitsCodeSequence=[_encode_concept(*unit[:3])],
        NumericValue=value,
        FloatingPointValue=value,
    )
    return _encode_content_item("NUM", name, CONTAINS, MeasuredValueSequence=[measured_value])


def encode_coordinates(
    name: Code, graphic_type: str, points_mm: Points, frame_of_reference_uid: str
) -> bytes:
    """Encode up to 5,400 `points_mm` of (x, y, z), which fill the 64 kB that explicit VR allows."""
    return _encode_content_item(
        "SCOORD3D",
        name,
        CONTAINS,
        GraphicType=graphic_type,
        GraphicData=points_mm,
        ReferencedFrameOfReferenceUID=frame_of_reference_uid,
    )


def _encode_content_item(value_type: str, name: Code, relationship: str, **attributes: Any) -> bytes:
    return encode_item(
        RelationshipType=relationship,
        ValueType=value_type,
        ConceptNameCodeSequence=[_encode_concept(*name[:3])],
        **attributes,
    )


@lru_cache(maxsize=1024)
def _encode_concept(value: str, scheme: str, meaning: str) -> bytes:
    return encode_item(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)
