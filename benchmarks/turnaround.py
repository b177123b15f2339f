"""Turnaround: from the last byte of a synthetic slide with one 1024² ROI to all its results in the PACS.

The peer is the route without a service: `lymph-dicom analyze` on the same files, then dcmtk's storescu.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

from pydicom.uid import JPEGBaseline8Bit

from lymph_dicom.demo.mock_pacs import MockPacs
from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.demo.slide_writer import build_slide_dataset
from lymph_dicom.outputs.types import DICOM_OUTPUTS
from tests.support.environment import run_cli, wait_until
from tests.support.network import run_dcmtk
from tests.support.service import ServiceProcess, make_roi_report

MPP = 0.25
SIDE_PX = 1024


def time_service(service, pacs, image, roi):
    """Return the seconds until the run starts, until it is committed, and until the PACS has everything."""
    expected_count = len(pacs.received) + len(DICOM_OUTPUTS)
    with service.open_association([image, roi]) as association:
        association.send_c_store(roi)
        association.send_c_store(image)
    sent_at = service.get_instance(image).received_at.timestamp()
    wait_until(lambda: len(pacs.received) >= expected_count, interval_s=0.005)
    arrived_at = time.time()
    (run,) = service.list_runs(image)
    return run.started_at.timestamp() - sent_at, run.finished_at.timestamp() - sent_at, arrived_at - sent_at


def time_manual_commands(directory, pacs, image, roi):
    directory.mkdir()
    image.save_as(directory / "slide.dcm", enforce_file_format=True)
    roi.save_as(directory / "roi.dcm", enforce_file_format=True)
    started = time.perf_counter()
    run_cli("analyze", directory / "slide.dcm", "--roi", directory / "roi.dcm", "--out", directory / "out")
    sent = run_dcmtk("storescu", pacs.port, *(directory / "out").glob("*.dcm"), options=["-R"])
    assert sent.returncode == 0, sent.stderr
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeats = parser.parse_args().repeats
    phantom = draw_phantom(SIDE_PX, MPP, diameter_um=5.5)

    def make_slide_and_roi():
        image = build_slide_dataset(phantom.pixels, MPP, syntax=JPEGBaseline8Bit)
        return image, make_roi_report(image, (0, 0, SIDE_PX * MPP, SIDE_PX * MPP))

    with tempfile.TemporaryDirectory() as name, MockPacs(Path(name, "pacs")) as pacs:
        with ServiceProcess(Path(name), pacs=pacs.address) as service:
            first, *warm = (time_service(service, pacs, *make_slide_and_roi()) for _ in range(1 + repeats))
        peer_s = median(
            time_manual_commands(Path(name, f"by-hand-{index}"), pacs, *make_slide_and_roi())
            for index in range(3)
        )

    started_s, committed_s, arrived_s = map(median, zip(*warm, strict=True))
    print(f"{len(phantom.diameters_um):,} nuclei; seconds from the slide's last byte, median of {repeats}")
    print(f"run starts            {started_s:5.2f}")
    print(f"results committed     {committed_s:5.2f}")
    print(
        f"results in the PACS   {arrived_s:5.2f}  (slowest {max(times[2] for times in warm):.2f}; target 2)"
    )
    print(f"first after start-up  {first[2]:5.2f}")
    print(f"analyze and storescu  {peer_s:5.2f}  ({peer_s / arrived_s:.1f} times as long)")


if __name__ == "__main__":
    main()
