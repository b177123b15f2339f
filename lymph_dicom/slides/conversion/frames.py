"""The compressed frames of a converted level: copied from a TIFF file, or encoded from pixels."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import numpy as np
import simplejpeg
from pydicom import uid
from tifffile import COMPRESSION

from lymph_dicom.geometry.types import PixelBox, Rgb
from lymph_dicom.slides import codecs
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.slides.color_space import detect_jpeg_2000_color_space
from lymph_dicom.slides.resampling import create_background, iter_grid_tiles
from lymph_dicom.slides.tiff.image import JPEG_2000_COMPRESSIONS, TiffImage

JPEG_QUALITY = 95

_BASELINE_FRAME_MARKER = 0xC0
_MAX_TABLES_SIZE = 2048  # the JPEG tables and markers that a copied tile gains
_MAX_THREADS = 4  # each needs up to 50 MB
_BATCH_SIZE_PX = 2**24


@dataclass(frozen=True)
class FrameSource:
    size_px: tuple[int, int]
    tile_size_px: tuple[int, int]
    syntax: str
    photometric: str
    frames: Iterator[bytes]  # in row-major order
    max_size: int  # an upper bound on their total bytes


def copy_frames(image: TiffImage) -> FrameSource | None:
    """Return the tiles of `image` without recompression, or None if DICOM cannot contain them."""
    if not (image.page.is_tiled and image.is_interleaved_rgb):
        return None
    try:
        encoding = _detect_encoding(image)
    except codecs.DECODE_ERRORS:  # encoding the level instead reports the corrupt tile
        return None
    if not encoding:
        return None
    syntax, photometric = encoding
    tile_size_px = image.tile_width, image.tile_height
    blank_frame = _encode_tile(create_background(PixelBox(0, 0, *tile_size_px)), syntax, photometric)
    # Aperio's RGB tiles have no marker, and decoders would take them for YCbCr.
    is_rgb_jpeg = (syntax, photometric) == (uid.JPEGBaseline8Bit, "RGB")
    prefix = codecs.JPEG_START + codecs.build_adobe_segment(is_ycbcr=False)

    def iter_frames() -> Iterator[bytes]:
        for index in range(image.tile_count):
            frame = image.read_codestream(index)
            yield blank_frame if not frame else prefix + frame[2:] if is_rgb_jpeg else frame

    max_size = image.stored_size + image.tile_count * (len(blank_frame) + _MAX_TABLES_SIZE)
    return FrameSource(
        (image.width, image.height), tile_size_px, syntax, photometric, iter_frames(), max_size
    )


def encode_frames(
    slide: SlideReader, box: PixelBox, mpp: float, tile_size_px: tuple[int, int], is_lossless: bool = False
) -> FrameSource:
    """Return `box` of `slide` at `mpp` as JPEG frames or, if `is_lossless`, as lossless JPEG 2000."""
    syntax, photometric = (
        (uid.JPEG2000Lossless, "YBR_RCT") if is_lossless else (uid.JPEGBaseline8Bit, "YBR_FULL_422")
    )

    def encode_frame(tile: PixelBox) -> bytes:
        pixels = slide.read_region(PixelBox(box.left + tile.left, box.top + tile.top, *tile_size_px), mpp)
        # Repeating the last row and column keeps the white padding from ringing into the image.
        pixels[box.height - tile.top :] = pixels[: box.height - tile.top][-1:]
        pixels[:, box.width - tile.left :] = pixels[:, : box.width - tile.left][:, -1:]
        return _encode_tile(pixels, syntax, photometric)

    def iter_frames() -> Iterator[bytes]:
        tiles = iter_grid_tiles(PixelBox(0, 0, box.width, box.height), *tile_size_px)
        batch_size = max(1, _BATCH_SIZE_PX // (tile_size_px[0] * tile_size_px[1]))
        with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
            while batch := list(islice(tiles, batch_size)):
                yield from pool.map(encode_frame, batch)

    max_size = 4 * (box.width + tile_size_px[0]) * (box.height + tile_size_px[1])  # noise exceeds 3 bytes/px
    return FrameSource((box.width, box.height), tile_size_px, syntax, photometric, iter_frames(), max_size)


def _detect_encoding(image: TiffImage) -> tuple[str, str] | None:
    """Return the transfer syntax and photometric interpretation of the first stored tile of `image`."""
    compression = image.page.compression
    if compression not in (COMPRESSION.JPEG, *JPEG_2000_COMPRESSIONS):
        return None
    stream = next(filter(None, map(image.read_codestream, range(image.tile_count))), b"")
    if compression == COMPRESSION.JPEG:
        if all(marker != _BASELINE_FRAME_MARKER for marker, _, _ in codecs.iter_jpeg_segments(stream)):
            return None
        return uid.JPEGBaseline8Bit, "YBR_FULL_422" if image.is_ycbcr(stream) else "RGB"
    # A slide has no valid label for YCbCr without a component transform. Viewers show it in false colors.
    if image.declares_ycbcr:
        return None
    return uid.JPEG2000, "YBR_ICT" if detect_jpeg_2000_color_space(stream).is_certain else "RGB"


def _encode_tile(pixels: Rgb, syntax: str, photometric: str) -> bytes:
    import imagecodecs

    pixels = np.ascontiguousarray(pixels)
    if syntax != uid.JPEGBaseline8Bit:
        return bytes(
            imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", reversible=True, mct=photometric != "RGB")
        )
    if photometric == "RGB":
        return bytes(imagecodecs.jpeg8_encode(pixels, JPEG_QUALITY, outcolorspace="RGB"))
    # Chroma is not subsampled, so that this second compression moves nuclear outlines as little as possible.
    return simplejpeg.encode_jpeg(pixels, JPEG_QUALITY, colorsubsampling="444", fastdct=False)
