"""The queries of the listener."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from db.models import Instance

UID_BATCH_SIZE = 500


def find_instance_by_uid(session: Session, sop_instance_uid: str) -> Instance | None:
    return session.scalar(select(Instance).where(Instance.sop_instance_uid == sop_instance_uid))


def find_instances_by_uid(session: Session, sop_instance_uids: Sequence[str]) -> dict[str, Instance]:
    return {
        instance.sop_instance_uid: instance
        for start in range(0, len(sop_instance_uids), UID_BATCH_SIZE)
        for instance in session.scalars(
            select(Instance).where(
                Instance.sop_instance_uid.in_(sop_instance_uids[start : start + UID_BATCH_SIZE])
            )
        )
    }
