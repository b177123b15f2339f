"""Each viewer's file, in small examples whose areas follow from geometry. Pixels are 0.5 µm."""

import gzip
import json
import sqlite3
import zipfile
from contextlib import closing
from math import pi

import pytest
from pytest import approx

from lymph_dicom.roi.errors import NoRegionSelectedError, RoiFormatError, RoiMismatchError
from lymph_dicom.roi.formats.detection import read_annotation_file
from lymph_dicom.roi.polygons import repair_polygons
from lymph_dicom.roi.reader import read_regions
from tests.support.roi import (
    BlankSlide,
    get_read_error,
    list_areas,
    make_asap_xml,
    make_feature,
    make_imagescope_xml,
    make_ndpa_xml,
    make_square,
    save_roi,
)
from tests.support.roi import make_imagescope_region as region

SQUARE = make_square(100, 200, 400)
SQUARE_UM = approx((50, 100, 250, 300))
TUMOUR = make_feature(SQUARE, classification={"name": "Tumor"})
HAMAMATSU = {
    "hamamatsu.XOffsetFromSlideCentre": "3000000",
    "hamamatsu.YOffsetFromSlideCentre": "-2000000",
    "openslide.mpp-x": "0.5",
    "openslide.mpp-y": "0.5",
}


@pytest.fixture
def read(tmp_path):
    return lambda content, slide=None: read_regions(
        [save_roi(tmp_path / "roi", content)], slide or BlankSlide()
    )


@pytest.fixture
def read_error(tmp_path):
    return lambda error_type, content, slide=None: get_read_error(
        error_type, [save_roi(tmp_path / "roi", content)], slide or BlankSlide()
    )


@pytest.mark.parametrize(
    "layout",
    [
        {"type": "FeatureCollection", "features": [TUMOUR]},
        [TUMOUR],
        TUMOUR,
        TUMOUR["geometry"],
        [TUMOUR["geometry"]],
        {"type": "GeometryCollection", "geometries": [TUMOUR["geometry"]]},
        {"type": "MultiPolygon", "coordinates": [[[[x, y, 0] for x, y in SQUARE[:-1]]]]},
        {"type": "LineString", "coordinates": SQUARE},
        {"type": "Feature", "geometry": None, "properties": {"objectType": "root", "childObjects": [TUMOUR]}},
        TUMOUR | {"properties": None},
    ],
)
def test_geojson_any_layout_gives_same_region(read, layout):
    assert [region.shape_um.bounds for region in read(layout).regions] == [SQUARE_UM]


def test_geojson_compressed_is_read(tmp_path):
    (tmp_path / "roi.gz").write_bytes(gzip.compress(json.dumps(TUMOUR).encode()))
    with zipfile.ZipFile(tmp_path / "roi.zip", "w") as archive:
        archive.writestr("roi.geojson", json.dumps(TUMOUR))
    for name in ("roi.gz", "roi.zip"):
        assert list_areas(read_regions([tmp_path / name], BlankSlide())) == [40_000]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", [json.dumps(make_feature(SQUARE, name="Rinde ä")), make_asap_xml(SQUARE, name="Rinde ä")]
)
def test_reader_windows_encodings_are_read(tmp_path, encoding, text):
    (tmp_path / "roi").write_text(text, encoding=encoding, newline="\r\n")
    assert read_regions([tmp_path / "roi"], BlankSlide()).regions[0].label == "Rinde ä"


def test_geojson_detections_are_skipped_and_keep_nucleus_geometry(read, tmp_path):
    cell = make_feature(make_square(0, 0, 30), objectType="cell") | {
        "nucleusGeometry": make_feature(make_square(5, 5, 20))["geometry"]
    }
    old = make_feature(make_square(50, 0, 10)) | {"id": "PathDetectionObject"}
    selection = read([TUMOUR, cell, old])
    assert list_areas(selection) == [40_000]
    assert selection.notes == ("Skipped, as they are not regions: cell detections (2).",)
    assert [
        repair_polygons(shape.polygons).area
        for shape in read_annotation_file(tmp_path / "roi", "").detections
    ] == [
        400,
        100,
    ]


def test_reader_scanned_area_offsets_qupath_but_not_asap(read):
    mirax = BlankSlide(**{"openslide.bounds-x": "1000", "openslide.bounds-y": "600"})
    assert read(TUMOUR, mirax).regions[0].shape_um.bounds == (550, 400, 750, 600)
    assert read(make_asap_xml(SQUARE), mirax).regions[0].shape_um.bounds == SQUARE_UM


