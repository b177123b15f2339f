"""The size map, hot spots, excluded areas and mitoses in each output."""

import csv
import json
from dataclasses import replace

import highdicom as hd
import numpy as np
import pytest
import shapely
from pytest import approx

from lymph_dicom.outputs.dicom.codes import MITOTIC_FIGURE
from lymph_dicom.outputs.report.maps import draw_size_map
from lymph_dicom.outputs.report.panels import draw_panels
from lymph_dicom.outputs.writer import write_outputs
from lymph_dicom.roi.reader import read_regions
from lymph_dicom.roi.types import Region
from tests.support.results import (
    MITOSES_UM,
    ORIENTATIONS,
    SIZES,
    make_mapped_result,
    make_nuclear_result,
    make_verified_run,
    to_slide_mm,
)
from tests.support.validators import extract_pdf_text


@pytest.fixture
def slide(make_slide):
    return make_slide(size_px=(4000, 4000), origin_mm=(20, 30))


def get_mitoses_mm(slide):
    return to_slide_mm(slide.levels[0].headers[0], np.array(MITOSES_UM) / 0.25)


@pytest.mark.parametrize("orientation", ORIENTATIONS[::3], ids=str)
def test_parametric_map_has_each_diameter_at_its_slide_position(make_slide, write_dicom, orientation):
    slide = make_slide(size_px=(4000, 4000), orientation=orientation, origin_mm=(20, 30))
    header, result = slide.levels[0].headers[0], make_mapped_result(slide)
    image = write_dicom(result, "map", hd.imread)
    stored = image.get_total_pixel_matrix(apply_real_world_transform=False, apply_modality_transform=False)
    (mapping,) = image.SharedFunctionalGroupsSequence[0].RealWorldValueMappingSequence
    to_px = hd.spatial.ReferenceToPixelTransformer.for_image(image, for_total_pixel_matrix=True)
    rows, columns = np.indices(result.size_map.diameter_um.shape).reshape(2, -1)
    centers_mm = to_slide_mm(header, (np.c_[columns, rows] * 100 + [150, 250]) / 0.25)
    x, y, _ = to_px(np.pad(centers_mm, ((0, 0), (0, 1)))).T
    expected_um = np.nan_to_num(result.size_map.diameter_um).ravel()

    assert stored[y, x] * mapping.RealWorldValueSlope == approx(expected_um)
    assert np.count_nonzero(stored) == np.count_nonzero(expected_um)
    assert mapping.MeasurementUnitsCodeSequence[0].CodeValue == "um"
    assert image.FrameOfReferenceUID == header.FrameOfReferenceUID


def test_summary_has_hot_spots_excluded_areas_and_mitoses(slide):
    summary = json.loads(json.dumps(make_mapped_result(slide).to_dict(), allow_nan=False))
    (hot_spot,), mitoses = summary["hot_spots"], summary["mitoses"]

    assert (hot_spot["verdict"], hot_spot["center_um"], hot_spot["area_mm2"]) == ("large", [650, 450], 0.09)
    assert (mitoses["count"], mitoses["area_mm2"], mitoses["positions_um"]) == (3, 0.46, MITOSES_UM)
    assert (mitoses["most_active_count"], mitoses["confirmed_count"]) == (2, None)
    assert [(area["reason_code"], area["area_mm2"]) for area in summary["excluded_areas"]] == [
        ("blurred", 0.02)
    ]
    assert summary["count_vote"] == "intermediate"


def test_sr_has_hot_spot_region_and_candidate_positions(slide, write_dicom):
    sr = write_dicom(make_mapped_result(slide), "sr", hd.sr.srread)
    groups = {group.finding_type.value: group for group in sr.content.get_planar_roi_measurement_groups()}
    measurements = {item.name.value: item for item in groups["SmallProvisional"].get_measurements()}
    center_mm = to_slide_mm(slide.levels[0].headers[0], [(2600, 1800)])[0]
    (coordinates,) = hd.sr.utils.find_content_items(sr, MITOTIC_FIGURE, recursive=True)

    assert shapely.Polygon(groups["hot spot 1"].roi.value).centroid.coords[0] == approx(center_mm, abs=1e-4)
    assert shapely.Polygon(groups["left out"].roi.value).area == approx(0.02, rel=0.02)
    assert (measurements["mitosis_count"].value, measurements["mitosis_area_mm2"].value) == (3, 0.46)
    assert coordinates.value[:, :2] == approx(get_mitoses_mm(slide), abs=1e-5)


