"""Runs the administration commands in-process, and fills a database with synthetic records."""

import csv
import json
import os
import signal
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta
from io import StringIO
from types import SimpleNamespace

from sqlalchemy import insert, text, update
from typer.testing import CliRunner

from db.audit import GENESIS, ChainHead, compute_event_hash
from db.models import AuditEvent, Case, Delivery, Instance, Result, Run, Slide
from lymph_dicom.cli.main import app
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import LymphDicomError
from lymph_dicom.service.database import open_database

FIRST_ARRIVAL = datetime(2026, 1, 1, 12, tzinfo=UTC)
OUTPUT_TYPES = ("seg", "sr", "ann", "pdf")
INSERT_BATCH_SIZE = 2000


class AdminCli:
    """The command line with `settings` as environment variables, run by the user "ada"."""

    def __init__(self, **settings):
        self.settings = settings

    @property
    def environment(self):
        return {"SUDO_USER": "ada"} | {
            f"LYMPH_DICOM_{name.upper()}": json.dumps(value) if isinstance(value, list | dict) else str(value)
            for name, value in self.settings.items()
        }

    def __call__(self, *arguments, status=0):
        """Run a command and assert its exit status. `output` includes standard error and the error."""
        result = CliRunner().invoke(app, list(map(str, arguments)), env=self.environment)
        if not isinstance(result.exception, LymphDicomError | SystemExit | None):
            raise result.exception
        error = result.exception if isinstance(result.exception, LymphDicomError) else None
        output = result.output + str(error or "")
        assert result.exit_code == status, output
        return SimpleNamespace(stdout=result.stdout, output=output, error=error)

    def run_json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).stdout)

    def run_csv(self, *arguments):
        return list(csv.DictReader(StringIO(self(*arguments).stdout)))

    def run_failing(self, *arguments, status=1):
        return self(*arguments, status=status).output

    def open_database(self, create=False):
        return closing(open_database(Settings(**self.settings), upgrade=create))

    def execute_sql(self, statement):
        with self.open_database() as database, database.begin_write_transaction() as session:
            session.execute(text(statement))


def run_until_killed(admin, function_path, *arguments):
    """Run a command in a process that receives SIGKILL when it calls the function `function_path`."""
    script = (
        "import os, signal, unittest.mock, lymph_dicom.cli.main\n"
        f"with unittest.mock.patch({function_path!r}, lambda *_: os.kill(os.getpid(), signal.SIGKILL)):\n"
        "    lymph_dicom.cli.main.main()"
    )
    command = [sys.executable, "-c", script, *map(str, arguments)]
    process = subprocess.run(command, env=os.environ | admin.environment, capture_output=True, text=True)
    assert process.returncode == -signal.SIGKILL, process.stdout + process.stderr


def fill_database(database, case_count, interval=timedelta(days=1)):
    """Insert rows without files. Slide n belongs to patient P-n and arrived n - 1 intervals after the first.

    Every tenth run failed. The others are "small" if n is odd, and use model b if n is divisible by 3.
    """
    head = GENESIS
    for first_id in range(1, case_count + 1, INSERT_BATCH_SIZE):
        rows = {table: [] for table in (Case, Slide, Run, Result, Instance, Delivery, AuditEvent)}
        for n in range(first_id, min(first_id + INSERT_BATCH_SIZE, case_count + 1)):
            for event in _add_case(rows, n, FIRST_ARRIVAL + (n - 1) * interval):
                event |= {"id": head.id + 1, "previous_hash": head.hash}
                head = ChainHead(event["id"], compute_event_hash(SimpleNamespace(**event)))
                rows[AuditEvent].append(event | {"hash": head.hash})
        with database.begin_write_transaction() as session:
            for table, values in rows.items():
                session.execute(insert(table.__table__), values)
            session.execute(update(Slide).where(Slide.id >= first_id).values(current_run_id=Slide.id))
    database.audit_head.advance_head(head)
    if not database.is_sqlite:
        with database.begin_write_transaction() as session:
            session.execute(text("ANALYZE"))  # as autovacuum would have done


def _add_case(rows, n, arrived_at):
    """Append the rows of case `n` to `rows`, keyed by column name, and return its audit events."""
    patient, uid, has_failed = {"patient_id": f"P-{n}", "accession": f"A-{n}"}, f"2.25.{n}", n % 10 == 0
    verdict, model = "small" if n % 2 else "large", "a" if n % 3 else "b"
    rows[Case].append({"id": n, "study_uid": uid, "patient_name": f"Öztürk^Dog{n}", **patient})
    rows[Slide].append(
        {"id": n, "case_id": n, "container_id": f"Glass {n}", "state": "ready", "created_at": arrived_at}
    )
    rows[Run].append(
        {"id": n, "key": str(n), "slide_id": n, "number": 1, "trigger": "roi", "requested_by": "service"}
        | {"analysis": "nuclear-size", "profile": "default", "created_at": arrived_at}
        | {"state": "failed" if has_failed else "done", "message": "It is out of focus." * has_failed}
        | {"issue_code": "run-failed" if has_failed else None, "finished_at": arrived_at}
    )
    instance = {"sop_class_uid": "", "transfer_syntax_uid": "", "study_uid": uid, "series_uid": uid}
    instance |= {"size_bytes": 1, "slide_id": n, "state": "catalogued"}
    for index, name in enumerate(["image", "roi", *OUTPUT_TYPES * (not has_failed)]):
        is_output = name in OUTPUT_TYPES
        rows[Instance].append(
            {"id": 6 * n + index, "sop_instance_uid": f"{uid}.{index}", "path": f"{name}.dcm", **instance}
            | {"kind": "result" if is_output else name, "run_id": n if is_output else None}
        )
        if is_output:
            rows[Delivery].append(
                {"run_id": n, "instance_id": 6 * n + index, "destination": "pacs", "state": "delivered"}
            )
    event = dict.fromkeys(["slide_id", "run_id", "verdict", "model", "salt"]) | patient
    event |= {"at": arrived_at, "details": {"uid": uid}}
    run_event = event | {"actor": "service", "slide_id": n, "run_id": n}
    events = [event | {"actor": "SCANNER", "action": "received"} for _ in range(2)]
    events += [run_event | {"action": "matched"}, run_event | {"action": "queued"}]
    if has_failed:
        return [*events, run_event | {"action": "failed"}]
    summary = {"title": "Size", "verdict": verdict, "borderline": False, "fields_chosen_automatically": False}
    summary |= {"parameters": {}, "regions": [], "quantities": {}, "counts": {verdict: n}}
    rows[Result].append(
        {"run_id": n, "verdict": verdict, "headline": verdict, "provisional": True, "classes": []}
        | {"model_name": f"model-{model}", "model_sha256": model * 64, "profile": "default"}
        | {"folder": "", "software_version": "", "summary": summary | {"notes": ["x" * 2000]}}
    )
    run_event |= {"verdict": verdict, "model": f"model-{model}"}
    return [*events, *(run_event | {"action": action} for action in ["analysed", *["delivered"] * 4])]
