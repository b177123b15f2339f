"""Detection of the plausible but wrong pixel spacings that some DICOM converters write."""

import numpy as np
from pydicom import Dataset

from lymph_dicom.slides.errors import PixelSpacingError
from lymph_dicom.slides.validation import MPP_HINT, Mpp, format_mpp

_ORTHANC_DEFAULT_SIDE_MM = 15


def validate_spacing_consistency(slide_name: str, mpp: Mpp, header: Dataset) -> None:
    """Raise PixelSpacingError if the imaged volume in `header` shows that `mpp` is a default or swapped."""
    volume_mm = np.array([header.get(f"ImagedVolume{side}") or np.nan for side in ("Width", "Height")])
    size_px = header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows

    def is_consistent(spacing: Mpp, volume_mm: np.ndarray) -> bool:
        return np.allclose(spacing, volume_mm * 1000 / size_px, rtol=0.002)

    is_swapped = is_consistent(mpp[::-1], volume_mm) or is_consistent(mpp, volume_mm[::-1])
    # A real 15 mm square has square pixels and a frame of reference, which OrthancWSIDicomizer omits.
    is_default_volume = (volume_mm == _ORTHANC_DEFAULT_SIDE_MM).all()
    if is_default_volume and (mpp[0] != mpp[1] or not header.get("FrameOfReferenceUID")):
        cause = "comes from a converter's default size of 15 × 15 mm"
    elif is_swapped and not (np.isclose(*mpp, rtol=0.01) or is_consistent(mpp, volume_mm)):
        cause = (
            f"has width and height swapped: the imaged volume gives {format_mpp(volume_mm * 1000 / size_px)}"
        )
    else:
        return
    raise PixelSpacingError(
        f"The pixel size of {slide_name}, {format_mpp(mpp)}, {cause}. {MPP_HINT}", parameter="mpp"
    )
