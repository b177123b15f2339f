"""The per-run parameters of follicular-grade."""

from pydantic import field_validator

from lymph_dicom.analyses.base import AnalysisParameters
from lymph_dicom.errors import SettingsError

COUNTED_FIELD_COUNT = 10
MAX_CENTROBLAST_COUNT = 2000  # more cells than fit in a high-power field


class FollicularParameters(AnalysisParameters):
    centroblast_counts: tuple[int, ...] = ()  # one for each high-power field

    @field_validator("centroblast_counts")
    @classmethod
    def _validate_counts(cls, counts: tuple[int, ...]) -> tuple[int, ...]:
        if counts and len(counts) != COUNTED_FIELD_COUNT:
            raise ValueError(
                f"the WHO grade needs the counts of {COUNTED_FIELD_COUNT} fields, not of {len(counts)}"
            )
        if not all(0 <= count <= MAX_CENTROBLAST_COUNT for count in counts):
            raise ValueError(f"each count must be from 0 to {MAX_CENTROBLAST_COUNT}")
        return counts

    @property
    def confirms_disease(self) -> bool:
        return bool(self.centroblast_counts)


def parse_counts(text: str) -> tuple[int, ...]:
    """Parse a list of counts such as "3,5,2" or "3 5 2"."""
    words = text.replace(",", " ").replace(";", " ").split()
    if not words or not all(word.isdecimal() and len(word) < 9 for word in words):
        raise SettingsError(
            f"'{text}' is not a list of counts. Give whole numbers, as in 3,5,2,8,4,6,3,7,5,4."
        )
    return tuple(map(int, words))
