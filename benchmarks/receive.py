"""Receive speed: dcmtk's storescu sends the same synthetic instances to the service and to three peers.

Run as root, or under `unshare -rn`, because Orthanc is confined to a network namespace. Needs 4 GB of disk
and, for Orthanc, 9 GB of memory.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
from pydicom import dcmread, uid

from tests.support.environment import find_free_port, require_executable, wait_until
from tests.support.network import make_small_slide, read_peak_memory_mb, run_dcmtk, write_large_slide
from tests.support.orthanc import Orthanc, enter_loopback_namespace
from tests.support.service import ServiceProcess, make_roi_report

SMALL_INSTANCE_COUNT = 200
BUSY_SLIDE_COUNT = 5
UID_ROOT = b"2.25.777"
ORTHANC, PYNETDICOM = "Orthanc, synced", "pynetdicom, chunked, synced"


class Measurement(NamedTuple):
    large_s: float  # median for the large instance
    cpu_s: float  # the receiver's, median for the large instance
    peak_mb: float
    small_s: float  # total for the small instances


@contextmanager
def run_idle_service(directory):
    with ServiceProcess(directory, wait_for_roi=True) as service:
        yield service.port, service.process.pid


@contextmanager
def run_busy_service(directory):
    with ServiceProcess(directory, wait_for_roi=True) as service:
        images = []
        for _ in range(BUSY_SLIDE_COUNT):
            write_large_slide(path := directory / "busy.dcm", 100e6)
            images.append(dcmread(path))
        service.send(*images, *(make_roi_report(image, (0, 0, 3000, 3000)) for image in images))
        wait_until(lambda: service.list_runs(images[-1]))
        yield service.port, service.process.pid
        states = [run.state for image in images for run in service.list_runs(image)]
        assert {"queued", "running"} & set(states), "the analyses ended first: increase BUSY_SLIDE_COUNT"


@contextmanager
def run_orthanc(directory):
    with Orthanc(directory) as pacs:
        yield pacs.port, pacs.process.pid


@contextmanager
def run_receiver(command, port):
    with subprocess.Popen(list(map(str, command))) as process:
        try:
            wait_until(lambda: run_dcmtk("echoscu", port).returncode == 0)
            yield port, process.pid
        finally:
            process.kill()


def run_pynetdicom(directory):
    port, script = find_free_port(), Path(__file__).with_name("pynetdicom_receiver.py")
    return run_receiver([sys.executable, script, port, directory], port)


def run_storescp(directory):
    port = find_free_port()
    return run_receiver(
        [require_executable("storescp"), "+B", "+xa", "-pdu", 131072, "-od", directory, port], port
    )


RECEIVERS = {
    ORTHANC: run_orthanc,
    PYNETDICOM: run_pynetdicom,
    "lymph-dicom, synced": run_idle_service,
    "lymph-dicom, synced, during an analysis": run_busy_service,
    "dcmtk storescp, not synced": run_storescp,
}


def time_transfer(port, paths):
    os.sync()
    started_at = time.perf_counter()
    process = run_dcmtk("storescu", port, *paths, options=["-R", "-xy"])
    assert process.returncode == 0, process.stderr
    return time.perf_counter() - started_at


def time_synced_copy(source, target):
    """Return the seconds that the disk alone needs."""
    started_at = time.perf_counter()
    shutil.copyfile(source, target)
    with target.open("rb") as file:
        os.fsync(file.fileno())
    target.unlink()
    return time.perf_counter() - started_at


def measure_receiver(start_receiver, directory, large_path, small_paths, repeat_count):
    directory.mkdir()
    with start_receiver(directory) as (port, pid):
        wall_times, cpu_times = [], []
        for _ in range(repeat_count):
            replace_instance_uid(large_path)
            previous_cpu_s = sum(psutil.Process(pid).cpu_times()[:2])
            wall_times.append(time_transfer(port, [large_path]))
            cpu_times.append(sum(psutil.Process(pid).cpu_times()[:2]) - previous_cpu_s)
        peak_mb = read_peak_memory_mb(pid)
        small_s = time_transfer(port, small_paths)
    shutil.rmtree(directory)
    return Measurement(median(wall_times), median(cpu_times), peak_mb, small_s)


def replace_instance_uid(path):
    """Increment the SOP Instance UID of `path` in place, so that a receiver sees no duplicate."""
    with path.open("r+b") as file:
        header = file.read(4096)
        old_uid = header[header.index(UID_ROOT) :][: len(UID_ROOT) + 20]
        file.seek(0)
        file.write(header.replace(old_uid, UID_ROOT + b"%020d" % (int(old_uid[-20:]) + 1)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=1.0)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, enter_loopback_namespace():
        directory = Path(name)
        large_path = directory / "large.dcm"
        write_large_slide(large_path, options.gb * 1e9, SOPInstanceUID=UID_ROOT.decode() + "0" * 20)
        size_mb = large_path.stat().st_size / 1e6
        small_paths = [directory / f"small-{index}.dcm" for index in range(SMALL_INSTANCE_COUNT)]
        for path in small_paths:
            slide = make_small_slide(side_length_px=256, syntax=uid.JPEGBaseline8Bit)
            slide.save_as(path, enforce_file_format=True)

        os.sync()
        print(
            f"A {size_mb:.0f} MB instance, median of {options.repeats}; then {len(small_paths)} small ones."
        )
        print(f"A plain copy, synced: {size_mb / time_synced_copy(large_path, directory / 'copy'):.0f} MB/s")
        results = {
            label: measure_receiver(receiver, directory / "in", large_path, small_paths, options.repeats)
            for label, receiver in RECEIVERS.items()
        }
    ratio_headings = f"{'× Orthanc':>11}{'× pynetdicom':>14}"
    print(f"{'':42}{'MB/s':>6}{ratio_headings}{'peak MB':>9}{'CPU s':>7}{'small/s':>9}{ratio_headings}")
    orthanc, pynetdicom = results[ORTHANC], results[PYNETDICOM]
    for label, (large_s, cpu_s, peak_mb, small_s) in results.items():
        print(
            f"{label:42}{size_mb / large_s:6.0f}{orthanc.large_s / large_s:11.1f}"
            f"{pynetdicom.large_s / large_s:14.1f}{peak_mb:9.0f}{cpu_s:7.2f}{len(small_paths) / small_s:9.0f}"
            f"{orthanc.small_s / small_s:11.1f}{pynetdicom.small_s / small_s:14.1f}"
        )


if __name__ == "__main__":
    main()
