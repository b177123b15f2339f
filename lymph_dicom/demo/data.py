"""The demo's case: a synthetic slide with one region of each size class."""

from pathlib import Path

import numpy as np
import shapely
from pydicom.uid import JPEGBaseline8Bit

from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.demo.slide_writer import write_slide
from lymph_dicom.errors import LymphDicomError
from lymph_dicom.roi.types import Region
from lymph_dicom.roi.writer import build_roi_report
from lymph_dicom.slides.dicom.instances import read_instance_header
from lymph_dicom.slides.dicom.reader import DicomReader
from lymph_dicom.slides.factory import open_slide

PATIENT_ID = "SYNTHETIC-1"
MPP = 0.25
FIELD_PX = 768
DIAMETERS_UM_BY_LABEL = {"Drawn at 4.3 µm": 4.3, "Drawn at 5.6 µm": 5.6, "Drawn at 7.5 µm": 7.5}


def prepare_output_directory(output_directory: Path) -> None:
    """Create `output_directory`. The file names are generic, so it must be empty or an earlier demo's."""
    output_directory.mkdir(parents=True, exist_ok=True)
    slide_path = output_directory / "slide.dcm"
    if any(output_directory.iterdir()) and not (
        slide_path.exists() and read_instance_header(slide_path).patient_id == PATIENT_ID
    ):
        raise LymphDicomError(
            f"{output_directory} contains other files. Specify a new directory.", parameter="output_directory"
        )


def write_demo_case(output_directory: Path) -> list[Path]:
    """Write the slide and its ROI report to `output_directory`, and return their paths."""
    slide_path, roi_path = output_directory / "slide.dcm", output_directory / "roi.dcm"
    fields = [
        draw_phantom(FIELD_PX, MPP, diameter_um).pixels for diameter_um in DIAMETERS_UM_BY_LABEL.values()
    ]
    write_slide(
        slide_path,
        np.hstack(fields),
        MPP,
        syntax=JPEGBaseline8Bit,
        origin_mm=(20.0, 40.0),
        PatientName="Synthetic^Phantom",
        PatientID=PATIENT_ID,
        PatientSpeciesDescription="Canis lupus familiaris",
        AccessionNumber="DEMO-1",
        StudyDescription="Synthetic phantom",
    )
    side_um = FIELD_PX * MPP
    regions = [
        Region(shapely.Point((index + 0.5) * side_um, side_um / 2).buffer(0.47 * side_um), label)
        for index, label in enumerate(DIAMETERS_UM_BY_LABEL)
    ]
    with open_slide([slide_path], include_sibling_files=False) as slide:
        assert isinstance(slide, DicomReader)
        build_roi_report(slide, regions).save_as(roi_path, enforce_file_format=True)
    return [slide_path, roi_path]
