"""The layout of the data directory. File names are generated, never taken from a UID or other input."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class DataDirectory:
    """Paths below `root`. The layout's version is the database's schema revision."""

    root: Path

    @property
    def sqlite_path(self) -> Path:
        return self.root / "lymph-dicom.sqlite"

    @property
    def audit_head(self) -> Path:
        return self.root / "audit.head"

    @property
    def incoming(self) -> Path:
        """Transfers in progress. None is acknowledged yet, so `serve` deletes them when it starts."""
        return self.root / "incoming"

    @property
    def instances(self) -> Path:
        return self.root / "instances"

    @property
    def results(self) -> Path:
        return self.root / "results"

    @property
    def rois(self) -> Path:
        """Copies of the ROI files that were given to `reprocess`."""
        return self.root / "rois"

    def create_directories(self) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for directory in (self.incoming, self.instances, self.results, self.rois):
            ensure_private_directory(directory)

    def has_file(self, relative_path: str, size_bytes: int) -> bool:
        """Return whether the file at `relative_path` exists and has `size_bytes` bytes."""
        path = self.root / relative_path
        return path.is_file() and path.stat().st_size == size_bytes

    def to_relative_path(self, path: Path) -> str:
        """Return `path` as the database stores it. `root / relative_path` is the inverse."""
        return path.relative_to(self.root).as_posix()


def ensure_private_directory(directory: Path) -> Path:
    """Create `directory` with mode 0o700 if it is missing, and fsync its parent."""
    if not directory.is_dir():
        directory.mkdir(mode=0o700, exist_ok=True)
        fsync_paths(directory.parent)
    return directory


def fsync_paths(*paths: Path) -> None:
    """Flush the files and directories in `paths` to the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
