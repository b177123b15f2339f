"""Why a finding has no class. Code branches on the ReasonCode; the text is for display only."""

from dataclasses import dataclass
from enum import StrEnum


class ReasonCode(StrEnum):
    """The values are stored in result.npz and printed in JSON."""

    TOO_FEW_OBJECTS = "too_few_objects"
    TIE = "tie"
    MIXED_SIZES = "mixed_sizes"
    OVERSIZE_NUCLEI = "oversize_nuclei"
    NO_TISSUE = "no_tissue"
    BLURRED = "blurred"
    FOLDED = "folded"
    WRONG_STAIN = "wrong_stain"
    NOT_LYMPHOID = "not_lymphoid"
    UNSUPPORTED_SPECIES = "unsupported_species"
    OUT_OF_DOMAIN = "out_of_domain"
    NO_MODEL = "no_model"
    UNVALIDATED_MODEL = "unvalidated_model"
    NO_ROI = "no_roi"

    @property
    def reveals_class(self) -> bool:
        """Whether the text of such a reason names the leading classes."""
        return self in (ReasonCode.TIE, ReasonCode.MIXED_SIZES)


@dataclass(frozen=True)
class Reason:
    code: ReasonCode
    text: str  # a lowercase clause: "the region is blurred"

    def __str__(self) -> str:
        return self.text
