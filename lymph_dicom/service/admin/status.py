"""Summarizes queued and failed work for `status`, without scanning finished work."""

import shutil
from typing import Any

from sqlalchemy.orm import Session

from db.database import Database
from db.liveness import is_service_running
from db.models import Instance, Run, Slide
from db.queries import records
from db.queries.statistics import count_created, count_in_state, summarize_undelivered
from db.states import REMOVED_SLIDE_STATES, DeliveryState, InstanceState, RunState, SlideState
from lymph_dicom.config.settings import Settings
from lymph_dicom.service.issues import count_issues, list_issues

MAX_EXAMPLE_COUNT = 5
DELIVERY_NEXT_STEPS = {
    DeliveryState.PENDING: "The service retries. To give up, run `lymph-dicom cancel-deliveries`.",
    DeliveryState.SENT: "Wait for the destination's storage commitment report.",
    DeliveryState.FAILED: "Fix the cause, then run `lymph-dicom resend --failed`.",
}


def get_status(database: Database, settings: Settings, max_issue_count: int) -> dict[str, Any]:
    """Return the document that `status --json` prints, with the first `max_issue_count` issues."""
    disk = shutil.disk_usage(settings.data_dir)
    with database.open_read_session() as session:
        return {
            "serving": is_service_running(database),
            "data_dir": str(settings.data_dir),
            "slides": count_created(session, Slide) - _count_slides(session, *REMOVED_SLIDE_STATES),
            "queue": {
                "uncatalogued": count_in_state(session, Instance, InstanceState.RECEIVED),
                "arriving": _count_slides(session, SlideState.ARRIVING, SlideState.SETTLING),
                "waiting": _count_slides(session, SlideState.WAITING),
                "queued": count_in_state(session, Run, RunState.QUEUED),
                "running": count_in_state(session, Run, RunState.RUNNING),
            },
            "failures": {
                "count": records.count_failures(session),
                "latest": [row._asdict() for row in records.list_latest_failures(session, MAX_EXAMPLE_COUNT)],
            },
            "undelivered": [
                {"destination": destination, "state": state, "count": delivery_count, "oldest_at": oldest_at}
                | {"message": records.get_last_delivery_error(session, destination, state)}
                | {"next_step": DELIVERY_NEXT_STEPS[state]}
                for destination, state, delivery_count, oldest_at in summarize_undelivered(session)
            ],
            "unmatched_rois": _summarize_instances(session, InstanceState.UNMATCHED),
            "unreadable": _summarize_instances(session, InstanceState.UNREADABLE),
            "issues": {
                "count": count_issues(session),
                "latest": [issue.to_dict() for issue in list_issues(session, limit=max_issue_count)],
            },
            "disk": {
                "free_gb": round(disk.free / 1e9, 1),
                "total_gb": round(disk.total / 1e9, 1),
                "nearly_full": disk.free < settings.min_free_gb * 1e9,
            },
        }


def _count_slides(session: Session, *states: SlideState) -> int:
    return sum(count_in_state(session, Slide, state) for state in states)


def _summarize_instances(session: Session, state: InstanceState) -> dict[str, Any]:
    latest = [row._asdict() for row in records.list_latest_instances(session, state, MAX_EXAMPLE_COUNT)]
    return {"count": count_in_state(session, Instance, state), "latest": latest}
