"""Tile latency: random frames of one large synthetic instance by WADO-RS, from lymph-dicom and from Orthanc.

Run as root, or under `unshare -rn`: Orthanc is kept in a network namespace. Needs 3 GB of disk and, for
Orthanc, 5 GB of memory.
"""

import argparse
import math
import random
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.support.environment import wait_until
from tests.support.network import read_peak_memory_mb, run_dcmtk, write_large_slide
from tests.support.orthanc import Orthanc, enter_loopback_namespace
from tests.support.web import WebServiceProcess, build_image_query, create_http_client

ACCEPT_STORED_SYNTAX = {"Accept": 'multipart/related; type="application/octet-stream"; transfer-syntax=*'}
REQUEST_COUNT, ORTHANC_REQUEST_COUNT = 300, 6


def send_file(port, path):
    process = run_dcmtk("storescu", port, path, options=["-R", "-xy"])
    assert process.returncode == 0, process.stderr


def measure_latency_ms(session, address, choices, request_count):
    """Return the first request's latency, then the median and the 95th percentile of the rest."""
    times_ms = []
    for number in random.Random(0).choices(choices, k=request_count):
        started = time.perf_counter()
        response = session.get(address.format(number), headers=ACCEPT_STORED_SYNTAX)
        times_ms.append(1000 * (time.perf_counter() - started))
        assert b"\xff\xd8\xff" in response.content[:500], response.text[:200]
    return times_ms[0], *np.percentile(times_ms[1:], [50, 95])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=1.0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, enter_loopback_namespace():
        directory = Path(name)
        image = write_large_slide(path := directory / "large.dcm", options.gb * 1e9)
        series = f"studies/{image.StudyInstanceUID}/series/{image.SeriesInstanceUID}"
        frame, frames = (
            f"{series}/instances/{image.SOPInstanceUID}/frames/{{}}",
            range(1, image.NumberOfFrames + 1),
        )
        print(f"{path.stat().st_size / 1e6:.0f} MB in {len(frames):,} JPEG frames, with no offset table.")
        rows = {}
        with Orthanc(directory / "orthanc") as pacs:
            send_file(pacs.port, path)
            rows["Orthanc, WADO-RS"] = measure_latency_ms(
                create_http_client(pacs.url), f"/dicom-web/{frame}", frames, ORTHANC_REQUEST_COUNT
            )
        with WebServiceProcess(directory / "service", wait_for_roi=True) as service:
            send_file(service.port, path)
            slide, reader = (
                wait_until(lambda: service.find_slide(image)),
                service.create_client(service.create_user_token("Reader")),
            )
            rows["lymph-dicom, WADO-RS"] = measure_latency_ms(
                reader, f"/dicomweb/{frame}", frames, REQUEST_COUNT
            )
            print(f"Peak memory of serve after WADO-RS: {read_peak_memory_mb(service.process.pid):.0f} MB")
            tile = f"/slides/{slide.id}/tiles/0/{{}}?last_image={build_image_query(slide)['last_image']}"
            tiles = range(math.ceil(image.TotalPixelMatrixColumns / 512) ** 2)
            rows["review page, four frames redrawn"] = measure_latency_ms(reader, tile, tiles, REQUEST_COUNT)

    print(f"{'':34}{'first ms':>10}{'median ms':>11}{'95% ms':>9}{'× Orthanc':>11}")
    for label, (first_ms, median_ms, p95_ms) in rows.items():
        ratio = rows["Orthanc, WADO-RS"][1] / median_ms
        print(f"{label:34}{first_ms:10.0f}{median_ms:11.1f}{p95_ms:9.1f}{ratio:11.0f}")


if __name__ == "__main__":
    main()
