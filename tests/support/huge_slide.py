"""A slide of real size, with 150,000 frames, written in a second."""

import struct

import numpy as np
from pydicom import dcmwrite
from pydicom.encaps import itemize_fragment
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_sequence_item

from lymph_dicom.demo.slide_writer import build_slide_dataset, encode_tile
from tests.support.slides import JPEG, list_frames

END_OF_SEQUENCE = b"\xfe\xff\xdd\xe0\0\0\0\0"


def write_huge_slide(
    path, pixels, mpp, corner_px, side_px=100_000, sparse=False, table=True, background_bytes=0
):
    """Write a full JPEG level with `pixels` at `corner_px` (a multiple of 256) and background elsewhere.

    `background_bytes` pads each background frame with a file hole, which uses no disk space.
    """
    dataset = build_slide_dataset(
        pixels, mpp, syntax=JPEG, matrix_size=(side_px, side_px), offset_px=corner_px
    )
    groups = dataset.PerFrameFunctionalGroupsSequence
    column_count = -(-side_px // 256)
    frames = [encode_tile(np.full((256, 256, 3), 243, np.uint8), JPEG)] * column_count**2
    for item, frame in zip(groups, list_frames(dataset), strict=True):
        position = item.PlanePositionSlideSequence[0]
        row, column = (
            position.RowPositionInTotalImagePixelMatrix,
            position.ColumnPositionInTotalImagePixelMatrix,
        )
        frames[row // 256 * column_count + column // 256] = frame
    del dataset.PixelData, dataset.PerFrameFunctionalGroupsSequence
    dataset.NumberOfFrames = len(frames)
    if not sparse:
        dataset.DimensionOrganizationType = "TILED_FULL"
    sizes = np.array([max(len(frame) + len(frame) % 2, background_bytes) for frame in frames])
    offsets = (np.cumsum(sizes + 8) - sizes - 8).astype("<u4")  # overflows at 4 GB, as in some real files
    with path.open("wb") as file:
        dcmwrite(file, dataset, enforce_file_format=True)
        if sparse:
            file.write(_encode_grid_positions(groups[0], column_count))
        file.write(
            b"\xe0\x7f\x10\0OB\0\0\xff\xff\xff\xff" + itemize_fragment(offsets.tobytes() if table else b"")
        )
        for frame, size in zip(frames, sizes.tolist(), strict=True):
            file.write(b"\xfe\xff\0\xe0" + struct.pack("<I", size) + frame)
            if size - len(frame) > 1:
                file.seek(size - len(frame), 1)
            else:
                file.write(bytes(size - len(frame)))
        file.write(END_OF_SEQUENCE)
    return dataset


def _encode_grid_positions(item, column_count):
    """Repeat the encoded `item` with each tile's position, because pydicom would take minutes."""
    buffer = DicomBytesIO()
    buffer.is_little_endian, buffer.is_implicit_VR = True, False
    write_sequence_item(buffer, item, ["ascii"])
    template = buffer.getvalue()
    items = np.tile(np.frombuffer(template, np.uint8), (column_count**2, 1))
    for tag, tiles in zip(
        (b"\x48\0\x1f\x02", b"\x48\0\x1e\x02"),
        np.divmod(np.arange(column_count**2), column_count),
        strict=True,
    ):
        offset = template.index(tag + b"SL") + 8
        items[:, offset : offset + 4] = (tiles * 256 + 1).astype("<i4").view(np.uint8).reshape(-1, 4)
    return b"\0\x52\x30\x92SQ\0\0\xff\xff\xff\xff" + items.tobytes() + END_OF_SEQUENCE
