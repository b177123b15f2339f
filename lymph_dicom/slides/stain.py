"""The stain that a slide's header states."""

import re
from collections.abc import Collection, Iterator, Sequence
from enum import Enum, auto
from typing import Any

# "Using substance" in a specimen preparation step (PS3.16 TID 8001): the current and the retired code.
_USING_SUBSTANCE = {"424361007", "G-C350"}
_MARKERS = (
    r"cd ?\d{1,3}[a-z]?|ki ?67|mib ?1|bcl ?\d|pax ?5|mum ?1|cyclin ?d1|sox ?11|tdt|eber|ihc|dab"
    r"|diaminobenzidine|immuno(stain|histo|perox)\w*|pas|giemsa|trichrome"
)
# An accession number, such as L26-0412 or CD20-0412, is not the name of a stain.
_ACCESSION_NUMBER = re.compile(r"(?<![a-z0-9])[a-z]{1,4}\d{0,4}[-_/. ]\d{3,}")


class Stain(Enum):
    HE = auto()
    CD20 = auto()
    OTHER = auto()  # another immunostain, or a special stain
    UNSTATED = auto()


# The order matters: the label of an H&E slide may name an immunostain that was ordered.
_STAIN_PATTERNS = {
    Stain.HE: re.compile(r"eosin(?!ophil)|\bh ?(&|\+|and)? ?e\b"),
    Stain.CD20: re.compile(r"(\b|anti)cd ?20\b|\bl26\b"),
    Stain.OTHER: re.compile(rf"(\b|anti)({_MARKERS})\b"),
}


def read_stain(header: Any) -> Stain:
    """Return the stain in the preparation steps of the DICOM `header`, or else in its descriptions."""
    specimen: Any = (header.get("SpecimenDescriptionSequence") or [{}])[0]
    substances = " ".join(iter_concept_values(list_preparation_steps(header), _USING_SUBSTANCE))
    descriptions = [
        specimen.get("SpecimenShortDescription"),
        *map(header.get, ("ContainerDescription", "SeriesDescription", "ContainerIdentifier")),
    ]
    statements = [
        substances,
        *(_ACCESSION_NUMBER.sub(" ", str(text or "").casefold()) for text in descriptions),
    ]
    for statement in statements:
        words = re.sub(r"[-_./]", " ", statement.casefold())
        for stain, pattern in _STAIN_PATTERNS.items():
            if pattern.search(words):
                return stain
    return Stain.UNSTATED


def list_preparation_steps(header: Any) -> list[Sequence[Any]]:
    """Return the content items of each preparation step of the first specimen in the DICOM `header`."""
    specimen: Any = (header.get("SpecimenDescriptionSequence") or [{}])[0]
    steps = specimen.get("SpecimenPreparationSequence") or []
    return [step.get("SpecimenPreparationStepContentItemSequence") or [] for step in steps]


def iter_concept_values(steps: Sequence[Sequence[Any]], concept_codes: Collection[str]) -> Iterator[str]:
    """Yield the text or code meaning of each content item in `steps` named by one of `concept_codes`."""
    for item in (item for step in steps for item in step):
        if any(code.get("CodeValue") in concept_codes for code in item.get("ConceptNameCodeSequence") or []):
            meanings = (str(code.get("CodeMeaning")) for code in item.get("ConceptCodeSequence") or [])
            yield str(item.get("TextValue") or " ".join(meanings))