def test_ann_has_ring_around_each_mitosis(slide, write_dicom):
    ann = write_dicom(make_mapped_result(slide), "ann", hd.ann.annread)
    rings_mm = np.array(ann.get_annotation_groups()[-1].get_graphic_data("3D"))

    assert not ann.get_annotation_groups(graphic_type="POINT")
    assert rings_mm.mean(axis=1)[:, :2] == approx(get_mitoses_mm(slide), abs=1e-5)


@pytest.mark.parametrize("indices", [(), (1, 2)])
def test_verified_outputs_report_only_confirmed_mitoses(slide, write_dicom, indices):
    result = make_mapped_result(slide, run=make_verified_run(confirmed_mitosis_indices=indices))
    slide_group = write_dicom(result, "sr", hd.sr.srread).content.get_planar_roi_measurement_groups()[-1]
    values = {item.name.value: item.value for item in slide_group.get_measurements()}
    pages = extract_pdf_text(write_dicom(result, "pdf").EncapsulatedDocument)

    assert values["mitosis_confirm"] == len(indices) and "mitosis_count" not in values
    assert f"confirmed: {len(indices)} of 3" in pages[0] and "unconfirmed" not in pages[0]
    assert len(pages) == 1 + bool(indices)
    assert ("x 150, y 250" in pages[-1]) == bool(indices) and "x 510" not in pages[-1]
    assert result.to_dict()["mitoses"]["confirmed_most_active_count"] == len(indices[1:])


def test_pdf_lists_hot_spot_votes_validation_and_candidates(slide, write_dicom):
    result = make_mapped_result(slide)
    result = replace(result, method=replace(result.method, parameters={"calibration": "27 of 30 cases"}))
    report, gallery = extract_pdf_text(write_dicom(result, "pdf").EncapsulatedDocument)

    for expected in ("H1 Hot spot, 0.09 mm²", "vote: intermediate", "27 of 30 cases", "3 in 0.46 mm²"):
        assert expected in report
    assert "PATIENT-1" in gallery and all(f"x {x:.0f}, y {y:.0f}" in gallery for x, y in MITOSES_UM)


def test_close_up_is_inside_hot_spot(slide):
    result = make_mapped_result(slide)
    in_hot_spot = shapely.contains_xy(result.hot_spots[0].shape_um, result.objects.centroid_um)
    result.objects.category[:] = np.where(in_hot_spot, 2, 0)
    panels = draw_panels(result, slide)
    red, _, blue = np.asarray(panels.classes.image, int).transpose(2, 0, 1)

    assert (red > blue + 50).any() and not (blue > red + 50).any()  # large is orange, and small is blue
    assert np.ptp(np.asarray(panels.tissue.image), axis=2).max() < 50


def test_size_map_panel_colors_cells_and_hatches_excluded_area(slide):
    result = make_mapped_result(slide)
    pixels = np.asarray(draw_size_map(result, result.size_map, slide).image)

    # The panel shows x from 100 to 900 µm and y from 100 to 900 µm, at 1.25 µm/px.
    for (x, y), category in (((360, 200), SIZES[2]), ((100, 200), SIZES[0])):
        assert pixels[y, x] == approx(0.3 * 255 + 0.7 * np.array(category.colour), abs=1)
    assert 0.3 < (pixels[490:550, 20:140, 0] < 60).mean() < 0.45


def test_geojson_read_as_roi_has_hot_spot_and_subtracts_excluded_area(slide, tmp_path):
    (path,) = write_outputs(make_mapped_result(slide), tmp_path, ["geojson"])
    regions = read_regions([path], slide).regions
    geometries = [feature["geometry"] for feature in json.loads(path.read_bytes())["features"]]

    assert [(region.label, region.shape_um.area) for region in regions] == [
        ("Cortex", 460_000),
        ("Hot spot 1", 90_000),
    ]
    assert {"type": "MultiPoint", "coordinates": (np.array(MITOSES_UM) * 4).tolist()} in geometries


def test_region_csv_has_numbered_rows_matching_object_csv(slide, tmp_path):
    regions = [Region(shapely.box(0, 0, 4, 4), "=empty"), Region(shapely.box(50, 0, 200, 90), "Cortex")]
    result = make_nuclear_result(slide, regions)
    object_rows, (empty, cortex) = (
        list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
        for path in write_outputs(result, tmp_path, ["csv", "regions"])
    )

    assert (empty["region_number"], empty["region"], empty["median_diameter_um"]) == ("1", "'=empty", "")
    assert (cortex["verdict"], int(cortex["count_large"])) == ("large", result.counts["large"])
    assert float(cortex["median_diameter_um"]) == approx(result.measurements["median_diameter_um"], abs=1e-4)
    assert {row["region_number"] for row in object_rows} == {cortex["region_number"]} == {"2"}
