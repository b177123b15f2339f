"""Queries for the administration reports and exports. Column labels are the keys that users see."""

from collections.abc import Iterator, Sequence

from sqlalchemy import CompoundSelect, Row, func, select, union
from sqlalchemy.orm import Session, aliased, joinedload

from db.models import Case, Delivery, Instance, Result, Run, Slide
from db.queries.filters import split_into_batches
from db.queries.runs import UNFINISHED_RUN_STATES
from db.queries.search import SlideFilter, build_slide_query
from db.states import DeliveryState, InstanceState, RunState, SlideState


def _select_failed_slide_ids() -> CompoundSelect:
    """Select the slides that were rejected or whose current run failed."""
    failed_run_ids = select(Run.id).where(Run.state == RunState.FAILED).correlate(None)
    slide_ids = select(Slide.id).correlate(None)
    return union(
        slide_ids.where(Slide.current_run_id.in_(failed_run_ids)),
        slide_ids.where(Slide.state == SlideState.REFUSED),
    )


def count_failures(session: Session) -> int:
    """Count the slides that were rejected or whose current run failed."""
    return session.scalar(select(func.count()).select_from(_select_failed_slide_ids().subquery())) or 0


def list_latest_failures(session: Session, limit: int) -> Sequence[Row]:
    """Return up to `limit` of the slides that `count_failures` counts, newest first."""
    message = func.coalesce(func.nullif(Run.message, ""), Slide.message).label("message")
    query = select(Slide.id.label("slide"), Case.accession, message).join(Slide.case)
    query = query.outerjoin(Slide.current_run).where(Slide.id.in_(_select_failed_slide_ids()))
    return session.execute(query.order_by(Slide.id.desc()).limit(limit)).all()


def list_latest_instances(session: Session, state: InstanceState, limit: int) -> Sequence[Row]:
    """Return up to `limit` instances in `state`, newest first."""
    query = select(Instance.sop_instance_uid, Instance.received_at, Instance.calling_ae, Instance.message)
    return session.execute(query.filter_by(state=state).order_by(Instance.id.desc()).limit(limit)).all()


def get_last_delivery_error(session: Session, destination: str, state: DeliveryState) -> str:
    """Return the latest error message of the deliveries to `destination` in `state`, or ''."""
    query = select(Delivery.message).filter_by(state=state, destination=destination)
    return session.scalar(query.where(Delivery.message != "").order_by(Delivery.due_at.desc()).limit(1)) or ""


def list_stuck_deliveries(session: Session, delivery_ids: Sequence[int] = ()) -> Sequence[Delivery]:
    """Return the failed and pending deliveries, restricted to `delivery_ids` if any are given."""
    query = select(Delivery).where(Delivery.state.in_((DeliveryState.FAILED, DeliveryState.PENDING)))
    query = query.where(Delivery.id.in_(delivery_ids)) if delivery_ids else query
    return session.scalars(query.options(joinedload(Delivery.instance)).order_by(Delivery.id)).all()


def list_unfinished_run_ids(session: Session) -> set[int]:
    """Return the IDs of the queued and running runs."""
    return set(session.scalars(select(Run.id).where(Run.state.in_(UNFINISHED_RUN_STATES))))


def list_slide_deliveries(session: Session, slide: Slide) -> Sequence[Delivery]:
    """Return the deliveries of all instances of `slide`, oldest first."""
    query = select(Delivery).join(Delivery.instance).where(Instance.slide_id == slide.id)
    return session.scalars(query.order_by(Delivery.id)).all()


def list_delivery_ids(session: Session, run_ids: Sequence[int]) -> list[int]:
    """Return the IDs of the deliveries of the runs in `run_ids`."""
    return [
        delivery_id
        for batch in split_into_batches(run_ids)
        for delivery_id in session.scalars(select(Delivery.id).where(Delivery.run_id.in_(batch)))
    ]


def list_delivery_states(session: Session, delivery_ids: Sequence[int]) -> list[Row]:
    """Return the destination, state, message and attempt count of each delivery in `delivery_ids`."""
    query = select(Delivery.destination, Delivery.state, Delivery.message, Delivery.attempt_count)
    return [
        row
        for batch in split_into_batches(delivery_ids)
        for row in session.execute(query.where(Delivery.id.in_(batch)))
    ]


def list_result_run_ids(
    session: Session, slide_filter: SlideFilter, include_superseded: bool
) -> Sequence[int | None]:
    """Return the IDs of runs with a result, oldest slide first; None for a current run without one."""
    if not (include_superseded or slide_filter.run_id):
        return session.scalars(build_slide_query(session, slide_filter, Result.run_id)).all()[::-1]
    run = aliased(Run)
    query = build_slide_query(session, slide_filter, run.id).join(run, run.slide_id == Slide.id)
    query = query.where(run.id == slide_filter.run_id) if slide_filter.run_id else query
    return session.scalars(query.where(run.state == RunState.DONE).order_by(run.id.desc())).all()[::-1]


def iter_results(session: Session, run_ids: Sequence[int]) -> Iterator[Row]:
    """Yield the export columns of each run in `run_ids`."""
    query = (
        select(
            *(Slide.id.label("slide"), Run.number.label("run"), Run.id.label("run_id")),
            (Slide.current_run_id == Run.id).label("current"),
            *(Case.accession, Case.patient_id, Slide.container_id.label("label"), Run.finished_at),
            *(Run.analysis, Result.verdict, Result.headline, Result.provisional, Run.verified_by),
            Run.verified_comment,
            *(Result.model_name.label("model"), Result.model_sha256, Result.profile),
            *(Result.software_version.label("version"), Result.output_directory, Result.summary),
        )
        .select_from(Result)
        .join(Result.run)
        .join(Run.slide)
        .join(Slide.case)
        .order_by(Slide.id, Run.number)
    )
    for batch in split_into_batches(run_ids):
        yield from session.execute(query.where(Run.id.in_(batch))).all()


def list_verified_slide_ids(session: Session, slide_filter: SlideFilter) -> Sequence[int]:
    """Return the slides that match `slide_filter` and have ever been verified, oldest first."""
    run = aliased(Run)
    was_verified = Slide.id.in_(select(run.slide_id).where(run.verified_by.is_not(None)))
    return session.scalars(build_slide_query(session, slide_filter, Slide.id).where(was_verified)).all()[::-1]


def list_run_outcomes(session: Session, run_ids: Sequence[int]) -> Sequence[Row]:
    """Return the slide, number, state, verdict and message of each run in `run_ids`."""
    columns = Run.slide_id.label("slide"), Run.number.label("run"), Run.state, Result.verdict, Run.message
    query = select(*columns).outerjoin(Run.result).where(Run.id.in_(run_ids))
    return session.execute(query.order_by(Run.id)).all()
