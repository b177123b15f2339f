"""The rule that decides whether a slide gets a run now, later or not at all. It reads no row and no file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from db.states import IssueCode
from lymph_dicom.service.ingest.companions import Companion
from lymph_dicom.service.ingest.inventory import InventoryLevel, SlideInventory
from lymph_dicom.service.ingest.supersession import is_same_scale


@dataclass(frozen=True)
class RunSnapshot:
    image_ids: frozenset[int]
    finest_mpp: float | None
    known_roi_ids: Sequence[int] = ()
    companion_slide_id: int | None = None
    has_failed: bool = False
    is_user_requested: bool = False


@dataclass(frozen=True)
class TriggerSnapshot:
    inventory: SlideInventory
    fine_mpp: float  # a level this fine gives the analysis all that it can use
    current_run: RunSnapshot | None = None
    inputs_changed: bool = True  # regions, analysis, model, profile or companion, since the last trigger
    quiet_period_elapsed: bool = False
    is_verified: bool = False
    is_user_requested: bool = False  # an ROI from the review page awaits its run
    skipping_route: str | None = None  # the name of the slide's route, if that skips it
    wait_for_roi: bool = False
    companion: Companion = field(default_factory=Companion)
    is_companion_only: bool = False

    def is_fine_enough(self, mpp: float | None) -> bool:
        return mpp is not None and mpp <= self.fine_mpp

    @property
    def measured_levels(self) -> Sequence[InventoryLevel]:
        """The levels that the analysis may measure on."""
        levels = self.inventory.levels
        return [level for level in levels if self.is_fine_enough(level.mpp)] or levels[:1]


@dataclass(frozen=True)
class StartRun:
    pass


@dataclass(frozen=True)
class Wait:
    code: IssueCode
    message: str


@dataclass(frozen=True)
class Skip:
    code: IssueCode
    message: str


@dataclass(frozen=True)
class NoChange:
    code: IssueCode | None = None
    message: str = ""


Decision = StartRun | Wait | Skip | NoChange


def evaluate_trigger(snapshot: TriggerSnapshot) -> Decision:
    if snapshot.is_companion_only:
        message = "The slide is a CD20 slide, and is used for the H&E slide of its block."
        return (Skip if snapshot.quiet_period_elapsed else Wait)(IssueCode.COMPANION_ONLY, message)
    # A user's request overrides a route's `skip` and a verified verdict, but not missing data.
    if not snapshot.is_user_requested and (decision := _find_reason_not_to_run(snapshot)):
        return decision
    return _find_missing_input(snapshot) or _find_quiet_period_wait(snapshot) or StartRun()


def _find_reason_not_to_run(snapshot: TriggerSnapshot) -> Skip | NoChange | None:
    run = snapshot.current_run
    if run and (snapshot.skipping_route or not _has_new_inputs(snapshot, run)):
        return NoChange()
    if snapshot.skipping_route:
        return Skip(IssueCode.ROUTE_SKIPPED, f"Route {snapshot.skipping_route} skips the slide.")
    if snapshot.is_verified:
        message = "New images or ROIs arrived after the verdict was verified."
        return NoChange(IssueCode.CHANGED_AFTER_VERIFICATION, message)
    return None


def _has_new_inputs(snapshot: TriggerSnapshot, run: RunSnapshot) -> bool:
    inventory = snapshot.inventory
    has_finer_level = (inventory.finest_mpp or math.inf) < (run.finest_mpp or math.inf)
    if has_finer_level and not snapshot.is_fine_enough(run.finest_mpp):
        return True
    if _has_changed_level(snapshot, run) or (run.has_failed and run.image_ids != set(inventory.image_ids)):
        return True
    # A user chose that run's settings for these same inputs, so the route's settings do not replace them.
    has_same_companion = snapshot.companion.slide_id in (None, run.companion_slide_id)
    has_same_rois = list(inventory.known_roi_ids) == list(run.known_roi_ids)
    return snapshot.inputs_changed and not (run.is_user_requested and has_same_companion and has_same_rois)


def _has_changed_level(snapshot: TriggerSnapshot, run: RunSnapshot) -> bool:
    """Return whether what `run` measured on has a new part, focal plane, scanned area, copy or rescan."""
    return any(
        level.image_ids - run.image_ids
        for level in snapshot.inventory.levels
        if is_same_scale(level.mpp, run.finest_mpp)
        or (level in snapshot.measured_levels and level.image_ids & run.image_ids)
    )


def _find_missing_input(snapshot: TriggerSnapshot) -> Wait | None:
    inventory, run, companion = snapshot.inventory, snapshot.current_run, snapshot.companion
    if not inventory.levels:
        message = f"The slide waits for a complete level: {inventory.missing_reason}."
        return Wait(IssueCode.LEVEL_INCOMPLETE, message)
    # After a purge, a coarse level can be restored before the level that was analyzed.
    is_coarser_than_run = run and (inventory.finest_mpp or 0) > (run.finest_mpp or math.inf)
    if (
        inventory.has_purged_images
        and is_coarser_than_run
        and not snapshot.is_fine_enough(inventory.finest_mpp)
    ):
        return Wait(IssueCode.LEVEL_PURGED, "The slide waits for its finest level, which was purged.")
    if not inventory.rois and snapshot.wait_for_roi:
        return Wait(IssueCode.ROI_REQUIRED, "The slide waits for an ROI.")
    if not inventory.rois and companion.issue_code:
        return Wait(companion.issue_code, companion.message)
    return None


def _has_replaced_image(snapshot: TriggerSnapshot, run: RunSnapshot) -> bool:
    return not run.image_ids.issubset(snapshot.inventory.image_ids)


def _find_quiet_period_wait(snapshot: TriggerSnapshot) -> Wait | None:
    inventory, run = snapshot.inventory, snapshot.current_run
    if snapshot.quiet_period_elapsed:
        return None
    if not (inventory.rois or snapshot.companion.slide_id):
        expected_input = "an ROI"
    elif not snapshot.is_fine_enough(inventory.finest_mpp):
        expected_input = "a finer level"
    elif any(level.is_open_ended for level in snapshot.measured_levels):
        expected_input = "further parts or focal planes of its level"
    elif run and run.has_failed and not (snapshot.inputs_changed or _has_replaced_image(snapshot, run)):
        expected_input = "further instances, to retry its failed run,"
    else:
        return None
    return Wait(IssueCode.QUIET_PERIOD, f"The slide waits for {expected_input} until the quiet period ends.")
