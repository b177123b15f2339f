"""Assignment of objects to regions. An object belongs to every region that contains its centroid."""

from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import NDArray

from lymph_dicom.geometry.types import Points
from lymph_dicom.roi.types import Region

Indices = NDArray[np.intp]


def merge_region_shapes(regions: Sequence[Region]) -> shapely.Geometry:
    return shapely.union_all([region.shape_um for region in regions])


def find_objects_by_region(regions: Sequence[Region], centroid_um: Points) -> list[Indices]:
    """Return the indices of the objects in each region."""
    return [np.flatnonzero(shapely.intersects_xy(region.shape_um, centroid_um)) for region in regions]


def find_first_regions(indices_by_region: Sequence[Indices], object_count: int) -> Indices:
    """Return, for each object, the index of the first region that contains it."""
    region_indices = np.zeros(object_count, np.intp)
    for region_index in reversed(range(len(indices_by_region))):
        region_indices[indices_by_region[region_index]] = region_index
    return region_indices
