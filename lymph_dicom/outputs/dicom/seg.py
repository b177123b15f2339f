"""The Segmentation: one BINARY segment per category, with frames only for non-empty tiles.

Viewers ignore a SEG's origin, so it keeps the origin, matrix and spacing of one level of the slide.
The frames and their functional groups are encoded here because that is several times faster than
highdicom's Segmentation (benchmarks/outputs.py).
"""

from io import BytesIO

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.uid import SegmentationStorage

from lymph_dicom import PRODUCT_NAME
from lymph_dicom.geometry.polygons import Indices
from lymph_dicom.outputs.dicom import codes
from lymph_dicom.outputs.dicom.common import (
    build_base_dataset,
    build_overlay_attributes,
    derive_run_uid,
)
from lymph_dicom.outputs.dicom.encoding import encode_item, set_encoded_sequence
from lymph_dicom.outputs.dicom.image import POSITION_DIMENSIONS, build_dimensions, build_image_attributes
from lymph_dicom.outputs.dicom.seg_tiling import Grid, choose_grid, rasterize_tiles
from lymph_dicom.outputs.text import truncate_dicom_text
from lymph_dicom.outputs.types import OutputType
from lymph_dicom.result import AnalysisResult, Category
from lymph_dicom.slides.dicom.reader import DicomReader
from lymph_dicom.utils.dicom import build_dataset

DIMENSIONS = {"ReferencedSegmentNumber": "SegmentIdentificationSequence", **POSITION_DIMENSIONS}


def build_seg(result: AnalysisResult, slide: DicomReader) -> Dataset:
    """Rasterize the objects of `result` on the pixel grid of one level of `slide`."""
    grid = choose_grid(result, slide)
    seg = build_base_dataset(result, grid.level, OutputType.SEG, SegmentationStorage)
    seg.update(
        build_image_attributes(
            result, grid.level, codes.SEGMENTATION, grid.convert_px_to_mm, grid.size_px, grid.tile_px
        )
    )
    seg.update(build_overlay_attributes(result, grid.level, OutputType.SEG))
    seg.update(build_dimensions(derive_run_uid(result.run, "dimensions"), DIMENSIONS))
    seg.update(
        build_dataset(
            ImageType=["DERIVED", "PRIMARY"],
            BitsAllocated=1,
            BitsStored=1,
            HighBit=0,
            SegmentationType="BINARY",
            SegmentsOverlap="NO",
            SegmentSequence=[
                _build_segment(result, number, category)
                for number, category in enumerate(result.objects.categories, 1)
            ],
        )
    )

    frames, pixel_data = [], BytesIO()
    for segment_number, top, left, bits in rasterize_tiles(result.objects, grid):
        frames.append((segment_number, top, left))
        pixel_data.write(bits.data)
    if not frames:  # an image must have at least one frame
        frames.append((1, 0, 0))
        pixel_data.write(bytes(seg.Rows * seg.Columns // 8))
    seg.NumberOfFrames = len(frames)
    seg.add_new("PixelData", "OB", pixel_data.getvalue())
    set_encoded_sequence(
        seg, "PerFrameFunctionalGroupsSequence", _encode_frame_groups(np.array(frames), grid)
    )
    return seg


def _build_segment(result: AnalysisResult, number: int, category: Category) -> Dataset:
    return hd.seg.SegmentDescription(
        number,
        truncate_dicom_text(category.name),
        *codes.PROPERTIES[result.objects.kind],
        hd.seg.SegmentAlgorithmTypeValues.AUTOMATIC,
        codes.build_algorithm_identification(result.method),
        tracking_uid=derive_run_uid(result.run, "segment", number),
        tracking_id=truncate_dicom_text(f"{PRODUCT_NAME} {category.name}"),
        display_color=hd.color.CIELabColor.from_rgb(*category.colour),
    )


def _encode_frame_groups(frames: Indices, grid: Grid) -> list[bytes]:
    """Encode the functional groups of `frames`, whose rows are (segment number, top, left)."""
    ranks = np.column_stack([np.unique(column, return_inverse=True)[1] + 1 for column in frames.T])
    positions_mm = grid.convert_px_to_mm(frames[:, [2, 1]] + 0.5)
    return [
        encode_item(
            FrameContentSequence=[encode_item(DimensionIndexValues=rank)],
            PlanePositionSlideSequence=[
                encode_item(
                    XOffsetInSlideCoordinateSystem=x_mm,
                    YOffsetInSlideCoordinateSystem=y_mm,
                    ZOffsetInSlideCoordinateSystem=0,
                    ColumnPositionInTotalImagePixelMatrix=left + 1,
                    RowPositionInTotalImagePixelMatrix=top + 1,
                )
            ],
            SegmentIdentificationSequence=[encode_item(ReferencedSegmentNumber=segment_number)],
        )
        for (segment_number, top, left), rank, (x_mm, y_mm) in zip(
            frames.tolist(), ranks, positions_mm.tolist(), strict=True
        )
    ]
