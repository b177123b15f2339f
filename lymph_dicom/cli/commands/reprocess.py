"""The `reprocess`, `resend` and `cancel-deliveries` commands."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lymph_dicom.cli import options
from lymph_dicom.cli.commands.analyze import CentroblastsOption, LymphoidFlag, MarkerOption
from lymph_dicom.cli.listing import Columns, Record, format_count, print_document, print_records
from lymph_dicom.cli.options import (
    DatabaseOptions,
    SlideFilterOptions,
    expand_option_groups,
    make_text_option,
)
from lymph_dicom.cli.output import JsonFlag, show_progress
from lymph_dicom.service.admin.actor import get_current_username

if TYPE_CHECKING:
    from db.database import Database
    from db.queries.search import SlideFilter
    from lymph_dicom.config.settings import Settings
    from lymph_dicom.service.jobs.reprocessing import RunOverrides

commands = typer.Typer()

AllSlidesFlag = Annotated[bool, typer.Option("--all", help="Select every slide.")]

SLIDE_COLUMNS: Columns = {"Slide": "slide", "Accession": "accession", "Verdict": "before"}
PLAN_COLUMNS: Columns = {
    **SLIDE_COLUMNS,
    "Analysis": "analysis",
    "Model": lambda record: record["model"] or (record["analysis"] and "built in"),
    "Profile": "profile",
    "Skipped because": "message",
}
OUTCOME_COLUMNS: Columns = {
    **SLIDE_COLUMNS,
    "New verdict": "after",
    "Run": "run",
    "Outcome": lambda record: f"{_format_outcome(record)} {record['message']}".strip(),
}
DELIVERY_COLUMNS: Columns = {
    "Destination": "destination",
    "Objects": "count",
    "State": "state",
    "Message": "message",
}


@dataclass(frozen=True)
class OverrideOptions:
    """Options that change the new run. The rest is inherited from the slide's current run."""

    analysis: Annotated[
        str | None,
        make_text_option("--analysis", "Run this analysis, with its configured model and profile.", "NAME"),
    ] = None
    model_directory: Annotated[
        Path | None, typer.Option("--model", metavar="DIR", help="Use this model.")
    ] = None
    profile: Annotated[
        str | None, make_text_option("--profile", "Use default, who, or a file that calibrate wrote.")
    ] = None
    roi_paths: Annotated[
        list[Path] | None,
        typer.Option("--roi", metavar="FILE", help="Use instead of the slide's ROIs; repeatable."),
    ] = None
    use_own_rois: Annotated[bool, typer.Option("--own-rois", help="Use the received ROIs again.")] = False
    roi_labels: Annotated[
        list[str] | None, typer.Option("--roi-label", help="Use only regions with this label; repeatable.")
    ] = None
    mpp: Annotated[float | None, typer.Option("--mpp", help="Override the slide's µm per pixel.")] = None
    species: Annotated[str | None, make_text_option("--species", "Override the slide's species.", "NAME")] = (
        None
    )
    classify_without_roi: Annotated[
        bool | None,
        typer.Option(
            "--classify-without-roi/--no-classify-without-roi",
            help="Report the class of automatically selected fields.",
        ),
    ] = None
    centroblasts: CentroblastsOption = None
    markers: MarkerOption = None
    lymphoid: LymphoidFlag = False

    def to_overrides(self) -> "RunOverrides":
        """Parse the options."""
        from lymph_dicom.analyses.follicular_grade.parameters import parse_counts
        from lymph_dicom.analyses.morphometry.parameters import parse_markers
        from lymph_dicom.service.jobs.reprocessing import RunOverrides

        if self.roi_paths and self.use_own_rois:
            raise typer.BadParameter("pass --roi or --own-rois, not both.")
        parameters: dict[str, object] = {"markers": parse_markers(self.markers)} if self.markers else {}
        if self.centroblasts is not None:
            parameters["centroblast_counts"] = parse_counts(self.centroblasts)
        if self.lymphoid:
            parameters["lymphoid"] = True
        return RunOverrides(
            analysis=self.analysis,
            model=self.model_directory,
            profile=self.profile,
            roi_files=[] if self.use_own_rois else self.roi_paths or None,
            roi_labels=self.roi_labels or None,
            species=self.species,
            mpp=self.mpp,
            classify_without_roi=self.classify_without_roi,
            parameters=parameters,
        )


