"""Collects everything that is recorded about a slide, for `show`."""

from pathlib import Path
from typing import Any

from db.audit import AuditAction, record_event
from db.database import Database
from db.models import Delivery, Instance, Run, Slide
from db.queries import records, search
from db.queries.search import SlideFilter
from lymph_dicom.errors import LymphDicomError
from lymph_dicom.service.admin.slide_lookup import require_slide_ids

MAX_SLIDE_COUNT = 100


def load_slide_details(database: Database, slide_filter: SlideFilter, actor: str) -> list[dict[str, Any]]:
    """Return the slides that match `slide_filter`, oldest first, and audit them as viewed by `actor`."""
    root = database.data_directory.root
    with database.open_read_session() as session:
        slide_ids = require_slide_ids(session, slide_filter)
        if len(slide_ids) > MAX_SLIDE_COUNT:
            raise LymphDicomError(
                f"{len(slide_ids):,} slides match; the limit is {MAX_SLIDE_COUNT}. List them with `cases`."
            )
        query = search.build_slide_query(session, SlideFilter(slide_ids), *search.SLIDE_COLUMNS)
        slides = [row._asdict() for row in reversed(session.execute(query).all())]
        for details in slides:
            slide = session.get_one(Slide, details["slide"])
            details["instances"] = [_describe_instance(instance, root) for instance in slide.source_instances]
            details["runs"] = [_describe_run(run, root) for run in slide.runs]
            details["deliveries"] = list(
                map(_describe_delivery, records.list_slide_deliveries(session, slide))
            )
    with database.begin_write_transaction() as session:
        for slide_id in slide_ids:
            slide = session.get_one(Slide, slide_id)
            record_event(session, actor, AuditAction.VIEWED, slide=slide, details={"via": "command line"})
    return slides


def _describe_instance(instance: Instance, root: Path) -> dict[str, Any]:
    return {
        "kind": instance.kind,
        "sop_instance_uid": instance.sop_instance_uid,
        "series_uid": instance.series_uid,
        "size_bytes": instance.size_bytes,
        "calling_ae": instance.calling_ae,
        "address": instance.address,
        "received_at": instance.received_at,
        "purged_at": instance.purged_at,
        "path": root / instance.path,
    }


def _describe_run(run: Run, root: Path) -> dict[str, Any]:
    result = run.result
    return {
        "run_id": run.id,
        "run": run.number,
        "trigger": run.trigger,
        "requested_by": run.requested_by,
        "state": run.state,
        "message": run.message,
        "attempts": run.attempt_count,
        "created_at": run.created_at,
        "started_at": run.started_at,
        "finished_at": run.finished_at,
        "analysis": run.analysis,
        "model_path": run.model_path,
        "options": run.options,
        "verified_by": run.verified_by,
        "verified_organization": run.verified_organization,
        "verified_comment": run.verified_comment,
        "verdict": result and result.verdict,
        "headline": result and result.headline,
        "provisional": result and result.provisional,
        "model_sha256": result and result.model_sha256,
        "model": result and result.model_name,
        "profile": result.profile if result else run.profile,
        "version": result and result.software_version,
        "folder": result and root / result.output_directory,
        "outputs": list(map(_describe_output, run.outputs)),
        "summary": result and result.summary,
    }


def _describe_output(output: Instance) -> dict[str, str]:
    return {
        "sop_class_uid": output.sop_class_uid,
        "sop_instance_uid": output.sop_instance_uid,
        "series_uid": output.series_uid,
    }


def _describe_delivery(delivery: Delivery) -> dict[str, Any]:
    return {
        "run": delivery.run and delivery.run.number,
        "object": Path(delivery.instance.path).stem if delivery.run else delivery.instance.kind,
        "sop_instance_uid": delivery.instance.sop_instance_uid,
        "destination": delivery.destination,
        "state": delivery.state,
        "attempts": delivery.attempt_count,
        "message": delivery.message,
        "delivered_at": delivery.delivered_at,
    }
