"""The selection of the ROI files beside a slide."""

import pytest

from lymph_dicom.roi.sidecars import PREFIX_BYTES, match_roi_files


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content", "is_roi"),
    [
        (
            "a.xml",
            '<?xml version="1.0"?>\n<!-- <Annotations> -->\n<ScanInfo><Focus x="1"/></ScanInfo>',
            False,
        ),
        ("a.svs.json", '{"operator": "Öztürk", "stage": {"coordinates": [1.5, 2]}}', False),
        pytest.param("a.json", '{"label": "' + "A" * PREFIX_BYTES + '"}', False, id="large metadata"),
        ("a.xml", '<?xml version="1.0"?><!-- <Scan> --><Annotations MicronsPerPixel="0.25">', True),
        ("a.XML", "<ASAP_Annotations></ASAP_Annotations>", True),
        ("a.json", '{"type": "Polygon", "coordinates": [[[0, 0], [9, 0], [9, 9], [0, 0]]]}', True),
        ("a.json", '[{"type": "Feature", "geometry": null}]', True),
        ("a.json", '{"type": "FeatureColl', True),
        ("a.xml", "<Annot", True),
        ("a.xml", "", True),
        ("a.geojson", '{"operator": "Ada"}', True),
    ],
)
def test_match_roi_files_omits_only_metadata(tmp_path, name, content, is_roi, encoding):
    slide_path, path = tmp_path / "a.svs", tmp_path / name
    path.write_text(content, encoding)
    assert match_roi_files([slide_path], [path]) == {slide_path: [path] if is_roi else []}
