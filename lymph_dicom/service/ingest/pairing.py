"""Pairs an H&E slide with the CD20 slide of its block, based on their headers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from db.models import Slide
from db.states import InstanceType
from lymph_dicom.errors import LymphDicomError
from lymph_dicom.slides.dicom.header import read_header_summary, translate_read_errors
from lymph_dicom.slides.stain import Stain, iter_concept_values, list_preparation_steps, read_stain

# The concepts of a specimen preparation step (PS3.16 TID 8001), each with its current and its retired code.
EMBEDDING_MEDIUM = {"430863003", "F-6221A"}
SPECIMEN_IDENTIFIER = {"121041"}
PARENT_SPECIMEN_IDENTIFIER = {"111705"}


class AmbiguousPairError(LymphDicomError):
    """The headers do not determine which CD20 slide belongs to a slide."""


@dataclass(frozen=True)
class SpecimenPreparation:
    stain: Stain = Stain.UNSTATED
    block: str = ""  # "" if the header names none


def is_cd20(slide: Slide, data_root: Path) -> bool:
    return _get_preparation(slide, data_root).stain == Stain.CD20


def find_companion_slide(slide: Slide, data_root: Path) -> Slide | None:
    """Search the case of `slide`. If the headers name no blocks, only a unique pair is accepted."""
    block = _get_preparation(slide, data_root).block
    others = _list_other_slides(slide, data_root)
    compatible_slides = [
        other
        for other, preparation in others.items()
        if preparation.stain == Stain.CD20 and _is_compatible_block(block, preparation)
    ]
    same_block_slides = [other for other in compatible_slides if block and others[other].block]
    candidates = same_block_slides or compatible_slides
    if len(candidates) > 1:
        raise _build_ambiguity_error(f"the CD20 slides {_format_names(candidates)} may each be of this block")
    if candidates and not same_block_slides:
        other_slides = [
            other
            for other, preparation in others.items()
            if preparation.stain in (Stain.HE, Stain.UNSTATED)
            and _is_compatible_block(others[candidates[0]].block, preparation)
        ]
        if other_slides:
            raise _build_ambiguity_error(
                f"the CD20 slide {_format_names(candidates)} may also belong to {_format_names(other_slides)}"
            )
    return candidates[0] if candidates else None


def _is_compatible_block(block: str, preparation: SpecimenPreparation) -> bool:
    return not block or preparation.block in ("", block)


def _list_other_slides(slide: Slide, data_root: Path) -> dict[Slide, SpecimenPreparation]:
    """Return the case's other slides. A rescan (same label, stain and block) replaces the earlier scan."""

    def get_physical_slide_key(scan: Slide) -> tuple[object, SpecimenPreparation]:
        return scan.container_id or scan.id, _get_preparation(scan, data_root)

    newest_scans = {
        get_physical_slide_key(scan): scan for scan in slide.case.slides if _list_image_paths(scan)
    }
    newest_scans.pop(get_physical_slide_key(slide), None)
    return {scan: preparation for (_, preparation), scan in newest_scans.items()}


def _format_names(slides: Sequence[Slide]) -> str:
    return " and ".join(slide.container_id or f"number {slide.id}" for slide in slides)


def _build_ambiguity_error(reason: str) -> AmbiguousPairError:
    return AmbiguousPairError(f"The companion slide is ambiguous: {reason}.")


def _list_image_paths(slide: Slide) -> list[str]:
    return [
        instance.path
        for instance in slide.instances
        if instance.kind == InstanceType.IMAGE and not instance.purged_at
    ]


def _get_preparation(slide: Slide, data_root: Path) -> SpecimenPreparation:
    preparations = (_read_preparation(data_root / path) for path in _list_image_paths(slide))
    return next(
        (preparation for preparation in preparations if preparation != SpecimenPreparation()),
        SpecimenPreparation(),
    )


@lru_cache(maxsize=4096)
def _read_preparation(path: Path) -> SpecimenPreparation:
    with translate_read_errors(path), path.open("rb") as file:
        header = read_header_summary(file)
        steps = list_preparation_steps(header)
        embedding_steps = [step for step in steps if any(iter_concept_values([step], EMBEDDING_MEDIUM))]
        blocks = [
            *iter_concept_values(steps, PARENT_SPECIMEN_IDENTIFIER),
            *iter_concept_values(embedding_steps, SPECIMEN_IDENTIFIER),
        ]
        return SpecimenPreparation(read_stain(header), blocks[-1].strip().casefold() if blocks else "")
