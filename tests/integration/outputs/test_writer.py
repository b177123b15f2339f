"""The output directory, and the files in it that are not DICOM."""

import csv
import json
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import shapely
from PIL import Image
from reportlab import rl_config, rl_settings

from lymph_dicom.demo.slide_writer import write_slide
from lymph_dicom.errors import LymphDicomError, SlideError
from lymph_dicom.outputs.report.panels import draw_panels
from lymph_dicom.outputs.report.viewport import Viewport
from lymph_dicom.outputs.summary import build_summary
from lymph_dicom.outputs.writer import write_outputs
from lymph_dicom.result import INTENDED_USE, WITHHELD, Quantity
from lymph_dicom.roi.reader import read_regions
from lymph_dicom.roi.types import Region, RegionOrigin
from lymph_dicom.roi.writer import build_roi_report
from lymph_dicom.slides.factory import open_slide
from lymph_dicom.slides.image_reader import ImageReader
from lymph_dicom.utils.files import open_atomic_writer
from tests.support.results import (
    DIAMETER,
    FIRST_RUN,
    MEDIAN,
    MODEL_SHA256,
    NOTE,
    SIZES,
    make_empty_result,
    make_nuclear_result,
    make_tissue_result,
)
from tests.support.validators import extract_pdf_text

FILES = {"result.json", "regions.csv", "nuclei.geojson", "nuclei.csv", "picture.png", "report.pdf"}


def list_file_names(directory):
    return {path.name for path in directory.iterdir()}


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_write_outputs_default_writes_all_and_selection_writes_subset(slide, tmp_path):
    paths = write_outputs(make_nuclear_result(slide), tmp_path / "all")
    write_outputs(make_nuclear_result(slide), tmp_path / "two", ["sr", "picture"])

    assert (
        {path.name for path in paths}
        == list_file_names(tmp_path / "all")
        == FILES | {"seg.dcm", "sr.dcm", "ann.dcm", "pdf.dcm"}
    )
    assert list_file_names(tmp_path / "two") == {"sr.dcm", "picture.png"}


def test_write_outputs_names_tissue_files_by_kind(slide, tmp_path):
    write_outputs(make_tissue_result(slide), tmp_path, ["csv", "geojson"])

    assert list_file_names(tmp_path) == {"tissue.csv", "tissue.geojson"}


def test_write_outputs_plain_image_removes_earlier_dicom(slide, tmp_path):
    write_outputs(make_nuclear_result(slide), tmp_path)
    (tmp_path / "mine.txt").write_text("mine")
    image = ImageReader(np.zeros((400, 400, 3), np.uint8), 0.25)
    write_outputs(make_nuclear_result(image, run=replace(FIRST_RUN, key="later")), tmp_path, slide=image)

    assert list_file_names(tmp_path) == FILES | {"mine.txt"}


def test_write_outputs_removes_earlier_result_and_keeps_user_files(slide, tmp_path):
    write_outputs(make_nuclear_result(slide), tmp_path, ["seg", "pdf", "geojson", "picture", "report"])
    (tmp_path / "tissue.geojson").write_text('{"type":"FeatureCollection","features":[]}')
    write_outputs(make_nuclear_result(slide), tmp_path, ["csv"])

    assert list_file_names(tmp_path) == {"nuclei.csv", "tissue.geojson"}


@pytest.mark.parametrize("name", ["sr.dcm", "nuclei.geojson", "picture.png", "report.pdf"])
def test_write_outputs_never_overwrites_user_file(slide, tmp_path, name):
    # An ROI from the review page is the user file that most resembles an output.
    build_roi_report(slide, [Region(shapely.box(5, 5, 90, 90), "Tumour")]).save_as(tmp_path / name)
    before = (tmp_path / name).read_bytes()
    with pytest.raises(LymphDicomError, match=name):
        write_outputs(make_nuclear_result(slide), tmp_path)

    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {name: before}


def test_write_outputs_keeps_output_that_user_has_edited(slide, tmp_path):
    write_outputs(make_nuclear_result(slide), tmp_path, ["csv", "json"])
    with (tmp_path / "nuclei.csv").open("a") as file:
        file.write("my own row\n")
    with pytest.raises(LymphDicomError) as error_info:
        write_outputs(make_nuclear_result(slide), tmp_path, ["csv", "json"])
    write_outputs(make_nuclear_result(slide), tmp_path, ["json"])

    assert error_info.value.parameter == "output_directory"
    assert list_file_names(tmp_path) == {"nuclei.csv", "result.json"}


