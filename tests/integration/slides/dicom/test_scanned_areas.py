"""The scanned areas of a series are read as one image, each at its position on the slide."""

import numpy as np
import pytest
import shapely
from pydicom import dcmread

from lymph_dicom.api import analyze, write_outputs
from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.roi.types import Region
from lymph_dicom.roi.writer import build_roi_report
from lymph_dicom.slides.errors import IncompleteSlideError
from lymph_dicom.slides.factory import open_slide
from tests.support.slides import (
    downsample_by_two,
    make_concatenation,
    make_tiled_dataset,
    make_tissue,
    read_base_level,
    save_datasets,
)

FIRST, SECOND = make_tissue(), make_tissue(seed=1)
# In the default orientation, the second area lies 1,024 px to the left of the first and 512 px below it.
FIRST_ORIGIN_MM, SECOND_ORIGIN_MM = (20.0, 40.0), (19.872, 40.256)


def make_areas(**second_attributes):
    first = make_tiled_dataset(FIRST, origin_mm=FIRST_ORIGIN_MM, SOPInstanceUID="2.25.1")
    attributes = {"origin_mm": SECOND_ORIGIN_MM, "SOPInstanceUID": "2.25.2"} | second_attributes
    return first, make_tiled_dataset(SECOND, like=first, **attributes)


@pytest.mark.parametrize("attributes", [{}, {"FrameOfReferenceUID": "2.25.9"}, {"tile_size": 64}], ids=str)
def test_read_region_two_areas_returns_each_at_its_position(tmp_path, attributes):
    first, second = make_areas(**attributes)
    halves = [
        make_tiled_dataset(255 - downsample_by_two(pixels), 0.5, like=area, origin_mm=origin_mm)
        for pixels, area, origin_mm in [(FIRST, first, FIRST_ORIGIN_MM), (SECOND, second, SECOND_ORIGIN_MM)]
    ]
    slide = open_slide(save_datasets(tmp_path, first, second, *halves))
    expected = np.full((812, 1444, 3), 255, np.uint8)
    expected[:300, 1024:], expected[512:, :420] = FIRST, SECOND
    assert slide.area_count == 2
    assert np.array_equal(read_base_level(tmp_path), expected)
    assert np.array_equal(slide.read_region(PixelBox(0, 256, 210, 150), 0.5), 255 - downsample_by_two(SECOND))
    first_pixels_um = slide.levels[0].convert_mm_to_um([FIRST_ORIGIN_MM, SECOND_ORIGIN_MM])
    np.testing.assert_allclose(first_pixels_um / 0.25, [(1024.5, 0.5), (0.5, 512.5)], atol=1e-6)
    np.testing.assert_allclose(slide.find_level(None, "2.25.2").convert_px_to_um([[0, 0]]), [[0, 128]])
    assert slide.instance_uids == ("2.25.1", "2.25.2")


def test_analyze_without_roi_covers_both_areas_and_excludes_gap(tmp_path):
    ((region, _),) = analyze(save_datasets(tmp_path, *make_areas())).regions
    assert region.shape_um.equals(shapely.box(256, 0, 361, 75) | shapely.box(0, 128, 105, 203))


def test_open_slide_one_file_reads_its_area_with_note(tmp_path):
    save_datasets(tmp_path, *make_areas())
    assert np.array_equal(read_base_level(tmp_path / "1.dcm"), SECOND)
    (note,) = open_slide(tmp_path / "1.dcm").notes
    assert "2 scanned areas" in note


def test_open_slide_area_at_other_scale_is_named_in_note(tmp_path):
    slide = open_slide(save_datasets(tmp_path, *make_areas(mpp=0.5)))
    assert (slide.area_count, slide.size_um) == (1, (105, 75))
    assert "1.dcm" in slide.notes[0]


def test_open_slide_incomplete_second_area_raises(tmp_path):
    first, second = make_areas()
    with pytest.raises(IncompleteSlideError):
        open_slide(save_datasets(tmp_path, first, *make_concatenation(second)[:2]))


@pytest.mark.parametrize("attributes", [{}, {"FrameOfReferenceUID": "2.25.9"}], ids=str)
def test_analyze_roi_on_each_area_matches_separate_runs(tmp_path, attributes):
    directory = save_datasets(tmp_path / "slide", *make_areas(**attributes))
    rois, expected_counts, expected_centroids_mm = [], [], []
    for path in sorted(directory.iterdir()):
        with open_slide(path) as area:
            rois.append(tmp_path / f"roi-{path.name}")
            build_roi_report(area, [Region(shapely.box(5, 5, 100, 70), path.stem)]).save_as(rois[-1])
            result = analyze(area, rois[-1])
            expected_counts.append(sum(result.counts.values()))
            expected_centroids_mm.append(area.levels[0].convert_um_to_mm(result.objects.centroid_um))

    result = analyze(directory, rois)
    write_outputs(result, tmp_path / "output")

    assert min(expected_counts) > 20
    assert [sum(finding.counts.values()) for _, finding in result.regions] == pytest.approx(
        expected_counts, abs=1
    )
    seg = dcmread(tmp_path / "output/seg.dcm")
    positions = [groups.PlanePositionSlideSequence[0] for groups in seg.PerFrameFunctionalGroupsSequence]
    corners_mm = np.array(
        [(item.XOffsetInSlideCoordinateSystem, item.YOffsetInSlideCoordinateSystem) for item in positions]
    )
    frames, rows, columns = np.nonzero(seg.pixel_array)
    seg_points_mm = corners_mm[frames] - np.column_stack([rows, columns]) * 0.00025
    for centroids_mm in expected_centroids_mm:
        distances_mm = [np.abs(seg_points_mm - centroid_mm).max(axis=1).min() for centroid_mm in centroids_mm]
        assert np.median(distances_mm) < 0.00025
