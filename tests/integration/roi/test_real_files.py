"""Every ROI file that real viewers saved, each with its outcome."""

import json
import re
from xml.etree import ElementTree

import numpy as np
import pydicom
import pytest
import shapely
from pytest import approx

from lymph_dicom.demo.slide_writer import write_slide
from lymph_dicom.roi.documents import read_roi_document
from lymph_dicom.roi.errors import NoRegionSelectedError
from lymph_dicom.roi.reader import read_regions
from lymph_dicom.slides.factory import open_slide
from tests.support import environment
from tests.support.roi import PINK, BlankSlide, get_read_error, list_areas

ROI = environment.require_test_data() / "roi"
CENTERED = dict.fromkeys(["hamamatsu.XOffsetFromSlideCentre", "hamamatsu.YOffsetFromSlideCentre"], "0")
SCALE = dict.fromkeys(["openslide.mpp-x", "openslide.mpp-y"], "0.2525")
NAMES = {"demo.sqlite": "9374efe6ac06388cc877.svs", "TUPAC_Mitosis_ROI.sqlite": "TUPAC-TR-261.svs"}

# The number of regions, and words from the notes.
USABLE = {
    "asap/CMU-1_classification.xml": (4, "points (1)"),
    "asap/CMU-1_detection.xml": (23, "points (4)"),
    "asap/CMU-1_segmentation.xml": (4, ""),
    "asap/asap-polygon.xml": (1, ""),
    "imagescope/CMU-1-JP2K-33005.xml": (1, "points (10)"),
    "imagescope/TCGA-HT-8564-01Z-00-DX1.xml": (249, ""),
    "imagescope/e39a8d60a56844d695e9579bce8f0335.xml": (7, "points (3)"),
    "ndpa/annotations_mixed.ndpa": (1, "points (1), lines and rulers (1)"),
    "qupath/holed.geojson": (1, ""),
    "qupath/polygon.geojson": (1, ""),
    "qupath/qupath-brush.json": (1, ""),
    "qupath/qupath-ellipse.json": (1, ""),
    "qupath/qupath-polygon-cell-classified.json": (4, ""),
    "qupath/qupath-polygon.json": (1, ""),
    "qupath/qupath-rectangle.json": (1, ""),
    "qupath/qupath-wand.json": (1, ""),
    "qupath/qupath05.geojson": (3, ""),
    "sliderunner/TUPAC_Mitosis_ROI.sqlite": (3, ""),
    "sliderunner/demo.sqlite": (3, "points (2)"),
}
# Mainecoon states one annotation a group, whatever it holds, and calls each a nucleus.
MAINECOON = {
    "dicom/template_2024-10-07T04-47-05-184Z.dcm": (5, "lines and rulers (3), shapes with no area (1)"),
    "dicom/template_2024-10-07T04-48-23-642Z.dcm": (3, ""),
    "dicom/template_2024-10-07T04-57-41-213Z.dcm": (9, "points (2), lines and rulers (2)"),
}
REJECTED = {
    "asap/asap-dot.xml": "only points (1)",
    "asap/asap-pointset.xml": "only points (5)",
    "qupath/qupath-line.json": "only lines",
    "qupath/qupath-multipoint.json": "only points (3)",
    "qupath/qupath-point.json": "only points (1)",
    "qupath/qupath-polyline.json": "only lines",
    "dicom/seg_image_sm_control.dcm": "Segmentation",
    "dicom/sm_annotations.dcm": "only points (2)",
    "dicom/sr_document.dcm": "not slides",
    "dicom/sr_document_with_multiple_groups.dcm": "not slides",
}


def read_file(name):
    slide = BlankSlide(200_000, 200_000, 0.2525, NAMES.get((ROI / name).name, "blank"), **CENTERED, **SCALE)
    return read_regions([ROI / name], slide)


def test_read_regions_real_files_give_expected_outcomes():
    assert {path.relative_to(ROI).as_posix() for path in ROI.glob("*/*")} == {*USABLE, *MAINECOON, *REJECTED}


@pytest.mark.parametrize("name", USABLE)
def test_usable_file_gives_expected_regions(name):
    selection, (count, note) = read_file(name), USABLE[name]
    assert len(selection.regions) == count
    assert note in selection.notes[0] if note else not selection.notes


@pytest.mark.parametrize("name", REJECTED)
def test_file_without_regions_reports_its_content(name):
    assert REJECTED[name] in get_read_error(NoRegionSelectedError, [ROI / name], BlankSlide())
    if name.startswith("dicom"):
        assert REJECTED[name] in read_roi_document(ROI / name).ignore_reason


@pytest.mark.parametrize("name", MAINECOON)
def test_ann_with_wrong_annotation_count_is_read(tmp_path, name):
    ann, (count, note) = pydicom.dcmread(ROI / name), MAINECOON[name]
    write_slide(
        tmp_path / "slide.dcm",
        PINK,
        0.25,
        matrix_size=(200_000, 220_000),
        SOPInstanceUID=ann.ReferencedImageSequence[0].ReferencedSOPInstanceUID,
        StudyInstanceUID=ann.StudyInstanceUID,
        PatientID=ann.PatientID,
    )
    selection = read_regions([ROI / name], open_slide([tmp_path]))
    assert read_roi_document(ROI / name).ignore_code is None
    assert len(selection.regions) == count
    assert note in selection.notes[0] if note else not selection.notes


def test_areas_match_imagescope():
    name = "imagescope/TCGA-HT-8564-01Z-00-DX1.xml"
    expected = [float(region.get("AreaMicrons")) for region in ElementTree.parse(ROI / name).iter("Region")]
    assert list_areas(read_file(name)) == approx(expected, rel=0.01, abs=0.06)  # it rounds to 0.1 µm²


@pytest.mark.parametrize("name", [name for name in USABLE if re.search("holed|brush|polygon.geo|wand", name)])
def test_areas_match_geos(name):
    expected = json.loads((ROI / name).read_bytes())
    geometry = shapely.from_geojson(json.dumps(expected.get("geometry", expected)))
    assert np.sum(list_areas(read_file(name))) == approx(geometry.area * 0.2525**2, rel=1e-3)
