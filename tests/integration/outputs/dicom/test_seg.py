"""The SEG is read by highdicom alone, and compared with the geometry of the outlines."""

import highdicom as hd
import numpy as np
import pydicom
import pytest
import shapely

from lymph_dicom.demo.slide_writer import write_slide
from lymph_dicom.outputs.dicom.seg import build_seg
from lymph_dicom.roi.types import Region
from lymph_dicom.slides.factory import open_slide
from tests.support.results import (
    ORIENTATIONS,
    SIZES,
    make_empty_result,
    make_nuclear_result,
    make_tissue_result,
    to_slide_mm,
)


def get_segment_image(seg):
    return seg.get_total_pixel_matrix(combine_segments=True)


def get_spacing(image):
    return image.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing


def assert_matches_outlines(seg, result):
    """Through the slide's own header, each segment has the area and the centroid of its polygons."""
    with result.slide.open() as slide:
        header, base = slide.levels[0].headers[0], slide.levels[0]
    image = get_segment_image(seg)
    to_mm = hd.spatial.PixelToReferenceTransformer.for_image(seg, for_total_pixel_matrix=True)
    polygons_mm = np.array(
        [
            shapely.Polygon(to_slide_mm(header, outline / (base.mpp_x, base.mpp_y)))
            for outline in result.objects.outlines
        ]
    )
    for index in range(len(SIZES)):
        expected_mm = shapely.union_all(polygons_mm[result.objects.category == index])
        pixels = np.argwhere(image == index + 1)[:, ::-1]
        centers_mm = to_mm(pixels)[:, :2]
        assert len(pixels) * np.prod(get_spacing(seg)) == pytest.approx(expected_mm.area, rel=0.01)
        assert shapely.contains_xy(expected_mm, *centers_mm.T).mean() > 0.9995
        # Each pixel against its own nucleus, so that a nucleus with a pixel too many moves nothing.
        centroids = shapely.centroid(shapely.get_parts(expected_mm))
        nearest = centroids[shapely.STRtree(centroids).nearest(shapely.points(centers_mm))]
        shift_mm = (centers_mm - shapely.get_coordinates(nearest)).mean(axis=0)
        assert np.abs(shift_mm).max() < 0.06 * min(get_spacing(seg))


@pytest.mark.parametrize("orientation", ORIENTATIONS, ids=str)
def test_seg_pixels_match_outlines_in_every_orientation(make_slide, write_dicom, orientation):
    result = make_nuclear_result(make_slide(orientation=orientation, origin_mm=(21.5, -3.25)))

    assert_matches_outlines(write_dicom(result, "seg", hd.seg.segread), result)


@pytest.mark.parametrize(
    "tiling",
    [
        {"mpp": (0.22, 0.31)},
        {"mpp": 0.5, "override_mpp": 0.25},
        {"tile_size": 75},
        {"tile_size": 240, "size_px": (1300, 300)},
    ],
    ids=["non-square pixels", "scale overridden", "frames that would end inside a byte", "several blocks"],
)
def test_seg_pixels_match_outlines_for_any_tiling(make_slide, write_dicom, tiling):
    slide = make_slide(origin_mm=(5, 7), **tiling)
    result = make_nuclear_result(slide)
    seg = write_dicom(result, "seg", hd.seg.segread)

    assert_matches_outlines(seg, result)
    assert get_spacing(seg) == get_spacing(slide.levels[0].headers[0])


def test_seg_copies_attributes_that_viewers_match(make_slide, write_dicom):
    slide = make_slide(size_px=(100_000, 90_000), origin_mm=(25.123456, 50.5), mpp=0.252341)
    header = slide.levels[0].headers[0]
    seg = write_dicom(make_nuclear_result(slide, [Region(shapely.box(9000, 9000, 9100, 9100), "ROI")]), "seg")

    for keyword in (
        "StudyInstanceUID", "FrameOfReferenceUID", "ContainerIdentifier", "ImageOrientationSlide", "Rows",
        "Columns", "TotalPixelMatrixColumns", "TotalPixelMatrixRows", "TotalPixelMatrixOriginSequence",
    ):  # fmt: skip
        assert seg[keyword].value == header[keyword].value
    assert get_spacing(seg) == get_spacing(header)
    assert (seg.SegmentationType, seg.DimensionOrganizationType) == ("BINARY", "TILED_SPARSE")
    assert seg.file_meta.TransferSyntaxUID == pydicom.uid.ExplicitVRLittleEndian
    assert seg.NumberOfFrames <= 3 * 3 * len(SIZES)
    assert seg.pixel_array.any(axis=(1, 2)).all()


