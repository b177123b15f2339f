"""Runs the service's DicomNode without analysis, and provides senders to test it with."""

import math
import re
import socket
import struct
import subprocess
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import generate_frames, itemize_fragment
from pynetdicom import AE
from pynetdicom.dsutils import encode
from sqlalchemy import select

from db.database import Database
from db.models import AuditEvent, Case, Delivery, Instance, Run, Slide
from db.queries import outbox
from db.states import InstanceState, InstanceType, RunState, SlideState, Trigger
from db.storage import DataDirectory
from lymph_dicom.config.settings import Settings
from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.demo.slide_writer import build_slide_dataset
from lymph_dicom.service.dicom_node import DicomNode
from migrations import schema
from tests.support.environment import require_executable

AE_TITLE = "LYMPH_DICOM"
SLIDE = uid.VLWholeSlideMicroscopyImageStorage


def make_small_slide(seed=0, side_length_px=96, **options):
    pixels = np.random.default_rng(seed).integers(0, 256, (side_length_px, side_length_px, 3), np.uint8)
    return build_slide_dataset(pixels, 0.25, **{"tile_size": 32, **options})


def write_large_slide(path, size_bytes, **attributes):
    """Write about `size_bytes` of one repeated synthetic JPEG tile, in constant memory."""
    slide = build_slide_dataset(
        draw_phantom(256, 0.25, 6).pixels, 0.25, syntax=uid.JPEGBaseline8Bit, **attributes
    )
    item = itemize_fragment(next(generate_frames(slide.PixelData)))
    tiles_per_row = math.ceil(math.sqrt(size_bytes / len(item)))
    slide.NumberOfFrames = tiles_per_row**2
    slide.TotalPixelMatrixRows = slide.TotalPixelMatrixColumns = tiles_per_row * 256
    slide.ImagedVolumeWidth = slide.ImagedVolumeHeight = tiles_per_row * 0.064
    del slide.PixelData
    slide.save_as(path, enforce_file_format=True)
    with path.open("ab") as file:
        file.write(struct.pack("<HH2sxxL", 0x7FE0, 0x0010, b"OB", 0xFFFFFFFF) + itemize_fragment(b""))
        for _ in range(tiles_per_row):
            file.write(item * tiles_per_row)
        file.write(struct.pack("<HHL", 0xFFFE, 0xE0DD, 0))
    return slide


def read_peak_memory_mb(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def make_minimal_dataset(sop_class, like, **attributes):
    """Return a dataset with only the UIDs and the patient of `like`, which is enough for transport."""
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.SOPClassUID, dataset.SOPInstanceUID = sop_class, uid.generate_uid()
    dataset.StudyInstanceUID, dataset.SeriesInstanceUID = like.StudyInstanceUID, uid.generate_uid()
    dataset.PatientID = like.PatientID
    dataset.update(attributes)
    return dataset


def encode_dataset(dataset):
    return encode(dataset, dataset.file_meta.TransferSyntaxUID.is_implicit_VR, True)


def send_dataset(port, dataset, calling="SCANNER", called=AE_TITLE, **options):
    """Return the C-STORE response, or None if no association was established."""
    entity = AE(calling)
    entity.add_requested_context(dataset.SOPClassUID, dataset.file_meta.TransferSyntaxUID)
    association = entity.associate("127.0.0.1", port, ae_title=called, **options)
    if not association.is_established:
        return None
    response = association.send_c_store(dataset)
    association.release()
    return response


def run_dcmtk(name, port, *files, options=(), called=AE_TITLE):
    command = [require_executable(name), *options, "-aec", called, "127.0.0.1", port, *files]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)


