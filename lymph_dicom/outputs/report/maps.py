"""Overview panels: the regions on the whole slide, and the size map with its hot spots."""

from collections.abc import Sequence

import cv2
import numpy as np
import shapely
from PIL import Image, ImageDraw

from lymph_dicom.geometry.types import Rgb
from lymph_dicom.outputs.report.panels import Panel
from lymph_dicom.outputs.report.style import ACCENT_COLOR, PANEL_PX, TEXT_COLOR, WHITE, Color, load_font
from lymph_dicom.outputs.report.viewport import Viewport, to_pale_gray
from lymph_dicom.result import AnalysisResult, SizeMap
from lymph_dicom.roi.polygons import Area
from lymph_dicom.slides.base import SlideReader

MAX_MARKERS = 40
HOT_SPOT_COLOR = (176, 0, 32)
HATCH_PERIOD_PX = 8


def draw_region_map(result: AnalysisResult, slide: SlideReader) -> Panel:
    """Draw the whole slide with each region outlined and numbered."""
    viewport = Viewport.from_bounds(np.array([0, 0, *slide.size_um]))
    shapes_um = [region.shape_um for region, _ in result.regions]
    image = _draw_markers(viewport, viewport.read_tissue(slide).copy(), shapes_um, ACCENT_COLOR)
    return Panel("Regions on the slide", image)


def draw_size_map(result: AnalysisResult, size_map: SizeMap, slide: SlideReader) -> Panel:
    """Color the regions by local class, hatch the excluded areas and mark the hot spots."""
    shapes_um = [region.shape_um for region, _ in result.regions]
    viewport = Viewport.from_bounds(shapely.total_bounds(shapes_um))
    gray = to_pale_gray(viewport.read_tissue(slide))
    legend = [
        (item.name, item.colour) for item in result.objects.categories if item.name in result.method.classes
    ]
    palette = np.array([dict(legend)[name] for name in result.method.classes], np.uint8)
    categories = _resample_categories(size_map, viewport)
    is_colored = (categories >= 0) & viewport.rasterize_shapes(shapes_um)
    pixels = np.where(is_colored[..., None], cv2.addWeighted(gray, 0.3, palette[categories], 0.7, 0), gray)
    if result.excluded_areas:
        is_excluded = viewport.rasterize_shapes([area.shape_um for area in result.excluded_areas])
        is_hatch = np.indices(is_excluded.shape).sum(axis=0) % HATCH_PERIOD_PX < 3
        pixels[is_excluded] = np.where(is_hatch[is_excluded, None], TEXT_COLOR, gray[is_excluded])
        legend.append(("hatched: left out of the vote", TEXT_COLOR))
    hot_spots_um = [hot_spot.shape_um for hot_spot in result.hot_spots]
    if hot_spots_um:
        legend.append(("hot spot", HOT_SPOT_COLOR))
    image = _draw_markers(viewport, pixels, hot_spots_um, HOT_SPOT_COLOR, prefix="H")
    return Panel("Size map, sampled" if size_map.sampled else "Size map", image, tuple(legend))


def _resample_categories(size_map: SizeMap, viewport: Viewport) -> np.ndarray:
    """Return the class index at each pixel of `viewport`, and -1 outside the map."""
    padded = np.pad(size_map.category, 1, constant_values=-1)
    centers_um = (np.arange(PANEL_PX)[:, None] + 0.5 + [viewport.box.left, viewport.box.top]) * viewport.mpp
    cells = np.floor((centers_um - size_map.origin_um) / size_map.cell_um).astype(int) + 1
    return padded.take(cells[:, 1], axis=0, mode="clip").take(cells[:, 0], axis=1, mode="clip")


def _draw_markers(
    viewport: Viewport, pixels: Rgb, shapes_um: Sequence[Area], color: Color, prefix: str = ""
) -> Image.Image:
    """Outline `shapes_um` on `pixels`, and number the first MAX_MARKERS of them."""
    viewport.draw_outlines(pixels, shapes_um, WHITE, 7)
    viewport.draw_outlines(pixels, shapes_um, color, 3)
    image = viewport.add_scale_bar(pixels)
    draw = ImageDraw.Draw(image)
    for number, shape_um in enumerate(shapes_um[:MAX_MARKERS], 1):
        left, top, right, _ = viewport.to_px(np.reshape(shape_um.bounds, (2, 2))).ravel()
        x, y = viewport.to_px(shapely.get_coordinates(shape_um.representative_point()))[0]
        if right - left < 70:  # the marker would cover the shape
            x, y = right + 16, top - 8
        x, y = np.clip([x, y], 24, PANEL_PX - 24)
        draw.circle((x, y), 19 + 4 * len(prefix), color, WHITE, 2)
        draw.text((x, y), f"{prefix}{number}", WHITE, load_font(21, bold=True), "mm")
    return image
