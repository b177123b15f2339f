"""The background step that indexes received instances and evaluates the trigger of each changed slide."""

import time
from collections.abc import Callable, Sequence

from db.database import Database
from db.queries import indexing
from db.states import SlideState
from lymph_dicom.config.settings import Settings
from lymph_dicom.service.ingest.indexer import SlideAdopter, index_instance
from lymph_dicom.service.jobs.evaluation import AnalysisInfo, evaluate_slide
from storescp.transfers import Transfer

INDEX_BATCH_SIZE = 100
MIN_WAIT_S = 0.1
MAX_QUIET_PERIOD_EXTENSION_S = 600  # a level that takes longer to arrive supersedes the run


class Scheduler:
    """A slide's quiet period starts at its latest instance, and a restart starts it again.

    An open transfer that may carry more of that slide extends it, by at most MAX_QUIET_PERIOD_EXTENSION_S.
    """

    def __init__(
        self,
        database: Database,
        settings: Settings,
        analysis_info: AnalysisInfo,
        list_transfers: Callable[[], Sequence[Transfer]] = tuple,
        clock: Callable[[], float] = time.monotonic,
        adopt_slide: SlideAdopter | None = None,
    ) -> None:
        self._database = database
        self._settings = settings
        self._analysis_info = analysis_info
        self._list_transfers = list_transfers
        self._clock = clock
        self._adopt_slide = adopt_slide
        self._deadlines: dict[int, float] = {}  # of the quiet period, by slide ID

    def run_step(self) -> float | None:
        """Return the seconds until the next call is due, or None if no quiet period is running."""
        # Read first, so that whatever had arrived by this time is indexed before a quiet period ends.
        now_s, transfers = self._clock(), self._list_transfers()
        with self._database.open_read_session() as session:
            instances = indexing.list_received_instances(session, INDEX_BATCH_SIZE)
        for instance in instances:
            index_instance(self._database, self._settings, instance, self._adopt_slide)
        has_backlog = len(instances) == INDEX_BATCH_SIZE

        with self._database.open_read_session() as session:
            slides = indexing.list_undecided_slides(session)
        deadlines = self._deadlines = {
            slide.id: self._deadlines[slide.id] for slide in slides if slide.id in self._deadlines
        }
        for slide in slides:
            has_changed = slide.state == SlideState.ARRIVING or slide.id not in deadlines
            if has_changed:
                deadlines[slide.id] = self._clock() + self._settings.quiet_period
            is_quiet = not has_backlog and self._is_quiet(slide.id, now_s - deadlines[slide.id], transfers)
            if has_changed or is_quiet:
                state = evaluate_slide(
                    self._database, self._settings, self._analysis_info, slide.id, is_quiet
                )
                if state != SlideState.SETTLING:
                    del deadlines[slide.id]
                self._database.notify_service()
        if instances:
            self._database.notify_service()
        if has_backlog:
            return 0
        return max(MIN_WAIT_S, min(deadlines.values()) - self._clock()) if deadlines else None

    def _is_quiet(self, slide_id: int, overdue_s: float, transfers: Sequence[Transfer]) -> bool:
        if not (transfers and 0 < overdue_s <= MAX_QUIET_PERIOD_EXTENSION_S):
            return overdue_s > 0
        with self._database.open_read_session() as session:
            instances = indexing.list_slide_instances(session, slide_id)
        return not any(transfer.can_continue(instance) for transfer in transfers for instance in instances)
