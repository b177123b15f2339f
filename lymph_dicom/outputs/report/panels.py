"""The square panels that make up the picture and the report."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely
from PIL import Image

from lymph_dicom.geometry.types import Points, Rgb
from lymph_dicom.outputs.report.charts import draw_bar_chart, draw_histogram
from lymph_dicom.outputs.report.style import PANEL_PX, TEXT_COLOR, Color
from lymph_dicom.outputs.report.viewport import Viewport, to_pale_gray
from lymph_dicom.result import AnalysisResult
from lymph_dicom.roi.polygons import Area
from lymph_dicom.slides.base import SlideReader

MAX_CLOSE_UP_UM = 160  # in a wider view, nuclei are too small to assess
# No class uses these colors, and they differ in lightness.
INCLUDED_COLOR, EXCLUDED_COLOR = (58, 72, 92), (240, 70, 160)


@dataclass(frozen=True)
class Panel:
    title: str
    image: Image.Image
    legend: tuple[tuple[str, Color], ...] = ()
    is_photo: bool = True  # a photo is compressed as JPEG in the PDF


class Panels(NamedTuple):
    chart: Panel
    classes: Panel  # the close-up with outlines
    tissue: Panel  # the same close-up without them
    exclusions: Panel | None  # None if no category is excluded


def draw_panels(result: AnalysisResult, slide: SlideReader) -> Panels:
    """Draw the chart and the close-ups of `result`."""
    objects, categories = result.objects, result.objects.categories
    viewport, location = _select_close_up(result)
    tissue = viewport.read_tissue(slide)

    def draw_overlay(background: Rgb, colors: list[Color]) -> Image.Image:
        pixels = viewport.draw_objects(background, objects, colors)
        viewport.draw_outlines(pixels, [region.shape_um for region, _ in result.regions], TEXT_COLOR, 1)
        return viewport.add_scale_bar(pixels)

    if histogram := result.histogram:
        title = f"{histogram.quantity.label}, with cut-offs"
        chart = Panel(title, draw_histogram(objects, histogram), is_photo=False)
    else:
        chart = Panel("Counts", draw_bar_chart(result), is_photo=False)
    classes = Panel(
        f"Classes{location}",
        draw_overlay(tissue, [category.colour for category in categories]),
        tuple((category.name, category.colour) for category in categories),
    )
    plain = Panel("The same, without outlines", viewport.add_scale_bar(tissue))
    if not any(category.excluded for category in categories):
        return Panels(chart, classes, plain, None)
    exclusions = Panel(
        "Kept and excluded",
        draw_overlay(
            to_pale_gray(tissue), [EXCLUDED_COLOR if item.excluded else INCLUDED_COLOR for item in categories]
        ),
        (("kept", INCLUDED_COLOR), ("excluded", EXCLUDED_COLOR)),
    )
    return Panels(chart, classes, plain, exclusions)


def _select_close_up(result: AnalysisResult) -> tuple[Viewport, str]:
    """Return the viewport of the close-up, and a suffix for its title.

    It shows the first hot spot, or else the region with the most objects among those with the slide's
    verdict. For tissue, it shows all regions if they fill enough of the view.
    """
    objects = result.objects
    if result.hot_spots:
        hot_spot = result.hot_spots[0]
        centroids_um = objects.centroid_um[shapely.contains_xy(hot_spot.shape_um, objects.centroid_um)]
        return _fit_viewport(hot_spot.shape_um, centroids_um, MAX_CLOSE_UP_UM)[0], ", in hot spot 1"
    shapes_um = [region.shape_um for region, _ in result.regions]
    overview = Viewport.from_bounds(shapely.total_bounds(shapes_um))
    if objects.kind == "tissue" and shapely.area(shapes_um).sum() > 0.05 * (PANEL_PX * overview.mpp) ** 2:
        return overview, ""
    object_counts = np.bincount(objects.region, minlength=len(result.regions))
    index = max(
        range(len(result.regions)),
        key=lambda index: (result.regions[index][1].verdict == result.finding.verdict, object_counts[index]),
    )
    max_side_um = np.inf if objects.kind == "tissue" else MAX_CLOSE_UP_UM
    viewport, is_partial = _fit_viewport(
        shapes_um[index], objects.centroid_um[objects.region == index], max_side_um
    )
    return viewport, f", in {'part of ' if is_partial else ''}region {index + 1}"


def _fit_viewport(shape_um: Area, centroids_um: Points, max_side_um: float) -> tuple[Viewport, bool]:
    """Return a view of `shape_um` that contains some of `centroids_um`, and whether it shows only a part."""
    min_um, max_um = np.reshape(shape_um.bounds, (2, 2))
    side_length_um = min(max(*(max_um - min_um), 1), max_side_um)
    center_um = (min_um + max_um) / 2
    if len(centroids_um):
        # The center of a ring-shaped or sampled region can be empty, so move to the nearest objects.
        nearest_um = centroids_um[np.linalg.norm(centroids_um - center_um, axis=1).argmin()]
        is_nearby = (np.abs(centroids_um - nearest_um) < side_length_um).all(axis=1)
        max_shift_um = np.maximum(max_um - min_um - side_length_um, 0) / 2
        center_um = (
            centroids_um[is_nearby].mean(axis=0).clip(center_um - max_shift_um, center_um + max_shift_um)
        )
    return Viewport.from_center(center_um, side_length_um), max(max_um - min_um) > side_length_um
