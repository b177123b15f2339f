"""The records of imported files."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from db.models import ImportedFile, Instance


def find_imported_file(session: Session, content_sha256: str) -> ImportedFile | None:
    """Return the latest import of `content_sha256` under any path, preferring one that was not deleted."""
    query = select(ImportedFile).filter_by(content_sha256=content_sha256)
    order = ImportedFile.sop_instance_uid.is_(None), ImportedFile.updated_at.desc()
    return session.scalar(query.order_by(*order).limit(1))


def list_import_issues(session: Session) -> Sequence[ImportedFile]:
    return session.scalars(select(ImportedFile).where(ImportedFile.issue_code.is_not(None))).all()


def list_series_instances(session: Session, series_uid: str) -> Sequence[Instance]:
    return session.scalars(select(Instance).filter_by(series_uid=series_uid).order_by(Instance.id)).all()