@commands.command("reprocess")
@expand_option_groups
def reprocess_slides(
    slide_options: SlideFilterOptions,
    *,
    failed: options.FailedFlag = False,
    from_analysis: Annotated[str | None, make_text_option("--from-analysis", "With this analysis.")] = None,
    from_model: Annotated[str | None, make_text_option("--from-model", options.MODEL_FILTER_HELP)] = None,
    from_profile: Annotated[str | None, make_text_option("--from-profile", "With this profile.")] = None,
    all_slides: AllSlidesFlag = False,
    override_options: OverrideOptions,
    dry_run: options.DryRunFlag = False,
    wait: options.WaitFlag = True,
    database_options: DatabaseOptions,
    as_json: JsonFlag = False,
) -> None:
    """Analyze slides again, and show which verdicts changed. Earlier runs are kept."""
    from db.queries.records import list_delivery_ids
    from lymph_dicom.service.admin import bulk_reprocessing
    from lymph_dicom.service.admin.polling import wait_for_runs

    overrides, deliveries = override_options.to_overrides(), []
    with database_options.open_database() as (database, settings):
        slide_filter = slide_options.build_filter(
            database, failed, analysis=from_analysis, model=from_model, profile=from_profile
        )
        _require_selection(slide_filter, all_slides)
        with show_progress("Checking") as progress:
            rows = bulk_reprocessing.plan_bulk_reprocessing(
                database, settings, slide_filter, overrides, progress
            )
        if not dry_run:
            with show_progress("Queueing") as progress:
                bulk_reprocessing.queue_bulk_reprocessing(
                    database, settings, slide_filter, overrides, rows, get_current_username(), progress
                )
        if wait and (run_ids := [row.run_id for row in rows if row.run_id]):
            with show_progress("Analyzing") as progress:
                wait_for_runs(database, settings, run_ids, progress)
            bulk_reprocessing.compare_verdicts(database, rows)
            with database.open_read_session() as session:
                delivery_ids = list_delivery_ids(session, run_ids)
            deliveries = track_deliveries(database, settings, delivery_ids, wait)
    records = [row.to_dict() for row in rows]
    if as_json:
        print_document({"dry_run": dry_run, "slides": records, "deliveries": deliveries})
    else:
        print_records(PLAN_COLUMNS if dry_run else OUTCOME_COLUMNS, records)
        outcome_counts = Counter(map(_format_outcome, records))
        totals = ", ".join(f"{slide_count:,} {outcome}" for outcome, slide_count in outcome_counts.items())
        print(f"{format_count(len(records), 'slide')}: {totals}.{' This was a dry run.' * dry_run}")
        print_deliveries(deliveries)
    states = {record["state"] for record in records}
    raise typer.Exit(int("failed" in states or states == {bulk_reprocessing.SKIPPED}))


@commands.command("resend")
@expand_option_groups
def resend_deliveries(
    slide_options: SlideFilterOptions,
    analysis_options: options.AnalysisFilterOptions,
    *,
    failed: Annotated[bool, typer.Option("--failed", help="Only failed and pending deliveries.")] = False,
    all_slides: AllSlidesFlag = False,
    destination: Annotated[
        str | None, make_text_option("--to", "Only to this destination, which may be new.", "NAME")
    ] = None,
    wait: options.WaitFlag = True,
    pacs: options.PacsOption = None,
    database_options: DatabaseOptions,
    as_json: JsonFlag = False,
) -> None:
    """Deliver results again, with the same UIDs."""
    from lymph_dicom.service.admin.resend import resend_results, resend_stuck

    actor = get_current_username()
    with database_options.open_database(pacs=pacs) as (database, settings):
        slide_filter = slide_options.build_filter(database, **vars(analysis_options))
        _require_selection(slide_filter, all_slides or failed)
        with show_progress("Queueing") as progress:
            if failed:
                delivery_ids = resend_stuck(database, settings, slide_filter, destination, actor)
            else:
                delivery_ids = resend_results(database, settings, slide_filter, destination, actor, progress)
        deliveries = track_deliveries(database, settings, delivery_ids, wait)
    if as_json:
        print_document({"deliveries": deliveries})
    elif deliveries:
        print_deliveries(deliveries)
    else:
        print("No matching delivery is failed or pending.")
    raise typer.Exit(int(any(group["failed"] for group in deliveries)))


@commands.command("cancel-deliveries")
@expand_option_groups
def cancel_deliveries(
    destination: Annotated[str, typer.Argument(help="The destination's name, as `status` shows it.")],
    database_options: DatabaseOptions,
    as_json: JsonFlag = False,
) -> None:
    """Cancel the deliveries to a removed destination, which would otherwise block retention."""
    from lymph_dicom.service.admin.resend import cancel_undelivered

    with database_options.open_database() as (database, _):
        cancelled_count = cancel_undelivered(database, destination, get_current_username())
    if as_json:
        print_document({"cancelled": cancelled_count})
    else:
        print(
            f"Cancelled the delivery of {format_count(cancelled_count, 'object')}. They remain stored here."
        )


def _require_selection(slide_filter: "SlideFilter", all_slides: bool) -> None:
    if not (slide_filter.to_dict() or all_slides):
        raise typer.BadParameter("select slides, or pass --all.")


def _format_outcome(record: Record) -> str:
    return record["state"] if record["changed"] is None else "CHANGED" if record["changed"] else "unchanged"


def track_deliveries(
    database: "Database", settings: "Settings", delivery_ids: Sequence[int], wait: bool
) -> list[Record]:
    """Summarize `delivery_ids`; with `wait`, after each has been attempted."""
    from lymph_dicom.service.admin.polling import summarize_deliveries, wait_for_deliveries

    if wait:
        with show_progress("Delivering") as progress:
            wait_for_deliveries(database, settings, delivery_ids, progress)
    return list(summarize_deliveries(database, delivery_ids))


def print_deliveries(deliveries: Sequence[Record]) -> None:
    """Print the summary that `track_deliveries` returns."""
    print_records(DELIVERY_COLUMNS, deliveries)
    if any(group["state"] == "pending" for group in deliveries):
        print("Pending deliveries remain queued for the service.")
