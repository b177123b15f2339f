"""Queues received slides and ROIs for forwarding, and missing slides for retrieval."""

from collections.abc import Iterable
from datetime import timedelta

from sqlalchemy.orm import Session

from db.models import Instance, Slide
from db.queries import outbox
from db.states import SlideState
from db.types import get_utc_now
from lymph_dicom.config.settings import Settings
from lymph_dicom.service.routing import ResolvedRoute

RETRIEVAL_DELAY_S = 5  # by then, a sender that sends the ROI first has started to send the slide


def forward_instances(
    session: Session, settings: Settings, instances: Iterable[Instance], route: ResolvedRoute
) -> None:
    """Queue `instances` for the destinations of `route` that have `send_source`. Idempotent.

    An ROI from the review page exists nowhere else, so it also goes to each destination that receives SRs.
    No instance is sent back to the destination that it came from.
    """
    for instance in instances:
        for name in route.destinations:
            destination = settings.all_destinations[name]
            is_sent_as_report = instance.is_from_review_page and "sr" in destination.outputs
            is_origin = destination.is_sender(instance.calling_ae, instance.address)
            is_excluded = destination.is_hl7 or is_origin or instance.purged_at
            if (destination.send_source or is_sent_as_report) and not is_excluded:
                outbox.queue_source(session, instance, name)


def is_route_resolved(slide: Slide, settings: Settings) -> bool:
    """Return whether the route of `slide` is final. Before that, forwarding could reach an excluded peer."""
    if slide.purged_at:  # the attributes that selected its route were in the purged files
        return not any(route.attributes for route in settings.routes)
    return slide.state != SlideState.SETTLING or all(route.destinations is None for route in settings.routes)


def request_slide(session: Session, settings: Settings, roi: Instance) -> None:
    """Queue the retrieval of the slide that `roi` refers to, if any destination has `retrieve`."""
    if any(destination.retrieve for destination in settings.all_destinations.values()):
        delay = timedelta(seconds=min(RETRIEVAL_DELAY_S, settings.quiet_period))
        outbox.request_fetch(session, roi.id, get_utc_now() + delay)
