"""RGB and the pixel spacing are read from any TIFF layout, and unsupported formats are named."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.slides.errors import IncompleteSlideError, UnsupportedFormatError
from lymph_dicom.slides.factory import open_slide
from lymph_dicom.slides.formats import EXPORT_HINT, list_slide_files
from tests.support.slides import downsample_by_two, make_tissue, measure_difference, read_base_level
from tests.support.vendor_slides import write_bif, write_mrxs, write_svs

PIXELS = make_tissue()
CHANNELS = PIXELS.transpose(2, 0, 1)
GRAY = {"photometric": "minisblack"}
TILED = {"tile": (128, 128)}
LAYOUTS = {
    "strips": (PIXELS, {"rowsperstrip": 7, "compression": "lzw", "predictor": True}),
    "big-endian BigTIFF": (PIXELS.astype(np.uint16) * 257, {"byteorder": ">", "bigtiff": True}),
    "planar tiles": (CHANNELS, {"photometric": "rgb", "planarconfig": "separate", **TILED}),
    "planar strips": (CHANNELS, {"photometric": "rgb", "planarconfig": "separate", "rowsperstrip": 64}),
    "channel pages": (CHANNELS, {"metadata": None, **GRAY, **TILED}),
    "ImageJ channels": (CHANNELS, {"imagej": True, "metadata": {"axes": "CYX"}}),
    "extra samples": (PIXELS, {"planarconfig": "contig", **GRAY}),
    "OME, BGR by name": (
        CHANNELS[::-1],
        {"ome": True, "metadata": {"axes": "CYX", "Channel": {"Name": ["Blue", "Green", "Red"]}}, **GRAY},
    ),
    "OME, BGR by color": (
        CHANNELS[::-1],
        {
            "ome": True,
            "metadata": {"axes": "CYX", "Channel": {"Color": [65535, 16711935, -16776961]}},
            **GRAY,
        },
    ),
    "OME, 12 bits": (PIXELS.astype(np.uint16) * 16, {"ome": True, "metadata": {"SignificantBits": 12}}),
    "JPEG XL tiles": (
        PIXELS,
        {"compression": "jpegxl", "compressionargs": {"lossless": True, "effort": 1}, **TILED},
    ),
    "JPEG 2000 tiles": (PIXELS, {"compression": "jpeg2000", **TILED}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_region_any_tiff_layout_returns_rgb(tmp_path, layout):
    samples, options = LAYOUTS[layout]
    tifffile.imwrite(tmp_path / "slide.tif", samples, **options)
    assert np.array_equal(read_base_level(tmp_path / "slide.tif", 0.25), PIXELS)


@pytest.mark.parametrize("shape", [(300, 420), (2, 300, 420)])
def test_open_slide_tiff_without_three_channels_raises(tmp_path, shape):
    tifffile.imwrite(tmp_path / "slide.tif", np.zeros(shape, np.uint8), **GRAY, **TILED)
    with pytest.raises(UnsupportedFormatError, match="grayscale"):
        open_slide(tmp_path / "slide.tif", 0.25)


def test_read_region_sub_ifd_pyramid_uses_coarser_level(tmp_path):
    with tifffile.TiffWriter(tmp_path / "slide.ome.tif") as tiff:
        tiff.write(PIXELS, subifds=1, **TILED)
        tiff.write(255 - downsample_by_two(PIXELS), subfiletype=1, **TILED)
    with open_slide(tmp_path / "slide.ome.tif", 0.25) as slide:
        assert np.array_equal(
            slide.read_region(PixelBox(0, 0, 210, 150), 0.5), 255 - downsample_by_two(PIXELS)
        )


@pytest.mark.parametrize(
    "options",
    [
        {"ome": True, "metadata": {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25}, **TILED},
        {
            "ome": True,
            "metadata": {
                "PhysicalSizeX": 250,
                "PhysicalSizeXUnit": "nm",
                "PhysicalSizeY": 0.00025,
                "PhysicalSizeYUnit": "mm",
            },
        },
        {"imagej": True, "resolution": (4, 4), "metadata": {"unit": "micron"}},
        {"description": "Exported field|MPP = 0,25", "metadata": None},
        {"metadata": {"mpp": 0.25}},
        {"resolution": (40_000, 40_000), "resolutionunit": "CENTIMETER"},
    ],
    ids=["OME", "OME units", "ImageJ", "description", "JSON", "resolution tags"],
)
def test_open_slide_tiff_uses_stated_spacing(tmp_path, options):
    tifffile.imwrite(tmp_path / "slide.tif", PIXELS, **options)
    with open_slide(tmp_path / "slide.tif") as slide:
        assert slide.size_um == pytest.approx((105, 75))


def test_open_slide_png_uses_microscopic_resolution(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "field.png", dpi=(101_600, 101_600))
    assert open_slide(tmp_path / "field.png").size_um == pytest.approx((105, 75))


def test_open_slide_svs_without_mpp_uses_resolution_tags(tmp_path):
    path = write_svs(
        tmp_path / "slide.svs",
        [PIXELS],
        "AppMag = 40",
        resolution=(40_000, 40_000),
        resolutionunit="CENTIMETER",
    )
    assert open_slide(path).size_um == pytest.approx((105, 75))


def test_open_slide_bif_that_openslide_rejects_is_read_unless_tiles_overlap(tmp_path):
    assert measure_difference(read_base_level(write_bif(tmp_path / "a.bif", PIXELS, 0)), PIXELS) < 4
    with pytest.raises(UnsupportedFormatError) as raised:
        open_slide(write_bif(tmp_path / "b.bif", PIXELS, 12))
    assert EXPORT_HINT in str(raised.value)


@pytest.mark.parametrize("name", ["slide.isyntax", "slide.CZI", "slide.vsi"])
def test_open_slide_unsupported_vendor_format_names_export(tmp_path, name):
    tifffile.imwrite(tmp_path / name, PIXELS)  # a preview, as in a real VSI file
    with pytest.raises(UnsupportedFormatError) as raised:
        open_slide(tmp_path / name, 0.25)
    assert EXPORT_HINT in str(raised.value)


def test_open_slide_mrxs_without_directory_does_not_read_preview(tmp_path):
    path = write_mrxs(tmp_path / "slide.mrxs", make_tissue(256, 128))
    assert [file.name for file in list_slide_files(path)] == [
        "slide.mrxs",
        "Data0000.dat",
        "Index.dat",
        "Slidedat.ini",
    ]
    with pytest.raises(IncompleteSlideError):
        open_slide(path.rename(tmp_path / "renamed.mrxs"), 0.25)
