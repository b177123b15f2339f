"""Identifies the command line user for the audit log."""

import getpass
import os


def get_current_username() -> str:
    """Return the login name; under sudo, that of the invoking user rather than the service account."""
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container can run under a UID that has no passwd entry.
        return f"uid {os.getuid()}"