def test_seg_frames_have_grid_and_slide_positions(make_slide, write_dicom):
    slide = make_slide(orientation=ORIENTATIONS[3], origin_mm=(8, 9), mpp=(0.22, 0.31))
    seg = write_dicom(make_nuclear_result(slide), "seg")

    for frame in seg.PerFrameFunctionalGroupsSequence:
        position = frame.PlanePositionSlideSequence[0]
        corner = np.array(
            [position.ColumnPositionInTotalImagePixelMatrix, position.RowPositionInTotalImagePixelMatrix]
        )
        assert (corner % 256 == 1).all()
        assert [
            position.XOffsetInSlideCoordinateSystem,
            position.YOffsetInSlideCoordinateSystem,
        ] == pytest.approx(to_slide_mm(slide.levels[0].headers[0], [corner - 0.5])[0], abs=1e-6)


def test_seg_has_one_colored_segment_per_category(slide, write_dicom):
    segments = write_dicom(make_nuclear_result(slide), "seg").SegmentSequence

    assert [segment.SegmentLabel for segment in segments] == ["small", "intermediate", "large", "excluded"]
    assert len({segment.TrackingUID for segment in segments}) == 4
    for segment, category in zip(segments, SIZES, strict=True):
        color = hd.color.CIELabColor.from_dicom_value(segment.RecommendedDisplayCIELabValue)
        assert color.to_rgb() == pytest.approx(category.colour, abs=1)


def test_seg_is_blank_without_objects(slide, write_dicom):
    seg = write_dicom(make_empty_result(slide), "seg", hd.seg.segread)

    assert len(seg.SegmentSequence) == 4 and not get_segment_image(seg).any()


def test_seg_later_tissue_is_on_top_and_clipped_to_image(slide, write_dicom):
    shapes = [(0, shapely.box(-20, -20, 500, 500)), (1, shapely.box(50, 25, 100, 75))]
    seg = write_dicom(make_tissue_result(slide, shapes), "seg", hd.seg.segread)
    expected = np.ones((400, 600))
    expected[100:300, 200:400] = 2

    assert (get_segment_image(seg) == expected).all()
    assert seg.pixel_array.sum() == 400 * 600


@pytest.mark.parametrize("factors", [(1, 4, 16, 64), (1,), (1, 200)], ids=["pyramid", "one level", "gap"])
def test_seg_of_whole_slide_tissue_uses_4_um_grid(tmp_path, write_dicom, factors):
    first = None
    for factor in factors:
        size_px, pixels = (80_000 // factor, 64_000 // factor), np.zeros((8, 8, 3), np.uint8)
        first = write_slide(
            tmp_path / f"{factor}.dcm", pixels, 0.25 * factor, matrix_size=size_px, like=first
        )
    with open_slide([tmp_path]) as slide:
        seg = write_dicom(make_tissue_result(slide), "seg", hd.seg.segread)

    assert get_spacing(seg) == [0.004, 0.004]
    assert (seg.TotalPixelMatrixColumns, seg.TotalPixelMatrixRows) == (5000, 4000)
    tumour_px = np.argwhere(get_segment_image(seg) == 2) + 0.5
    assert len(tumour_px) * 4**2 == pytest.approx(np.pi * 4000**2, rel=0.005)
    assert tumour_px.mean(axis=0) * 4 == pytest.approx([8000, 10_000], abs=0.2)


def test_seg_can_be_encoded_in_implicit_vr(slide, tmp_path):
    result = make_nuclear_result(slide)
    seg = build_seg(result, slide)
    seg.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    seg.save_as(tmp_path / "seg.dcm")

    assert_matches_outlines(hd.seg.segread(tmp_path / "seg.dcm"), result)
