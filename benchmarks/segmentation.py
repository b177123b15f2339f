"""Sixteen dense 1024² fields, against StarDist with regionprops and against the paper's Unet++.

python -m benchmarks.segmentation STARDIST_DIRECTORY

lymph-dicom is timed from JPEG tiles in a DICOM file to a SEG and an SR on disk, with every check and the
mitotic count. The peers receive decoded pixels and write nothing. The Unet++ has random weights, which cost
the same; its time is extrapolated from two fields, and its nuclei are measured on StarDist's labels.
"""

import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import shapely
from pydicom.uid import JPEGBaseline8Bit
from skimage.measure import regionprops

import lymph_dicom
from benchmarks.interfaces import measure_api, measure_cli, measure_command, measure_service
from benchmarks.mosaics import FIELD_PX, MPP, make_dense_fields, tile_images
from lymph_dicom.demo.slide_writer import write_slide
from lymph_dicom.roi.types import Region
from lymph_dicom.roi.writer import build_roi_report

GAP_PX = 256  # the fields are separate, so each pays for its own margin


def write_case(case, fields):
    pixels = tile_images([np.pad(field, [(GAP_PX // 2,) * 2] * 2 + [(0, 0)], "reflect") for field in fields])
    (case / "slide").mkdir(parents=True)
    write_slide(case / "slide/1.dcm", pixels, MPP, syntax=JPEGBaseline8Bit)
    pitch_px = FIELD_PX + GAP_PX
    corners_px = [
        GAP_PX // 2 + pitch_px * np.array(index) for index in np.ndindex((len(pixels) // pitch_px,) * 2)
    ]
    regions = [
        Region(shapely.box(*corner * MPP, *(corner + FIELD_PX) * MPP), "Field") for corner in corners_px
    ]
    with lymph_dicom.open_slide(case / "slide") as slide:
        build_roi_report(slide, regions, "Benchmark^").save_as(case / "roi.dcm", enforce_file_format=True)
    return case


def measure_seconds(function):
    function()  # warm-up
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_shapes(labels):
    return [(item.area, item.solidity, item.feret_diameter_max) for item in regionprops(labels)]


def measure_peers(fields, stardist_directory):
    """Return the seconds of each peer for `fields`."""
    import segmentation_models_pytorch as smp
    import torch

    from lymph_dicom.segmentation.stardist import StarDist

    stardist = StarDist(stardist_directory)
    stardist_s = measure_seconds(lambda: [measure_shapes(stardist.label_nuclei(field)) for field in fields])
    network = smp.UnetPlusPlus("tu-regnety_120", encoder_weights=None).eval()
    labeled = [(field, stardist.label_nuclei(field)) for field in fields[:2]]

    @torch.inference_mode()
    def run_unet_plus_plus():
        for field, labels in labeled:
            network(torch.tensor(field).permute(2, 0, 1)[None] / 255)
            cv2.connectedComponents((labels > 0).astype(np.uint8))
            measure_shapes(labels)

    return {
        "StarDist": stardist_s,
        "Unet++": measure_seconds(run_unet_plus_plus) * len(fields) / len(labeled),
    }


def main(stardist_directory):
    fields = make_dense_fields(16)
    print(f"--help: {min(measure_command('--help')[0].seconds for _ in range(3)):.2f} s")
    with tempfile.TemporaryDirectory() as name:
        print(f"One field, command line: {measure_cli(write_case(Path(name, 'one'), fields[:1]))[0]}")
        case = write_case(Path(name, "sixteen"), fields)
        cli_timing, summary = measure_cli(case)
        timings = {"command line": cli_timing, "API": measure_api(case, 3), "service": measure_service(case)}
    print(f"Sixteen fields: {sum(summary['counts'].values()):,} nuclei")
    peer_seconds = measure_peers(fields, stardist_directory)
    for peer, seconds in peer_seconds.items():
        print(f"  {peer:14}{seconds:.1f} s")
    for interface, timing in timings.items():
        ratios = ", ".join(
            f"{seconds / timing.seconds:.1f} × {peer}" for peer, seconds in peer_seconds.items()
        )
        print(f"  {interface:14}{timing}; {ratios}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