class RawSender:
    """Encodes PDUs directly from PS3.8, so that a test can truncate or corrupt them at any byte."""

    def __init__(self, port, syntax=uid.ExplicitVRLittleEndian):
        def build_item(kind, value):
            return struct.pack(">BxH", kind, len(value)) + value

        self.socket = socket.create_connection(("127.0.0.1", port), timeout=120)
        self._responses = self.socket.makefile("rb")
        request = struct.pack(">Hxx16s16s32x", 1, AE_TITLE.encode().ljust(16), b"RAW".ljust(16))
        request += build_item(0x10, b"1.2.840.10008.3.1.1.1")
        request += build_item(
            0x20, b"\1\0\0\0" + build_item(0x30, SLIDE.encode()) + build_item(0x40, syntax.encode())
        )
        request += build_item(0x50, build_item(0x51, struct.pack(">L", 16384)) + build_item(0x52, b"2.25.1"))
        self.socket.sendall(self.build_pdu(1, request))
        assert self.read_pdu()[0] == 2

    @staticmethod
    def build_pdu(kind, body):
        return struct.pack(">BxL", kind, len(body)) + body

    @staticmethod
    def build_fragment(body, command=False, last=True):
        return struct.pack(">LBB", len(body) + 2, 1, command | last << 1) + body

    @staticmethod
    def build_command(instance_uid):
        command = Dataset()
        command.AffectedSOPClassUID, command.AffectedSOPInstanceUID = SLIDE, instance_uid
        command.CommandField, command.MessageID, command.Priority, command.CommandDataSetType = 1, 1, 0, 1
        return encode(command, True, True)

    def send_command(self, instance_uid):
        self.socket.sendall(
            self.build_pdu(4, self.build_fragment(self.build_command(instance_uid), command=True))
        )

    def send_data(self, body, last=True):
        self.socket.sendall(self.build_pdu(4, self.build_fragment(body, last=last)))

    def read_pdu(self):
        header = self._responses.read(6)
        return header and (header[0], self._responses.read(struct.unpack(">xxL", header)[0]))

    def read_status(self):
        body = self.read_pdu()[1]
        return struct.unpack_from("<H", body, body.index(b"\0\0\0\x09\x02\0\0\0") + 8)[0]

    def store_instance(self, instance_uid, body):
        self.send_command(instance_uid)
        self.send_data(body)
        return self.read_status()

    def close(self):
        self._responses.close()
        self.socket.close()


@dataclass
class NodeFixture:
    node: DicomNode
    database: Database

    @property
    def port(self):
        return self.node.port

    def list_rows(self, model, **conditions):
        with self.database.open_read_session() as session:
            query = select(model).filter_by(**conditions).order_by(*model.__table__.primary_key)
            return session.scalars(query).all()

    def list_events(self, action):
        return self.list_rows(AuditEvent, action=action)

    def list_delivery_states(self, **conditions):
        return [delivery.state for delivery in self.list_rows(Delivery, **conditions)]

    def get_path(self, dataset):
        (instance,) = self.list_rows(Instance, sop_instance_uid=dataset.SOPInstanceUID)
        return self.database.data_directory.root / instance.path

    def list_files(self, directory="instances"):
        return [
            path for path in Path(self.database.data_directory.root, directory).rglob("*") if path.is_file()
        ]

    def finish_run(self, images, results, destinations, wake=True):
        """Insert the rows that an analysis of `images` would, and return the run's ID."""
        for dataset in (*images, *results):
            self.node.store_dataset(dataset, "test")
        with self.database.begin_write_transaction() as session:
            case = Case(study_uid=images[0].StudyInstanceUID, patient_id=images[0].PatientID)
            slide = Slide(case=case, state=SlideState.READY)
            run = Run(key=uid.generate_uid(), slide=slide, number=1, state=RunState.DONE)
            run.trigger = Trigger.ROI
            run.requested_by = run.analysis = run.profile = "test"
            slide.current_run = run
            session.add(run)
            for kind, datasets in ((InstanceType.IMAGE, images), (InstanceType.RESULT, results)):
                for dataset in datasets:
                    query = select(Instance).filter_by(sop_instance_uid=dataset.SOPInstanceUID)
                    instance = session.scalars(query).one()
                    instance.kind, instance.slide, instance.state = kind, slide, InstanceState.CATALOGUED
                    for destination in destinations if kind == InstanceType.RESULT else ():
                        outbox.queue_result(session, run, destination, instance)
        if wake:
            self.node.wake_tasks()
        return run.id

    def forward_dataset(self, dataset, destination):
        with self.database.begin_write_transaction() as session:
            instance = session.scalars(
                select(Instance).filter_by(sop_instance_uid=dataset.SOPInstanceUID)
            ).one()
            outbox.queue_source(session, instance, destination)
        self.node.wake_tasks()

    def skip_retry_delays(self, model=Delivery):
        """Make every row of `model` due now."""
        with self.database.begin_write_transaction() as session:
            for row in session.scalars(select(model)):
                row.due_at = row.due_at.replace(year=2000)
        self.node.wake_tasks()


@contextmanager
def run_node(data_dir, **options):
    settings = Settings(**{"data_dir": data_dir, "port": 0, "min_free_gb": 0, "drain_timeout": 0, **options})
    directory = DataDirectory(data_dir)
    directory.create_directories()
    with closing(Database(directory)) as database:
        schema.upgrade_schema(database)
        with DicomNode(settings, database, on_stored=lambda: None) as node:
            yield NodeFixture(node, database)
