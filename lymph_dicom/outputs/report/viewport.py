"""A square view of the slide, and the primitives that draw tissue, objects and regions into it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
import shapely
from PIL import Image, ImageDraw

from lymph_dicom.geometry.polygons import compute_bounds_um, rasterize_polygons, take_outlines
from lymph_dicom.geometry.types import PixelBox, Points, Rgb
from lymph_dicom.outputs.histogram import round_down_length
from lymph_dicom.outputs.report.style import (
    FILL_COLOR,
    MUTED_COLOR,
    PANEL_PX,
    TEXT_COLOR,
    WHITE,
    Color,
    load_font,
)
from lymph_dicom.result import Detections
from lymph_dicom.roi.polygons import Area
from lymph_dicom.slides.base import SlideReader

MAX_DECODED_PX = 12_000_000  # keeps the cost of a picture independent of the slide's size
FRACTION_BITS = 4  # of OpenCV's fixed-point coordinates


@dataclass(frozen=True)
class Viewport:
    """A box of PANEL_PX × PANEL_PX pixels on the grid of `mpp`."""

    box: PixelBox
    mpp: float

    @classmethod
    def from_center(cls, center_um: Points, side_length_um: float) -> Self:
        mpp = side_length_um / PANEL_PX
        left, top = np.round(center_um / mpp - PANEL_PX / 2)
        return cls(PixelBox(int(left), int(top), PANEL_PX, PANEL_PX), mpp)

    @classmethod
    def from_bounds(cls, bounds_um: Points) -> Self:
        min_um, max_um = np.reshape(bounds_um, (2, 2))
        return cls.from_center((min_um + max_um) / 2, max(*(max_um - min_um), 1))

    def to_px(self, points_um: Points) -> Points:
        return points_um / self.mpp - [self.box.left, self.box.top]

    def read_tissue(self, slide: SlideReader) -> Rgb:
        """Read the pixels. If that is too costly, enlarge a coarser level, or show the extent in gray."""
        mpp = max((level.mpp_x for level in slide.levels if level.mpp_x <= self.mpp), default=self.mpp)
        bounds_um = np.reshape(self.box.to_bounds_um(self.mpp), (2, 2)).clip(0, slide.size_um)
        if np.prod((bounds_um[1] - bounds_um[0]) / mpp) <= MAX_DECODED_PX:
            return slide.tolerate_corruption().read_region(self.box, self.mpp)
        if coarser_mpps := [level.mpp_x for level in slide.levels if level.mpp_x > self.mpp]:
            box = PixelBox.from_bounds(self.box.to_bounds_um(self.mpp), coarser_mpps[0])
            scale = self.mpp / coarser_mpps[0]
            left, top = self.box.left * scale - box.left, self.box.top * scale - box.top
            extent = left, top, left + PANEL_PX * scale, top + PANEL_PX * scale
            image = Image.fromarray(slide.tolerate_corruption().read_region(box, coarser_mpps[0]))
            return np.asarray(
                image.transform(
                    (PANEL_PX, PANEL_PX), Image.Transform.EXTENT, extent, Image.Resampling.BILINEAR
                )
            )
        pixels = np.full((PANEL_PX, PANEL_PX, 3), 255, np.uint8)
        (left, top), (right, bottom) = self.to_px(bounds_um).round().astype(int)
        pixels[top:bottom, left:right] = FILL_COLOR
        return pixels

    def draw_objects(self, tissue: Rgb, objects: Detections, colors: Sequence[Color]) -> Rgb:
        """Return a copy of `tissue` with each object tinted in its category's entry of `colors`."""
        min_um, max_um = compute_bounds_um(objects.outlines)
        left, top, right, bottom = self.box.to_bounds_um(self.mpp)
        indices = np.flatnonzero(((max_um > [left, top]) & (min_um < [right, bottom])).all(axis=1))
        outlines, categories = take_outlines(objects.outlines, indices), objects.category[indices]
        points_px = self.to_px(outlines.points_um)
        labels = rasterize_polygons(
            points_px, outlines.starts, categories.astype(np.uint8) + 1, PANEL_PX, PANEL_PX
        )
        tint = np.array([WHITE, *colors], np.uint8).take(labels, axis=0)
        pixels = np.where(labels[..., None] > 0, cv2.addWeighted(tissue, 0.5, tint, 0.5, 0), tissue)
        if objects.kind == "nucleus":
            rings = np.split(_to_fixed_point(points_px), outlines.starts[1:])
            for ring, category in zip(rings, categories, strict=False):
                cv2.polylines(pixels, [ring], True, colors[category], 1, cv2.LINE_AA, FRACTION_BITS)
        return pixels

    def draw_outlines(self, pixels: Rgb, shapes_um: Sequence[Area], color: Color, width_px: int) -> None:
        """Draw the boundaries of `shapes_um` on `pixels` in place."""
        view_um = shapely.box(*self.box.add_margin(8).to_bounds_um(self.mpp))
        rings = shapely.get_rings(
            shapely.get_parts(shapely.intersection(np.array(shapes_um, object), view_um))
        )
        lines = [
            _to_fixed_point(self.to_px(shapely.get_coordinates(ring))) for ring in rings if not ring.is_empty
        ]
        cv2.polylines(pixels, lines, True, color, width_px, cv2.LINE_AA, FRACTION_BITS)

    def rasterize_shapes(self, shapes_um: Sequence[Area]) -> np.ndarray:
        """Return a mask of the pixels that touch any of `shapes_um`."""
        mask = np.zeros((PANEL_PX, PANEL_PX), np.uint8)
        for shape_um in shapes_um:
            rings = shapely.get_rings(shapely.get_parts(shape_um))
            polygons = [_to_fixed_point(self.to_px(shapely.get_coordinates(ring))) for ring in rings]
            cv2.fillPoly(mask, polygons, 1, shift=FRACTION_BITS)
        return mask.astype(bool)

    def add_scale_bar(self, pixels: Rgb) -> Image.Image:
        """Return `pixels` as an image with a scale bar and a border."""
        image = Image.fromarray(pixels)
        length_um = round_down_length(PANEL_PX * self.mpp / 5)
        label = f"{length_um / 1000:g} mm" if length_um >= 1000 else f"{length_um:g} µm"
        draw, font, y = ImageDraw.Draw(image, "RGBA"), load_font(22), PANEL_PX - 30
        end_x = 24 + length_um / self.mpp
        draw.rounded_rectangle([12, y - 18, end_x + 22 + font.getlength(label), y + 18], 6, (*WHITE, 225))
        draw.rectangle([24, y - 2, end_x - 1, y + 2], TEXT_COLOR)
        draw.text((end_x + 10, y), label, TEXT_COLOR, font, "lm")
        draw.rectangle([0, 0, PANEL_PX - 1, PANEL_PX - 1], outline=(*MUTED_COLOR, 90))
        return image


def to_pale_gray(tissue: Rgb) -> Rgb:
    """Return `tissue` as a background on which any overlay color stands out."""
    return np.asarray(Image.fromarray(tissue).convert("L").convert("RGB")) // 3 + np.uint8(170)


def _to_fixed_point(points_px: Points) -> np.ndarray:
    """Convert to OpenCV's coordinates, whose origin is the center of the first pixel."""
    return ((points_px - 0.5) * 2**FRACTION_BITS).round().astype(np.int32)
