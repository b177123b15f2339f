"""Queries on the named users of the review page."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from db import audit
from db.models import User
from db.types import get_utc_now


def list_users(session: Session) -> Sequence[User]:
    """Return all users by name, including those whose token is revoked."""
    return session.scalars(select(User).order_by(User.name)).all()


def list_active_users(session: Session) -> list[User]:
    return [user for user in list_users(session) if not user.revoked_at]


def find_user_by_name(session: Session, name: str) -> User | None:
    """Return the user whose name equals `name`, ignoring case."""
    return next((user for user in list_users(session) if user.name.casefold() == name.casefold()), None)


def find_user_by_token(session: Session, token_sha256: str) -> User | None:
    """Return the user whose unrevoked token has the hash `token_sha256`."""
    return session.scalar(select(User).filter_by(token_sha256=token_sha256, revoked_at=None))


def revoke_token(session: Session, user: User, actor: str) -> None:
    user.revoked_at = get_utc_now()
    audit.record_event(session, actor, audit.AuditAction.TOKEN_REVOKED, details={"user": user.name})
