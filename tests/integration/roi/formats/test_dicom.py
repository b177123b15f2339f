"""ROIs that arrive as DICOM SR and ANN: their coordinates, and when they are rejected."""

from math import pi

import numpy as np
import pytest
from pydicom import Dataset
from pydicom.sr.coding import Code
from pytest import approx

from lymph_dicom.demo.slide_writer import build_slide_dataset, write_slide
from lymph_dicom.errors import RegionError
from lymph_dicom.roi.documents import read_roi_document
from lymph_dicom.roi.errors import NoRegionSelectedError, RoiFormatError, RoiMismatchError
from lymph_dicom.roi.reader import read_regions
from lymph_dicom.slides.factory import open_slide
from tests.support.roi import (
    PINK,
    BlankSlide,
    get_read_error,
    list_areas,
    make_ann,
    make_asap_xml,
    make_dicom_slide,
    make_feature,
    make_group,
    make_region_2d,
    make_region_3d,
    make_report,
    make_square,
    save_roi,
    to_mm,
)

SQUARE_PX = make_square(100, 40, 200)
SQUARE_UM = approx((50, 20, 150, 120), abs=0.01)
ELLIPSE_PX = [[100, 100], [260, 220], [150, 200], [210, 120]]  # tilted, with axes of 200 and 100
ORIENTATIONS = [
    orientation for a in (1, -1) for b in (1, -1) for orientation in ((a, 0, 0, 0, b, 0), (0, a, 0, b, 0, 0))
]


@pytest.fixture
def scan(tmp_path):
    return make_dicom_slide(tmp_path)


@pytest.fixture
def read(tmp_path):
    return lambda dataset, slide: read_regions([save_roi(tmp_path / "roi", dataset)], slide)


@pytest.fixture
def read_error(tmp_path):
    return lambda dataset, slide, error_type=RoiMismatchError: get_read_error(
        error_type, [save_roi(tmp_path / "roi", dataset)], slide
    )


def get_bounds(selection):
    (region,) = selection.regions
    return region.shape_um.bounds


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_millimeters_match_highdicom_in_every_orientation(tmp_path, read, orientation):
    image, slide = make_dicom_slide(tmp_path, orientation=orientation, origin_mm=(0.1, 40.0))
    ann = make_ann(image, "POLYGON", [to_mm(image, SQUARE_PX[:-1])], "3D")
    assert (
        get_bounds(read(make_report(image, make_group(make_region_3d(image, SQUARE_PX))), slide)) == SQUARE_UM
    )
    assert get_bounds(read(ann, slide)) == SQUARE_UM


def test_pixels_refer_to_referenced_level(tmp_path, read):
    image = write_slide(tmp_path / "fine.dcm", PINK, 0.5)
    coarse = write_slide(tmp_path / "coarse.dcm", PINK[::2, ::2], 1.0, like=image)
    slide, on_coarse = open_slide([tmp_path]), make_square(50, 20, 100)
    assert (
        get_bounds(read(make_report(coarse, make_group(make_region_2d(coarse, on_coarse))), slide))
        == SQUARE_UM
    )
    assert get_bounds(read(make_ann(coarse, "RECTANGLE", [on_coarse[:-1]]), slide)) == SQUARE_UM


def test_level_with_own_frame_of_reference_uses_own_origin(tmp_path, read):
    image = write_slide(tmp_path / "fine.dcm", PINK, 0.5, origin_mm=(20, 40))
    coarse = write_slide(
        tmp_path / "coarse.dcm",
        PINK[::2, ::2],
        1.0,
        like=image,
        FrameOfReferenceUID="1.2.3",
        origin_mm=(5, 6),
    )
    roi = make_report(coarse, make_group(make_region_3d(coarse, make_square(50, 20, 100))))
    assert get_bounds(read(roi, open_slide([tmp_path]))) == SQUARE_UM


def test_pixels_relative_to_frame_are_offset(scan, read):
    image, slide = scan
    fifth_frame_um = approx((133, 138, 183, 188))  # the second tile of the second row
    region = make_region_2d(image, make_square(10, 20, 100), origin="FRAME", frames=[5])
    assert get_bounds(read(make_report(image, make_group(region)), slide)) == fifth_frame_um
    del region.PixelOriginInterpretation
    assert get_bounds(read(make_report(image, make_group(region)), slide)) == fifth_frame_um
    ann = make_ann(image, "POLYGON", [make_square(10, 20, 100)[:-1]])
    ann.PixelOriginInterpretation, ann.ReferencedImageSequence[0].ReferencedFrameNumber = "FRAME", 5
    assert get_bounds(read(ann, slide)) == fifth_frame_um


