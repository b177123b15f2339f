"""Resolves a token or a browser session to a user."""

import os
import secrets
import time
from dataclasses import dataclass
from pathlib import Path

from db.database import Database
from db.queries import users
from lymph_dicom.service.auth.users import SERVICE_TOKEN_ACTOR, generate_token, hash_token

TOKEN_FILE, METRICS_TOKEN_FILE = "web.token", "metrics.token"
SESSION_LIFETIME_S = 12 * 3600
MAX_SESSIONS = 10_000


@dataclass(frozen=True)
class AuthenticatedUser:
    name: str
    organization: str = ""

    @property
    def is_named(self) -> bool:
        """False for the service token, which identifies no person."""
        return self.name != SERVICE_TOKEN_ACTOR


class Authenticator:
    """A browser stores a session key instead of the token, because cookies reach every port of a host."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.service_token = _load_or_create_token(database.data_directory.root / TOKEN_FILE)
        self._metrics_token = _load_or_create_token(database.data_directory.root / METRICS_TOKEN_FILE)
        self._sessions: dict[str, tuple[str, float]] = {}  # session key: (token hash, expiry time)

    def authenticate_token(self, token: str) -> AuthenticatedUser | None:
        return self._find_user(hash_token(token))

    def is_metrics_token(self, token: str) -> bool:
        return secrets.compare_digest(hash_token(token), hash_token(self._metrics_token))

    def start_session(self, token: str) -> str:
        """Return the key of a new session for `token`, evicting the oldest beyond MAX_SESSIONS."""
        for oldest_key in list(self._sessions)[:-MAX_SESSIONS]:
            self.end_session(oldest_key)
        session_key = generate_token()
        self._sessions[session_key] = hash_token(token), time.time() + SESSION_LIFETIME_S
        return session_key

    def authenticate_session(self, session_key: str) -> AuthenticatedUser | None:
        """Return the user of `session_key`. The token is looked up each time, so revocation is immediate."""
        token_sha256, expires_at = self._sessions.get(session_key, ("", 0))
        return self._find_user(token_sha256) if time.time() < expires_at else None

    def end_session(self, session_key: str) -> None:
        self._sessions.pop(session_key, None)

    def _find_user(self, token_sha256: str) -> AuthenticatedUser | None:
        if secrets.compare_digest(token_sha256, hash_token(self.service_token)):
            return AuthenticatedUser(SERVICE_TOKEN_ACTOR)
        with self._database.open_read_session() as session:
            user = users.find_user_by_token(session, token_sha256)
            return AuthenticatedUser(user.name, user.organization) if user else None


def _load_or_create_token(path: Path) -> str:
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+", errors="replace") as file:
        token = file.read().strip()
        if len(token) < len(generate_token()):  # a new file, or one truncated by a crash
            file.seek(0)
            print(token := generate_token(), file=file)
            file.truncate()
    return token
