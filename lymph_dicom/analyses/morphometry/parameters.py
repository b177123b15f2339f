"""The per-run parameters of morphometry."""

from collections.abc import Iterable

from pydantic import field_validator

from lymph_dicom.analyses.base import AnalysisParameters
from lymph_dicom.errors import SettingsError

MARKERS = ("CD8", "CD56")
_MARKER_STATES = {
    **dict.fromkeys(("+", "pos", "positive", "1", "yes", "true"), True),
    **dict.fromkeys(("-", "–", "\N{MINUS SIGN}", "neg", "negative", "0", "no", "false"), False),
}


class MorphometryParameters(AnalysisParameters):
    markers: dict[str, bool] = {}  # noqa: RUF012  # whether each immunostain is positive

    @field_validator("markers")
    @classmethod
    def _validate_markers(cls, markers: dict[str, bool]) -> dict[str, bool]:
        if unknown_names := [name for name in markers if name not in MARKERS]:
            raise ValueError(f"there is no marker '{unknown_names[0]}'. Give {' or '.join(MARKERS)}")
        return markers


def parse_markers(texts: Iterable[str]) -> dict[str, bool]:
    """Parse immunostain results such as "CD8=positive", "cd56=neg" or "CD8+"."""
    markers: dict[str, bool] = {}
    for text in map(str.strip, texts):
        name, _, state = text.partition("=") if "=" in text else (text[:-1], "", text[-1:])
        is_positive = parse_marker_state(state)
        if is_positive is None:
            raise SettingsError(f"'{text}' is not a marker's result. Write CD8=positive or CD56=negative.")
        name = name.strip().upper()
        if markers.setdefault(name, is_positive) != is_positive:
            raise SettingsError(f"{name} is given as both positive and negative. Give it once.")
    return markers


def parse_marker_state(text: str) -> bool | None:
    """Return whether `text` means positive, or None if it means neither positive nor negative."""
    return _MARKER_STATES.get(text.strip().casefold())
