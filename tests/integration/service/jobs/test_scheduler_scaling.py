"""The scheduler's database cost does not grow with the number of stored cases."""

from contextlib import closing

from sqlalchemy import event, insert

from db.models import Case, Instance, Run, Slide
from db.queries import runs
from lymph_dicom.analyses.base import AnalysisConfig
from lymph_dicom.config.settings import Settings
from lymph_dicom.service.database import open_database
from lymph_dicom.service.jobs.executor import requeue_orphaned_runs
from lymph_dicom.service.jobs.messages import LoadedAnalysisInfo
from lymph_dicom.service.jobs.scheduler import Scheduler
from storescp.storage import InstanceStore, Sender
from tests.support.service import make_phantom_slide, make_roi_report


def add_history(database, case_count):
    numbers = range(1, case_count + 1)
    run = {"number": 1, "trigger": "roi", "requested_by": "", "analysis": "", "profile": "", "state": "done"}
    file = {"sop_class_uid": "", "transfer_syntax_uid": "", "series_uid": "", "path": "", "size_bytes": 0}
    with database.begin_write_transaction() as session:
        session.execute(insert(Case), [{"study_uid": f"1.{n}"} for n in numbers])
        session.execute(insert(Slide), [{"case_id": n, "state": "ready"} for n in numbers])
        session.execute(insert(Run), [{"key": f"{n}", "slide_id": n, **run} for n in numbers])
        for kind, state in (("image", "catalogued"), ("roi", "unmatched"), ("roi", "ignored")):
            columns = {"kind": kind, "state": state, **file}
            rows = [{"sop_instance_uid": f"{state}{n}", "study_uid": f"1.{n}", **columns} for n in numbers]
            session.execute(insert(Instance), rows)


def count_sqlite_steps(directory, history_size):
    settings = Settings(data_dir=directory, min_free_gb=0)
    with closing(open_database(settings, upgrade=True)) as database:
        add_history(database, history_size)
        image = make_phantom_slide()
        for dataset in (make_roi_report(image), image):
            InstanceStore(database, settings, "", lambda: None).store_dataset(dataset, Sender("SCANNER"))
        steps = []

        @event.listens_for(database.engine, "checkout")
        def count_steps(connection, *_):
            connection.set_progress_handler(lambda: steps.append(1), 1)

        scheduler = Scheduler(database, settings, {AnalysisConfig(): LoadedAnalysisInfo(0.3, "", "")})
        for _ in range(2):
            scheduler.run_step()
            requeue_orphaned_runs(database, settings)
        with database.begin_write_transaction() as session:
            assert (
                runs.find_next_due_time(session)
                and runs.claim_next_run(session, 1).slide_id == history_size + 1
            )
        return len(steps)


def test_scheduler_cost_is_independent_of_history_size(tmp_path):
    new, old = (count_sqlite_steps(tmp_path / str(n), n) for n in (2, 3000))

    assert old < 1.2 * new