def test_write_outputs_reopens_slide_only_if_needed(slide, tmp_path):
    result = make_nuclear_result(slide)
    result.slide.paths[0].unlink()

    assert len(write_outputs(result, tmp_path, ["csv", "geojson", "json"])) == 3
    with pytest.raises(SlideError):
        write_outputs(result, tmp_path, ["sr"])
    assert list_file_names(tmp_path) == {"nuclei.csv", "nuclei.geojson", "result.json"}


def test_pdf_rendering_leaves_reportlab_settings_unchanged(slide, tmp_path):
    write_outputs(make_nuclear_result(slide), tmp_path, ["report"])

    assert rl_config.useA85 == rl_settings.useA85


def test_atomic_writer_failure_keeps_old_file(tmp_path):
    (tmp_path / "result.json").write_text("old")
    with pytest.raises(OSError, match="full"), open_atomic_writer(tmp_path / "result.json") as file:
        file.write(b"half")
        raise OSError("full")

    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"result.json": "old"}


@pytest.mark.parametrize("verdict", ["large", WITHHELD])
def test_write_outputs_text_formats_include_caveats(slide, tmp_path, verdict):
    result = make_nuclear_result(
        slide, [Region(shapely.box(5, 5, 90, 90), "Field 1", RegionOrigin.AUTOMATIC)]
    )
    paths = write_outputs(replace(result, finding=replace(result.finding, verdict=verdict)), tmp_path)
    texts = {path.name: path.read_bytes().decode(errors="replace") for path in paths}
    (texts["report.pdf"],) = extract_pdf_text((tmp_path / "report.pdf").read_bytes())
    (texts["pdf.dcm"],) = extract_pdf_text(pydicom.dcmread(tmp_path / "pdf.dcm").EncapsulatedDocument)
    del texts["picture.png"]

    for name, text in texts.items():
        for caveat in (NOTE, INTENDED_USE, "chosen automatically", "provisional"):
            assert caveat in text, name
        assert ("The verdict is withheld." in text) == (verdict == WITHHELD), name


def test_caveat_already_in_notes_is_not_repeated(slide):
    notes = ("The verdict is provisional.", INTENDED_USE)

    assert build_summary(make_nuclear_result(slide, notes=notes))["notes"] == list(notes)


def test_summary_has_documented_keys_after_slide_is_closed(slide):
    result = make_nuclear_result(slide)
    slide.close()
    figures = json.loads(json.dumps(build_summary(result), allow_nan=False))

    for summary in (figures, *figures["regions"]):
        assert (summary["verdict"], summary["provisional"], summary["borderline"]) == ("large", True, False)
        assert summary["median_diameter_um"] == pytest.approx(result.finding.measurements[MEDIAN], abs=1e-4)
        assert summary["counts"] == result.finding.counts
    assert figures["model"] == {"name": "test-model", "sha256": MODEL_SHA256}
    assert (figures["profile"], figures["run"]["number"]) == ("default", 1)


def test_summary_has_histogram_bins(slide):
    result = make_nuclear_result(slide)
    figures = build_summary(result)
    histogram = figures["histogram"]
    large_um = result.objects.measurements[DIAMETER][result.objects.category == 2]

    assert (
        histogram["counts"]["large"]
        == np.histogram(large_um, 46, (histogram["low"], histogram["high"]))[0].tolist()
    )
    assert histogram["low"] < min(histogram["cut_offs"]) < max(histogram["cut_offs"]) < histogram["high"]
    assert figures["categories"][3] == {"name": "excluded", "colour": [150, 150, 150], "excluded": True}
    assert figures["quantities"]["median_diameter_um"] == {"label": "Median diameter", "unit": "um"}


def test_empty_result_has_null_median_and_valid_files(slide, tmp_path):
    write_outputs(make_empty_result(slide), tmp_path)
    figures = json.loads((tmp_path / "result.json").read_text())

    assert figures["median_diameter_um"] is figures["regions"][0]["median_diameter_um"] is None
    assert read_csv_rows(tmp_path / "nuclei.csv") == []
    assert len(json.loads((tmp_path / "nuclei.geojson").read_bytes())["features"]) == 1
    assert "median_diameter_um" not in build_summary(make_tissue_result(slide))


def test_csv_has_row_per_nucleus_and_escapes_formulas(make_slide, tmp_path):
    regions = [Region(shapely.box(0, 0, 500, 500), '=HYPERLINK("x"),\nRinde ä')]
    result = make_nuclear_result(make_slide(size_px=(2000, 2000)), regions)
    objects = result.objects
    table = read_csv_rows(*write_outputs(result, tmp_path, ["csv"]))

    assert {row["region"] for row in table} == {'\'=HYPERLINK("x"),\\nRinde ä'}
    assert [row["class"] for row in table] == [SIZES[index].name for index in objects.category]
    assert [row["exclusion"] for row in table] == objects.exclusion.tolist()
    assert np.array(
        [[row["x_um"], row["y_um"], row["diameter_um"]] for row in table], float
    ) == pytest.approx(np.c_[objects.centroid_um, objects.measurements[DIAMETER]], abs=1e-4)


