"""The second slide of a run, for an analysis that reads an immunostain of the same block."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy.orm import Session

from db.models import Slide
from db.states import IssueCode, SlideState
from db.transitions import mark_slide_changed
from lymph_dicom.analyses.registry import get_analysis_spec
from lymph_dicom.config.settings import Settings
from lymph_dicom.service.ingest import pairing
from lymph_dicom.service.ingest.inventory import load_slide_inventory
from lymph_dicom.service.routing import list_analysis_configs

FINE_COMPANION_MPP = 2.2  # a companion slide is never read at a finer scale


@dataclass(frozen=True)
class Companion:
    slide_id: int | None = None
    image_ids: Sequence[int] = ()
    issue_code: IssueCode | None = None  # set if the analysis needs a companion slide and has none
    message: str = ""


def resolve_companion(session: Session, slide: Slide, analysis: str, data_root: Path) -> Companion:
    if not (stain := get_analysis_spec(analysis).companion_stain):
        return Companion()
    try:
        other = pairing.find_companion_slide(slide, data_root)
    except pairing.AmbiguousPairError as error:
        return Companion(issue_code=IssueCode.COMPANION_AMBIGUOUS, message=str(error))
    if other:
        inventory = load_slide_inventory(session, other, data_root)
        is_fine_enough = 0 < (inventory.finest_mpp or 0) <= FINE_COMPANION_MPP
        if inventory.image_ids and (other.quiet_period_elapsed or is_fine_enough):
            return Companion(other.id, inventory.image_ids)
    message = f"The slide waits for the {stain} slide of its block, or for an ROI."
    return Companion(issue_code=IssueCode.COMPANION_MISSING, message=message)


def is_companion_only(slide: Slide, settings: Settings) -> bool:
    """Return whether `slide` has the stain that a configured analysis uses as a companion."""
    specs = (get_analysis_spec(config.analysis) for config in list_analysis_configs(settings))
    return any(spec.companion_stain for spec in specs) and pairing.is_cd20(slide, settings.data_dir)


def mark_case_slides_changed(companion_slide: Slide, data_root: Path) -> None:
    """Have the triggers of the slides that may pair with `companion_slide` evaluated again."""
    for slide in companion_slide.case.slides:
        if slide.state != SlideState.MERGED and not pairing.is_cd20(slide, data_root):
            mark_slide_changed(slide)
