"""Starts a real `serve` or `worker` process, and sends it slides."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from uuid import uuid4

import psutil
import shapely
from pydicom import Dataset, dcmread
from pydicom.uid import JPEGBaseline8Bit
from pynetdicom import AE
from sqlalchemy import exists, select
from sqlalchemy.orm import selectinload

from db.database import Database
from db.models import AuditEvent, Case, Delivery, Instance, Run, Slide
from db.storage import DataDirectory
from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.demo.slide_writer import build_slide_dataset
from lymph_dicom.roi.types import Region
from lymph_dicom.roi.writer import build_roi_report
from lymph_dicom.slides.factory import open_slide
from tests.support.environment import find_free_port, wait_until
from tests.support.slides import list_frames, replace_frames

SIDE_LENGTH_UM = 128


@cache
def _draw_pixels(mpp, diameter_um):
    return draw_phantom(round(SIDE_LENGTH_UM / mpp), mpp, diameter_um).pixels


def make_phantom_slide(mpp=0.25, diameter_um=7.5, **options):
    """Return a synthetic slide in a new study or, with `like=`, another level of that slide."""
    if "like" not in options:
        options = {"PatientID": f"P-{uuid4().hex[:8]}", "AccessionNumber": f"A-{uuid4().hex[:8]}", **options}
    return build_slide_dataset(_draw_pixels(mpp, diameter_um), mpp, **options)


def make_damaged_copy(image):
    """Return `image` under a new UID, as JPEG frames that are all truncated."""
    damaged = build_slide_dataset(_draw_pixels(0.25, 7.5), 0.25, like=image, syntax=JPEGBaseline8Bit)
    replace_frames(damaged, [frame[: len(frame) // 4 * 2] for frame in list_frames(damaged)])
    return damaged


def make_roi_report(image, box_um=(4, 4, 124, 124), label="Tumour", replaces=(), **attributes):
    """Return a viewer's SR. `box_um` can be a list. `attributes` are DICOM keywords to change."""
    regions = [Region(shapely.box(*box), label) for box in (box_um if isinstance(box_um, list) else [box_um])]
    with tempfile.TemporaryDirectory() as directory:
        image.save_as(path := Path(directory, "slide.dcm"), enforce_file_format=True)
        with open_slide([path]) as slide:
            report = build_roi_report(slide, regions, "Observer^Test")
    if replaces:
        report.PredecessorDocumentsSequence = [_build_reference(earlier) for earlier in replaces]
    report.update(attributes)
    return report


def _build_reference(report):
    study, series, instance = Dataset(), Dataset(), Dataset()
    instance.ReferencedSOPClassUID, instance.ReferencedSOPInstanceUID = (
        report.SOPClassUID,
        report.SOPInstanceUID,
    )
    series.SeriesInstanceUID, series.ReferencedSOPSequence = report.SeriesInstanceUID, [instance]
    study.StudyInstanceUID, study.ReferencedSeriesSequence = report.StudyInstanceUID, [series]
    return study


