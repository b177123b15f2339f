"""The ROI report that is written in a user's name."""

import highdicom as hd
import numpy as np
import pydicom
import pytest
import shapely
from pytest import approx

from lymph_dicom.roi.documents import IgnoreCode, read_roi_document
from lymph_dicom.roi.errors import NoRegionSelectedError
from lymph_dicom.roi.reader import read_regions
from lymph_dicom.roi.types import Region
from lymph_dicom.roi.writer import build_roi_report, build_roi_report_from_files
from tests.support.roi import (
    list_areas,
    make_dicom_slide,
    make_feature,
    make_imagescope_region,
    make_imagescope_xml,
    make_square,
    save_roi,
    to_mm,
)
from tests.support.validators import list_dciodvfy_errors, list_pixelmed_errors

HOLES = shapely.MultiPoint([(40, 40), (70, 45), (100, 40), (60, 100)]).buffer(10)
REGIONS = [
    Region((shapely.box(10, 10, 150, 150) - HOLES) | shapely.box(200, 10, 250, 60), "Rinde (äußere), 淋巴结"),
    Region(shapely.Point(300, 150).buffer(60, quad_segs=2000), "lymph-dicom check"),
]
SLIDES = {
    "usual": {},
    "animal": {"PatientSpeciesDescription": "Canis lupus familiaris"},
    "no frame of reference": {"FrameOfReferenceUID": None},
    "bare": dict.fromkeys(["PatientName", "StudyDate", "AccessionNumber", "SpecimenDescriptionSequence"]),
}


@pytest.fixture(params=SLIDES)
def report_file(request, tmp_path):
    _, slide = make_dicom_slide(tmp_path, **SLIDES[request.param])
    return slide, save_roi(tmp_path / "roi", build_roi_report(slide, REGIONS, "Test^Observer"))


def test_round_trip_preserves_holes_parts_and_labels(report_file):
    slide, path = report_file
    assert read_roi_document(path).ignore_code is None
    for actual, expected in zip(read_regions([path], slide).regions, REGIONS, strict=True):
        assert actual.label == expected.label
        assert (actual.shape_um ^ expected.shape_um).area < expected.shape_um.area / 1000
        assert len(shapely.get_rings(shapely.get_parts(actual.shape_um))) == len(
            shapely.get_rings(shapely.get_parts(expected.shape_um))
        )


def test_report_passes_dciodvfy(report_file):
    assert list_dciodvfy_errors(report_file[1]) == []


def test_report_passes_pixelmed(tmp_path):
    _, slide = make_dicom_slide(tmp_path)
    assert (
        list_pixelmed_errors(
            save_roi(tmp_path / "roi.dcm", build_roi_report(slide, REGIONS[:1], "Test^Observer"))
        )
        == []
    )


def test_highdicom_reads_region_in_slide_millimeters(tmp_path):
    image, slide = make_dicom_slide(tmp_path)
    path = save_roi(
        tmp_path / "roi", build_roi_report(slide, [Region(shapely.box(50, 20, 150, 120), "Tumour")])
    )
    (group,) = hd.sr.srread(path).content.get_planar_roi_measurement_groups()
    expected = np.unique(to_mm(image, make_square(100, 40, 200)).round(5), axis=0)
    assert np.unique(group.roi.value, axis=0) == approx(expected, abs=1e-5)


def test_patient_name_survives_character_set_change(tmp_path):
    _, slide = make_dicom_slide(tmp_path, SpecificCharacterSet="ISO_IR 144", PatientName="Тест^Шарик")
    path = save_roi(tmp_path / "roi", build_roi_report(slide, REGIONS[:1]))
    assert pydicom.dcmread(path).PatientName == "Тест^Шарик"


def assert_same_selection(actual, expected):
    assert actual.notes == expected.notes
    assert [region.label for region in actual.regions] == [region.label for region in expected.regions]
    assert list_areas(actual) == approx(list_areas(expected), rel=1e-3)


def test_converted_files_give_same_selection_and_notes_as_originals(tmp_path):
    _, slide = make_dicom_slide(tmp_path)
    earlier = save_roi(tmp_path / "earlier", build_roi_report(slide, REGIONS[:1]))
    features = [
        make_feature(make_square(0, 0, 100), name="Dead", classification="Necrosis"),
        make_feature(make_square(700, 400, 200)),
        make_feature(make_square(500, 0, 50), name="Necrosis", classification="Tumor"),
        {"type": "Point", "coordinates": [1, 1]},
    ]
    negative = make_imagescope_region(make_square(100, 300, 50), NegativeROA=1)
    layers = [[make_imagescope_region(make_square(100, 300, size))] for size in (100, 150)]
    layers[0].append(negative)
    paths = [save_roi(tmp_path / "a", features), save_roi(tmp_path / "b", make_imagescope_xml(*layers))]
    converted = save_roi(tmp_path / "converted", build_roi_report_from_files(slide, paths))
    expected = read_regions([earlier, *paths], slide)

    assert len(expected.regions) == 5 and len(expected.notes) == 4
    assert_same_selection(read_regions([earlier, converted], slide), expected)
    assert list_dciodvfy_errors(converted) == []


def test_conversion_adds_outlines_and_omits_regions(tmp_path):
    _, slide = make_dicom_slide(tmp_path)
    necrosis = save_roi(tmp_path / "a", make_feature(make_square(0, 0, 100), name="Necrosis"))
    outlines_um = [make_square(0, 0, 100), make_square(200, 0, 20)]
    first = save_roi(tmp_path / "1", build_roi_report_from_files(slide, [necrosis], outlines_um=outlines_um))
    selection = read_regions([first], slide)
    shapes_um = [region.shape_um for region in selection.regions]
    second = save_roi(
        tmp_path / "2", build_roi_report_from_files(slide, [first], omit_shapes_um=shapes_um[:1])
    )
    (remaining,) = read_regions([second], slide).regions

    assert list_areas(selection) == approx([7_500, 400], rel=1e-3)
    assert (remaining.label, remaining.shape_um.area) == ("Region 1", approx(400, rel=1e-3))


def test_conversion_without_shapes_is_valid_report(tmp_path):
    _, slide = make_dicom_slide(tmp_path)
    path = save_roi(tmp_path / "empty", build_roi_report_from_files(slide, []))

    assert read_roi_document(path).ignore_code is IgnoreCode.NO_SHAPES
    assert list_dciodvfy_errors(path) == []


def test_conversion_rejects_region_outside_image(tmp_path):
    _, slide = make_dicom_slide(tmp_path)
    path = save_roi(tmp_path / "a", [make_feature(make_square(x, 0, 100)) for x in (0, 5000)])

    with pytest.raises(NoRegionSelectedError):
        build_roi_report_from_files(slide, [path])
