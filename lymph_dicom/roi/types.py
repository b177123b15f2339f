"""The regions that ROI readers and the automatic field selection produce."""

from dataclasses import dataclass
from enum import StrEnum

from shapely import MultiPolygon, Polygon


class RegionOrigin(StrEnum):
    """How a region was selected. The values are stored and exported."""

    DRAWN = "drawn"
    AUTOMATIC = "automatic"
    WHOLE_IMAGE = "whole image"


@dataclass(frozen=True)
class Region:
    """An area to analyze.

    Attributes
    ----------
    shape_um : shapely.Polygon or shapely.MultiPolygon
        In µm from the image's top-left corner. Valid, not empty, and inside the image.
    label : str
        The name that outputs show.
    origin : RegionOrigin
        Whether a user or the software selected it.
    """

    shape_um: Polygon | MultiPolygon
    label: str
    origin: RegionOrigin = RegionOrigin.DRAWN


@dataclass(frozen=True)
class RegionSelection:
    """The regions of one run, with notes on the shapes that were skipped, subtracted or clipped."""

    regions: tuple[Region, ...]
    notes: tuple[str, ...] = ()
