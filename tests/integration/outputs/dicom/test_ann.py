import highdicom as hd
import numpy as np
import pytest
import shapely

from lymph_dicom.outputs.types import DICOM_OUTPUTS
from lymph_dicom.outputs.writer import write_outputs
from tests.support.results import (
    DIAMETER,
    ORIENTATIONS,
    SIZES,
    make_empty_result,
    make_nuclear_result,
    to_slide_mm,
)


@pytest.mark.parametrize("orientation", ORIENTATIONS, ids=str)
def test_ann_has_position_class_and_diameter_of_each_nucleus_wound_clockwise(
    make_slide, write_dicom, orientation
):
    slide = make_slide(orientation=orientation, origin_mm=(20, 30))
    result = make_nuclear_result(slide)
    expected_mm = to_slide_mm(slide.levels[0].headers[0], result.objects.centroid_um / 0.25)
    nearest, matched_indices = shapely.STRtree(shapely.points(expected_mm)).nearest, []

    for group in write_dicom(result, "ann", hd.ann.annread).get_annotation_groups():
        polygons_mm = [shapely.Polygon(outline[:, :2]) for outline in group.get_graphic_data("3D")]
        nuclei = nearest(shapely.centroid(polygons_mm))
        names, values, _ = group.get_measurements()
        matched_indices += nuclei.tolist()
        assert shapely.get_coordinates(shapely.centroid(polygons_mm)) == pytest.approx(
            expected_mm[nuclei], abs=5e-6
        )
        assert {SIZES[index].name for index in result.objects.category[nuclei]} == {group.label}
        assert names[0].value == "81827009"
        assert values[:, 0] == pytest.approx(result.objects.measurements[DIAMETER][nuclei])
        assert not shapely.is_ccw(shapely.get_exterior_ring(polygons_mm)).any()
    assert sorted(matched_indices) == list(range(len(expected_mm)))


def test_ann_groups_fit_ohif_limit_and_are_numbered(make_slide, write_dicom):
    slide = make_slide(size_px=(4000, 4000))
    result = make_nuclear_result(slide)
    ann = write_dicom(result, "ann")
    groups, header = ann.AnnotationGroupSequence, slide.levels[0].headers[0]
    sizes = [group.NumberOfAnnotations for group in groups]

    assert max(sizes) == 1000 and sum(sizes) == len(result.objects.outlines)
    assert [group.AnnotationGroupNumber for group in groups] == list(range(1, len(groups) + 1))
    assert len({group.AnnotationGroupUID for group in groups}) == len(groups)
    assert "large 2 of 3" in [group.AnnotationGroupLabel for group in groups]
    assert ann.ReferencedImageSequence[0].ReferencedSOPInstanceUID == header.SOPInstanceUID
    assert ann.ReferencedSeriesSequence[0].SeriesInstanceUID == header.SeriesInstanceUID


def test_ann_missing_measurement_keeps_other_values(slide, write_dicom):
    result = make_nuclear_result(slide)
    large = np.flatnonzero(result.objects.category == 2)
    result.objects.measurements[DIAMETER][large[0]] = np.nan
    (group,) = write_dicom(result, "ann", hd.ann.annread).get_annotation_groups(label="large")

    assert np.isfinite(group.get_measurements()[1]).sum() == len(large) - 1


def test_ann_is_omitted_without_objects(slide, tmp_path):
    paths = write_outputs(make_empty_result(slide), tmp_path, DICOM_OUTPUTS)

    assert [path.stem for path in paths] == ["seg", "sr", "pdf"]
