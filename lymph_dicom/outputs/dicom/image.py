"""Attributes that the derived tiled images, Segmentation and Parametric Map, share."""

from collections.abc import Callable, Mapping

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.tag import Tag
from pydicom.valuerep import DSfloat

from lymph_dicom.geometry.types import Points
from lymph_dicom.outputs.dicom import codes
from lymph_dicom.outputs.dicom.common import build_instance_reference
from lymph_dicom.outputs.text import list_statement_lines, truncate_dicom_text
from lymph_dicom.result import AnalysisResult
from lymph_dicom.slides.dicom.reader import DicomLevel
from lymph_dicom.utils.dicom import build_dataset

NOMINAL_THICKNESS_MM = 0.001
POSITION_DIMENSIONS = {
    "RowPositionInTotalImagePixelMatrix": "PlanePositionSlideSequence",
    "ColumnPositionInTotalImagePixelMatrix": "PlanePositionSlideSequence",
}
LOSSY_COMPRESSION_KEYWORDS = ["LossyImageCompressionRatio", "LossyImageCompressionMethod"]


def build_image_attributes(
    result: AnalysisResult,
    level: DicomLevel,
    derivation: Code,
    convert_px_to_mm: Callable[[Points], Points],
    size_px: tuple[int, int],
    tile_px: tuple[int, int],
) -> Dataset:
    """Describe a monochrome image of `size_px` that is derived from `level`.

    The geometry comes from `convert_px_to_mm` and not from the level's header, so that it is also right
    for a header with missing attributes and for an mpp override.
    """
    header = level.headers[0]
    origin_mm, right_mm, below_mm = convert_px_to_mm(np.array([[0.5, 0.5], [1000.5, 0.5], [0.5, 1000.5]]))
    column_step_mm, row_step_mm = (right_mm - origin_mm) / 1000, (below_mm - origin_mm) / 1000
    column_mm, row_mm = np.hypot(*column_step_mm), np.hypot(*row_step_mm)
    sources = [build_instance_reference(source_header) for source_header in level.headers]
    for source in sources:
        source.PurposeOfReferenceCodeSequence = [hd.sr.CodedConcept.from_code(codes.SOURCE_IMAGE)]
    shared_groups = build_dataset(
        PixelMeasuresSequence=[
            build_dataset(
                PixelSpacing=[_to_decimal(row_mm), _to_decimal(column_mm)],
                SliceThickness=_get_thickness_mm(header),
            )
        ],
        DerivationImageSequence=[
            build_dataset(
                SourceImageSequence=sources, DerivationCodeSequence=[hd.sr.CodedConcept.from_code(derivation)]
            )
        ],
    )
    dataset = build_dataset(
        ImageComments=truncate_dicom_text(" ".join(list_statement_lines(result)), 10240),
        PatientOrientation="",
        LossyImageCompression=header.get("LossyImageCompression") or "00",
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        PixelRepresentation=0,
        Columns=tile_px[0],
        Rows=tile_px[1],
        TotalPixelMatrixColumns=size_px[0],
        TotalPixelMatrixRows=size_px[1],
        TotalPixelMatrixFocalPlanes=1,
        TotalPixelMatrixOriginSequence=[
            build_dataset(
                XOffsetInSlideCoordinateSystem=_to_decimal(origin_mm[0]),
                YOffsetInSlideCoordinateSystem=_to_decimal(origin_mm[1]),
            )
        ],
        ImageOrientationSlide=[
            _to_decimal(cosine) for cosine in (*column_step_mm / column_mm, 0, *row_step_mm / row_mm, 0)
        ],
        SharedFunctionalGroupsSequence=[shared_groups],
    )
    if dataset.LossyImageCompression == "01":
        dataset.update(
            build_dataset(**{key: header.get(key) for key in LOSSY_COMPRESSION_KEYWORDS if header.get(key)})
        )
    return dataset


def build_dimensions(organization_uid: str, dimensions: Mapping[str, str]) -> Dataset:
    """Index the frames by `dimensions`, which maps each keyword to that of its functional group."""
    return build_dataset(
        DimensionOrganizationType="TILED_SPARSE",
        DimensionOrganizationSequence=[build_dataset(DimensionOrganizationUID=organization_uid)],
        DimensionIndexSequence=[
            build_dataset(
                DimensionOrganizationUID=organization_uid,
                DimensionIndexPointer=Tag(index_keyword),
                FunctionalGroupPointer=Tag(group_keyword),
            )
            for index_keyword, group_keyword in dimensions.items()
        ],
    )


def _to_decimal(value: float) -> DSfloat:
    return DSfloat(round(float(value), 14) + 0.0, auto_format=True)


def _get_thickness_mm(header: Dataset) -> float:
    """Return the slide's SliceThickness or a nominal value, because a derived image requires one."""
    try:
        shared_groups = header.SharedFunctionalGroupsSequence[0]
        return shared_groups.PixelMeasuresSequence[0].SliceThickness or NOMINAL_THICKNESS_MM
    except (AttributeError, IndexError):
        return NOMINAL_THICKNESS_MM