MIRAX = {"openslide.vendor": "mirax", "openslide.bounds-x": "80", "openslide.bounds-y": "60"}
CROPPED = {"lymph-dicom.crop-x": "80", "lymph-dicom.crop-y": "60"}


def test_converted_slide_maps_each_tool_to_same_tissue_as_source(read):
    hamamatsu = HAMAMATSU | {"openslide.level[0].width": "4000", "openslide.level[0].height": "3000"}
    source, converted = (
        BlankSlide(**MIRAX, **hamamatsu),
        BlankSlide(3000, 2000, **MIRAX, **hamamatsu, **CROPPED),
    )

    for content in (TUMOUR, make_asap_xml(SQUARE), make_ndpa_xml(make_square(3e6, -2.1e6, 1e5))):
        left, top, right, bottom = read(content, source).regions[0].shape_um.bounds
        expected = approx((left - 40, top - 30, right - 40, bottom - 30))
        assert read(content, converted).regions[0].shape_um.bounds == expected


@pytest.mark.parametrize("properties", [{"openslide.vendor": "leica"}, MIRAX, MIRAX | CROPPED], ids=str)
def test_imagescope_on_rotated_or_cropped_format_is_rejected(read_error, properties):
    assert read_error(RoiMismatchError, make_imagescope_xml([region(SQUARE)]), BlankSlide(**properties))


def test_pixel_roi_on_slide_with_several_scanned_areas_is_rejected(read_error):
    slide = BlankSlide()
    slide.area_count = 2

    assert read_error(RoiMismatchError, TUMOUR, slide)


def test_halo_shape_types_give_areas_or_are_skipped(read):
    corners = [[100, 200], [500, 400]]
    regions = [
        region(SQUARE, Type="Polygon", HasEndcaps=0),
        region(make_square(100, 200, 100), Type="Polygon", NegativeROA=1),
        region([[600, 0], [800, 100]], Type="Rectangle"),
        region([[1000, 0], [1400, 200]], Type="Ellipse"),
        region(corners, Type="Ruler"),
        region(SQUARE[:3], Type="Polygon", HasEndcaps=1),
        region(corners[:1], Type="Pin"),
    ]
    selection = read(make_imagescope_xml(regions).replace("<Vertex ", "<V "))

    assert list_areas(selection) == approx([37_500, 5_000, pi * 100 * 50], rel=1e-3)
    assert "points (1), lines and rulers (2)" in selection.notes[0]


def test_reader_non_square_pixels_scale_each_axis(read):
    assert read(TUMOUR, BlankSlide(mpp=(0.5, 0.25))).regions[0].shape_um.bounds == (50, 50, 250, 150)


def test_imagescope_shape_types_give_areas_or_are_skipped(read):
    corners = [[0, 0], [400, 200]]
    selection = read(
        make_imagescope_xml([region(SQUARE[:-1], Type=1), *(region(corners, Type=n) for n in (2, 3, 4))])
    )
    assert list_areas(selection) == approx([40_000, pi * 100 * 50], rel=1e-3)
    assert "lines and rulers (2)" in selection.notes[0]


def test_imagescope_negative_region_applies_to_own_layer(read):
    negative = region(make_square(100, 200, 200), NegativeROA=1)
    other = region(make_square(0, 0, 800))
    assert list_areas(read(make_imagescope_xml([region(SQUARE), negative], [other]))) == [30_000, 160_000]
    assert list_areas(read(make_imagescope_xml([region(SQUARE)], [negative], [other]))) == [30_000, 150_000]


def test_imagescope_other_magnification_is_rejected(read, read_error):
    assert "0.25 µm/px" in read_error(RoiMismatchError, make_imagescope_xml([region(SQUARE)], mpp=0.25))
    assert list_areas(
        read(make_imagescope_xml([region(SQUARE)], mpp=0.25), BlankSlide(**{"openslide.mpp-x": "0.25"}))
    ) == [40_000]
    assert list_areas(read(make_imagescope_xml([region(SQUARE)], mpp=1))) == [40_000]


def test_asap_decimal_commas_are_parsed(read):
    assert read(make_asap_xml([["0,5", "0"], ["100,5", "0"], ["0,5", "8"]])).regions[0].shape_um.bounds == (
        0.25,
        0,
        50.25,
        4,
    )


def test_asap_spline_passes_through_knots(read):
    diamond = [[400, 200], [600, 400], [400, 600], [200, 400]]
    shape = read(make_asap_xml(diamond, kind="Spline")).regions[0].shape_um
    assert shape.bounds == approx((100, 100, 300, 300))
    assert 1.3 * 20_000 < shape.area < pi * 100**2


