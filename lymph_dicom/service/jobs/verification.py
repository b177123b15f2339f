"""Queues the run that reissues a result with a pathologist's verdict."""

from collections.abc import Sequence
from dataclasses import replace

from db.database import Database
from db.models import Result, Run
from db.queries import indexing, outbox
from db.queries.runs import find_latest_valid_run
from db.states import DeliveryState, Trigger
from lymph_dicom.errors import LymphDicomError, NotFoundError, SlideError
from lymph_dicom.outputs.types import OutputType
from lymph_dicom.result import INDETERMINATE, REVIEWER_VERDICTS
from lymph_dicom.service.jobs.lifecycle import REPORT_SOP_CLASSES, queue_run
from lymph_dicom.service.jobs.plan import RunPlan
from lymph_dicom.service.jobs.reprocessing import get_slide

REPORT_OUTPUTS = (OutputType.SR, OutputType.PDF)


class SupersededRunError(LymphDicomError):
    """A later run has superseded the run that was reviewed."""


def list_verdict_choices(result: Result) -> list[str]:
    """Return the verdicts that a pathologist can give on `result`."""
    return list(dict.fromkeys([*result.classes, INDETERMINATE, *REVIEWER_VERDICTS]))


def verify_verdict(
    database: Database,
    run_id: int,
    observer: str,
    verdict: str,
    *,
    organization: str = "",
    comment: str = "",
    confirmed_mitosis_indices: Sequence[int] | None = None,
) -> Run:
    """Confirm or overrule the verdict of run `run_id`, as a new run that issues a verified SR and PDF.

    `confirmed_mitosis_indices` selects from the run's mitotic candidates. None means not reviewed.
    """
    if not observer.strip():
        raise LymphDicomError("A verification needs a name. Sign in as a named user.", parameter="observer")
    with database.begin_write_transaction() as session:
        displayed_run = session.get(Run, run_id)
        if not displayed_run or not displayed_run.result:
            raise NotFoundError(f"Run {run_id} has no result to verify. Wait until it is done.")
        slide = get_slide(session, displayed_run.slide_id)
        if find_latest_valid_run(slide) is not displayed_run:
            raise SupersededRunError("A later run has superseded this one. Review and verify its result.")
        if verdict not in (verdicts := list_verdict_choices(displayed_run.result)):
            raise LymphDicomError(
                f"'{verdict}' is not a verdict of this analysis. Choose from {', '.join(verdicts)}.",
                parameter="verdict",
            )
        if any(image.purged_at for image in indexing.list_instances_by_id(session, displayed_run.image_ids)):
            raise SlideError(
                "The slide's pixels were purged, and the report shows them. Send the slide again."
            )
        analyzed_run = displayed_run.reviewed_run or displayed_run
        for delivery in analyzed_run.deliveries:  # release 0.1.0 cancelled them even for a run that failed
            is_report = delivery.instance.sop_class_uid in REPORT_SOP_CLASSES
            if delivery.state == DeliveryState.CANCELLED and not is_report:
                outbox.requeue_delivery(delivery)
        outputs = [output for output in analyzed_run.requested_outputs if output in REPORT_OUTPUTS]
        run = replace(RunPlan.from_run(analyzed_run), requested_outputs=outputs).to_run()
        run.reviewed_run_id, run.verified_by, run.verified_organization = (
            analyzed_run.id,
            observer,
            organization,
        )
        run.verified_verdict, run.verified_comment = verdict, comment
        if confirmed_mitosis_indices is not None:
            run.verified_mitosis_indices = _validate_mitosis_indices(analyzed_run, confirmed_mitosis_indices)
        queue_run(session, slide, run, Trigger.VERIFICATION, observer)
    database.notify_service()
    return run


def _validate_mitosis_indices(run: Run, indices: Sequence[int]) -> list[int]:
    """Return the distinct `indices` in order, after checking them against the candidates of `run`."""
    mitoses = run.result.summary.get("mitoses") if run.result else None
    if not mitoses or not all(0 <= index < len(mitoses["positions_um"]) for index in indices):
        raise LymphDicomError(
            f"Run {run.number} has no such mitotic candidates. Reload the page.",
            parameter="confirmed_mitosis_indices",
        )
    return sorted(set(indices))
