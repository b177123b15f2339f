"""The trigger rule, as a table of snapshots and decisions."""

from dataclasses import replace

import pytest

from db.models import Instance
from db.states import IssueCode
from lymph_dicom.service.ingest.companions import Companion
from lymph_dicom.service.ingest.inventory import InventoryLevel, SlideInventory
from lymph_dicom.service.jobs.trigger import (
    NoChange,
    RunSnapshot,
    Skip,
    StartRun,
    TriggerSnapshot,
    Wait,
    evaluate_trigger,
)

FINER, FINE, COARSE = (
    InventoryLevel(frozenset({index}), mpp) for index, mpp in enumerate((0.125, 0.25, 0.5))
)
EXTENDED = InventoryLevel(frozenset({1, 9}), 0.25)
RESCANNED = InventoryLevel(frozenset({9}), 0.251)
OPEN_ENDED = replace(FINE, is_open_ended=True)
RUN = RunSnapshot(FINE.image_ids, 0.25, known_roi_ids=[7])
COARSE_RUN = RunSnapshot(COARSE.image_ids, 0.5, known_roi_ids=[7])
FAILED_RUN, USER_RUN = replace(RUN, has_failed=True), replace(RUN, is_user_requested=True)
NO_COMPANION = Companion(issue_code=IssueCode.COMPANION_MISSING)
QUIET = {"quiet_period_elapsed": True}
UNCHANGED = {"inputs_changed": False}
NO_ROI = {"roi_ids": []}

START = StartRun, None
NO_CHANGE = NoChange, None
QUIET_WAIT = Wait, IssueCode.QUIET_PERIOD

CASES = {
    "roi and fine level": ({}, START),
    "no level": ({"levels": [], **QUIET}, (Wait, IssueCode.LEVEL_INCOMPLETE)),
    "coarse level": ({"levels": [COARSE]}, QUIET_WAIT),
    "coarse level, quiet": ({"levels": [COARSE], **QUIET}, START),
    "no pixel spacing": ({"levels": [replace(FINE, mpp=None)]}, QUIET_WAIT),
    "open-ended level": ({"levels": [OPEN_ENDED]}, QUIET_WAIT),
    "open-ended level, quiet": ({"levels": [OPEN_ENDED], **QUIET}, START),
    "no roi": (NO_ROI, QUIET_WAIT),
    "no roi, quiet": (NO_ROI | QUIET, START),
    "roi required": ({"wait_for_roi": True, **NO_ROI, **QUIET}, (Wait, IssueCode.ROI_REQUIRED)),
    "companion instead of roi": ({"companion": Companion(5), **NO_ROI}, START),
    "companion missing": (
        {"companion": NO_COMPANION, **NO_ROI, **QUIET},
        (Wait, IssueCode.COMPANION_MISSING),
    ),
    "roi instead of companion": ({"companion": NO_COMPANION}, START),
    "companion only": ({"is_companion_only": True}, (Wait, IssueCode.COMPANION_ONLY)),
    "companion only, quiet": ({"is_companion_only": True, **QUIET}, (Skip, IssueCode.COMPANION_ONLY)),
    "route skips": ({"skipping_route": "1"}, (Skip, IssueCode.ROUTE_SKIPPED)),
    "route skips, has run": ({"skipping_route": "1", "current_run": RUN}, NO_CHANGE),
    "route skips, user request": ({"skipping_route": "1", "is_user_requested": True}, START),
    "same inputs": ({"current_run": RUN, **UNCHANGED}, NO_CHANGE),
    "changed inputs": ({"current_run": RUN}, START),
    "finer level after fine run": ({"current_run": RUN, "levels": [FINER, FINE], **UNCHANGED}, NO_CHANGE),
    "fine level after coarse run": (
        {"current_run": COARSE_RUN, "levels": [FINE, COARSE], **UNCHANGED},
        START,
    ),
    "level gained an instance": ({"current_run": RUN, "levels": [EXTENDED], **UNCHANGED}, START),
    "finest level purged": (
        {"current_run": RUN, "levels": [COARSE], "is_purged": True, **QUIET},
        (Wait, IssueCode.LEVEL_PURGED),
    ),
    "rescan": ({"current_run": RUN, "levels": [RESCANNED], **UNCHANGED}, START),
    "further scanned area": ({"current_run": RUN, "levels": [FINE, RESCANNED], **UNCHANGED}, START),
    "coarse level after fine run": ({"current_run": RUN, "levels": [FINE, COARSE], **UNCHANGED}, NO_CHANGE),
    "rescan after verification": (
        {"current_run": USER_RUN, "levels": [RESCANNED], "is_verified": True, **UNCHANGED},
        (NoChange, IssueCode.CHANGED_AFTER_VERIFICATION),
    ),
    "failed run, image replaced": ({"current_run": FAILED_RUN, "levels": [RESCANNED], **UNCHANGED}, START),
    "failed run, same images": ({"current_run": FAILED_RUN, **UNCHANGED}, NO_CHANGE),
    "failed run, new image": ({"current_run": FAILED_RUN, "levels": [FINE, COARSE], **UNCHANGED}, QUIET_WAIT),
    "failed run, new image, quiet": (
        {"current_run": FAILED_RUN, "levels": [FINE, COARSE], **UNCHANGED, **QUIET},
        START,
    ),
    "user's run, same rois": ({"current_run": USER_RUN}, NO_CHANGE),
    "user's run, new roi": ({"current_run": USER_RUN, "roi_ids": [7, 8]}, START),
    "user's run, new companion": ({"current_run": USER_RUN, "companion": Companion(5)}, START),
    "verified, new roi": (
        {"current_run": USER_RUN, "roi_ids": [7, 8], "is_verified": True},
        (NoChange, IssueCode.CHANGED_AFTER_VERIFICATION),
    ),
    "verified, user request": (
        {"current_run": USER_RUN, "is_verified": True, "is_user_requested": True},
        START,
    ),
    "user request, no level": ({"levels": [], "is_user_requested": True}, (Wait, IssueCode.LEVEL_INCOMPLETE)),
}


def make_snapshot(levels=(FINE,), roi_ids=(7,), is_purged=False, **fields):
    rois = [Instance(id=roi_id) for roi_id in roi_ids]
    return TriggerSnapshot(
        SlideInventory(levels, known_roi_ids=roi_ids, rois=rois, has_purged_images=is_purged),
        fine_mpp=0.275,
        **fields,
    )


@pytest.mark.parametrize(("fields", "expected"), CASES.values(), ids=CASES)
def test_evaluate_trigger_returns_expected_decision(fields, expected):
    decision = evaluate_trigger(make_snapshot(**fields))

    assert (type(decision), getattr(decision, "code", None)) == expected
