"""The histogram with its cut-offs, and the bar chart for an analysis without a histogram."""

import numpy as np
from PIL import Image, ImageDraw

from lymph_dicom.outputs.histogram import BIN_COUNT, compute_histogram, compute_ticks
from lymph_dicom.outputs.report.style import BORDER_COLOR, MUTED_COLOR, PANEL_PX, TEXT_COLOR, WHITE, load_font
from lymph_dicom.outputs.text import truncate_text
from lymph_dicom.result import AnalysisResult, Detections, Histogram
from lymph_dicom.utils.text import escape_control_characters

FONT_SIZE_PX = 23
TOP_PX, BOTTOM_PX, RIGHT_PX = 44, PANEL_PX - 76, PANEL_PX - 14
MAX_BARS = 10


def draw_histogram(objects: Detections, histogram: Histogram) -> Image.Image:
    """Draw the distribution of `histogram.quantity`, stacked by category."""
    bins = compute_histogram(objects, histogram)
    max_count = max(bins.counts.sum(axis=0).max() * 1.04, 4)
    image = Image.new("RGB", (PANEL_PX, PANEL_PX), WHITE)
    draw, font, small_font = ImageDraw.Draw(image), load_font(FONT_SIZE_PX), load_font(20)
    left_px = round(font.getlength(f"{max_count:,.0f}")) + 14

    def to_x(value: float) -> float:
        return left_px + (value - bins.low) / (bins.high - bins.low) * (RIGHT_PX - left_px)

    def to_y(count: float) -> float:
        return BOTTOM_PX - count / max_count * (BOTTOM_PX - TOP_PX)

    for count in compute_ticks(0, max_count, 5):
        draw.line([left_px, to_y(count), RIGHT_PX, to_y(count)], BORDER_COLOR)
        draw.text((left_px - 10, to_y(count)), f"{count:,.0f}", MUTED_COLOR, font, "rm")
    edges_px, totals = np.linspace(left_px, RIGHT_PX, BIN_COUNT + 1).round(), bins.counts.cumsum(axis=0)
    for row, column in np.argwhere(bins.counts):
        top, bottom = to_y(totals[row, column]), to_y(totals[row, column] - bins.counts[row, column])
        box = [edges_px[column] + 1, top, edges_px[column + 1] - 1, bottom]
        draw.rectangle(box, objects.categories[row].colour)
    draw.line([left_px, BOTTOM_PX, RIGHT_PX, BOTTOM_PX], MUTED_COLOR, 2)
    for value in compute_ticks(bins.low, bins.high, 7):
        draw.line([to_x(value), BOTTOM_PX, to_x(value), BOTTOM_PX + 7], MUTED_COLOR, 2)
        draw.text((to_x(value), BOTTOM_PX + 12), f"{value:g}", MUTED_COLOR, font, "ma")
    quantity = histogram.quantity
    title = f"{quantity.label} ({quantity.symbol})" if quantity.symbol else quantity.label
    draw.text(
        ((left_px + RIGHT_PX) / 2, PANEL_PX - 2), escape_control_characters(title), TEXT_COLOR, font, "md"
    )

    min_label_x = 0.0  # keeps the labels of close cut-offs from overlapping
    for cut_off in sorted(histogram.cut_offs):
        x, label = to_x(cut_off), f"{cut_off:.2f}"
        for y in range(TOP_PX - 10, BOTTOM_PX - 8, 16):
            draw.line([x, y, x, y + 8], TEXT_COLOR, 2)
        width = small_font.getlength(label)
        label_x = min(max(x - width / 2, min_label_x), PANEL_PX - width)
        draw.text((label_x, TOP_PX - 16), label, TEXT_COLOR, small_font, "ls")
        min_label_x = label_x + width + 10
    return image


def draw_bar_chart(result: AnalysisResult) -> Image.Image:
    """Draw the slide's counts of its most frequent categories."""
    counts = result.finding.counts
    colors = {category.name: category.colour for category in result.objects.categories}
    names = sorted(counts, key=counts.__getitem__, reverse=True)[:MAX_BARS]
    max_count = max([1, *counts.values()])
    row_px = min(96, PANEL_PX // max(len(names), 1))
    image = Image.new("RGB", (PANEL_PX, PANEL_PX), WHITE)
    draw, font = ImageDraw.Draw(image), load_font(FONT_SIZE_PX)
    for row, name in enumerate(names):
        top, bottom = row * row_px + 32, (row + 1) * row_px - row_px // 5
        draw.text((0, top - 8), truncate_text(escape_control_characters(name), 36), TEXT_COLOR, font, "ls")
        draw.text((RIGHT_PX, top - 8), f"{counts[name]:,}", MUTED_COLOR, font, "rs")
        draw.rectangle([0, top, RIGHT_PX * counts[name] / max_count, bottom], colors.get(name, MUTED_COLOR))
    return image