class CommandProcess:
    """A long-lived lymph-dicom command, whose settings are given as LYMPH_DICOM_* variables."""

    def __init__(self, name, ready_text, log_path, settings, environment=None):
        self._name, self._ready_text, self._log_path = name, ready_text, log_path
        self.settings = settings
        self.extra_environment = environment or {}
        self.process = None

    @property
    def environment(self):
        """The variables that give another command the same settings."""
        variables = {
            f"LYMPH_DICOM_{name.upper()}": json.dumps(value, default=str)
            if isinstance(value, list | dict)
            else str(value)
            for name, value in self.settings.items()
        }
        return {**os.environ, **variables, **self.extra_environment}

    @property
    def log(self):
        return self._log_path.read_text() if self._log_path.exists() else ""

    def start(self):
        self._log_path.parent.mkdir(parents=True, exist_ok=True)
        start_count = self.log.count(self._ready_text)
        with self._log_path.open("a") as log:
            command = [sys.executable, "-m", "lymph_dicom", self._name]
            self.process = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)
        wait_until(lambda: self.log.count(self._ready_text) > start_count or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        return self

    def stop(self, stop_signal=signal.SIGTERM):
        """Send `stop_signal` and return the exit status."""
        self.process.send_signal(stop_signal)
        return self.process.wait(120)

    def list_children(self):
        return psutil.Process(self.process.pid).children()

    def __enter__(self):
        return self.start()

    def __exit__(self, failure, *_):
        self.stop(signal.SIGKILL)
        if failure:
            print(self.log)


class ServiceRecords:
    """Queries on the `database` of a service."""

    def list_slides(self, image):
        """Return the slides in the study of `image`, with their runs loaded."""
        runs = selectinload(Slide.runs)
        loaded = [runs.selectinload(item) for item in (Run.result, Run.regions, Run.outputs)]
        loaded += [runs.selectinload(Run.deliveries).selectinload(Delivery.instance)]
        loaded += [selectinload(Slide.instances), selectinload(Slide.case)]
        query = select(Slide).join(Case).where(Case.study_uid == image.StudyInstanceUID).options(*loaded)
        with self.database.open_read_session() as session:
            return session.scalars(query.order_by(Slide.id)).all()

    def find_slide(self, image):
        """Return the slide of `image`, or None if it is not yet indexed."""
        slide_id = self.get_instance(image).slide_id
        return next((slide for slide in self.list_slides(image) if slide.id == slide_id), None)

    def list_runs(self, image):
        return slide.runs if (slide := self.find_slide(image)) else []

    def wait_for_run(self, image, state, number=1):
        return wait_until(
            lambda: [run for run in self.list_runs(image) if (run.number, run.state) == (number, state)]
        )[0]

    def get_instance(self, dataset):
        with self.database.open_read_session() as session:
            return session.scalars(select(Instance).filter_by(sop_instance_uid=dataset.SOPInstanceUID)).one()

    def list_events(self, **columns):
        with self.database.open_read_session() as session:
            return session.scalars(select(AuditEvent).filter_by(**columns).order_by(AuditEvent.id)).all()


class ServiceProcess(CommandProcess, ServiceRecords):
    """`with Served(tmp_path, pacs=pacs.address) as service:` keeps its data in tmp_path/data."""

    def __init__(self, directory, environment=None, **settings):
        self.directory = directory
        self.data_dir = directory / "data"
        settings = {"data_dir": self.data_dir, "port": find_free_port(), "http_port": 0, **settings}
        super().__init__("serve", "Listening as", directory / "serve.log", settings, environment)
        self.port = settings["port"]
        self.database = Database(DataDirectory(self.data_dir), settings.get("database_url"))

    def __exit__(self, *failure):
        super().__exit__(*failure)
        self.database.close()

    def create_worker(self):
        return CommandProcess(
            "worker",
            "worker is ready",
            self.directory / f"worker-{uuid4().hex[:8]}.log",
            self.settings,
            self.extra_environment,
        )

    @contextmanager
    def open_association(self, datasets, calling_ae="SCANNER", called_ae="LYMPH_DICOM"):
        entity = AE(calling_ae)
        entity.acse_timeout = entity.dimse_timeout = entity.network_timeout = 120
        for sop_class, syntax in {(item.SOPClassUID, item.file_meta.TransferSyntaxUID) for item in datasets}:
            entity.add_requested_context(sop_class, syntax)
        association = entity.associate("127.0.0.1", self.port, ae_title=called_ae)
        try:
            yield association
        finally:
            association.release()

    def try_send(self, *objects, **titles):
        """Send datasets or files on one association. Return whether all were acknowledged."""
        datasets = [dcmread(item) if isinstance(item, Path) else item for item in objects]
        # pynetdicom raises RuntimeError where the association is gone.
        with suppress(RuntimeError), self.open_association(datasets, **titles) as association:
            return all(association.send_c_store(item).get("Status") == 0 for item in datasets)
        return False

    def send(self, *objects, **titles):
        assert self.try_send(*objects, **titles), self.log

    def wait_until_idle(self, deliveries=True, timeout_s=240):
        """Wait until the service has no pending work."""
        pending = [
            Instance.state == "received",
            Slide.state.in_(["arriving", "settling"]),
            Run.state.in_(["queued", "running"]),
            *([Delivery.state == "pending"] * deliveries),
        ]

        def is_idle():
            with self.database.open_read_session() as session:  # one statement, so one snapshot
                return not any(session.execute(select(*(exists().where(item) for item in pending))).one())

        wait_until(is_idle, timeout_s)


def list_received_datasets(pacs, image, kind="*"):
    """Return the datasets that the mock `pacs` has in the study of `image`."""
    return [item for item in pacs.read_datasets(kind) if item.StudyInstanceUID == image.StudyInstanceUID]


def has_ended(process):
    """Return whether the psutil `process` has exited. It is not a child, so it may remain as a zombie."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
