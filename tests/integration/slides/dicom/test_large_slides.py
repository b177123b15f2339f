"""A region costs about the same on a slide of real size as on a small one."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.slides.dicom.frames import FrameReader
from lymph_dicom.slides.factory import open_slide
from tests.support import environment
from tests.support.huge_slide import write_huge_slide
from tests.support.slides import make_tiled_dataset, make_tissue, measure_difference, save_datasets

MB = 2**20
SIDE_PX = 100_000 if environment.SOAK else 40_000
CORNER_PX = 256 * 150, 256 * 152
REGION = PixelBox(*CORNER_PX, 420, 300)


@contextmanager
def limit_resources(memory_mb, read_mb=np.inf):
    before = psutil.Process().io_counters().read_chars
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < memory_mb * MB
    finally:
        tracemalloc.stop()
    assert psutil.Process().io_counters().read_chars - before < read_mb * MB


@pytest.mark.parametrize("table", [True, False], ids=["offset table", "no table"])
@pytest.mark.parametrize("sparse", [False, True], ids=["full", "sparse"])
def test_read_region_reads_only_index_and_needed_frames(tmp_path, sparse, table):
    path = tmp_path / "slide.dcm"
    frames = write_huge_slide(path, make_tissue(), 0.25, CORNER_PX, SIDE_PX, sparse, table).NumberOfFrames
    # A background frame has 1,900 bytes, and its position 150.
    with limit_resources(memory_mb=3 + frames * 400 / MB, read_mb=3 + frames * (320 if sparse else 12) / MB):
        pixels = open_slide([path]).read_region(REGION, 0.25)
    assert measure_difference(pixels, make_tissue()) < 4
    path.unlink()


def test_read_region_beyond_4_gb_survives_offset_overflow(tmp_path):
    path = tmp_path / "slide.dcm"
    write_huge_slide(
        path, make_tissue(), 0.25, (256 * 18, 256 * 18), side_px=256 * 20, background_bytes=12 * MB
    )
    assert path.stat().st_size > 2**32
    assert (
        measure_difference(
            open_slide([path]).read_region(PixelBox(256 * 18, 256 * 18, 420, 300), 0.25), make_tissue()
        )
        < 4
    )
    assert FrameReader(path).read(399).startswith(b"\xff\xd8")
    path.unlink()


def test_read_region_overview_of_single_level_bounds_memory(tmp_path):
    path = tmp_path / "slide.dcm"
    write_huge_slide(path, make_tissue(), 0.25, (5120, 2560), side_px=10_240)
    with limit_resources(memory_mb=70):  # the level has 300 MB of pixels
        overview = open_slide([path]).read_region(PixelBox(0, 0, 80, 80), 32)
    assert np.argwhere(overview[..., 1] < 200).min(axis=0).tolist() == [20, 40]


def test_read_region_overview_of_sparse_slide_shows_tissue(tmp_path):
    save_datasets(
        tmp_path,
        make_tiled_dataset(make_tissue(), matrix_size=(100_000, 100_000), offset_px=(80_000, 40_000)),
    )
    with limit_resources(memory_mb=70):
        overview = open_slide([tmp_path]).read_region(PixelBox(0, 0, 1000, 1000), 25)
    tissue_px = np.argwhere(overview[..., 1] < 200)
    assert (tissue_px.min(axis=0).tolist(), tissue_px.max(axis=0).tolist()) == ([400, 800], [402, 803])
