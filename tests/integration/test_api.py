"""The public Python API."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import shapely
from PIL import Image

import lymph_dicom
from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.demo.slide_writer import write_slide
from lymph_dicom.roi.types import Region
from tests.support.environment import require_package, run_cli

PHANTOM = draw_phantom(512, 0.25, 8)


@pytest.fixture(scope="module")
def slide_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("slide") / "slide.dcm"
    write_slide(path, PHANTOM.pixels, 0.25)
    return path


@pytest.fixture(scope="module")
def roi_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("roi") / "roi.geojson"
    path.write_text(
        json.dumps({"type": "Feature", "geometry": shapely.geometry.mapping(shapely.box(0, 0, 500, 500))})
    )
    return path


@pytest.fixture(scope="module")
def result(slide_path, roi_path):
    return lymph_dicom.analyze(str(slide_path), str(roi_path))


def test_to_dict_equals_analyze_json(result, slide_path, roi_path):
    printed = json.loads(run_cli("analyze", slide_path, "--roi", roi_path, "--json").stdout)
    assert result.to_dict() | {"run": None} == printed | {"run": None}
    assert (result.verdict, result.counts) == ("large", printed["counts"])
    assert result.measurements["median_diameter_um"] == pytest.approx(printed["median_diameter_um"], rel=1e-5)


def test_unpickled_result_writes_outputs_without_open_slide(result, tmp_path):
    restored = pickle.loads(pickle.dumps(result))
    assert restored.to_dict() == result.to_dict()
    paths = lymph_dicom.write_outputs(restored, str(tmp_path), outputs=["sr", "picture"])
    assert {path.name for path in paths} == {"sr.dcm", "picture.png"}


def test_load_result_restores_saved_result_without_slide(result, tmp_path):
    lymph_dicom.save_result(result, tmp_path / "result.npz")
    loaded = lymph_dicom.load_result(str(tmp_path / "result.npz"))
    assert loaded.to_dict() == result.to_dict()
    assert lymph_dicom.write_outputs(loaded, tmp_path, outputs="seg") == [tmp_path / "seg.dcm"]


def test_write_outputs_after_slide_is_replaced_raises_slide_error(tmp_path):
    write_slide(tmp_path / "slide.dcm", PHANTOM.pixels, 0.25)
    result = lymph_dicom.analyze(tmp_path / "slide.dcm")
    write_slide(tmp_path / "slide.dcm", PHANTOM.pixels, 0.25)
    with pytest.raises(lymph_dicom.SlideError):
        lymph_dicom.write_outputs(result, tmp_path / "out", outputs="sr")


def test_result_tables_load_into_pandas(result):
    require_package("pandas")
    import pandas

    objects, regions = pandas.DataFrame(result.object_table), pandas.DataFrame(result.region_table)
    assert objects["class"].value_counts().to_dict() == {name: n for name, n in result.counts.items() if n}
    included = objects[objects["exclusion"] == ""]
    assert included["diameter_um"].median() == pytest.approx(regions["median_diameter_um"][0])
    assert regions["count_large"].tolist() == [result.counts["large"]]


def test_result_displays_overlay_in_notebook(result, tmp_path):
    (tmp_path / "overlay.png").write_bytes(result._repr_png_())
    with Image.open(tmp_path / "overlay.png") as overlay:
        colors = {color for _, color in overlay.convert("RGB").getcolors(2**24)}
    assert (213, 94, 0) in colors  # the large class


def test_analyze_accepts_open_reader_and_regions(result, slide_path, roi_path):
    with lymph_dicom.open_slide(slide_path) as slide:
        regions = lymph_dicom.read_regions(roi_path, slide)
        assert lymph_dicom.analyze(slide, regions).counts == result.counts
        clipped = lymph_dicom.analyze(slide, [Region(shapely.box(-50, -50, 500, 500), "Oversize")])
    assert clipped.regions[0][0].shape_um.bounds == (0, 0, 128, 128)


def test_segment_nuclei_labels_each_nucleus():
    labels = lymph_dicom.segment_nuclei(PHANTOM.pixels, mpp=0.25)
    assert labels.shape == PHANTOM.labels.shape
    assert labels.max() == pytest.approx(PHANTOM.labels.max(), abs=2)


@pytest.mark.parametrize(
    "image", [PHANTOM.pixels / 255, PHANTOM.pixels[..., 0], np.zeros((0, 0, 3), np.uint8)]
)
def test_segment_nuclei_with_invalid_array_raises_slide_error(image):
    with pytest.raises(lymph_dicom.SlideError) as caught:
        lymph_dicom.segment_nuclei(image, mpp=0.25)
    assert caught.value.parameter == "image"


@pytest.mark.parametrize(
    ("arguments", "parameter"),
    [
        ({"analysis": "unknown"}, "analysis"),
        ({"parameters": {"markers": {"CD8": True}}}, "markers"),
        ({"analysis": "morphometry", "parameters": {"markers": {"CD3": True}}}, "markers"),
        ({"analysis": "follicular-grade", "parameters": {"centroblast_counts": [1]}}, "centroblast_counts"),
        ({"companion": "cd20.dcm"}, "companion"),
        ({"mpp": 1000}, "mpp"),
        ({"rois": [Region(shapely.box(900, 900, 990, 990), "Outside")]}, "rois"),
    ],
)
def test_analyze_error_names_parameter_and_survives_pickling(slide_path, arguments, parameter):
    with pytest.raises(lymph_dicom.LymphDicomError) as caught:
        lymph_dicom.analyze(slide_path, **arguments)
    assert pickle.loads(pickle.dumps(caught.value)).parameter == parameter
    assert "--" not in str(caught.value)


def test_public_names_have_docstrings():
    assert [name for name in lymph_dicom.__all__ if not getattr(lymph_dicom, name).__doc__] == []
    assert "nuclear-size" in [spec.name for spec in lymph_dicom.list_analyses()]


STATE_SCRIPT = """
import logging, os, sys
import lymph_dicom
assert "numpy" not in sys.modules
import cv2, pydicom.config, reportlab.rl_config, PIL.Image

def read_state():
    os.umask(umask := os.umask(0))
    return {
        "umask": umask,
        "environment": dict(os.environ),
        "log_handlers": list(logging.root.handlers),
        "blocked_modules": [name for name, module in sys.modules.items() if module is None],
        "opencv_threads": cv2.getNumThreads(),
        "max_image_pixels": PIL.Image.MAX_IMAGE_PIXELS,
        "pydicom": dict(vars(pydicom.config.settings)),
        "reportlab": [item for item in vars(reportlab.rl_config).items() if isinstance(item[1], int)],
    }

before = read_state()
lymph_dicom.write_outputs(lymph_dicom.analyze(sys.argv[1]), sys.argv[2])
print([key for key, value in read_state().items() if value != before[key]])
"""


def test_library_imports_lazily_and_changes_no_process_state(slide_path, tmp_path):
    command = [sys.executable, "-c", STATE_SCRIPT, slide_path, tmp_path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.stdout.strip() == "[]", process.stdout + process.stderr
