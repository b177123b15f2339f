"""The queue of storage commitment reports that are yet to be sent to their requesters."""

from collections.abc import Sequence

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from db.models import CommitmentReport


def list_unsent_reports(session: Session, calling_ae: str) -> Sequence[CommitmentReport]:
    query = select(CommitmentReport).filter_by(calling_ae=calling_ae)
    return session.scalars(query.order_by(CommitmentReport.id)).all()


def delete_report(session: Session, report_id: int) -> None:
    session.execute(delete(CommitmentReport).filter_by(id=report_id))
