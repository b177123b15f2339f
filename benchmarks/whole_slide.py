"""Every nucleus of a 20,000² ROI, and the size map of a slide without an ROI, through each interface.

The slides repeat 1 mm² of dense lymph node at 0.25 µm/px. The largest needs 15 GB of disk.
"""

import argparse
import tempfile
from pathlib import Path

import shapely

import lymph_dicom
from benchmarks.interfaces import measure_api, measure_cli, measure_service
from benchmarks.mosaics import MPP, make_dense_fields, tile_images, write_repeating_slide
from lymph_dicom.roi.types import Region
from lymph_dicom.roi.writer import build_roi_report

ROI_PX = 20_000


def measure_case(title, case, peer_python):
    timing, summary = measure_cli(case)
    print(f"{title}: {sum(summary['counts'].values()):,} nuclei; {summary['headline']}")
    print(f"  command line  {timing}", flush=True)
    if peer_python:
        peer_timing, _ = measure_cli(case, peer_python)
        print(f"  peer          {peer_timing}; ratio {timing.seconds / peer_timing.seconds:.2f}")
    print(f"  API           {measure_api(case)}", flush=True)
    print(f"  service       {measure_service(case)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer", help="the Python interpreter of another installation, to compare on the ROI"
    )
    parser.add_argument("--roi-px", type=int, nargs="*", default=[ROI_PX], help="side lengths of the ROIs")
    parser.add_argument(
        "--tissue-mm2", type=float, nargs="*", default=[100, 1000], help="areas without an ROI"
    )
    arguments = parser.parse_args()
    pattern = tile_images(make_dense_fields(16))
    for side_px in arguments.roi_px:
        with tempfile.TemporaryDirectory() as name:
            write_repeating_slide(Path(name, "slide"), pattern, side_px)
            with lymph_dicom.open_slide(Path(name, "slide")) as slide:
                roi = build_roi_report(
                    slide, [Region(shapely.box(0, 0, *slide.size_um), "All")], "Benchmark^"
                )
            roi.save_as(Path(name, "roi.dcm"), enforce_file_format=True)
            measure_case(f"ROI of {side_px:,}² px", Path(name), arguments.peer)
    for area_mm2 in arguments.tissue_mm2:
        with tempfile.TemporaryDirectory() as name:
            write_repeating_slide(Path(name, "slide"), pattern, round(area_mm2**0.5 * 1000 / MPP))
            measure_case(f"{area_mm2:g} mm² without an ROI", Path(name), None)


if __name__ == "__main__":
    main()
