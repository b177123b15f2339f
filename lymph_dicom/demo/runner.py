"""The demo's round trip: from a simulated scanner through the real service to a mock PACS."""

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydicom.filereader import read_file_meta_info
from pynetdicom import AE

from db.models import Run
from db.states import RunState
from lymph_dicom.config.settings import Settings
from lymph_dicom.demo.data import write_demo_case
from lymph_dicom.demo.mock_pacs import MockPacs
from lymph_dicom.errors import LymphDicomError
from lymph_dicom.service.app import Service, run_service

RESULT_TIMEOUT_S = 120


@contextmanager
def run_demo_service() -> Iterator[tuple[Service, MockPacs]]:
    """Start a temporary service. It reads no configuration, so it cannot reach a real database or PACS."""
    with TemporaryDirectory(prefix="lymph-dicom-") as directory, MockPacs(Path(directory, "pacs")) as pacs:
        settings = {"data_dir": Path(directory, "data"), "port": 0, "pacs": pacs.address}
        with run_service(Settings.model_validate(settings)) as service:
            yield service, pacs


def run_demo_case(service: Service, pacs: MockPacs, output_directory: Path) -> dict[str, Any]:
    """Send the case, copy its inputs and results to `output_directory`, and return the result summary."""
    _send_instances(write_demo_case(output_directory), service)
    deadline = time.monotonic() + RESULT_TIMEOUT_S
    while True:
        with service.database.open_read_session() as session:
            run = session.get(Run, 1)
            if run and run.state == RunState.FAILED:
                raise LymphDicomError(f"The demo's run failed: {run.message}")
            if run and run.result and len(pacs.list_paths()) == len(service.settings.outputs):
                for output in service.settings.outputs:
                    shutil.copyfile(pacs.list_paths(output)[0], output_directory / f"{output}.dcm")
                for name in ("picture.png", "report.pdf"):
                    shutil.copyfile(
                        service.settings.data_dir / run.result.output_directory / name,
                        output_directory / name,
                    )
                return run.result.summary
        if time.monotonic() > deadline:
            raise LymphDicomError(f"No results reached the mock PACS within {RESULT_TIMEOUT_S} s.")
        time.sleep(0.05)


def _send_instances(paths: Sequence[Path], service: Service) -> None:
    scanner = AE("SCANNER")
    for file_meta in map(read_file_meta_info, paths):
        scanner.add_requested_context(file_meta.MediaStorageSOPClassUID, file_meta.TransferSyntaxUID)
    association = scanner.associate("127.0.0.1", service.node.port, ae_title=service.settings.ae_title)
    try:
        if not association.is_established or any(
            association.send_c_store(path).get("Status") != 0 for path in paths
        ):
            raise LymphDicomError(
                "The service rejected the demo's slide. Check that the temporary directory has free space."
            )
    finally:
        association.release()
