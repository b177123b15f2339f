"""Times one job, from a DICOM slide to a SEG and an SR, through the command line, the API and the service.

A case is a directory with the levels of a slide in `slide/`, and optionally an ROI report `roi.dcm`.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

from pydicom import dcmread

OUTPUTS = ["seg", "sr"]
TIMEOUT_S = 3600


@dataclass(frozen=True)
class Timing:
    seconds: float
    megabytes: int  # peak resident memory of the process that analyzes

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.megabytes} MB"


def measure_command(*arguments, python=sys.executable):
    """Return the Timing and the standard output of a new lymph-dicom process."""
    with tempfile.NamedTemporaryFile("r") as report:
        command = ["/usr/bin/time", "--format=%e %M", "-o", report.name, python, "-P", "-m", "lymph_dicom"]
        output = subprocess.run([*command, *map(str, arguments)], stdout=subprocess.PIPE, check=True).stdout
        seconds, kilobytes = report.read().split()
    return Timing(float(seconds), int(kilobytes) // 1000), output


def measure_cli(case, python=sys.executable):
    """Return the Timing, which includes start-up, and the printed summary."""
    options = [option for path in case.glob("roi.dcm") for option in ("--roi", path)]
    with tempfile.TemporaryDirectory() as output_directory:
        options += ["--out", output_directory, "--outputs", ",".join(OUTPUTS), "--json"]
        timing, output = measure_command("analyze", case / "slide", *options, python=python)
    return timing, json.loads(output)


def measure_api(case, repeat_count=1):
    """Return the best Timing in a process that has loaded the models."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_call_api, case, repeat_count).result()


def measure_service(case):
    """Return the Timing from the start of the run to its commit. It also writes a PDF and a CSV."""
    from tests.support.network import run_dcmtk
    from tests.support.service import ServiceProcess, make_phantom_slide, make_roi_report

    level_paths = sorted((case / "slide").iterdir())
    with (
        tempfile.TemporaryDirectory() as name,
        ServiceProcess(Path(name), outputs=OUTPUTS, quiet_period=2) as service,
    ):
        warm_up = make_phantom_slide()
        service.send(make_roi_report(warm_up), warm_up)
        service.wait_until_idle()
        process = run_dcmtk(
            "storescu", service.port, *case.glob("roi.dcm"), *level_paths, options=["-R", "-xy"]
        )
        assert process.returncode == 0, process.stderr
        service.wait_until_idle(timeout_s=TIMEOUT_S)
        run = service.list_runs(dcmread(level_paths[0], stop_before_pixels=True))[-1]
        assert run.state == "done", run.message
        megabytes = max(_read_peak_megabytes(child.pid) for child in service.list_children())
    return Timing((run.finished_at - run.started_at).total_seconds(), megabytes)


def _call_api(case, repeat_count):
    import lymph_dicom
    from lymph_dicom.demo.phantom import draw_phantom
    from lymph_dicom.slides.image_reader import ImageReader

    lymph_dicom.analyze(ImageReader(draw_phantom(256, 0.25, 6).pixels, 0.25))
    durations = []
    for _ in range(repeat_count):
        with tempfile.TemporaryDirectory() as output_directory:
            start = time.perf_counter()
            with lymph_dicom.open_slide(case / "slide") as slide:
                result = lymph_dicom.analyze(slide, list(case.glob("roi.dcm")))
                lymph_dicom.write_outputs(result, output_directory, outputs=OUTPUTS, slide=slide)
            durations.append(time.perf_counter() - start)
    return Timing(min(durations), _read_peak_megabytes(os.getpid()))


def _read_peak_megabytes(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) // 1000
