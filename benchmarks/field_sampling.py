"""Choice of fields on a synthetic 100,000² JPEG slide, against wsidicom's thumbnail of the same slide.

A thumbnail is only the first step of any tissue finder. Also times the quality check of one field,
against reading that field. Needs 1 GB of disk.
"""

import tempfile
import time
from math import ceil
from pathlib import Path
from statistics import median

import cv2
import numpy as np
from pydicom.encaps import encapsulate
from pydicom.uid import JPEGBaseline8Bit
from wsidicom import WsiDicom

from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.demo.slide_writer import build_slide_dataset, encode_tile
from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.roi.field_sampling import select_fields
from lymph_dicom.slides.factory import open_slide
from lymph_dicom.tissue.quality import check_region_quality

SIDE_PX, MPP, TILE_PX = 100_000, 0.25, 256
SECTION_MM = 10
REPEATS = 3


def write_level(path, downsample, like=None):
    """A round section in the middle of the glass, made of one tile."""
    small = cv2.resize(
        draw_phantom(TILE_PX, MPP, 6).pixels,
        None,
        fx=1 / downsample,
        fy=1 / downsample,
        interpolation=cv2.INTER_AREA,
    )
    tile = np.tile(small, (downsample, downsample, 1))
    background, tissue = (encode_tile(pixels, JPEGBaseline8Bit) for pixels in (np.full_like(tile, 244), tile))
    side_px, mpp = ceil(SIDE_PX / downsample), MPP * downsample
    offsets_mm = ((np.arange(ceil(side_px / TILE_PX)) + 0.5) * TILE_PX - side_px / 2) * mpp / 1000
    in_section = np.hypot(offsets_mm, offsets_mm[:, None]).ravel() < SECTION_MM / 2
    level = build_slide_dataset(tile, mpp, syntax=JPEGBaseline8Bit, like=like)
    level.TotalPixelMatrixColumns = level.TotalPixelMatrixRows = side_px
    level.ImagedVolumeWidth = level.ImagedVolumeHeight = side_px * mpp / 1000
    level.NumberOfFrames = len(in_section)
    level.PixelData = encapsulate([tissue if inside else background for inside in in_section])
    level.save_as(path, enforce_file_format=True)
    del level.PixelData
    return level


def measure_seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def open_and_select_fields(directory):
    with open_slide([directory]) as slide:
        regions = select_fields(slide).regions
    assert len(regions) == 10
    return regions


def open_and_thumbnail(directory):
    with WsiDicom.open(directory) as slide:
        slide.read_thumbnail((SIDE_PX // 64, SIDE_PX // 64))


def main():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        base = write_level(directory / "1.dcm", 1)
        single_level_s = median(measure_seconds(open_and_select_fields, directory) for _ in range(REPEATS))
        for downsample in (4, 16, 64):
            write_level(directory / f"{downsample}.dcm", downsample, like=base)
        select_s, peer_s = (
            median(measure_seconds(function, directory) for _ in range(REPEATS))
            for function in (open_and_select_fields, open_and_thumbnail)
        )
        fields = open_and_select_fields(directory)
        with open_slide([directory]) as slide:
            check_s = median(measure_seconds(check_region_quality, slide, field.shape_um) for field in fields)
        with open_slide([directory]) as slide:
            boxes = [PixelBox.from_bounds(field.shape_um.bounds, MPP) for field in fields]
            read_s = median(measure_seconds(slide.read_region, box, MPP) for box in boxes)
    print(f"Ten fields, pyramid: {select_s:.2f} s, {select_s / peer_s:.1f} times as long as the thumbnail")
    print(f"Ten fields, finest level only: {single_level_s:.2f} s")
    print(f"Quality check of a field: {check_s * 1000:.1f} ms, {check_s / read_s:.1f} × reading it")


if __name__ == "__main__":
    main()
