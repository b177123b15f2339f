"""Streams a transfer to disk, enforcing `max_instance_gb` and `min_free_gb`."""

import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from storescp.errors import OUT_OF_RESOURCES, TOO_LARGE, MalformedDatasetError, StoreError, WriteError

BYTES_PER_GB = 10**9
WRITEBACK_INTERVAL_BYTES = 8 << 20


@dataclass(frozen=True)
class Spool:
    directory: Path
    max_instance_gb: float
    min_free_gb: float

    def remove_partial_files(self) -> None:
        """Delete the files that a killed service left in `directory`. None of them was acknowledged."""
        for path in self.directory.glob("*.part"):
            path.unlink()

    def check_free_space(self) -> None:
        if shutil.disk_usage(self.directory).free < self.min_free_gb * BYTES_PER_GB:
            raise StoreError(
                OUT_OF_RESOURCES,
                f"Free disk space is below min_free_gb={self.min_free_gb:g}",
                "Free some space or set retention_days, then send the instance again",
            )


class PartialFile:
    """A temporary file in `spool`.

    After an error the file is deleted and further writes are discarded, because a sender reads no
    response until it has sent everything. `flush_and_get_path` then raises the error.
    """

    def __init__(self, spool: Spool) -> None:
        self.path: Path | None = None
        self.size_bytes = 0
        self._spool = spool
        self._file: BinaryIO | None = None
        self._error: StoreError | None = None
        self._flushed_bytes = 0

    def write(self, data: bytes | memoryview) -> None:
        self.size_bytes += len(data)
        if self._error:
            return
        try:
            self._append_data(data)
        except (StoreError, OSError) as error:
            self._error = error if isinstance(error, StoreError) else WriteError(error)
            self.discard_file()

    def _append_data(self, data: bytes | memoryview) -> None:
        if self.size_bytes > self._spool.max_instance_gb * BYTES_PER_GB:
            raise StoreError(
                TOO_LARGE,
                f"The instance exceeds max_instance_gb={self._spool.max_instance_gb:g}",
                "Increase the limit, or make the scanner split the level into a concatenation",
            )
        if not self._file:
            self._spool.check_free_space()
            descriptor, name = tempfile.mkstemp(".part", dir=self._spool.directory)
            self.path, self._file = Path(name), os.fdopen(descriptor, "wb", buffering=1 << 20)
        self._file.write(data)
        if self.size_bytes - self._flushed_bytes >= WRITEBACK_INTERVAL_BYTES:
            self._spool.check_free_space()
            self._start_writeback(self._file)

    def _start_writeback(self, file: BinaryIO) -> None:
        """Overlap the disk writes of `file` with the transfer, which shortens the final fsync."""
        file.flush()
        if hasattr(os, "posix_fadvise"):
            length = self.size_bytes - self._flushed_bytes
            os.posix_fadvise(file.fileno(), self._flushed_bytes, length, os.POSIX_FADV_DONTNEED)
        self._flushed_bytes = self.size_bytes

    @property
    def exceeds_abort_limit(self) -> bool:
        """Whether the transfer is so far over `max_instance_gb` that its end is not worth waiting for."""
        return self.size_bytes > (self._spool.max_instance_gb + 1) * BYTES_PER_GB

    def flush_and_get_path(self) -> Path:
        """Return the path of the file, readable but not yet synced, or raise the deferred StoreError."""
        if self._error:
            raise self._error
        if not self._file or not self.path:
            raise MalformedDatasetError("The file is empty")
        self._file.flush()
        return self.path

    def fsync_file(self) -> None:
        """Sync through the writing descriptor, since another one might not report a failed writeback."""
        assert self._file
        os.fsync(self._file.fileno())

    def discard_file(self) -> None:
        """Close and delete the file. A file that was already moved is not affected."""
        if self._file and self.path:
            with suppress(OSError):
                self._file.close()
            self.path.unlink(missing_ok=True)
