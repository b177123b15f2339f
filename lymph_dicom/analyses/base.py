"""The protocol that every analysis implements, and its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    from lymph_dicom.result import AnalysisMetadata, AnalysisResult
    from lymph_dicom.roi.types import Region, RegionSelection
    from lymph_dicom.slides.base import SlideReader

ProgressCallback = Callable[[int, int], None]  # receives the completed and the total step count


def ignore_progress(completed_count: int, total_count: int) -> None:
    """Do nothing: the default ProgressCallback."""


@dataclass(frozen=True)
class AnalysisConfig:
    """The name of an analysis, and the model and profile to load it with."""

    analysis: str = "nuclear-size"
    model: Path | None = None
    profile: str = "default"  # the name of a built-in profile, or the path of a profile file


class AnalysisParameters(BaseModel):
    """Base class of the per-run inputs that only one analysis accepts. Every field has a default."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @property
    def confirms_disease(self) -> bool:
        """Whether entering these values implies, as drawing an ROI does, that the disease is present."""
        return False


@dataclass(frozen=True)
class AnalysisInput:
    """The inputs of one run."""

    slide: SlideReader
    regions: Sequence[Region]  # empty only if the analysis `selects_own_regions`
    species: str
    progress: ProgressCallback = field(default=ignore_progress)
    companion: SlideReader | None = None  # another section of the same block, with another stain
    parameters: AnalysisParameters = field(default_factory=AnalysisParameters)


class Analysis(Protocol):
    """Constructed once from an AnalysisConfig, then run on many slides.

    The constructor raises ModelError if the model is missing or corrupt.
    """

    method: AnalysisMetadata
    mpp: float  # the resolution at which it reads pixels
    max_mpp: float  # a coarser slide is rejected
    selects_own_regions: bool  # if true, no fields are selected for a run without an ROI

    def run(self, analysis_input: AnalysisInput, /) -> AnalysisResult: ...


class TumourMap(Protocol):
    """Locates the tumour on a slide, so that the fields of another analysis can be selected in it."""

    def select_tumour_fields(self, slide: SlideReader, species: str) -> RegionSelection: ...
