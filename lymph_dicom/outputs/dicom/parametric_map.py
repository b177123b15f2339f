"""The size map as a Parametric Map: one pixel per cell, holding the diameter in nanometers."""

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.uid import ParametricMapStorage

from lymph_dicom.outputs.dicom import codes
from lymph_dicom.outputs.dicom.common import build_base_dataset, build_overlay_attributes, derive_run_uid
from lymph_dicom.outputs.dicom.image import POSITION_DIMENSIONS, build_dimensions, build_image_attributes
from lymph_dicom.outputs.types import OutputType
from lymph_dicom.result import AnalysisResult, SizeMap
from lymph_dicom.slides.dicom.reader import DicomReader
from lymph_dicom.utils.dicom import build_dataset

UM_PER_STORED_VALUE = 0.001
MAX_STORED_VALUE = 2**16 - 1
IMAGE_TYPE = ["DERIVED", "PRIMARY", "VOLUME", "QUANTITY"]


def build_parametric_map(result: AnalysisResult, slide: DicomReader) -> Dataset:
    """Return `result.size_map` as one frame. It starts at the slide's corner, as viewers ignore an origin."""
    size_map, level = result.size_map, slide.levels[0]
    assert size_map
    pixels = _to_stored_values(size_map)
    size_px = pixels.shape[1], pixels.shape[0]
    dataset = build_base_dataset(result, level, OutputType.MAP, ParametricMapStorage)
    dataset.update(build_overlay_attributes(result, level, OutputType.MAP))
    dataset.update(
        build_image_attributes(
            result,
            level,
            codes.IMAGE_PROCESSING,
            lambda points_px: level.convert_um_to_mm(points_px * size_map.cell_um),
            size_px,
            tile_px=size_px,
        )
    )
    dataset.update(
        build_dataset(
            ImageType=IMAGE_TYPE,
            ContentLabel="SIZE_MAP",
            BurnedInAnnotation="NO",
            RecognizableVisualFeatures="NO",
            PresentationLUTShape="IDENTITY",
            AcquisitionContextSequence=[],
            BitsAllocated=16,
            BitsStored=16,
            HighBit=15,
            NumberOfFrames=1,
        )
    )
    dataset.update(build_dimensions(derive_run_uid(result.run, "map", "dimensions"), POSITION_DIMENSIONS))
    position = build_dataset(
        ZOffsetInSlideCoordinateSystem=0,
        RowPositionInTotalImagePixelMatrix=1,
        ColumnPositionInTotalImagePixelMatrix=1,
    )
    position.update(dataset.TotalPixelMatrixOriginSequence[0])
    dataset.PerFrameFunctionalGroupsSequence = [
        build_dataset(
            FrameContentSequence=[build_dataset(DimensionIndexValues=[1, 1])],
            PlanePositionSlideSequence=[position],
        )
    ]
    dataset.add_new("PixelPaddingValue", "US", 0)
    dataset.add_new("PixelData", "OW", pixels.tobytes())
    dataset.SharedFunctionalGroupsSequence[0].update(_build_value_groups(result))
    return dataset


def _to_stored_values(size_map: SizeMap) -> np.ndarray:
    """Quantize the diameters and pad them to the slide's corner. A cell without a value is 0."""
    left, top = (round(offset_um / size_map.cell_um) for offset_um in size_map.origin_um)
    values = np.round(size_map.diameter_um / UM_PER_STORED_VALUE).clip(1, MAX_STORED_VALUE)
    return np.pad(np.nan_to_num(values).astype("<u2"), ((top, 0), (left, 0)))


def _build_value_groups(result: AnalysisResult) -> Dataset:
    """Map stored values to µm, with a display window that is the same for every slide of a profile."""
    cut_offs_um = result.histogram.cut_offs if result.histogram else ()
    low, high = np.array([min(cut_offs_um, default=0), max(cut_offs_um, default=15)]) / UM_PER_STORED_VALUE
    mapping = hd.pm.RealWorldValueMapping(
        "DIAMETER",
        "Local mean nuclear diameter, weighted by area",
        codes.UNITS["um"],
        (1, MAX_STORED_VALUE),
        slope=UM_PER_STORED_VALUE,
        intercept=0,
        quantity_definition=codes.STANDARD_QUANTITIES["diameter_um"],
    )
    window = build_dataset(WindowCenter=round((low + high) / 2), WindowWidth=max(round(high - low), 1))
    return build_dataset(
        RealWorldValueMappingSequence=[mapping],
        FrameVOILUTSequence=[window],
        PixelValueTransformationSequence=[
            build_dataset(RescaleIntercept=0, RescaleSlope=1, RescaleType="US")
        ],
        ParametricMapFrameTypeSequence=[build_dataset(FrameType=IMAGE_TYPE)],
    )
