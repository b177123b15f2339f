"""The rows that have an issue code. Each query reads only those rows, through the index on the code."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import Select, literal, null, select

from db.models import Case, ImportedFile, Instance, Run, Slide
from db.states import IssueCode


def build_issue_queries(
    codes: Collection[IssueCode], slide_ids: Collection[int] | None = None, unassigned_only: bool = False
) -> list[Select[Any]]:
    """Return one query per table, all with the same columns, for the issues with `codes`.

    With `slide_ids`, they select the issues of those slides, and of their studies' unassigned instances.
    """

    def select_columns(row: Any, occurred_at: Any, *subject: Any) -> Select[Any]:
        names = "slide_id", "accession", "study_uid", "sop_instance_uid", "path"
        columns = [column.label(name) for column, name in zip(subject, names, strict=True)]
        query = select(row.issue_code.label("code"), row.message, occurred_at.label("occurred_at"), *columns)
        return query.select_from(row).where(row.issue_code.in_(codes)).order_by(occurred_at.desc())

    slide_subject = Slide.id, Case.accession, Case.study_uid, null(), null()
    slides = select_columns(Slide, Slide.last_instance_at, *slide_subject).join(Slide.case)
    runs = select_columns(Run, Run.created_at, *slide_subject)
    runs = runs.join(Slide, Slide.current_run_id == Run.id).join(Slide.case)
    instance_subject = Slide.id, Case.accession, Instance.study_uid, Instance.sop_instance_uid, null()
    instances = select_columns(Instance, Instance.received_at, *instance_subject)
    instances = instances.outerjoin(Instance.slide).outerjoin(Slide.case)
    file_subject = Instance.slide_id, literal(""), Instance.study_uid, null(), ImportedFile.path
    files = select_columns(ImportedFile, ImportedFile.updated_at, *file_subject)
    files = files.outerjoin(Instance, Instance.sop_instance_uid == ImportedFile.sop_instance_uid)
    if unassigned_only:
        return [query.where(Instance.slide_id.is_(None)) for query in (instances, files)]
    if slide_ids is None:
        return [slides, runs, instances, files]
    study_uids = select(Case.study_uid).join(Case.slides).where(Slide.id.in_(slide_ids)).correlate(None)
    is_unassigned = Instance.slide_id.is_(None) & Instance.study_uid.in_(study_uids)
    return [
        slides.where(Slide.id.in_(slide_ids)),
        runs.where(Slide.id.in_(slide_ids)),
        instances.where(Instance.slide_id.in_(slide_ids) | is_unassigned),
        files.where(Instance.slide_id.in_(slide_ids)),
    ]
