"""Repair of freehand outlines into valid polygons, and conversion to the single rings of DICOM."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import shapely
from shapely import Geometry, MultiPolygon, Polygon

from lymph_dicom.geometry.types import Points
from lymph_dicom.roi import limits
from lymph_dicom.roi.errors import RoiLimitError

Area: TypeAlias = Polygon | MultiPolygon

EDGE_BATCH_SIZE = 4
MAX_UNSMOOTHED_VERTICES = 2_000
MIN_VERTEX_SPACING_UM = 1  # closer vertices record the jitter of a hand or a stylus, not the tissue


def repair_polygons(polygons: Sequence[Sequence[Points]]) -> Area:
    """Return the area that the exterior rings of `polygons` enclose, minus their holes. It may be empty."""
    return merge_polygons(
        [
            _fill_ring(rings[0]) - merge_polygons([_fill_ring(hole) for hole in rings[1:]])
            for rings in polygons
            if rings
        ]
    )


def smooth_ring(ring_um: Points) -> Points:
    """Average neighboring vertices of a long ring until they are MIN_VERTEX_SPACING_UM or more apart.

    The cost of buffering and clipping grows quadratically with the number of spikes that lie side by
    side. Averaging removes them without biasing the area, and leaves the ends of long edges in position.
    """
    limits.validate_count(len(ring_um), limits.MAX_OUTLINE_VERTICES, "vertices in one outline")
    if len(ring_um) <= MAX_UNSMOOTHED_VERTICES:
        return ring_um
    coarse_um = np.array([part.mean(axis=0) for part in np.array_split(ring_um, 500)])
    max_count = max(MAX_UNSMOOTHED_VERTICES, shapely.LinearRing(coarse_um).length / MIN_VERTEX_SPACING_UM)
    while len(ring_um) > max_count:
        lengths_um = np.linalg.norm(np.roll(ring_um, -1, axis=0) - ring_um, axis=1)
        is_short = lengths_um <= 8 * np.median(lengths_um)
        is_mergeable = is_short & np.roll(is_short, 1) & np.roll(is_short, -1)
        firsts = 2 * np.flatnonzero(is_mergeable[:-1:2])
        if len(firsts) < len(ring_um) / 20:
            break
        merged_um = ring_um.copy()
        merged_um[firsts] = (ring_um[firsts] + ring_um[firsts + 1]) / 2
        ring_um = np.delete(merged_um, firsts + 1, axis=0)
    return ring_um


def merge_polygons(areas: Sequence[Area]) -> Area:
    """Return the union of `areas`."""
    return extract_polygons(areas[0] if len(areas) == 1 else shapely.union_all([Polygon(), *areas]))


def extract_polygons(geometry: Geometry) -> Area:
    """Return `geometry` without the lines and points that set operations leave where edges touch."""
    if isinstance(geometry, Polygon):
        return geometry
    parts = [part for part in shapely.get_parts(shapely.get_parts(geometry)) if part.area > 0]
    return MultiPolygon(parts) if len(parts) > 1 else (parts or [Polygon()])[0]


def to_keyhole_rings(area: Area) -> Iterator[Points]:
    """Yield one closed ring per part of `area`. A zero-width slit leads to each hole, wound in reverse."""
    for part in shapely.get_parts(shapely.orient_polygons(area)):
        ring = np.asarray(part.exterior.coords)
        for hole in part.interiors:
            ring = insert_ring(ring, np.asarray(hole.coords)[:-1])
        yield ring


def insert_ring(outline: Points, ring: Points) -> Points:
    """Insert the open `ring` into the closed `outline`, connected by a short zero-width slit."""
    ring_index = _find_nearest_index(ring, outline[_find_nearest_index(outline, ring[0])])
    outline_index = _find_nearest_index(outline, ring[ring_index])
    return np.concatenate(
        [outline[: outline_index + 1], ring[ring_index:], ring[: ring_index + 1], outline[outline_index:]]
    )


def _find_nearest_index(points: Points, point: Points) -> int:
    return int(np.linalg.norm(points - point, axis=1).argmin())


def _fill_ring(ring: Points) -> Area:
    """Fill `ring` by the nonzero winding rule: a loop that overlaps itself is filled, a keyhole is not."""
    if len(ring) < 3:
        return Polygon()
    polygon = Polygon(np.concatenate([ring, ring[:1]]) if len(ring) == 3 else ring)
    if polygon.is_valid:
        return polygon
    closed_ring = np.asarray(polygon.exterior.coords)
    edges = np.stack([closed_ring[:-1], closed_ring[1:]], axis=1)
    edge_tree = shapely.STRtree(shapely.linestrings(edges))
    _validate_intersection_count(edge_tree)
    faces = shapely.get_parts(shapely.polygonize([shapely.union_all(shapely.LineString(closed_ring))]))
    points = shapely.get_coordinates(shapely.point_on_surface(faces))
    return merge_polygons(
        [
            face
            for face, point in zip(faces, points, strict=True)
            if _compute_winding_number(edges, edge_tree, point)
        ]
    )


def _compute_winding_number(edges: Points, edge_tree: shapely.STRtree, point: Points) -> int:
    """Sum the directions of the `edges` that a ray from `point` to the right crosses."""
    edges = edges[edge_tree.query(shapely.LineString([point, (np.finfo(np.float32).max, point[1])]))]
    is_above = edges[:, :, 1] <= point[1]
    start, end = (edges[is_above[:, 0] != is_above[:, 1]] - point).transpose(1, 0, 2)
    direction = np.sign(end[:, 1] - start[:, 1])
    passes_right = np.sign(start[:, 0] * end[:, 1] - start[:, 1] * end[:, 0]) == direction
    return int(direction[passes_right].sum())


def _validate_intersection_count(tree: shapely.STRtree) -> None:
    """Count in small batches, to stop early: a scribble can intersect itself billions of times."""
    edges, crossing_count = tree.geometries, 0
    for start in range(0, len(edges), EDGE_BATCH_SIZE):
        crossing_count += tree.query(edges[start : start + EDGE_BATCH_SIZE], predicate="crosses").shape[1]
        if crossing_count > 2 * limits.MAX_SELF_INTERSECTIONS:  # each is counted from both of its edges
            raise RoiLimitError(
                f"An outline crosses itself more than the limit of {limits.MAX_SELF_INTERSECTIONS:,} times. "
                "Draw around the region instead of shading it."
            )
