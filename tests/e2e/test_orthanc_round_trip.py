"""The main job between programs that we did not write: dcmtk sends a real image, Orthanc gets the results.

Every coordinate here comes from the standard's formula (PS3.3 C.8.12.4.1.4), and none from the product.
"""

import highdicom as hd
import numpy as np
from PIL import Image
from pydicom import dcmread, uid
from pydicom.sr.codedict import codes

from lymph_dicom.demo.slide_writer import write_slide
from tests.support.network import run_dcmtk
from tests.support.orthanc import Orthanc, enter_loopback_namespace
from tests.support.service import ServiceProcess

NAME, MPP = "TCGA-2Z-A9J9-01A-01-TS1.png", 0.2527  # the first of MoNuSeg's test set
ORIGIN_MM = np.array([12.5, 40.25])  # of the first pixel's centre
ALONG_ROW, DOWN_COLUMN = np.array([0, 1]), np.array([-1, 0])  # a quarter turn
LEFT, TOP, RIGHT, BOTTOM = 130, 310, 930, 900  # off centre, so that no flip or turn maps it onto itself


def to_mm(column, row):
    return ORIGIN_MM + (column * ALONG_ROW + row * DOWN_COLUMN) * MPP / 1000


def to_pixel(x_mm, y_mm):
    offset_px = (np.array([x_mm, y_mm], float) - ORIGIN_MM) * 1000 / MPP
    return round(offset_px @ ALONG_ROW), round(offset_px @ DOWN_COLUMN)


def build_roi_report(slide):
    corners = [(LEFT, TOP), (RIGHT, TOP), (RIGHT, BOTTOM), (LEFT, BOTTOM), (LEFT, TOP)]
    outline_mm = np.array([[*to_mm(*corner), 0] for corner in corners])
    group = hd.sr.PlanarROIMeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier(uid.generate_uid(), "ROI 1"),
        referenced_region=hd.sr.ImageRegion3D("POLYGON", outline_mm, slide.FrameOfReferenceUID),
        finding_type=codes.SCT.Neoplasm,
    )
    observer = hd.sr.ObserverContext(
        codes.DCM.Person, hd.sr.PersonObserverIdentifyingAttributes("Test^Observer")
    )
    content = hd.sr.MeasurementReport(hd.sr.ObservationContext(observer), codes.SCT.ImagingProcedure, [group])
    return hd.sr.Comprehensive3DSR([slide], content[0], uid.generate_uid(), 2, uid.generate_uid(), 1)


def read_nucleus_mask(seg, shape):
    """All segments together, each frame put where its position in millimetres says."""
    canvas = np.zeros((shape[0] + seg.Rows, shape[1] + seg.Columns), bool)
    frames = seg.pixel_array.reshape(-1, seg.Rows, seg.Columns)
    for frame, groups in zip(frames, seg.PerFrameFunctionalGroupsSequence, strict=True):
        position = groups.PlanePositionSlideSequence[0]
        column, row = to_pixel(
            position.XOffsetInSlideCoordinateSystem, position.YOffsetInSlideCoordinateSystem
        )
        assert position.ColumnPositionInTotalImagePixelMatrix == column + 1
        assert position.RowPositionInTotalImagePixelMatrix == row + 1
        canvas[row : row + seg.Rows, column : column + seg.Columns] |= frame > 0
    return canvas[: shape[0], : shape[1]]


def test_seg_delivered_to_orthanc_overlaps_annotated_nuclei(data, tmp_path):
    pixels = np.asarray(Image.open(data / "nuclei/monuseg/images" / NAME).convert("RGB"))
    annotated = np.asarray(Image.open(data / "nuclei/monuseg/labels" / NAME)) > 0
    slide_path, roi_path = tmp_path / "slide.dcm", tmp_path / "roi.dcm"
    geometry = {"orientation": [*ALONG_ROW, 0, *DOWN_COLUMN, 0], "origin_mm": tuple(ORIGIN_MM)}
    slide = write_slide(slide_path, pixels, MPP, syntax=uid.JPEGBaseline8Bit, **geometry)
    build_roi_report(dcmread(slide_path)).save_as(roi_path)

    with (
        enter_loopback_namespace(),
        Orthanc(tmp_path / "orthanc") as pacs,
        ServiceProcess(tmp_path, pacs=pacs.address, quiet_period=3600) as service,
    ):
        sent = run_dcmtk("storescu", service.port, slide_path, roi_path, options=["-R", "-xy"])
        assert sent.returncode == 0, sent.stderr
        service.wait_until_idle()
        results = pacs.read_datasets(slide.StudyInstanceUID)

    assert sorted(result.Modality for result in results) == ["ANN", "DOC", "SEG", "SR"]
    (seg,) = (result for result in results if result.Modality == "SEG")
    assert (seg.FrameOfReferenceUID, seg.PatientID) == (slide.FrameOfReferenceUID, slide.PatientID)
    detected, roi_slice = read_nucleus_mask(seg, annotated.shape), np.s_[TOP:BOTTOM, LEFT:RIGHT]
    dice = (
        2 * (detected & annotated)[roi_slice].sum() / (detected[roi_slice].sum() + annotated[roi_slice].sum())
    )
    print(f"Dice inside the ROI: {dice:.3f}")
    assert dice >= 0.72
    margin_px = 60  # a nucleus whose centre is inside may stick out
    detected[TOP - margin_px : BOTTOM + margin_px, LEFT - margin_px : RIGHT + margin_px] = False
    assert not detected.any()
