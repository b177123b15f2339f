"""The `retrieve` command."""

from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from lymph_dicom.cli.commands.cases import SLIDE_COLUMNS
from lymph_dicom.cli.listing import Columns, Record, print_document, print_records
from lymph_dicom.cli.options import (
    AccessionOption,
    DatabaseOptions,
    DryRunFlag,
    PacsOption,
    WaitFlag,
    expand_option_groups,
    make_text_option,
    translate_database_errors,
)
from lymph_dicom.cli.output import JsonFlag, show_progress
from lymph_dicom.errors import NotFoundError
from lymph_dicom.service.admin.actor import get_current_username
from lymph_dicom.utils.text import escape_control_characters

if TYPE_CHECKING:
    from db.database import Database
    from lymph_dicom.service.ingest.study_retrieval import RemoteStudy

commands = typer.Typer()

STUDY_COLUMNS: Columns = {
    "From": "source",
    "Study date": "study_date",
    "Accession": "accession",
    "Patient": "patient_id",
    "Slide series": "slide_series_count",
    "SR and ANN series": "roi_series_count",
}


@commands.command("retrieve")
@expand_option_groups
def retrieve_slides(
    database_options: DatabaseOptions,
    accession: AccessionOption = None,
    patient_id: Annotated[str | None, make_text_option("--patient", "A patient ID.", "ID")] = None,
    since: Annotated[
        str | None, make_text_option("--since", "The first study date: 2027-01-31, today, 7d.", "DATE")
    ] = None,
    until: Annotated[str | None, make_text_option("--until", "The last study date.", "DATE")] = None,
    source_name: Annotated[
        str | None, make_text_option("--from", "Query only the destination with this name.", "NAME")
    ] = None,
    pacs: PacsOption = None,
    wait: WaitFlag = True,
    dry_run: DryRunFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Retrieve slides and their ROIs from a PACS, and analyze them."""
    from lymph_dicom.cli.date_ranges import parse_date_range
    from lymph_dicom.config.logging import configure_logging
    from lymph_dicom.net.errors import PeerError
    from lymph_dicom.net.query import StudyQuery
    from lymph_dicom.service.attachment import attach_service
    from lymph_dicom.service.ingest import study_retrieval

    if not (accession or patient_id or since):
        raise typer.BadParameter("specify --accession, --patient or --since.")
    start, end = parse_date_range(since, until)
    last_date = (end - timedelta(microseconds=1)).date() if end else None
    query = StudyQuery(accession or "", patient_id or "", start.date() if start else None, last_date)
    settings = database_options.load_settings(pacs=pacs)
    configure_logging("warning")

    studies: list[RemoteStudy] = []
    errors = []
    for name, client in study_retrieval.create_source_clients(settings, source_name).items():
        try:
            studies.extend(study_retrieval.iter_remote_studies(name, client, query))
        except PeerError as error:
            errors.append(f"The query of {name} failed. {error.full_text}")
    if not studies and not errors:
        raise NotFoundError("No study with a slide matches. The PACS may match IDs case-sensitively.")
    if dry_run:
        _print_table(STUDY_COLUMNS, list(map(_describe_study, studies)), as_json)
    elif studies:
        with translate_database_errors(), attach_service(settings) as instance_store:
            with show_progress("Retrieving studies") as progress:
                for completed_count, study in enumerate(studies):
                    progress(completed_count, len(studies))
                    study_retrieval.retrieve_study(study, instance_store, get_current_username())
            uids = [uid for study in studies for uid in study.image_uids]
            is_complete = not any(study.errors for study in studies)
            errors += report_slides(
                instance_store.database, uids, wait=wait, is_complete=is_complete, as_json=as_json
            )
        errors += [
            f"Study {study.match.accession or study.match.study_uid} is incomplete. {error.full_text}"
            for study in studies
            for error in study.errors
        ]
    for message in errors:
        typer.echo(f"Error: {escape_control_characters(message)}", err=True)
    if errors:
        raise typer.Exit(1)


def report_slides(
    database: "Database", sop_instance_uids: Sequence[str], *, wait: bool, is_complete: bool, as_json: bool
) -> list[str]:
    """Print the slides of `sop_instance_uids` as `cases` does. Return an error message for each failure."""
    from db.queries import search
    from db.queries.instances import find_instances_by_uid
    from db.queries.worklist import WorklistStatus
    from db.states import InstanceState
    from lymph_dicom.service.attachment import wait_for_slides

    with show_progress("Analyzing slides") as progress:
        slide_ids = wait_for_slides(database, sop_instance_uids, progress, wait=wait, is_complete=is_complete)
    with database.open_read_session() as session:
        query = search.build_slide_query(session, search.SlideFilter(slide_ids), *search.SLIDE_COLUMNS)
        slides = [row._asdict() for row in session.execute(query)] if slide_ids else []
        instances = find_instances_by_uid(session, sop_instance_uids).values()
    _print_table(SLIDE_COLUMNS, slides, as_json)
    return [
        *(
            f"Slide {row['slide']} failed. {row['message']}"
            for row in slides
            if row["state"] == WorklistStatus.FAILED
        ),
        *(
            f"{row.sop_instance_uid} is unreadable. {row.message}"
            for row in instances
            if row.state == InstanceState.UNREADABLE
        ),
    ]


def _describe_study(study: "RemoteStudy") -> Record:
    return {
        "source": study.source_name,
        "study_uid": study.match.study_uid,
        "study_date": study.match.study_date,
        "accession": study.match.accession,
        "patient_id": study.match.patient_id,
        "slide_series_count": len(study.slide_series),
        "roi_series_count": len(study.roi_series),
    }


def _print_table(columns: Columns, records: Sequence[Record], as_json: bool) -> None:
    if as_json:
        print_document(records)
    else:
        print_records(columns, records)
