"""Lookup of the cases, slides and instances that a newly received instance relates to.

Some functions filter by state in Python, so that SQLite uses the selective index and not the one on `state`.
"""

from collections.abc import Collection, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from db.models import Case, Instance, Slide
from db.states import InstanceState, InstanceType, SlideState

UNDECIDED_SLIDE_STATES = (SlideState.ARRIVING, SlideState.SETTLING)


def list_received_instances(session: Session, limit: int) -> Sequence[Instance]:
    query = select(Instance).where(Instance.state == InstanceState.RECEIVED)
    return session.scalars(query.order_by(Instance.id).limit(limit)).all()


def list_study_cases(session: Session, study_uid: str) -> Sequence[Case]:
    return session.scalars(select(Case).where(Case.study_uid == study_uid)).all()


def list_case_images(session: Session, case: Case) -> Sequence[Instance]:
    """Include withdrawn instances, so that the replacement of a withdrawn image joins its slide."""
    is_candidate = (Instance.kind == InstanceType.IMAGE) | (Instance.state == InstanceState.WITHDRAWN)
    query = select(Instance).join(Slide, Instance.slide)
    return session.scalars(query.where(Slide.case_id == case.id, is_candidate)).all()


def list_referenced_images(
    session: Session, frame_uids: Collection[str], image_uids: Collection[str]
) -> Sequence[Instance]:
    """Search every study, so that an ROI in the wrong study can be reported as such."""
    condition = Instance.frame_of_reference_uid.in_(frame_uids) | Instance.sop_instance_uid.in_(image_uids)
    return session.scalars(select(Instance).where(condition, Instance.kind == InstanceType.IMAGE)).all()


def list_unmatched_rois(session: Session, study_uid: str, frame_uid: str | None) -> Sequence[Instance]:
    """Return the unmatched ROIs that have `study_uid` or `frame_uid`, oldest first."""
    condition = Instance.study_uid == study_uid
    if frame_uid:
        condition |= Instance.frame_of_reference_uid == frame_uid
    instances = session.scalars(select(Instance).where(condition).order_by(Instance.id))
    return [instance for instance in instances if instance.state == InstanceState.UNMATCHED]


def list_ignored_rois(session: Session, study_uid: str) -> Sequence[Instance]:
    """Return the study's ROI documents that have no regions but name predecessors."""
    rois = session.scalars(select(Instance).filter_by(study_uid=study_uid, kind=InstanceType.ROI))
    return [roi for roi in rois if roi.state == InstanceState.IGNORED]


def list_roi_slides(session: Session, roi_uids: Collection[str]) -> Sequence[Slide]:
    conditions = Instance.sop_instance_uid.in_(roi_uids), Instance.kind == InstanceType.ROI
    return session.scalars(select(Slide).join(Instance, Slide.instances).where(*conditions)).unique().all()


def list_undecided_slides(session: Session) -> Sequence[Slide]:
    query = select(Slide).where(Slide.state.in_(UNDECIDED_SLIDE_STATES))
    return session.scalars(query.order_by(Slide.id)).all()


def list_slide_instances(session: Session, slide_id: int) -> Sequence[Instance]:
    return session.scalars(select(Instance).filter_by(slide_id=slide_id)).all()


def list_instances_by_id(session: Session, instance_ids: Collection[int]) -> Sequence[Instance]:
    return session.scalars(select(Instance).where(Instance.id.in_(instance_ids)).order_by(Instance.id)).all()