def test_asap_parent_groups_are_labels(tmp_path):
    nested = '<AnnotationGroups><Group Name="A" PartOfGroup="Tumor"/></AnnotationGroups></ASAP_Annotations>'
    path = save_roi(tmp_path / "roi", make_asap_xml(SQUARE, group="A").replace("</ASAP_Annotations>", nested))
    assert [region.label for region in read_regions([path], BlankSlide(), ["tumor"]).regions] == ["A"]


@pytest.mark.parametrize(("mpp", "expected"), [(0.5, (1000, 650, 1100, 750)), (0.25, (500, 325, 550, 375))])
def test_ndpa_uses_slide_center_and_header_mpp(read, mpp, expected):
    above_right_of_centre = make_square(3_000_000, -2_100_000, 100_000)
    slide = BlankSlide(mpp=mpp, **HAMAMATSU)
    assert read(make_ndpa_xml(above_right_of_centre), slide).regions[0].shape_um.bounds == approx(expected)


def test_ndpa_circle_has_expected_bounds(read):
    circle = '<annotation type="circle"><x>3000000</x><y>-2000000</y><radius>50000</radius></annotation>'
    selection = read(
        f"<annotations><ndpviewstate>{circle}</ndpviewstate></annotations>", BlankSlide(**HAMAMATSU)
    )
    assert selection.regions[0].shape_um.bounds == approx((950, 700, 1050, 800))


def test_ndpa_without_slide_offsets_is_rejected(read_error):
    assert "blank.svs" in read_error(RoiMismatchError, make_ndpa_xml(SQUARE))


@pytest.fixture
def sliderunner(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a #1?.sqlite")) as database:
        database.executescript("""
            CREATE TABLE Slides (uid, filename);
            CREATE TABLE Classes (uid, name);
            CREATE TABLE Annotations (uid, slide, type, agreedClass, deleted);
            CREATE TABLE Annotations_coordinates (annoId, orderIdx, coordinateX, coordinateY);
            INSERT INTO Slides VALUES (1, 'one.svs'), (2, 'two.svs'), (3, 'two.ndpi');
            INSERT INTO Classes VALUES (1, 'Tumor');
            INSERT INTO Annotations VALUES (1, 1, 2, 1, 0), (2, 1, 2, 1, 1), (3, 2, 5, 0, NULL);
            INSERT INTO Annotations_coordinates VALUES
                (1, 1, 100, 200), (1, 2, 500, 600), (2, 1, 0, 0), (2, 2, 9, 9),
                (3, 1, 0, 0), (3, 2, 400, 400);
        """)
    return [tmp_path / "a #1?.sqlite"]


def test_sliderunner_reads_named_slide_without_deleted_shapes(sliderunner):
    for name in ("one.svs", "ONE.dcm", "one"):
        assert list_areas(read_regions(sliderunner, BlankSlide(name=name))) == [40_000]
    assert list_areas(read_regions(sliderunner, BlankSlide(name="two.svs"))) == approx(
        [pi * 100**2], rel=1e-3
    )


def test_sliderunner_ambiguous_slide_name_is_rejected(sliderunner):
    assert "'three.svs'" in get_read_error(RoiMismatchError, sliderunner, BlankSlide(name="three.svs"))
    assert "'two.dcm'" in get_read_error(RoiMismatchError, sliderunner, BlankSlide(name="two.dcm"))


@pytest.mark.parametrize(
    ("content", "error_type"),
    [
        ("", RoiFormatError),
        ("x,y\n1,2", RoiFormatError),
        ("<svg/>", RoiFormatError),
        ({"shapes": []}, RoiFormatError),
        ([], NoRegionSelectedError),
        ('{"type": "Polygon", "coordi', RoiFormatError),
        ("<Annotations><Annotation>", RoiFormatError),
        ("[" * 100_000, RoiFormatError),
        ({"type": "Polygon"}, RoiFormatError),
        (make_feature([[0, 0], [9, 0], [float("nan"), 9]]), RoiFormatError),
        (make_feature([[0, 0], [5, 5], [9, 9]]), NoRegionSelectedError),
        ('<!DOCTYPE a [<!ENTITY e "Tumor">]>' + make_asap_xml(SQUARE, name="&e;"), RoiFormatError),
    ],
    ids=lambda value: str(value)[:20],
)
def test_reader_invalid_file_raises_error_with_file_name(read_error, content, error_type):
    assert read_error(error_type, content).startswith("roi")


def test_reader_missing_file_raises_error_with_path(tmp_path):
    assert "gone.xml" in get_read_error(RoiFormatError, [tmp_path / "gone.xml"], BlankSlide())
