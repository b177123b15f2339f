"""File listing, hashing and atomic replacement."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

CSV_ENCODING = "utf-8-sig"  # Excel reads UTF-8 only after a byte order mark


def list_files(path: Path) -> list[Path]:
    """Return the sorted files under `path` if it is a directory, and otherwise `path` itself."""
    return sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]


def compute_file_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the content of `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def open_atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that is synced and renamed to `path` if the block succeeds."""
    # The name is unique because two workers may write the same run concurrently.
    temporary_path = path.with_name(f".{path.name}.{uuid4().hex}.partial")
    try:
        with temporary_path.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
