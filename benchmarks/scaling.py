"""Each feature through its interface, on a 512 µm ROI of real lymph node and on ten times that area.

The peer is the smaller job. The trained analyses use the tests' small models, so their times show the
growth, and not the cost of the papers' networks.
"""

import json
import tempfile
import time
from dataclasses import astuple
from pathlib import Path

import shapely
from PIL import Image
from pydicom.uid import JPEGBaseline8Bit

from benchmarks.interfaces import measure_command
from benchmarks.mosaics import FIELD_PX, MPP, make_dense_fields, tile_images
from lymph_dicom.analyses.registry import ANALYSES
from lymph_dicom.demo.mock_pacs import MockPacs
from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.demo.slide_writer import build_slide_dataset, write_slide
from lymph_dicom.outputs.types import DICOM_OUTPUTS
from tests.support import tissue_examples
from tests.support.environment import wait_until
from tests.support.service import make_roi_report
from tests.support.small_models import train_small_model
from tests.support.web import WebServiceProcess, build_image_query

SIDES_PX = 2048, 6476


def make_lymph_node(side_px):
    fields, column_count = make_dense_fields(16), -(-side_px // FIELD_PX)
    return tile_images([fields[index % 16] for index in range(column_count**2)])[:side_px, :side_px]


def write_case(directory, side_px):
    directory.mkdir()
    pixels = make_lymph_node(side_px)
    write_slide(directory / "slide.dcm", pixels, MPP, syntax=JPEGBaseline8Bit)
    Image.fromarray(pixels).save(directory / "image.jpg", quality=90)
    (directory / "roi.geojson").write_text(shapely.to_geojson(shapely.box(0, 0, side_px, side_px)))
    return directory


def measure_cli(*arguments):
    return astuple(measure_command(*arguments)[0])


def print_comparison(label, small, large):
    """Print two measurements, each of (seconds,) or (seconds, megabytes)."""
    cells = [f"{item[0]:5.1f} s" + "".join(f"{mb:6} MB" for mb in item[1:]) for item in (small, large)]
    print(f"{label:34}{cells[0]:18}{cells[1]:18}{large[0] / small[0]:4.1f} times as long", flush=True)


def measure_analyze(case, *options):
    return measure_cli("analyze", case / "slide.dcm", "--out", case / "out", *options)


def measure_calibrate(directory, cases):
    rows = []
    for label, diameter_um in ("small", 4.3), ("intermediate", 5.6), ("large", 7.5):
        for seed in range(cases):
            image = directory / f"{label}-{seed}.png"
            Image.fromarray(draw_phantom(FIELD_PX, MPP, diameter_um, seed).pixels).save(image)
            rows.append({"image": image, "label": label, "mpp": MPP, "case": image.stem})
    manifest = tissue_examples.write_manifest(directory / "cases.csv", rows)
    return measure_cli("calibrate", manifest, "--out", directory / f"profile-{cases}.json")


def measure_command_line(directory):
    cases = [write_case(directory / str(side_px), side_px) for side_px in SIDES_PX]
    print_comparison("analyze", *(measure_analyze(case, "--roi", case / "roi.geojson") for case in cases))
    print_comparison("analyze, no ROI", *(measure_analyze(case) for case in cases))
    print_comparison(
        "segment",
        *(measure_cli("segment", case / "image.jpg", "--mpp", MPP, "--out", case) for case in cases),
    )
    print_comparison(
        "calibrate, 9 and 90 phantoms", measure_calibrate(directory, 3), measure_calibrate(directory, 30)
    )
    sheets = tissue_examples.write_sheets_manifest(directory)
    for kind in (name for name, spec in ANALYSES.items() if spec.trainer_path):
        (directory / kind).mkdir()
        options = "--analysis", kind, "--model", train_small_model(kind, directory / kind, sheets).model
        print_comparison(
            f"analyze, {kind}",
            *(measure_analyze(case, "--roi", case / "roi.geojson", *options) for case in cases),
        )


def measure_delivery(pacs, count, start):
    expected_count, started = len(pacs.received) + count, time.perf_counter()
    start()
    wait_until(lambda: len(pacs.received) >= expected_count, interval_s=0.005)
    return (time.perf_counter() - started,)


def measure_service(service, pacs, side_px):
    """Seconds until the PACS has the results: of an ROI by C-STORE, and of one drawn on the page."""
    image, side_um = (
        build_slide_dataset(make_lymph_node(side_px), MPP, syntax=JPEGBaseline8Bit),
        side_px * MPP,
    )
    roi = make_roi_report(image, (0, 0, side_um, side_um))
    stored = measure_delivery(pacs, len(DICOM_OUTPUTS), lambda: service.send(image, roi))
    slide = service.find_slide(image)
    ring_um = [(1, 1), (side_um - 1, 1), (side_um - 1, side_um - 1), (1, side_um - 1), (1, 1)]
    form = {"drawn_um": json.dumps([ring_um]), "replace": "on"}

    def submit_roi():
        service.create_client().post(
            f"/slides/{slide.id}/regions", form, params=build_image_query(slide)
        ).raise_for_status()

    return stored, measure_delivery(
        pacs, len(DICOM_OUTPUTS) + 1, submit_roi
    )  # the drawn ROI is delivered too


def main():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        with MockPacs(directory / "pacs") as pacs, WebServiceProcess(directory, pacs=pacs.address) as service:
            _, small, large = (measure_service(service, pacs, side) for side in (256, *SIDES_PX))
        print_comparison("C-STORE to the PACS, warm", small[0], large[0])
        print_comparison("Analyze on the page, to the PACS", small[1], large[1])
        measure_command_line(directory)


if __name__ == "__main__":
    main()