@pytest.mark.parametrize("frames", [None, [1, 2], 7])
def test_ambiguous_frame_is_rejected(scan, read_error, frames):
    image, slide = scan
    ann = make_ann(image, "POLYGON", [SQUARE_PX[:-1]])
    ann.PixelOriginInterpretation, ann.ReferencedImageSequence[0].ReferencedFrameNumber = "FRAME", frames
    assert "VOLUME" in read_error(ann, slide)


def test_by_reference_image_is_resolved(scan, read):
    image, slide = scan
    roi = make_report(image, make_group(make_region_2d(image, SQUARE_PX)))
    region = roi.ContentSequence[-1].ContentSequence[0].ContentSequence[-1]
    roi.ContentSequence = [*roi.ContentSequence, region.ContentSequence[0]]
    pointer = Dataset()
    pointer.RelationshipType = "SELECTED FROM"
    pointer.ReferencedContentItemIdentifier = [1, len(roi.ContentSequence)]
    region.add_new("ContentSequence", "SQ", [pointer])
    assert get_bounds(read(roi, slide)) == SQUARE_UM


def test_ellipse_and_circle_have_true_area(scan, read):
    image, slide = scan
    roi = make_report(
        image,
        make_group(make_region_3d(image, ELLIPSE_PX, "ELLIPSE")),
        make_group(make_region_2d(image, [[400, 200], [460, 280]], "CIRCLE")),
    )
    assert list_areas(read(roi, slide)) == approx([pi * 50 * 25, pi * 50 * 50], rel=1e-3)
    assert list_areas(read(make_ann(image, "ELLIPSE", [ELLIPSE_PX]), slide)) == approx(
        [pi * 50 * 25], rel=1e-3
    )


def test_ann_multiple_polygons_yield_separate_regions(scan, read):
    image, slide = scan
    shapes = [
        to_mm(image, [[0, 0], [40, 0], [0, 40]]),
        to_mm(image, SQUARE_PX[:-1]) + np.array([0, 0, 0.002]),
    ]
    assert list_areas(read(make_ann(image, "POLYGON", shapes, "3D"), slide)) == approx(
        [200, 10_000], rel=1e-3
    )


def test_sr_skips_points_and_lines_and_subtracts_necrosis(scan, read):
    image, slide = scan
    roi = make_report(
        image,
        make_group(make_region_3d(image, SQUARE_PX), name="Follicle"),
        make_group(make_region_3d(image, make_square(100, 40, 100)), Code("6574001", "SCT", "Necrosis")),
        make_group(make_region_3d(image, [[1, 1]], "POINT")),
        make_group(make_region_3d(image, [[1, 1], [90, 90]], "POLYLINE")),
    )
    selection = read(roi, slide)
    assert list_areas(selection) == approx([7_500], rel=1e-3)
    assert selection.regions[0].label == "Follicle"
    assert selection.notes == (
        "Skipped, as they are not regions: points (1), lines and rulers (1).",
        "Subtracted from the regions: 'Necrosis'.",
    )


@pytest.mark.filterwarnings("ignore:The value for the data element")
def test_sr_outline_stored_as_un_is_read(scan, read):
    image, slide = scan
    angles = np.linspace(0, 2 * pi, 9000) % (2 * pi)
    line = 200 + 100 * np.column_stack([np.cos(angles), np.sin(angles)])
    assert list_areas(read(make_report(image, make_group(make_region_2d(image, line))), slide)) == approx(
        [pi * 2500], rel=1e-4
    )


def test_sr_matches_by_frame_of_reference_not_evidence(scan, read, read_error, tmp_path):
    image, slide = scan
    rescan = build_slide_dataset(PINK, 0.5, StudyInstanceUID=image.StudyInstanceUID)
    roi = make_report(rescan, make_group(make_region_3d(image, SQUARE_PX)))
    assert get_bounds(read(roi, slide)) == SQUARE_UM
    found = read_roi_document(save_roi(tmp_path / "roi", roi))
    assert (found.frames_of_reference, found.image_uids) == ({image.FrameOfReferenceUID}, set())
    assert rescan.FrameOfReferenceUID in read_error(
        make_report(image, make_group(make_region_3d(rescan, SQUARE_PX))), slide
    )
    assert rescan.SOPInstanceUID in read_error(
        make_report(rescan, make_group(make_region_2d(rescan, SQUARE_PX))), slide
    )
    on_both = make_report(
        image, make_group(make_region_3d(image, SQUARE_PX)), make_group(make_region_3d(rescan, SQUARE_PX))
    )
    assert rescan.FrameOfReferenceUID in read_error(on_both, slide)


def test_slide_without_frame_of_reference_accepts_only_pixels(tmp_path, read, read_error):
    image, slide = make_dicom_slide(tmp_path, FrameOfReferenceUID=None)
    assert (
        get_bounds(read(make_report(image, make_group(make_region_2d(image, SQUARE_PX))), slide)) == SQUARE_UM
    )
    image.FrameOfReferenceUID = "1.2.3"
    assert "1.2.3" in read_error(make_report(image, make_group(make_region_3d(image, SQUARE_PX))), slide)


