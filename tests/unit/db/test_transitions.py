"""The state transition tables, and their enforcement."""

import pytest

from db.models import Run, Slide
from db.states import RunState, SlideState
from db.transitions import TRANSITIONS, IllegalTransitionError, mark_run_queued, mark_slide_reprocessed


@pytest.mark.parametrize("model", TRANSITIONS)
def test_transition_table_reaches_every_state_from_initial_state(model):
    table, initial_state = TRANSITIONS[model], model.__table__.c.state.default.arg
    reachable_states = {initial_state}
    for _ in table:
        reachable_states = reachable_states.union(*(table[state] for state in reachable_states))

    assert reachable_states == set(table) == set(type(initial_state))


def test_mark_run_queued_finished_run_raises():
    run = Run(state=RunState.DONE)
    with pytest.raises(IllegalTransitionError):
        mark_run_queued(run, "")

    assert run.state == RunState.DONE


@pytest.mark.parametrize(
    ("state", "expected"),
    [(SlideState.WAITING, SlideState.READY), (SlideState.ARRIVING, SlideState.ARRIVING)],
)
def test_mark_slide_reprocessed_keeps_unevaluated_change(state, expected):
    mark_slide_reprocessed(slide := Slide(state=state))

    assert slide.state == expected
