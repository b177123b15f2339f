"""Queries for DICOMweb, which serves each instance of a slide unless it is purged or withdrawn."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from db.models import Case, Instance
from db.queries.filters import match_wildcards
from db.states import InstanceState

# "+ 0" disables the index on slide_id, which SQLite would prefer to the selective one on study_uid.
_IS_AVAILABLE = (
    (Instance.slide_id + 0).is_not(None),
    Instance.purged_at.is_(None),
    Instance.state != InstanceState.WITHDRAWN,
)


@dataclass
class StudyFilter:
    patterns: dict[str, str] = field(default_factory=dict)  # wildcard pattern by attribute of Case
    study_uids: Collection[str] = ()
    date_range: tuple[str, str] | None = None  # inclusive, as YYYYMMDD
    sop_class_uids: Collection[str] | None = None  # the study has an instance of at least one
    series_uids: Collection[str] = ()
    instance_uids: Collection[str] = ()


def list_newest_cases(session: Session, study_filter: StudyFilter, offset: int, limit: int) -> Sequence[Case]:
    """Return one page of the cases that match `study_filter` and have an available instance."""
    has_instance = exists().where(Instance.study_uid == Case.study_uid, *_IS_AVAILABLE)
    if study_filter.sop_class_uids is not None:
        has_instance = has_instance.where(Instance.sop_class_uid.in_(study_filter.sop_class_uids))
    query = select(Case)
    for attribute, pattern in study_filter.patterns.items():
        query = query.where(match_wildcards(session, getattr(Case, attribute), pattern))
    if study_filter.study_uids:
        query = query.where(Case.study_uid.in_(study_filter.study_uids))
    if study_filter.date_range:
        query = query.where(Case.study_date.between(*study_filter.date_range))
    for column, uids in (
        (Instance.series_uid, study_filter.series_uids),
        (Instance.sop_instance_uid, study_filter.instance_uids),
    ):
        if uids:
            query = query.where(Case.study_uid.in_(select(Instance.study_uid).where(column.in_(uids))))
    query = query.where(has_instance).order_by(Case.id.desc())
    return session.scalars(query.offset(offset).limit(limit)).all()


def group_instances_by_study(session: Session, study_uids: Collection[str]) -> Mapping[str, list[Instance]]:
    """Return the available instances of each of `study_uids`, in order of arrival."""
    instances_by_study = defaultdict(list)
    query = select(Instance).where(Instance.study_uid.in_(study_uids), *_IS_AVAILABLE)
    for instance in session.scalars(query.order_by(Instance.id)):
        instances_by_study[instance.study_uid].append(instance)
    return instances_by_study


def list_instances_by_uids(
    session: Session, study_uid: str, series_uid: str | None = None, sop_instance_uid: str | None = None
) -> Sequence[Instance]:
    """Return the available instances of a study, of one of its series, or one instance."""
    uids = {"study_uid": study_uid, "series_uid": series_uid, "sop_instance_uid": sop_instance_uid}
    query = select(Instance).filter_by(**{column: uid for column, uid in uids.items() if uid})
    return session.scalars(query.where(*_IS_AVAILABLE).order_by(Instance.id)).all()
