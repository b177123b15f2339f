"""The description of a slide that a result keeps after the reader is closed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from lymph_dicom.errors import SlideError
from lymph_dicom.slides.base import Level, SlideReader


@dataclass(frozen=True)
class SlideInfo:
    """The identity and geometry of a slide, without pixels or open files."""

    name: str
    levels: tuple[Level, ...]  # finest first
    paths: tuple[Path, ...] = ()  # absolute; empty for an image in memory
    override_mpp: float | None = None
    instance_uids: tuple[str, ...] = ()  # of the finest level; empty unless the slide is DICOM
    species: str | None = None
    properties: Mapping[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def from_reader(cls, slide: SlideReader) -> Self:
        return cls(
            name=slide.name,
            levels=tuple(
                Level(level.width, level.height, level.mpp_x, level.mpp_y, offset_um=level.offset_um)
                for level in slide.levels
            ),
            paths=tuple(slide.paths),
            override_mpp=slide.override_mpp,
            instance_uids=tuple(slide.instance_uids),
            species=slide.species,
            properties=dict(slide.properties),
        )

    @property
    def size_um(self) -> tuple[float, float]:
        base_level = self.levels[0]
        return base_level.width * base_level.mpp_x, base_level.height * base_level.mpp_y

    def open(self) -> SlideReader:
        """Reopen the slide from `paths`. Raises SlideError if they now contain a different slide."""
        from lymph_dicom.slides.factory import open_slide  # imports pydicom

        if not self.paths:
            raise SlideError(f"The path of {self.name} is unknown. Pass the open reader as `slide`.")
        slide = open_slide(self.paths, self.override_mpp, include_sibling_files=False)
        reopened = self.from_reader(slide)
        if (reopened.levels[0], reopened.instance_uids) != (self.levels[0], self.instance_uids):
            slide.close()
            raise SlideError(f"{self.paths[0]} has changed since it was analyzed. Analyze it again.")
        slide.name = self.name
        return slide
