"""Files with peculiarities that users of other tools have reported give the clean slide's result."""

import pytest

from lymph_dicom.api import analyze


def analyze_case(directory, slide_name):
    (roi,) = directory.glob("roi.*")
    result = analyze(directory / slide_name, roi)
    return sum(result.counts.values()), result.measurements["median_diameter_um"]


@pytest.fixture(scope="module")
def expected(data):
    return analyze_case(data / "failing/two_scan_regions", "slide/0.dcm")


@pytest.mark.parametrize(
    ("case", "slide_name"),
    [
        ("focal_plane_instances_by_file", "slide/0.dcm"),
        ("ome_tiff_channel_pages", "slide.ome.tif"),
        ("ome_tiff_physical_size", "slide.ome.tif"),
        ("two_scan_regions", "slide"),
        ("ventana_left_joints", "slide.bif"),
        ("wsidicomizer_jpeg_xl", "slide"),
        ("zero_length_frame", "slide"),
    ],
)
def test_analyze_reported_file_matches_clean_slide(data, expected, case, slide_name):
    assert expected[0] > 150
    # The files were compressed separately.
    assert analyze_case(data / "failing" / case, slide_name) == pytest.approx(expected, rel=0.03)
