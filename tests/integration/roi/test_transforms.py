"""ROIs on vendor files whose scanned area is offset, and on their conversions. The files are synthetic."""

import numpy as np
import pytest

import lymph_dicom
from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.roi.errors import RoiMismatchError
from tests.support.roi import (
    get_read_error,
    make_asap_xml,
    make_feature,
    make_imagescope_region,
    make_imagescope_xml,
    make_square,
    save_roi,
)
from tests.support.vendor_slides import MRXS_OFFSET_PX, SCN_OFFSET_PX, write_mrxs, write_scn

SQUARE_PX = make_square(320, 64, 64)


@pytest.mark.parametrize("suffix", ["mrxs", "scn"])
def test_read_regions_source_and_conversion_select_same_tissue(tmp_path, suffix):
    pixels, source = np.full((512, 512, 3), 220, np.uint8), tmp_path / f"slide.{suffix}"
    pixels[64:128, 320:384] = 30
    write_mrxs(source, pixels) if suffix == "mrxs" else write_scn(source, [pixels])
    lymph_dicom.convert_slide(source, tmp_path / "dicom", patient_id="P1")
    offset_px = MRXS_OFFSET_PX if suffix == "mrxs" else SCN_OFFSET_PX
    qupath = save_roi(tmp_path / "qupath", make_feature(SQUARE_PX))
    asap = save_roi(tmp_path / "asap", make_asap_xml(np.add(SQUARE_PX, offset_px)))
    imagescope = save_roi(
        tmp_path / "imagescope", make_imagescope_xml([make_imagescope_region(SQUARE_PX)], mpp=1)
    )

    for path in (source, tmp_path / "dicom"):
        with lymph_dicom.open_slide(path) as slide:
            mpp = slide.levels[0].mpp_x
            for roi in (qupath, asap):
                (region,) = lymph_dicom.read_regions(roi, slide)
                assert slide.read_region(PixelBox.from_bounds(region.shape_um.bounds, mpp), mpp).mean() < 40
            assert get_read_error(RoiMismatchError, [imagescope], slide)
