"""The only functions that change a row's `state`. Each checks the tables in `db.states`.

`message` is the explanation that users see; None leaves it unchanged.
"""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any
from uuid import uuid4

from db import states
from db.models import Delivery, Instance, Retrieval, Run, Slide
from db.states import (
    DeliveryState,
    InstanceState,
    InstanceType,
    IssueCode,
    RetrievalState,
    RunState,
    SlideState,
)
from db.types import get_utc_now

TRANSITIONS: Mapping[type, Mapping[Any, set[Any]]] = {
    Instance: states.INSTANCE_TRANSITIONS,
    Slide: states.SLIDE_TRANSITIONS,
    Run: states.RUN_TRANSITIONS,
    Delivery: states.DELIVERY_TRANSITIONS,
    Retrieval: states.RETRIEVAL_TRANSITIONS,
}


class IllegalTransitionError(RuntimeError):
    """A programming error: the transition is not in the entity's table."""


def set_state(
    row: Any, state: StrEnum, message: str | None = None, issue_code: IssueCode | None = None
) -> None:
    """Move `row` to `state`, which replaces its `issue_code`. An unflushed row may take any state."""
    if row.state not in (None, state) and state not in TRANSITIONS[type(row)][row.state]:
        raise IllegalTransitionError(f"{type(row).__name__} cannot change from {row.state} to {state}.")
    row.state = state
    if isinstance(row, Instance | Slide | Run):
        row.issue_code = issue_code
    if message is not None:
        row.message = message


def mark_instance_received(instance: Instance) -> None:
    set_state(instance, InstanceState.RECEIVED)


def mark_instance_catalogued(instance: Instance, slide: Slide) -> None:
    """Assign `instance` to `slide`, and have the slide's trigger evaluated again."""
    set_state(instance, InstanceState.CATALOGUED, "")
    instance.slide, slide.last_instance_at = slide, get_utc_now()
    mark_slide_changed(slide)


def mark_instance_withdrawn(instance: Instance) -> None:
    """A received instance also loses its kind, so that no query finds it as an image or an ROI."""
    set_state(instance, InstanceState.WITHDRAWN, "")
    if instance.kind != InstanceType.RESULT:
        instance.kind = None


def mark_slide_deleted(slide: Slide) -> None:
    set_state(slide, SlideState.DELETED, "It was deleted.")


def mark_slide_changed(slide: Slide) -> None:
    """Have the scheduler evaluate the trigger of `slide` again."""
    set_state(slide, SlideState.ARRIVING)


def mark_slide_reprocessed(slide: Slide) -> None:
    """Make `slide` READY, unless it has a change that the scheduler has yet to evaluate."""
    if slide.state != SlideState.ARRIVING:
        set_state(slide, SlideState.READY, "")


def mark_slide_merged(slide: Slide, surviving_slide: Slide) -> None:
    set_state(slide, SlideState.MERGED, f"Merged into slide {surviving_slide.id}.")
    if slide.current_run:
        slide.current_run.issue_code = None


def mark_run_running(run: Run) -> None:
    """Start an attempt at `run` under a new lease token."""
    set_state(run, RunState.RUNNING)
    run.lease_token, run.started_at = uuid4().hex, get_utc_now()
    run.attempt_count += 1


def mark_run_queued(run: Run, message: str, issue_code: IssueCode | None = None) -> None:
    set_state(run, RunState.QUEUED, message, issue_code)


def mark_run_done(run: Run) -> None:
    _end_run(run, RunState.DONE, "")


def mark_run_failed(run: Run, message: str, issue_code: IssueCode) -> None:
    _end_run(run, RunState.FAILED, message, issue_code)


def mark_run_cancelled(run: Run, message: str) -> None:
    _end_run(run, RunState.CANCELLED, message)


def _end_run(run: Run, state: RunState, message: str, issue_code: IssueCode | None = None) -> None:
    set_state(run, state, message, issue_code)
    run.finished_at = get_utc_now()


def mark_delivery_pending(delivery: Delivery, message: str | None = None) -> None:
    set_state(delivery, DeliveryState.PENDING, message)


def mark_delivery_delivered(delivery: Delivery, message: str | None = None) -> None:
    set_state(delivery, DeliveryState.DELIVERED, message)


def mark_delivery_cancelled(delivery: Delivery, message: str | None = None) -> None:
    set_state(delivery, DeliveryState.CANCELLED, message)


def mark_retrieval_pending(retrieval: Retrieval, message: str | None = None) -> None:
    set_state(retrieval, RetrievalState.PENDING, message)


def mark_retrieval_started(retrieval: Retrieval, message: str | None = None) -> None:
    set_state(retrieval, RetrievalState.STARTED, message)


def mark_retrieval_completed(retrieval: Retrieval, message: str | None = None) -> None:
    set_state(retrieval, RetrievalState.COMPLETED, message)


def mark_retrieval_failed(retrieval: Retrieval, message: str | None = None) -> None:
    set_state(retrieval, RetrievalState.FAILED, message)


def mark_retrieval_cancelled(retrieval: Retrieval, message: str | None = None) -> None:
    set_state(retrieval, RetrievalState.CANCELLED, message)
