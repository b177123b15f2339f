"""The pixels and the compressed tiles of one focal plane of one TIFF level."""

import os
import struct
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from lymph_dicom.geometry.types import PixelBox, Rgb
from lymph_dicom.slides import codecs
from lymph_dicom.slides.color_space import detect_jpeg_2000_color_space, detect_jpeg_color_space
from lymph_dicom.slides.errors import RESEND_HINT, CorruptSlideError
from lymph_dicom.slides.resampling import copy_pixels, create_background, iter_grid_tiles
from lymph_dicom.slides.validation import MAX_FRAME_BYTES

JPEG_2000_COMPRESSIONS = (
    COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.JPEG_2000_LOSSY, COMPRESSION.APERIO_JP2000_RGB,
    COMPRESSION.JPEG2000,
)  # fmt: skip

_TILE_CACHE_BYTES = 24 * 2**20
_NDPI_TILE_HEIGHT = 256


class TiffImage:
    """Reads `pages`: one tifffile page with all color samples, or the red, green and blue pages.

    `depth_index` selects a plane of a page that has an ImageDepth. A strip counts as a tile of full width.
    """

    def __init__(
        self, pages: Sequence[Any], depth_index: int = 0, significant_bits: int | None = None
    ) -> None:
        self._pages, self._depth_index = pages, depth_index
        self.page = page = pages[0].keyframe
        self.significant_bits = significant_bits or page.bitspersample
        self.width, self.height = page.imagewidth, page.imagelength
        self.tile_width = page.tilewidth or self.width
        self.tile_height = page.tilelength or min(page.rowsperstrip, self.height)
        self._column_count = -(-self.width // self.tile_width)
        self._segment_count = self._column_count * -(-self.height // self.tile_height)  # per plane and sample
        # An NDPI level is one JPEG. Its restart intervals, 8 or 16 rows high, are stacked to form tiles.
        self._segments_per_tile = _NDPI_TILE_HEIGHT // self.tile_height if page.jpegheader else 1
        if page.jpegheader and self.width % self.tile_width:
            raise ValueError(f"its restart interval of {self.tile_width} px does not divide its width")
        self.tile_height *= self._segments_per_tile
        self.tile_count = self._column_count * -(-self.height // self.tile_height)
        self._file_name, self._file = page.parent.filename, page.parent.filehandle
        cache_size = max(1, _TILE_CACHE_BYTES // (3 * self.tile_width * self.tile_height))
        self._decode_cached = lru_cache(cache_size)(self._decode_tile)

    @cached_property
    def is_interleaved_rgb(self) -> bool:
        """Whether each stored tile contains exactly the three 8-bit color samples."""
        page = self.page
        return (page.samplesperpixel, page.bitspersample, page.planarconfig) == (3, 8, PLANARCONFIG.CONTIG)

    @cached_property
    def stored_size(self) -> int:
        """The compressed size of one plane in bytes."""
        return sum(sum(page.databytecounts) for page in self._pages) // self.page.imagedepth

    @property
    def declares_ycbcr(self) -> bool:
        page = self.page
        return page.photometric == PHOTOMETRIC.YCBCR or page.compression == COMPRESSION.APERIO_JP2000_YCBC

    @property
    def is_truncated(self) -> bool:
        ends = (np.add(page.dataoffsets, page.databytecounts).max() for page in self._pages)
        return bool(max(ends) > self._file.size)

    def read(self, box: PixelBox) -> Rgb:
        """Return the pixels of `box`. A tile that the file omits is white."""
        pixels = create_background(box)
        for tile_box in iter_grid_tiles(box, self.tile_width, self.tile_height):
            index = tile_box.top // self.tile_height * self._column_count + tile_box.left // self.tile_width
            try:
                if (tile := self._decode_cached(index)) is None:
                    continue
                min_shape = (
                    min(tile_box.height, self.height - tile_box.top),
                    min(tile_box.width, self.width - tile_box.left),
                )
                if np.less(tile.shape[:2], min_shape).any():
                    raise ValueError(f"it has only {tile.shape[1]} × {tile.shape[0]} pixels")
            except codecs.DECODE_ERRORS as error:
                raise CorruptSlideError(
                    f"{self._file_name} is damaged: tile {index + 1} cannot be decoded ({error}). "
                    f"{RESEND_HINT}"
                ) from error
            copy_pixels(pixels, box, tile, tile_box.left, tile_box.top)
        return pixels

    def read_codestream(self, index: int) -> bytes:
        """Return the JPEG or JPEG 2000 tile `index` with its tables, or b"" if it is omitted."""
        if self.page.jpegheader:
            return self._stack_restart_intervals(index)
        data = self._read_segment(self._pages[0], self._get_segment_index(index))
        tables = self._pages[0].jpegtables or self.page.jpegtables
        return tables[:-2] + data[2:] if tables and data else data

    def is_ycbcr(self, codestream: bytes) -> bool:
        """Return whether the samples that `codecs` decodes from `codestream` are YCbCr."""
        if self.page.compression == COMPRESSION.JPEG:
            marker = detect_jpeg_color_space(codestream).is_ycbcr
            return self.declares_ycbcr if marker is None else marker
        return self.declares_ycbcr and not detect_jpeg_2000_color_space(codestream).is_certain

    def close(self) -> None:
        self._decode_cached.cache_clear()

    def _decode_tile(self, index: int) -> Rgb | None:
        compression, max_size = self.page.compression, (self.tile_width, self.tile_height)
        if not (self.is_interleaved_rgb and compression in (COMPRESSION.JPEG, *JPEG_2000_COMPRESSIONS)):
            return self._decode_with_tifffile(index)
        # tifffile fills the rest of a truncated JPEG with gray.
        if not (codestream := self.read_codestream(index)):
            return None
        if compression == COMPRESSION.JPEG:
            return codecs.decode_jpeg(codestream, max_size, self.is_ycbcr(codestream))
        samples = codecs.decode_jpeg_2000(codestream, max_size)
        return codecs.convert_ycbcr_to_rgb(samples) if self.is_ycbcr(codestream) else samples

    def _decode_with_tifffile(self, index: int) -> Rgb | None:
        is_planar = self.page.planarconfig == PLANARCONFIG.SEPARATE
        channels = []
        for page in self._pages:
            for sample in range(self.page.samplesperpixel if is_planar else 1):
                segment_index = self._get_segment_index(index, sample)
                if not (data := self._read_segment(page, segment_index)):
                    return None
                channels.append(self.page.decode(data, segment_index, jpegtables=page.jpegtables)[0][0])
        return self._convert_samples(np.concatenate(channels, axis=-1))

    def _convert_samples(self, samples: NDArray[np.unsignedinteger]) -> Rgb:
        if self.significant_bits > 8:
            samples = np.minimum(samples >> (self.significant_bits - 8), 255)
        pixels = np.ascontiguousarray(samples[..., :3], np.uint8)
        if self.page.photometric == PHOTOMETRIC.YCBCR and self.page.compression != COMPRESSION.JPEG:
            pixels = codecs.convert_ycbcr_to_rgb(pixels)
        if samples.shape[-1] > 3 and self.page.extrasamples[:1] != (EXTRASAMPLE.UNSPECIFIED,):
            opacity = samples[..., 3:4] / 255
            is_premultiplied = self.page.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,)
            blended = pixels * (1 if is_premultiplied else opacity) + 255 * (1 - opacity)
            pixels = blended.round().clip(0, 255).astype(np.uint8)
        return pixels

    def _get_segment_index(self, tile_index: int, sample: int = 0) -> int:
        return (sample * self.page.imagedepth + self._depth_index) * self._segment_count + tile_index

    def _read_segment(self, page: Any, index: int) -> bytes:
        size = page.databytecounts[index]
        data = os.pread(self._file.fileno(), min(size, 2 * MAX_FRAME_BYTES), page.dataoffsets[index])
        if len(data) < size:
            raise ValueError("the file is truncated")
        return data

    def _stack_restart_intervals(self, index: int) -> bytes:
        """Join vertically adjacent restart intervals into one JPEG, without decoding them."""
        row, column = divmod(index, self._column_count)
        last_row = self._segment_count // self._column_count - 1
        header = bytearray(self._pages[0].jpegheader)
        segments = codecs.iter_jpeg_segments(bytes(header))
        frame_start = next(start for marker, start, _ in segments if marker in codecs.JPEG_FRAME_MARKERS)
        struct.pack_into(">H", header, frame_start + 5, self.tile_height)
        parts = [bytes(header)]
        for step in range(self._segments_per_tile):
            segment_row = min(row * self._segments_per_tile + step, last_row)  # repeated below the image
            segment = self._read_segment(self._pages[0], segment_row * self._column_count + column)
            parts += [segment[:-2], bytes([0xFF, 0xD0 + step % 8])]  # restart markers count modulo 8
        return b"".join([*parts[:-1], codecs.END_MARKER])
