"""The pixels of one DICOM level, assembled from the frames that a box intersects."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from lymph_dicom.geometry.types import PixelBox, Rgb
from lymph_dicom.slides.dicom.decoder import TileDecoder
from lymph_dicom.slides.dicom.frames import FrameReader
from lymph_dicom.slides.dicom.header import translate_read_errors
from lymph_dicom.slides.dicom.instances import InstanceHeader
from lymph_dicom.slides.dicom.tile_index import (
    FramePositions,
    compute_frame_positions,
    select_frames,
    validate_frame_positions,
)
from lymph_dicom.slides.errors import RESEND_HINT, CorruptSlideError
from lymph_dicom.slides.resampling import copy_pixels, create_background
from lymph_dicom.slides.validation import (
    MAX_FRAMES,
    MAX_TILE_SIDE_PX,
    RETILE_HINT,
    validate_dimensions,
    validate_limit,
)

_TILE_CACHE_BYTES = 24 * 2**20


class TiledImage:
    """One focal plane and optical path of the level that `instances` store."""

    def __init__(self, instances: Sequence[InstanceHeader]) -> None:
        self.instances = instances
        self._grid = grid = instances[0]
        _validate_limits(instances)
        frame_readers = [FrameReader(instance.path) for instance in instances]
        self.headers = [reader.header for reader in frame_readers]
        with translate_read_errors(grid.path):
            # A user of `headers` may parse the per-frame groups, which the tile index needs unparsed.
            self._unparsed_headers = [header[:] for header in self.headers]
            decoders = [TileDecoder(reader) for reader in frame_readers]
        for instance, header in zip(instances, self.headers, strict=True):
            validate_frame_positions(instance, header)

        # Adjacent boxes share the tiles along their common edge.
        @lru_cache(max(1, _TILE_CACHE_BYTES // (3 * grid.tile_width * grid.tile_height)))
        def decode_tile(part: int, frame: int) -> Rgb:
            return decoders[part].decode_tile(frame)

        self._decode_tile = decode_tile

    @property
    def notes(self) -> list[str]:
        return self._selection[1]

    @property
    def plane_count(self) -> int:
        """The number of focal planes, estimated from the headers without reading the frame positions."""
        frame_count = sum(instance.frame_count for instance in self.instances)
        plane_count = frame_count // (self._grid.tiles_per_plane * self._grid.optical_path_count)
        return max(plane_count, 1 if self._grid.tiled_full else self._grid.focal_plane_count)

    def read(self, box: PixelBox) -> Rgb | None:
        """Return the pixels of `box`, or None if it has no frame: scanners omit background tiles."""
        frames, grid = self._selection[0], self._grid
        start, end = np.searchsorted(self._frame_tops, [box.top - grid.tile_height + 1, box.bottom])
        frames = frames[start:end]
        frames = frames[(frames["left"] > box.left - grid.tile_width) & (frames["left"] < box.right)]
        if not len(frames):
            return None
        pixels = create_background(box)
        for left, top, part, frame in frames.tolist():
            tile = self._decode_tile(part, frame)
            height, width = tile.shape[:2]
            if width < min(grid.tile_width, grid.width - left) or height < min(
                grid.tile_height, grid.height - top
            ):
                raise CorruptSlideError(
                    f"{self.instances[part].path.name} is damaged: frame {frame + 1} has only "
                    f"{width} × {height} pixels. {RESEND_HINT}"
                )
            copy_pixels(pixels, box, tile, left, top)
        return pixels

    def find_frame_corner_px(self, instance_uid: str, frame_number: int) -> tuple[int, int] | None:
        """Return the top-left corner of the one-based `frame_number`, or None if there is no such frame."""
        for part, instance in enumerate(self.instances):
            if instance.uid == instance_uid and 1 <= frame_number <= instance.frame_count:
                positions = compute_frame_positions(instance, self._unparsed_headers[part], part)
                return positions[frame_number - 1].tolist()[:2]
        return None

    def close(self) -> None:
        self._decode_tile.cache_clear()

    @cached_property
    def _selection(self) -> tuple[FramePositions, list[str]]:
        with translate_read_errors(self._grid.path):
            frames, notes = select_frames(self.instances, self._unparsed_headers, self._decode_tile)
        return frames[np.argsort(frames["top"], kind="stable")], notes

    @cached_property
    def _frame_tops(self) -> NDArray[np.int64]:
        return self._selection[0]["top"].astype(np.int64)


def _validate_limits(instances: Sequence[InstanceHeader]) -> None:
    grid, file_name = instances[0], instances[0].path.name
    frame_count = sum(instance.frame_count for instance in instances)
    tile_side_px = max(grid.tile_width, grid.tile_height)
    validate_dimensions(file_name, grid.width, grid.height)
    validate_limit(file_name, "pixels along a tile", tile_side_px, MAX_TILE_SIDE_PX, RETILE_HINT)
    validate_limit(file_name, "frames in its level", frame_count, MAX_FRAMES, RETILE_HINT)
