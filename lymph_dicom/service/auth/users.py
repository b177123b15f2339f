"""Named users. A token is displayed once, and only its hash is stored."""

import hashlib
import secrets

from db import audit
from db.database import Database
from db.models import User
from db.queries import users
from lymph_dicom.errors import LymphDicomError

SERVICE_TOKEN_ACTOR = "service token"  # the audited name of any client that uses the token in web.token
MAX_NAME_BYTES = 64


def generate_token() -> str:
    return secrets.token_hex(32)


def hash_token(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def normalize_user_name(text: str) -> str:
    """Collapse whitespace in `text`, and validate it as a DICOM person name and as an audit actor."""
    name = " ".join(text.split())
    if not name.isprintable() or not 0 < len(name.encode()) <= MAX_NAME_BYTES or {*name} & {*"\\="}:
        raise LymphDicomError(
            f"A user name must be 1 to {MAX_NAME_BYTES} bytes of printable text, with no backslash or '='."
        )
    if name.casefold() in (SERVICE_TOKEN_ACTOR, audit.SERVICE_ACTOR):
        raise LymphDicomError(f"The user name '{name}' is reserved for the service. Choose another name.")
    return name


def add_user(database: Database, name: str, organization: str | None, actor: str) -> str:
    """Create the user `name` if needed, and return a new token that replaces any earlier one."""
    name, token = normalize_user_name(name), generate_token()
    with database.begin_write_transaction() as session:
        user = users.find_user_by_name(session, name) or User(name=name, organization="")
        user.token_sha256, user.revoked_at = hash_token(token), None
        if organization is not None:
            user.organization = " ".join(organization.split())
        session.add(user)
        audit.record_event(session, actor, audit.AuditAction.TOKEN_ISSUED, details={"user": user.name})
    return token


def revoke_user(database: Database, name: str, actor: str) -> None:
    """Revoke the token of the user `name`, which also ends that user's sessions."""
    with database.begin_write_transaction() as session:
        if not (user := users.find_user_by_name(session, normalize_user_name(name))):
            raise LymphDicomError(f"There is no user '{name}'. Run `lymph-dicom users list` for the names.")
        users.revoke_token(session, user, actor)
