"""The format-independent interface of a slide."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Self

from lymph_dicom.geometry.types import PixelBox, Rgb
from lymph_dicom.slides.stain import Stain

if TYPE_CHECKING:
    from shapely.geometry.base import BaseGeometry


@dataclass(frozen=True)
class Level:
    """One resolution of a slide: its size in pixels and its pixel spacing in µm."""

    width: int
    height: int
    mpp_x: float
    mpp_y: float
    offset_um: tuple[float, float] = field(default=(0.0, 0.0), kw_only=True)  # of the top-left corner

    def compute_bounds_um(self, box: PixelBox | None = None) -> tuple[float, float, float, float]:
        """Return the left, top, right and bottom of `box`, in this level's pixels, or of the whole level."""
        box = box or PixelBox(0, 0, self.width, self.height)
        left, right = (self.offset_um[0] + x * self.mpp_x for x in (box.left, box.right))
        top, bottom = (self.offset_um[1] + y * self.mpp_y for y in (box.top, box.bottom))
        return left, top, right, bottom


@dataclass(frozen=True)
class CorruptionTolerance:
    required_shapes_um: "Sequence[BaseGeometry]"
    skipped_tiles_um: "set[BaseGeometry]" = field(default_factory=set)

    def skip_tile(self, level: Level, tile: PixelBox) -> bool:
        """Record the corrupt `tile` of `level` and return True, unless a required shape overlaps it."""
        import shapely

        tile_um = shapely.box(*level.compute_bounds_um(tile))
        if any(shape.intersects(tile_um) and not shape.touches(tile_um) for shape in self.required_shapes_um):
            return False
        self.skipped_tiles_um.add(tile_um)
        return True


class SlideReader(ABC):
    """An open slide. Use it as a context manager, or call `close`.

    Attributes
    ----------
    name : str
        The name that messages and reports show.
    levels : sequence of Level
        The stored resolutions, finest first. The first is the base level.
    paths : tuple of Path
        The files that reopen the slide without a sibling search. Empty for an in-memory image.
    override_mpp : float or None
        The `mpp` argument with which the slide was opened.
    instance_uids : tuple of str
        The sorted SOP Instance UIDs of the base level. Empty unless the slide is DICOM.
    patient_id : str
        The header's patient ID, or "".
    species : str or None
        "dog", "cat", "human" or the header's own text. None if the header has no species.
    stain : Stain
        The stain that the header states.
    area_count : int
        The number of separately scanned areas that the image combines.
    icc_profile : bytes or None
        The profile of the stored pixels, from which `read_region` converts them to sRGB.
    notes : sequence of str
        Statements that each result of this slide must include, such as an overridden pixel spacing.
    properties : mapping of str to str
        The metadata of a vendor file, under OpenSlide's property names. A converted slide keeps those
        that describe its geometry.
    """

    name: str
    levels: Sequence[Level]
    paths: tuple[Path, ...] = ()
    override_mpp: float | None = None
    instance_uids: tuple[str, ...] = ()
    patient_id: str = ""
    species: str | None = None
    stain: Stain = Stain.UNSTATED
    area_count: int = 1
    icc_profile: bytes | None = None
    notes: Sequence[str] = ()
    properties: Mapping[str, str] = MappingProxyType({})
    _tolerance: "CorruptionTolerance | None" = None

    @property
    def size_um(self) -> tuple[float, float]:
        """The width and height of the base level in µm."""
        base_level = self.levels[0]
        return base_level.width * base_level.mpp_x, base_level.height * base_level.mpp_y

    @property
    def area_bounds_um(self) -> list[tuple[float, float, float, float]]:
        """The left, top, right and bottom of each scanned area."""
        return [self.levels[0].compute_bounds_um()]

    @abstractmethod
    def read_region(self, box: PixelBox, mpp: float) -> Rgb:
        """Read a rectangle at any resolution. This method is thread-safe.

        Parameters
        ----------
        box : PixelBox
            The rectangle, in pixels of size `mpp` from the image's top-left corner.
        mpp : float
            The output pixel spacing in µm, on both axes.

        Returns
        -------
        numpy.ndarray
            A new uint8 sRGB array of shape (box.height, box.width, 3), white outside the image.

        Raises
        ------
        SlideError
            If a tile that `box` needs is corrupt.
        """

    def tolerate_corruption(self, outside: "Iterable[BaseGeometry]" = ()) -> Self:
        """Return a view that reads a corrupt tile as white, unless it intersects a shape of `outside`.

        The shapes are in µm. The view shares this reader's resources and needs no `close`.
        """
        view = copy(self)
        view._tolerance = CorruptionTolerance(tuple(outside))
        return view

    @property
    def skipped_tiles_um(self) -> "Collection[BaseGeometry]":
        """The corrupt tiles that this view has read as white."""
        return self._tolerance.skipped_tiles_um if self._tolerance else ()

    @abstractmethod
    def close(self) -> None:
        """Release the slide's file handles and cached tiles."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
