"""Polls a directory and imports the files that have stopped changing.

Network shares deliver no change events, and their clocks can be wrong. A file is therefore complete when
its size and times have stayed the same for `watch_stable_period` on this host's monotonic clock.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import SettingsError
from lymph_dicom.service.background import RETRY_INTERVAL_S, BackgroundTask
from lymph_dicom.service.imports.identity import IdentityResolver
from lymph_dicom.service.imports.importer import FileImporter, remove_obsolete_issues, remove_temporary_files
from lymph_dicom.service.imports.sources import Source, find_sources
from storescp.storage import InstanceStore

WATCHER_ACTOR = "WATCH_DIR"  # also the calling AE title by which a route selects these slides
RETRY_DELAY_S = 60
MIN_SCAN_INTERVAL_S = 0.1
IDLE_TO_SCAN_RATIO = 5  # limits the load that scanning puts on a large share

log = logging.getLogger(__name__)


@dataclass
class WatchedSource:
    source: Source
    due_at_s: float  # infinite once it has been processed


class DirectoryWatcher:
    def __init__(
        self,
        directory: Path,
        store: InstanceStore,
        settings: Settings,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._directory = directory
        self._store = store
        self._settings = settings
        self._clock = clock
        self._importer = FileImporter(store, settings, WATCHER_ACTOR, is_automatic=True)
        self._watched: dict[Path, WatchedSource] = {}
        self._error_numbers: set[int | None] = set()
        self._is_stopping = False

    def run_step(self) -> float:
        """Scan the directory, import what is due, and return the seconds until the next scan."""
        settings, started_at_s = self._settings, self._clock()
        self._scan_directory()
        scan_duration_s = self._clock() - started_at_s
        for watched in self._watched.values():
            if watched.due_at_s <= started_at_s and not self._is_stopping:
                outcome = self._importer.import_source(watched.source)
                watched.due_at_s = self._clock() + RETRY_DELAY_S if outcome.is_retryable else math.inf
        return max(
            settings.watch_stable_period / 2, scan_duration_s * IDLE_TO_SCAN_RATIO, MIN_SCAN_INTERVAL_S
        )

    def stop_import(self) -> None:
        """Interrupt the import in progress, from any thread. The next start repeats it."""
        self._is_stopping = True
        self._importer.kill_worker()

    def _scan_directory(self) -> None:
        settings, errors = self._settings, list[OSError]()
        resolver = IdentityResolver(
            manifest_path=settings.import_manifest,
            name_pattern=settings.import_pattern,
            import_directory=self._directory,
        )
        previous, self._watched = self._watched, {}
        for source in find_sources(self._directory, resolver, errors):
            watched = previous.get(source.path)
            if not watched or watched.source != source:
                watched = WatchedSource(source, self._clock() + settings.watch_stable_period)
            self._watched[source.path] = watched
        for error in {
            error.errno: error for error in errors if error.errno not in self._error_numbers
        }.values():
            log.warning("Cannot read all of %s, and will retry: %s", self._directory, error.strerror)
        self._error_numbers = {error.errno for error in errors}
        if not errors:
            remove_obsolete_issues(self._store, [self._directory])


@contextmanager
def run_watcher(store: InstanceStore, settings: Settings) -> Iterator[None]:
    """Watch `settings.watch_dir`, if it is set, for the duration of the `with` block."""
    remove_temporary_files(store)
    if not settings.watch_dir:
        yield
        return
    directory = settings.watch_dir.resolve()
    if settings.data_dir.resolve().is_relative_to(directory):
        raise SettingsError(f"watch_dir {directory} contains data_dir. Watch a separate directory.")
    watcher = DirectoryWatcher(directory, store, settings)
    task = BackgroundTask("Directory watcher", watcher.run_step, max_sleep_s=3600)
    task.start()
    try:
        yield
    finally:
        task.stop()
        watcher.stop_import()
        task.join(RETRY_INTERVAL_S)