def test_geojson_is_in_pixels_and_regions_read_back(make_slide, tmp_path):
    slide = make_slide(size_px=(2400, 2200), mpp=(0.25, 0.3))
    region = Region(shapely.box(0, 0, 550, 550) - shapely.box(50, 50, 90, 90), 'Say "ä" ]}')
    result = make_nuclear_result(slide, [region])
    result.objects.measurements[DIAMETER][0] = np.nan
    (path,) = write_outputs(result, tmp_path, ["geojson"])
    _, *detections = json.loads(path.read_bytes(), parse_constant=pytest.fail)["features"]
    polygons_px = [shapely.geometry.shape(feature["geometry"]) for feature in detections]
    (read_back,) = read_regions([path], slide).regions

    centroids_um = shapely.get_coordinates(shapely.centroid(polygons_px)) * (0.25, 0.3)
    assert centroids_um == pytest.approx(result.objects.centroid_um, abs=0.01)
    assert detections[9]["properties"]["classification"]["name"] == "excluded"
    assert read_back.label == region.label
    assert (read_back.shape_um ^ region.shape_um).area < 1


def test_geojson_origin_is_scanned_area_corner(tmp_path):
    slide = ImageReader(np.zeros((800, 800, 3), np.uint8), 0.25)
    slide.properties = {"openslide.bounds-x": "100", "openslide.bounds-y": "40"}
    result = make_nuclear_result(slide, [Region(shapely.box(50, 50, 100, 100), "ROI")])
    (path,) = write_outputs(result, tmp_path, ["geojson"])
    region, *nuclei = (
        shapely.geometry.shape(feature["geometry"]) for feature in json.loads(path.read_bytes())["features"]
    )

    assert region.bounds == (100, 160, 300, 360)
    assert all(region.intersects(nucleus) for nucleus in nuclei)


def test_overlay_covers_nuclei(tmp_path):
    pixels = np.full((1280, 1280, 3), 255, np.uint8)
    region = Region(shapely.box(100, 150, 228, 278), "ROI")
    slide = ImageReader(pixels, 0.25)
    result = make_nuclear_result(slide, [region])
    overlay = np.asarray(draw_panels(result, slide).classes.image)
    columns, rows = ((result.objects.centroid_um - (100, 150)) * 5).astype(int).T
    colors = np.array([category.colour for category in SIZES])[result.objects.category]
    is_visible = rows < 570  # of the scale bar

    assert overlay[rows, columns][is_visible] == pytest.approx((255 + colors[is_visible]) / 2, abs=1)
    assert (overlay[rows[is_visible] + 33, columns[is_visible] - 33] == 255).mean() > 0.9
    assert Image.open(*write_outputs(result, tmp_path, ["picture"], slide=slide)).width > 3 * overlay.shape[1]


def test_overview_enlarges_coarser_level_when_finer_one_is_too_large(tmp_path):
    overview = np.full((100, 100, 3), 255, np.uint8)
    overview[25:50, 50:75] = 0
    base = write_slide(tmp_path / "0.dcm", overview[:8, :8], 0.25, matrix_size=(6400, 6400))
    write_slide(tmp_path / "1.dcm", overview, 16, like=base)
    with open_slide(tmp_path) as slide:
        pixels = Viewport.from_bounds([0, 0, 1600, 1600]).read_tissue(slide)
    dark_px = np.argwhere(pixels[..., 0] < 128)

    assert [*dark_px.min(axis=0), *dark_px.max(axis=0)] == pytest.approx([160, 320, 319, 479], abs=1)


def test_overlay_of_scattered_tissue_fields_is_close_up(make_slide):
    fields = [shapely.box(at, at, at + 200, at + 200) for at in (100, 9000)]
    result = make_tissue_result(make_slide(size_px=(40_000, 40_000)), [(1, field) for field in fields])
    result = replace(result, regions=tuple((Region(field, "Field"), result.finding) for field in fields))
    overlay = draw_panels(result, result.slide.open()).classes

    assert overlay.title == "Classes, in region 1"
    assert overlay.image.getpixel((320, 320)) == pytest.approx((234, 174, 128), abs=1)


@pytest.mark.parametrize(
    ("unit", "value", "expected"),
    [
        ("um", 6.423, "6.42 µm"),
        ("%", 12.34, "12.3%"),
        ("count", 12345, "12,345"),
        ("mm2", 0.0042, "0.0042 mm²"),
    ],
)
def test_quantity_is_formatted_with_unit(unit, value, expected):
    assert Quantity("key", "Label", unit).format_value(value) == expected
