"""The options of a run. The aliases are the keys of `runs.options`, a stored format."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class RunOptions(BaseModel):
    """Any further key is a parameter of the run's analysis, which its registry entry validates."""

    model_config = ConfigDict(frozen=True, extra="allow", populate_by_name=True)

    roi_labels: tuple[str, ...] = Field(default=(), alias="roi_labels")
    default_species: str = Field(default="dog", alias="default_species")
    classify_without_roi: bool = Field(default=False, alias="classify_without_roi")
    tumour_model: Path | None = Field(default=None, alias="tumour_model")
    species: str | None = Field(default=None, alias="species")
    mpp: float | None = Field(default=None, alias="mpp")

    @property
    def parameters(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def to_stored(self) -> dict[str, Any]:
        """Return the JSON for `runs.options`. `model_validate` is the inverse."""
        unset_overrides = {name for name in ("species", "mpp") if getattr(self, name) is None}
        return self.model_dump(mode="json", by_alias=True, exclude=unset_overrides)
