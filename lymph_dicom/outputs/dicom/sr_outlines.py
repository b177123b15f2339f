"""The single closed polygon that a viewer draws for each measurement group of the SR."""

import shapely

from lymph_dicom.geometry.types import Points
from lymph_dicom.result import AnalysisResult
from lymph_dicom.roi.polygons import Area, insert_ring

MAX_POINTS = 1000
FRAME_MARGIN_UM = 10


def compute_frame_um(result: AnalysisResult) -> Area:
    """Return a box around all regions, which stands for the slide."""
    bounds_um = shapely.total_bounds([region.shape_um for region, _ in result.regions])
    frame_um = shapely.box(*bounds_um).buffer(FRAME_MARGIN_UM, join_style="mitre")
    return frame_um & shapely.box(0, 0, *result.slide.size_um)


def compute_outline_um(shape_um: Area, run_number: int, depth: int) -> Points:
    """Return one closed ring just inside `shape_um`.

    Slim drops an outline that equals one already loaded, such as the ROI or an earlier run's. The inset,
    a fraction of a micrometer, therefore depends on `run_number`, and on `depth` for nested shapes.
    """
    inset_um = 0.3 + 0.1 * depth + 0.01 * (run_number % 10)
    # The first simplification bounds the cost of the buffer, which can be quadratic.
    simplified = _simplify_area(
        _simplify_area(shape_um, 4 * MAX_POINTS).buffer(-inset_um, join_style="mitre"), MAX_POINTS
    )
    if simplified.is_empty:  # a sliver, or many tiny parts
        simplified = shape_um.envelope.buffer(inset_um, join_style="mitre")
    rings = shapely.get_rings(shapely.get_parts(shapely.orient_polygons(simplified)))
    outline_um, *other_rings_um = (shapely.get_coordinates(ring) for ring in rings)
    for ring_um in other_rings_um:  # a DICOM polygon has no holes and one part
        outline_um = insert_ring(outline_um, ring_um[:-1])
    return outline_um


def _simplify_area(area_um: Area, max_points: int) -> Area:
    simplified, tolerance_um = area_um, 0.1
    while shapely.get_num_coordinates(simplified) > max_points:
        simplified = area_um.simplify(tolerance_um, preserve_topology=False)
        tolerance_um *= 2
    return simplified
