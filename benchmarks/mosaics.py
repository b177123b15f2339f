"""Synthetic slides of any size, assembled from patches of real lymph node."""

from math import ceil

import cv2
import numpy as np
from pydicom import dcmwrite
from pydicom.encaps import itemize_fragment
from pydicom.uid import JPEGBaseline8Bit

from lymph_dicom.demo.slide_writer import build_slide_dataset, encode_tile
from lymph_dicom.slides.image_reader import read_image
from tests.support.environment import require_test_data
from tests.support.huge_slide import END_OF_SEQUENCE

FIELD_PX, TILE_PX, MPP = 1024, 256, 0.25
PATCH_MPP = 0.46
PIXEL_DATA_HEADER = b"\xe0\x7f\x10\0OB\0\0\xff\xff\xff\xff"


def tile_images(images, column_count=None):
    """Arrange `images` of equal size in rows, by default as a square. Background fills the last row."""
    column_count = column_count or ceil(len(images) ** 0.5)
    images = [*images, *[np.full_like(images[0], 245)] * (-len(images) % column_count)]
    return np.vstack(
        [np.hstack(images[start : start + column_count]) for start in range(0, len(images), column_count)]
    )


def make_dense_fields(field_count):
    """Return `field_count` different fields of FIELD_PX at MPP."""
    paths = sorted((require_test_data() / "labelled/lymph-node").glob("*.jpg"))[::4][: 9 * field_count]
    patches = [cv2.resize(read_image(path), None, fx=PATCH_MPP / MPP, fy=PATCH_MPP / MPP) for path in paths]
    return [
        tile_images(patches[start : start + 9])[:FIELD_PX, :FIELD_PX] for start in range(0, len(patches), 9)
    ]


def write_repeating_slide(directory, pattern, side_px, downsamples=(1, 16)):
    """Write a JPEG pyramid that repeats the square `pattern`."""
    directory.mkdir(parents=True)
    base_level = None
    for downsample in downsamples:
        pixels = cv2.resize(pattern, None, fx=1 / downsample, fy=1 / downsample, interpolation=cv2.INTER_AREA)
        period = len(pixels) // TILE_PX
        tiles = pixels.reshape(period, TILE_PX, period, TILE_PX, 3).swapaxes(1, 2)
        frames = [
            [encode_tile(np.ascontiguousarray(tile), JPEGBaseline8Bit) for tile in row] for row in tiles
        ]
        level_px, mpp = ceil(side_px / downsample), MPP * downsample
        tile_count = ceil(level_px / TILE_PX)
        level = build_slide_dataset(tiles[0, 0], mpp, syntax=JPEGBaseline8Bit, like=base_level)
        level.TotalPixelMatrixColumns = level.TotalPixelMatrixRows = level_px
        level.ImagedVolumeWidth = level.ImagedVolumeHeight = level_px * mpp / 1000
        level.NumberOfFrames = tile_count**2
        del level.PixelData
        with (directory / f"{downsample}.dcm").open("wb") as file:
            dcmwrite(file, level, enforce_file_format=True)
            file.write(PIXEL_DATA_HEADER + itemize_fragment(b""))
            for row, column in np.ndindex(tile_count, tile_count):
                frame = frames[row % period][column % period]
                file.write(itemize_fragment(frame + bytes(len(frame) % 2)))
            file.write(END_OF_SEQUENCE)
        base_level = base_level or level
