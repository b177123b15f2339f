import json

import numpy as np
import pytest
import shapely

from lymph_dicom.errors import LymphDicomError, SlideError
from lymph_dicom.outputs.serialization import load_result, save_result
from lymph_dicom.outputs.writer import write_outputs
from lymph_dicom.roi.types import Region, RegionOrigin
from lymph_dicom.slides.factory import open_slide
from lymph_dicom.slides.info import SlideInfo
from tests.support.results import (
    make_empty_result,
    make_mapped_result,
    make_nuclear_result,
    make_tissue_result,
    make_verified_run,
)


def make_verified_result(slide):
    ring = shapely.box(5, 5, 90, 90) - shapely.box(30, 30, 60, 60)
    return make_nuclear_result(
        slide,
        [Region(ring, "Rinde ä", RegionOrigin.AUTOMATIC)],
        run=make_verified_run(confirmed_mitosis_indices=(0, 2)),
    )


@pytest.fixture
def saved_path(slide, tmp_path):
    save_result(make_nuclear_result(slide), tmp_path / "result")
    return tmp_path / "result"


@pytest.mark.parametrize(
    "make_result", [make_verified_result, make_empty_result, make_tissue_result, make_mapped_result]
)
def test_loaded_result_writes_same_files(make_slide, tmp_path, make_result):
    slide = make_slide(size_px=(4000, 4000))
    result = make_result(slide)
    save_result(result, tmp_path / "result.npz")
    loaded = load_result(tmp_path / "result.npz")
    before, after = write_outputs(result, tmp_path / "before"), write_outputs(loaded, tmp_path / "after")

    assert (loaded.method, loaded.regions, loaded.run) == (result.method, result.regions, result.run)
    assert loaded.slide == result.slide
    assert [path.read_bytes() for path in before] == [path.read_bytes() for path in after]


def test_load_result_with_other_slide_or_scale_is_rejected(saved_path, slide, make_slide):
    with open_slide([slide.levels[0].instances[0].path], mpp=0.3) as rescaled:
        for other in (make_slide(origin_mm=(20, 30)), rescaled):
            with pytest.raises(SlideError):
                load_result(saved_path, SlideInfo.from_reader(other))


def test_load_result_later_version_is_rejected(tmp_path):
    description = np.frombuffer(json.dumps({"format_version": 99}).encode(), np.uint8)
    np.savez(tmp_path / "later.npz", description=description)

    with pytest.raises(LymphDicomError, match="99"):
        load_result(tmp_path / "later.npz")


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[:-500],
        lambda content: b"",
        lambda content: content[:9000] + b"???" + content[9003:],
    ],
    ids=["cut short", "empty", "altered"],
)
def test_load_result_corrupt_file_is_rejected(saved_path, corrupt):
    saved_path.write_bytes(corrupt(saved_path.read_bytes()))

    with pytest.raises(LymphDicomError, match=saved_path.name):
        load_result(saved_path)


def test_load_result_pickled_array_is_rejected(saved_path):
    columns = dict(np.load(saved_path))
    np.savez(saved_path.with_suffix(".npz"), **columns | {"category": columns["category"].astype(object)})

    with pytest.raises(LymphDicomError, match=saved_path.name):
        load_result(saved_path.with_suffix(".npz"))
