"""A corrupt tile fails only the reads and runs that need it."""

import numpy as np
import pytest
import shapely
import tifffile

from lymph_dicom.api import analyze, write_outputs
from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.roi.types import Region
from lymph_dicom.slides.errors import CorruptSlideError
from lymph_dicom.slides.factory import open_slide
from tests.support.slides import (
    JPEG,
    downsample_by_two,
    list_frames,
    make_tiled_dataset,
    make_tissue,
    measure_difference,
    replace_frames,
    save_datasets,
)
from tests.support.vendor_slides import JPEG_OPTIONS, write_svs

PIXELS = make_tissue(384, 256)
WHOLE_IMAGE = PixelBox(0, 0, 384, 256)
INTACT_UM, CORRUPT_UM = shapely.box(0, 0, 64, 64), shapely.box(60, 40, 70, 50)  # the last tile is corrupt


def write_dicom(path, last_frame=b"", has_bot=True):
    dataset = make_tiled_dataset(PIXELS, syntax=JPEG)
    frames = list_frames(dataset)
    replace_frames(dataset, [*frames[:-1], b"\xde\xad"], has_bot=has_bot)
    item = b"\xfe\xff\0\xe0" + len(last_frame).to_bytes(4, "little") + last_frame
    dataset.PixelData = dataset.PixelData[:-10] + item
    return save_datasets(path, dataset)


def write_truncated_dicom(path, **options):
    file_path = save_datasets(path, make_tiled_dataset(PIXELS, **options)) / "0.dcm"
    file_path.write_bytes(file_path.read_bytes()[:-1000])


def corrupt_last_tile(path):
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages.first.dataoffsets[-1])
        file.write(bytes(1000))


WRITERS = {
    "empty frame": write_dicom,
    "empty frame, no offset table": lambda path: write_dicom(path, has_bot=False),
    "zeroed frame": lambda path: write_dicom(path, bytes(200)),
    "truncated JPEG": lambda path: write_truncated_dicom(path, syntax=JPEG),
    "truncated raw": write_truncated_dicom,
    "SVS": lambda path: corrupt_last_tile(write_svs(path, [PIXELS])),
    "TIFF": lambda path: (
        tifffile.imwrite(path, PIXELS, tile=(128, 128), **JPEG_OPTIONS),
        corrupt_last_tile(path),
    ),
}


@pytest.mark.parametrize("corruption", WRITERS)
def test_read_region_corrupt_tile_is_white_only_outside_required_shapes(tmp_path, corruption):
    WRITERS[corruption](tmp_path / "slide")
    expected = PIXELS.copy()
    expected[128:, 256:] = 255
    with open_slide(tmp_path / "slide", 0.25) as slide:
        for strict_reader in (slide, slide.tolerate_corruption([INTACT_UM, CORRUPT_UM])):
            with pytest.raises(CorruptSlideError):
                strict_reader.read_region(WHOLE_IMAGE, 0.25)
        view = slide.tolerate_corruption([INTACT_UM])
        assert measure_difference(view.read_region(WHOLE_IMAGE, 0.25), expected) < 4
        assert [tile_um.bounds for tile_um in view.skipped_tiles_um] == [(64, 32, 96, 64)]
        assert not slide.skipped_tiles_um


def test_read_region_corrupt_coarser_level_falls_back_to_base_level(tmp_path):
    base = make_tiled_dataset(PIXELS)
    half = make_tiled_dataset(downsample_by_two(PIXELS), 0.5, like=base, syntax=JPEG)
    slide = open_slide(save_datasets(tmp_path, base, replace_frames(half, [bytes(100)] * 2)))
    assert len(slide.levels) == 2
    assert np.array_equal(slide.read_region(PixelBox(0, 0, 192, 128), 0.5), downsample_by_two(PIXELS))


def test_analyze_corrupt_tile_fails_only_inside_regions(tmp_path):
    slide = write_dicom(tmp_path / "slide")
    result = analyze(slide, Region(INTACT_UM, "intact"))
    assert sum(result.counts.values()) > 20
    assert sum("Corrupt tiles" in note for note in result.notes) == 1
    assert "report.pdf" in [path.name for path in write_outputs(result, tmp_path / "output")]
    with pytest.raises(CorruptSlideError):
        analyze(slide, Region(INTACT_UM | CORRUPT_UM, "corrupt"))


@pytest.mark.parametrize("corrupt_count", [1, 2])
def test_analyze_without_roi_tolerates_few_corrupt_tiles(tmp_path, corrupt_count):
    dataset = make_tiled_dataset(PIXELS, syntax=JPEG, tile_size=64)  # 24 tiles
    frames = [bytes(100)] * corrupt_count + list_frames(dataset)[corrupt_count:]
    save_datasets(tmp_path, replace_frames(dataset, frames))
    if corrupt_count == 1:
        assert sum(analyze(tmp_path).counts.values()) > 20
    else:
        with pytest.raises(CorruptSlideError, match="8%"):
            analyze(tmp_path)