@pytest.mark.parametrize(
    ("keyword", "value", "cause"),
    [("PatientID", "P2", "Patient ID"), ("StudyInstanceUID", "1.2", "study 1.2")],
)
def test_other_patient_or_study_is_rejected(scan, read_error, keyword, value, cause):
    image, slide = scan
    roi = make_report(image, make_group(make_region_3d(image, SQUARE_PX)))
    setattr(roi, keyword, value)
    assert cause in read_error(roi, slide)


def test_dicom_roi_on_non_dicom_slide_is_rejected(scan, read_error):
    image, _ = scan
    assert "blank.svs" in read_error(
        make_report(image, make_group(make_region_3d(image, SQUARE_PX))), BlankSlide()
    )


def test_region_outside_image_is_omitted_unless_alone(scan, read, read_error):
    image, slide = scan
    stray = make_group(make_region_3d(image, make_square(5000, 0, 100)), name="Stray")
    selection = read(make_report(image, stray, make_group(make_region_3d(image, SQUARE_PX))), slide)
    assert get_bounds(selection) == SQUARE_UM
    assert selection.notes == ("Left out, as wholly outside the image: 'Stray'.",)
    assert "'Stray'" in read_error(make_report(image, stray), slide, NoRegionSelectedError)


def test_ann_invalid_index_list_is_rejected(scan, read_error):
    image, slide = scan
    ann = make_ann(image, "POLYGON", [SQUARE_PX[:-1], SQUARE_PX[:-1]])
    ann.AnnotationGroupSequence[0].LongPrimitivePointIndexList = np.array([0, 4], "<u4").tobytes()
    assert "group 1" in read_error(ann, slide, RoiFormatError)


@pytest.mark.filterwarnings("ignore")
def test_truncated_file_is_rejected(scan, tmp_path):
    image, slide = scan
    roi = make_report(
        image, *(make_group(make_region_3d(image, make_square(x, 0, 50))) for x in (0, 100, 200))
    )
    whole = save_roi(tmp_path / "roi", roi).read_bytes()
    for length in range(0, len(whole), 37):
        (tmp_path / "roi").write_bytes(whole[:length])
        assert get_read_error(RegionError, [tmp_path / "roi"], slide).startswith("roi")


@pytest.mark.parametrize("common_z", [None, 0.0])
@pytest.mark.parametrize("dimension_count", [2, 3])
@pytest.mark.parametrize("extra_vertex_count", [0, 1, 2])
def test_ann_3d_pairs_and_triplets_are_read_regardless_of_common_z(
    scan, read, common_z, dimension_count, extra_vertex_count
):
    image, slide = scan
    ring_mm = to_mm(image, SQUARE_PX[:-1] + [[100, 200], [100, 100]][:extra_vertex_count])
    ann = make_ann(image, "POLYGON", [ring_mm], "3D")
    group = ann.AnnotationGroupSequence[0]
    group.DoublePointCoordinatesData = ring_mm[:, :dimension_count].astype("<f8").tobytes()
    group.CommonZCoordinateValue = common_z

    assert get_bounds(read(ann, slide)) == SQUARE_UM


def test_other_patient_name_is_rejected_only_without_patient_id(tmp_path, read, read_error):
    image, slide = make_dicom_slide(tmp_path, PatientName="Test^Rex")
    roi = make_report(image, make_group(make_region_3d(image, SQUARE_PX)))
    roi.PatientName = "Other^Name"
    assert get_bounds(read(roi, slide)) == SQUARE_UM
    roi.PatientID = ""
    assert "Other" not in read_error(roi, slide)
    roi.PatientName = "TEST^REX^"
    assert get_bounds(read(roi, slide)) == SQUARE_UM


def test_openslide_pixels_on_other_converters_cropped_slide_are_rejected(tmp_path, read, read_error):
    _, slide = make_dicom_slide(tmp_path, Manufacturer="mirax")
    _, native = make_dicom_slide(tmp_path, "native.dcm", Manufacturer="Leica Biosystems")

    assert read_error(make_asap_xml(SQUARE_PX), slide)
    assert get_bounds(read(make_feature(SQUARE_PX), slide)) == SQUARE_UM
    assert get_bounds(read(make_asap_xml(SQUARE_PX), native)) == SQUARE_UM


@pytest.mark.parametrize("name", ["geojson_label_property", "wsidicom_annotations", "halo_annotations"])
def test_files_of_other_writers_give_expected_region(data, name):
    directory = data / "failing" / name
    with open_slide(list(directory.glob("slide*"))) as slide:
        bounds_um = get_bounds(read_regions(list(directory.glob("roi.*")), slide))

    assert np.divide(bounds_um, slide.levels[0].mpp_x) == approx([150, 40, 700, 470], abs=0.51)
