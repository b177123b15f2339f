"""Plain images as people save them, and pyramidal files through OpenSlide."""

import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from lymph_dicom.errors import SlideError
from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.slides.errors import (
    CorruptSlideError,
    PixelSpacingError,
    SlideLimitError,
    UnsupportedFormatError,
)
from lymph_dicom.slides.factory import open_slide
from lymph_dicom.slides.validation import validate_resolution
from tests.support.slides import downsample_by_two, make_tissue, measure_difference, read_base_level


@pytest.mark.parametrize(
    ("name", "mode", "loss"),
    [
        ("field.png", "RGB", 0),
        ("Feld ü 1.PNG", "RGBA", 0),
        ("field.png", "P", 3),
        ("FIELD.JPG", "RGB", 4),
        ("field.jpeg", "CMYK", 4),
        ("field.TIF", "RGB", 0),
        ("field.tiff", "RGBA", 0),
        ("field.bmp", "RGB", 0),
    ],
)
def test_open_slide_plain_image_returns_saved_pixels(tmp_path, name, mode, loss):
    image = Image.fromarray(make_tissue())
    options = {"quality": 95} if loss == 4 else {}
    (image.quantize() if mode == "P" else image.convert(mode)).save(tmp_path / name, **options)
    assert measure_difference(read_base_level(tmp_path / name, 0.25), make_tissue()) <= loss


@pytest.mark.parametrize("name", ["field.png", "field.tif"])
def test_open_slide_16_bit_image_is_scaled_unless_range_is_unused(tmp_path, name):
    cv2.imwrite(tmp_path / name, make_tissue()[..., ::-1].astype(np.uint16) * 257)
    assert np.array_equal(read_base_level(tmp_path / name, 0.25), make_tissue())
    cv2.imwrite(tmp_path / name, make_tissue()[..., ::-1].astype(np.uint16) * 16)
    with pytest.raises(UnsupportedFormatError, match="16 bits"):
        open_slide([tmp_path / name], 0.25)


def test_open_slide_transparent_pixels_are_white(tmp_path):
    Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save(tmp_path / "field.png")
    assert (read_base_level(tmp_path / "field.png", 0.25) == 255).all()


@pytest.mark.parametrize("mode", ["1", "L", "LA", "I;16"])
def test_open_slide_grayscale_image_raises(tmp_path, mode):
    Image.new(mode, (8, 8)).save(tmp_path / "field.png")
    with pytest.raises(UnsupportedFormatError, match="grayscale"):
        open_slide([tmp_path / "field.png"], 0.25)


@pytest.mark.parametrize("name", ["field.png", "field.tif"])
def test_open_slide_print_resolution_is_ignored(tmp_path, name):
    Image.fromarray(make_tissue()).save(tmp_path / name, dpi=(9600, 9600))
    with pytest.raises(PixelSpacingError):
        open_slide([tmp_path / name])


@pytest.mark.parametrize("fraction", [0, 0.5])
@pytest.mark.parametrize("name", ["field.png", "field.jpg", "field.tif"])
def test_open_slide_truncated_image_raises(tmp_path, name, fraction):
    Image.fromarray(make_tissue()).save(path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises((CorruptSlideError, UnsupportedFormatError), match=name):
        read_base_level(path, 0.25)


@pytest.mark.parametrize("side", [13_100, 60_000])
def test_open_slide_oversized_image_raises_from_header(tmp_path, side):
    Image.new("RGB", (8, 8)).save(path := tmp_path / "field.png")
    small = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    path.write_bytes(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:])
    with pytest.raises(SlideLimitError, match="170,000,000"):
        open_slide([path], 0.25)


def write_pyramid(path, pixels, **options):
    with tifffile.TiffWriter(path) as tiff:
        for level, subfile_type in ((pixels, 0), (downsample_by_two(pixels), 1)):
            tiff.write(
                level, tile=(128, 128), subfiletype=subfile_type, compression="zlib", metadata=None, **options
            )
    return path


def test_open_slide_pyramidal_tiff_uses_resolution_tags_and_levels(tmp_path):
    pixels = make_tissue(701, 601)
    path = write_pyramid(
        tmp_path / "slide.tif", pixels, resolution=(40_000, 40_000), resolutionunit="CENTIMETER"
    )
    with open_slide([path]) as slide:
        assert [level.mpp_x for level in slide.levels] == [0.25, 0.5]
        assert "resolution tags" in slide.notes[0]
        assert np.array_equal(slide.read_region(PixelBox(0, 0, 701, 601), 0.25), pixels)
        half = slide.read_region(PixelBox(0, 0, 350, 300), 0.5)
        assert measure_difference(half, downsample_by_two(pixels)) < 6
        assert np.array_equal(slide.read_region(PixelBox(201, 133, 140, 160), 0.5), half[133:293, 201:341])


@pytest.mark.parametrize("dpi", [72, 300, 1200])
def test_open_slide_pyramidal_tiff_with_print_resolution_requires_mpp(tmp_path, dpi):
    path = write_pyramid(tmp_path / "slide.tif", make_tissue(), resolution=(dpi, dpi), resolutionunit="INCH")
    with pytest.raises(SlideError) as raised:
        validate_resolution(open_slide([path]), 0.6)
    assert raised.value.parameter == "mpp"
    assert np.array_equal(read_base_level(path, 0.25), make_tissue())


def test_read_region_corrupt_tiff_tile_raises(tmp_path):
    path = write_pyramid(tmp_path / "slide.tif", make_tissue())
    stored = bytearray(path.read_bytes())
    stored[50_000:90_000] = bytes(40_000)
    path.write_bytes(stored)
    with pytest.raises(CorruptSlideError, match=r"slide\.tif"):
        read_base_level(path, 0.25)
