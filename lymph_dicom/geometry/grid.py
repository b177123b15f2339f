"""A grid of square cells in image micrometers, for statistics by area."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from lymph_dicom.geometry.types import PixelBox, Points


@dataclass(frozen=True)
class CellGrid:
    """The cells of `box`, where a pixel is `cell_um` wide. Values are arrays of `shape`."""

    box: PixelBox
    cell_um: float

    @classmethod
    def from_shape(cls, shape_um: shapely.Geometry, cell_um: float) -> Self:
        return cls(PixelBox.from_bounds(shape_um.bounds, cell_um), cell_um)

    @property
    def shape(self) -> tuple[int, int]:
        return self.box.height, self.box.width

    @property
    def origin_um(self) -> tuple[float, float]:
        return self.box.left * self.cell_um, self.box.top * self.cell_um

    @property
    def centers_um(self) -> NDArray[np.floating]:
        """The (x, y) center of every cell, with shape (rows, columns, 2)."""
        return (np.moveaxis(np.indices(self.shape)[::-1], 0, -1) + 0.5) * self.cell_um + self.origin_um

    def split_cells(self, factor: int) -> "CellGrid":
        """Return the grid that divides each cell into `factor` × `factor` cells."""
        box = self.box
        return CellGrid(
            PixelBox(*(factor * size for size in (box.left, box.top, box.width, box.height))),
            self.cell_um / factor,
        )

    def locate_points(self, points_um: Points) -> NDArray[np.intp]:
        """Return the flat index of the cell that contains each point, or that is nearest to it."""
        columns, rows = np.floor((points_um - self.origin_um) / self.cell_um).astype(np.intp).T
        return np.ravel_multi_index((rows, columns), self.shape, mode="clip")

    def sum_points(
        self, points_um: Points, weights: NDArray[np.generic] | None = None
    ) -> NDArray[np.floating]:
        """Return the number of points, or the sum of their `weights`, in each cell."""
        sums = np.bincount(self.locate_points(points_um), weights, minlength=self.box.width * self.box.height)
        return sums.reshape(self.shape).astype(float)

    def rasterize_shape(self, shape_um: shapely.Geometry) -> NDArray[np.bool_]:
        """Mark the cells whose centers lie in `shape_um`."""
        shapely.prepare(shape_um)
        return shapely.intersects_xy(shape_um, *np.moveaxis(self.centers_um, -1, 0))

    def to_shape(self, mask: NDArray[np.bool_]) -> shapely.Geometry:
        """Return the union of the cells in `mask`."""
        rows, edges = np.nonzero(np.diff(mask, axis=1, prepend=False, append=False))
        x_um, y_um = (edges + self.box.left) * self.cell_um, (rows[::2] + self.box.top) * self.cell_um
        runs_um = shapely.box(x_um[::2], y_um, x_um[1::2], y_um + self.cell_um)
        return shapely.union_all(runs_um).simplify(0)  # removes collinear vertices


def sum_neighbors(values: NDArray[np.floating], radius: int) -> NDArray[np.floating]:
    """Sum `values` over the square within `radius` cells of each cell."""
    side = 2 * radius + 1
    return np.asarray(
        cv2.boxFilter(values, -1, (side, side), normalize=False, borderType=cv2.BORDER_CONSTANT), float
    )
