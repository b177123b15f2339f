"""Computes the 28 features of a field: four moments of each nucleus attribute."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import shapely
from numpy.typing import NDArray

from lymph_dicom.analyses.base import ProgressCallback
from lymph_dicom.analyses.common.regions import Indices
from lymph_dicom.analyses.morphometry.nucleus_features import ATTRIBUTES, measure_attributes
from lymph_dicom.analyses.nuclear_size.classification import MIN_CIRCULARITY
from lymph_dicom.geometry.types import PixelBox, Rgb
from lymph_dicom.result import Quantity, Unit
from lymph_dicom.roi.polygons import Area
from lymph_dicom.segmentation.base import Segmenter
from lymph_dicom.segmentation.nuclei import Nuclei
from lymph_dicom.segmentation.tiling import find_nuclei
from lymph_dicom.slides.base import Level, SlideReader
from lymph_dicom.slides.resampling import LEVEL_TOLERANCE, PyramidReader

FIELD_UM = 346
PAPER_MPP = 0.15  # entropy grows with the pixel count, so it is always measured at this resolution
MIN_DIAMETER_UM = 3.3  # 0.8 of a small lymphocyte's, as in nuclear-size
MIN_FIELD_NUCLEUS_COUNT = 20  # skewness and kurtosis are unreliable below this
_SQUARED_UNITS: dict[Unit, Unit] = {"ratio": "ratio", "bit": "bit2", "um": "um2", "um2": "um4", "deg": "deg2"}

Features = NDArray[np.floating]  # (fields, 28)


def _build_moment_quantities(attribute: Quantity) -> Iterator[Quantity]:
    stem = attribute.key if attribute.unit == "ratio" else attribute.key.removesuffix(f"_{attribute.unit}")
    units: dict[str, Unit] = {"mean": attribute.unit, "variance": _SQUARED_UNITS[attribute.unit]}
    for moment in ("mean", "variance", "skewness", "kurtosis"):
        unit = units.get(moment, "ratio")
        key = f"{stem}_{moment}" + ("" if unit == "ratio" else f"_{unit}")
        yield Quantity(key, f"{attribute.label}, {moment}", unit)


FEATURES = tuple(feature for attribute in ATTRIBUTES for feature in _build_moment_quantities(attribute))


def compute_moments(attributes: NDArray[np.floating]) -> NDArray[np.floating]:
    """Return the moments in the order of FEATURES. Kurtosis is Pearson's: 3 for a normal distribution."""
    mean, variance = attributes.mean(axis=0), attributes.var(axis=0)
    z_scores = (attributes - mean) / np.sqrt(np.where(variance > 1e-18, variance, np.inf))
    return np.column_stack([mean, variance, (z_scores**3).mean(axis=0), (z_scores**4).mean(axis=0)]).ravel()


class _DownsampledReader(PyramidReader[Level]):
    def __init__(self, slide: SlideReader, mpp: float) -> None:
        self.name, self._slide = slide.name, slide
        width, height = (max(1, round(side_um / mpp)) for side_um in slide.size_um)
        self.levels = [Level(width, height, mpp, mpp)]

    def _read_level(self, level: Level, box: PixelBox) -> Rgb:
        return self._slide.read_region(box, level.mpp_x)

    def close(self) -> None:
        """Do nothing: the caller closes the wrapped reader."""


@dataclass(frozen=True, eq=False)
class MeasuredNuclei:
    nuclei: Nuclei
    attributes: NDArray[np.floating]

    @classmethod
    def from_slide(
        cls,
        slide: SlideReader,
        area_um: Area,
        segmenter: Segmenter,
        mpp: float,
        progress: ProgressCallback = lambda *_: None,
    ) -> Self:
        """Segment and measure at no finer resolution than `mpp`, since features vary with sharpness."""
        if mpp > LEVEL_TOLERANCE * max(slide.levels[0].mpp_x, segmenter.mpp):
            slide = _DownsampledReader(slide, mpp)
        nuclei = find_nuclei(slide, area_um, segmenter, progress=progress)
        return cls(nuclei, measure_attributes(slide, nuclei.outlines, PAPER_MPP))

    @cached_property
    def exclusions(self) -> NDArray[np.str_]:
        """The reason that each nucleus cannot be a whole lymphocyte's; "" if it is included."""
        nuclei = self.nuclei
        conditions = [
            nuclei.cut_by_edge,
            nuclei.circularity <= MIN_CIRCULARITY,
            nuclei.diameter_um < MIN_DIAMETER_UM,
        ]
        return np.select(conditions, ["cut by the edge", "not round", "too small"], "")

    def compute_field_features(self, area_um: Area, indices: Indices | None = None) -> Features:
        """Split each polygon of `area_um` into fields of about 346 µm, using the nuclei at `indices`."""
        usable = self.exclusions == ""
        if indices is not None:
            usable &= np.isin(np.arange(len(usable)), indices)
        centroids_um, attributes = self.nuclei.centroid_um[usable], self.attributes[usable]
        rows = []
        for polygon in shapely.get_parts(area_um):
            polygon_mask = shapely.intersects_xy(polygon, centroids_um)
            low, high = np.reshape(polygon.bounds, (2, 2))
            field_counts = np.maximum(1, np.round((high - low) / FIELD_UM))
            grid_positions = np.minimum(
                (centroids_um[polygon_mask] - low) // ((high - low) / field_counts), field_counts - 1
            )
            field_indices = grid_positions @ (1, field_counts[0])
            order = np.argsort(field_indices, kind="stable")
            fields = np.split(
                attributes[polygon_mask][order], np.flatnonzero(np.diff(field_indices[order])) + 1
            )
            rows += [compute_moments(field) for field in fields if len(field) >= MIN_FIELD_NUCLEUS_COUNT]
        return np.reshape(rows, (-1, len(FEATURES)))
