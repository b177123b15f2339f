"""Selection of the sharpest focal plane, for every slide format."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import cv2
import numpy as np
from numpy.typing import NDArray

from lymph_dicom.geometry.types import PixelBox, Rgb
from lymph_dicom.slides.errors import CorruptSlideError

# On a coarser level than this, the focal planes of a section look alike.
MAX_FOCUS_SENSITIVE_MPP = 1.5
UNREAD_PLANES_NOTE = "The slide has several focal planes, and only the scanner's default plane can be read."

_SAMPLE_SIZE = 24
_MAX_CANDIDATES = 1000
_MIN_TISSUE_CONTRAST = 10  # the standard deviation of a tile's green channel
_MIN_CORRELATION = 0.5
_THUMBNAIL_SIDE = 8
_PATCH_SIZE_PX = 256


class PatchGrid:
    """Divides `box` into numbered squares, which unlike strips are suitable for measuring focus."""

    def __init__(self, box: PixelBox) -> None:
        self._box, self._column_count = box, -(-box.width // _PATCH_SIZE_PX)
        self.patch_count = self._column_count * -(-box.height // _PATCH_SIZE_PX)

    def get_box(self, index: int) -> PixelBox:
        top, left = (_PATCH_SIZE_PX * position for position in divmod(index, self._column_count))
        size = min(_PATCH_SIZE_PX, self._box.width - left), min(_PATCH_SIZE_PX, self._box.height - top)
        return PixelBox(self._box.left + left, self._box.top + top, *size)


class FocalStack:
    """Compares focal planes on a fixed sample of tissue tiles, so that the choice is independent of the ROI.

    `read_tile` takes a plane index below `plane_count` and a tile index below `tile_count`. The planes are
    read one after another.
    """

    def __init__(self, plane_count: int, tile_count: int, read_tile: Callable[[int, int], Rgb]) -> None:
        self._plane_count = plane_count
        tissue_tiles = _find_tissue_tiles(tile_count, partial(read_tile, plane_count // 2))
        tiles = tissue_tiles or sample_indices(tile_count, _SAMPLE_SIZE)
        sharpness = np.full((plane_count, len(tiles)), np.nan)
        thumbnails = np.zeros((plane_count, len(tiles), _THUMBNAIL_SIDE**2))
        for plane, position in np.ndindex(sharpness.shape):
            with suppress(CorruptSlideError):
                tile = read_tile(plane, tiles[position])
                sharpness[plane, position], thumbnails[plane, position] = _measure_tile(tile)
        is_readable = ~np.isnan(sharpness).all(axis=1)
        self.is_complete = bool(is_readable.all())
        # A tile that is corrupt in one plane is left out of all, so that the sums stay comparable.
        is_intact = ~np.isnan(sharpness[is_readable]).any(axis=0)
        self._sharpness = np.where(is_readable, sharpness[:, is_intact].sum(axis=1), -1)
        thumbnails = thumbnails[is_readable][:, is_intact & bool(tissue_tiles)]
        self._correlations = (thumbnails * thumbnails[:1]).sum(axis=2).min(axis=0, initial=1)

    def select_sharpest_plane(self) -> int:
        """Return the index of the sharpest plane. A tie goes to the plane nearest the middle."""
        middle = (self._plane_count - 1) / 2
        return max(range(self._plane_count), key=lambda plane: (self._sharpness[plane], -abs(plane - middle)))

    def has_same_content(self) -> bool:
        """Return whether the planes show the same tissue, as opposed to unrelated images of one size."""
        # A low quantile, because the padding of edge tiles is the same in unrelated images.
        return not len(self._correlations) or bool(np.quantile(self._correlations, 0.25) >= _MIN_CORRELATION)


def format_plane_note(plane_count: int, index: int) -> str:
    return f"The slide has {plane_count} focal planes; the sharpest (number {index + 1}) was read."


def sample_indices(item_count: int, sample_size: int) -> list[int]:
    """Return up to `sample_size` distinct indices below `item_count`. Any prefix is evenly spread.

    Golden-ratio steps keep the sample from falling in one column of a tile grid.
    """
    return list(dict.fromkeys(int((0.5 + step * 0.618034) % 1 * item_count) for step in range(sample_size)))


def _find_tissue_tiles(tile_count: int, read_tile: Callable[[int], Rgb]) -> list[int]:
    tiles: list[int] = []
    for tile in sample_indices(tile_count, _MAX_CANDIDATES):
        with suppress(CorruptSlideError):
            if read_tile(tile)[..., 1].std() >= _MIN_TISSUE_CONTRAST:
                tiles.append(tile)
        if len(tiles) == _SAMPLE_SIZE:
            break
    return tiles


def _measure_tile(tile: Rgb) -> tuple[float, NDArray[np.floating]]:
    """Return the sharpness of `tile`, and a thumbnail with zero mean and unit length."""
    green = tile[..., 1].astype(np.float32)
    # Smoothing keeps sensor noise and compression artifacts from counting as detail.
    sharpness = float(cv2.Laplacian(cv2.GaussianBlur(green, (3, 3), 0), cv2.CV_32F).var())
    thumbnail = np.asarray(
        cv2.resize(green, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA), float
    ).ravel()
    thumbnail -= thumbnail.mean()
    return sharpness, thumbnail / max(float(np.linalg.norm(thumbnail)), 1e-6)
