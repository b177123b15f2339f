"""The unauthenticated health check and the Prometheus metrics. Neither contains patient data."""

import shutil
from collections.abc import Iterator

from fastapi import APIRouter, Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy.orm import Session

from db.models import Instance, Run, Slide
from db.queries import runs, statistics
from db.states import InstanceState, RunState, SlideState
from db.types import get_utc_now
from lymph_dicom import __version__
from lymph_dicom.web.dependencies import AppContext, CurrentContext
from lymph_dicom.web.middleware import HEALTH_PATH, METRICS_PATH

router = APIRouter()


@router.api_route(HEALTH_PATH, methods=["GET", "HEAD"])
def check_health(context: CurrentContext, response: Response) -> dict[str, str]:
    """Respond 503 while a C-STORE would be rejected: the database is unreachable or the disk is full."""
    with context.database.open_read_session() as session:
        statistics.count_created(session, Run)
    if shutil.disk_usage(context.data_root).free < context.settings.min_free_gb * 1e9:
        response.status_code = 503
        return {"detail": "Free space on the data directory's disk is below min_free_gb."}
    return {"status": "ok"}


@router.get(METRICS_PATH)
def get_metrics(context: CurrentContext) -> Response:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_DatabaseCollector(context))
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


class _DatabaseCollector(Collector):
    """Reads from the database, so that the values persist across restarts and include every worker."""

    def __init__(self, context: AppContext) -> None:
        self._context = context

    def collect(self) -> Iterator[Metric]:
        yield InfoMetricFamily("lymph_dicom", "The running release.", {"version": __version__})
        free_bytes = shutil.disk_usage(self._context.data_root).free
        yield _build_gauge("disk_free_bytes", "Free space on the data directory's disk.", free_bytes)
        with self._context.database.open_read_session() as session:
            yield from _collect_queue_metrics(session)
            yield from _collect_delivery_metrics(session, list(self._context.settings.all_destinations))


def _build_gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"lymph_dicom_{name}", description, value)


def _collect_queue_metrics(session: Session) -> Iterator[Metric]:
    for table in (Instance, Slide, Run):
        name, row_count = table.__tablename__, statistics.count_created(session, table)
        yield CounterMetricFamily(f"lymph_dicom_{name}", f"Total {name} created.", row_count)
    for state in (RunState.QUEUED, RunState.RUNNING):
        run_count = statistics.count_in_state(session, Run, state)
        yield _build_gauge(f"runs_{state}", f"Runs that are {state}.", run_count)
    now = get_utc_now()
    wait_s = max(0, (now - (runs.find_next_due_time(session) or now)).total_seconds())
    yield _build_gauge("queue_wait_seconds", "Time since the oldest queued run became due.", wait_s)
    refused_count = statistics.count_in_state(session, Slide, SlideState.REFUSED)
    yield _build_gauge("slides_refused", "Slides for which no run can be created.", refused_count)
    failed_count = statistics.count_failed_slides(session)
    yield _build_gauge("slides_failed", "Slides whose current run failed.", failed_count)
    unmatched_count = statistics.count_in_state(session, Instance, InstanceState.UNMATCHED)
    yield _build_gauge("rois_unmatched", "ROIs that match no stored slide.", unmatched_count)


def _collect_delivery_metrics(session: Session, destinations: list[str]) -> Iterator[Metric]:
    labels = ["destination", "state"]
    counts = GaugeMetricFamily("lymph_dicom_undelivered", "Undelivered objects.", labels=labels)
    ages = GaugeMetricFamily("lymph_dicom_undelivered_age_seconds", "Age of the oldest one.", labels=labels)
    # Zeros are reported too, so that an alert rule always has a series.
    samples = {
        (name, state.value): (0, 0.0) for name in destinations for state in statistics.UNDELIVERED_STATES
    }
    for name, state, delivery_count, oldest_at in statistics.summarize_undelivered(session):
        samples[name, state] = delivery_count, (get_utc_now() - oldest_at).total_seconds()
    for label_values, (delivery_count, age_s) in samples.items():
        counts.add_metric(label_values, delivery_count)
        ages.add_metric(label_values, age_s)
    yield from (counts, ages)
