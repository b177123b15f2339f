"""The picture of a result: its verdict, panels and caveats in one PNG."""

from collections.abc import Iterator, Sequence
from struct import pack
from typing import NamedTuple
from zlib import crc32

import cv2
import numpy as np
from PIL import Image, ImageDraw

from lymph_dicom import PRODUCT_NAME
from lymph_dicom.outputs.mitoses import find_mitotic_count
from lymph_dicom.outputs.report.panels import Panel, Panels
from lymph_dicom.outputs.report.style import MUTED_COLOR, PANEL_PX, TEXT_COLOR, WHITE, Color, load_font
from lymph_dicom.outputs.text import (
    format_key_figures,
    format_review,
    format_run_name,
    get_headline,
    truncate_text,
)
from lymph_dicom.result import AnalysisResult
from lymph_dicom.utils.text import capitalize_first_letter, escape_control_characters

MARGIN_PX, GAP_PX = 48, 36
TEXT_WIDTH_PX = 3 * PANEL_PX + 2 * GAP_PX
SOFTWARE_CHUNK = b"tEXtSoftware\0" + PRODUCT_NAME.encode()
PNG_HEADER_BYTES = 33


class TextLine(NamedTuple):
    text: str
    size_px: int
    color: Color
    bold: bool


def render_png(result: AnalysisResult, panels: Panels) -> bytes:
    """Return the picture of `result`, with `panels` from `draw_panels`."""
    subtitle = (
        f"{result.method.title} · {truncate_text(result.slide.name, 80)} · {format_run_name(result.run)}"
    )
    heading = [
        *_wrap_text(subtitle, 24),
        *_wrap_text(capitalize_first_letter(get_headline(result, result.finding)), 42, TEXT_COLOR, bold=True),
        *_wrap_text(format_key_figures(result), 27, TEXT_COLOR),
    ]
    if mitotic_count := find_mitotic_count(result):
        heading += _wrap_text(mitotic_count.format_sentence(), 27, TEXT_COLOR)
    if verification := result.run.verification:
        review = f"{format_review(result, verification)}: {verification.verdict}"
        heading += _wrap_text(review, 27, TEXT_COLOR, bold=True)
    notes = list(_wrap_text(" ".join(result.caveats), 22))
    row = panels.chart, panels.classes, panels.exclusions or panels.tissue
    legends = [list(_wrap_legend(panel)) for panel in row]
    panels_top = MARGIN_PX + _measure_height(heading) + 66
    legend_top = panels_top + PANEL_PX + 28
    notes_top = legend_top + max((y for legend in legends for _, y, *_ in legend), default=-34) + 40

    size = TEXT_WIDTH_PX + 2 * MARGIN_PX, notes_top + _measure_height(notes) + MARGIN_PX - 10
    image = Image.new("RGB", size, WHITE)
    draw = ImageDraw.Draw(image)
    _draw_lines(draw, heading, MARGIN_PX - 8)
    for index, (panel, legend) in enumerate(zip(row, legends, strict=True)):
        left, title = MARGIN_PX + index * (PANEL_PX + GAP_PX), escape_control_characters(panel.title)
        draw.text((left, panels_top - 16), title, TEXT_COLOR, load_font(24, bold=True), "ls")
        image.paste(panel.image, (left, panels_top))
        for x, y, name, color in legend:
            draw.circle((left + x + 9, legend_top + y), 9, color)
            draw.text((left + x + 26, legend_top + y), name, TEXT_COLOR, load_font(22), "lm")
    _draw_lines(draw, notes, notes_top)
    # OpenCV encodes several times faster than Pillow, but cannot write a text chunk.
    png = cv2.imencode(".png", cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2BGR))[1].tobytes()
    chunk = pack(">I", len(SOFTWARE_CHUNK) - 4) + SOFTWARE_CHUNK + pack(">I", crc32(SOFTWARE_CHUNK))
    return png[:PNG_HEADER_BYTES] + chunk + png[PNG_HEADER_BYTES:]


def _wrap_text(text: str, size_px: int, color: Color = MUTED_COLOR, bold: bool = False) -> Iterator[TextLine]:
    words: list[str] = []
    line_width_px = 0.0
    for word in escape_control_characters(text).split():
        word = truncate_text(word, 48)
        word_width_px = load_font(size_px, bold).getlength(f"{word} ")
        if words and line_width_px + word_width_px > TEXT_WIDTH_PX:
            yield TextLine(" ".join(words), size_px, color, bold)
            words, line_width_px = [], 0
        words.append(word)
        line_width_px += word_width_px
    yield TextLine(" ".join(words), size_px, color, bold)


def _measure_height(lines: Sequence[TextLine]) -> int:
    return sum(round(line.size_px * 1.45) for line in lines)


def _draw_lines(draw: ImageDraw.ImageDraw, lines: Sequence[TextLine], top: int) -> None:
    for line in lines:
        draw.text((MARGIN_PX, top), line.text, line.color, load_font(line.size_px, line.bold))
        top += _measure_height([line])


def _wrap_legend(panel: Panel) -> Iterator[tuple[float, int, str, Color]]:
    """Yield (x, y, name, color) for each legend entry of `panel`."""
    x, y = 0.0, 0
    for name, color in panel.legend:
        name = truncate_text(escape_control_characters(name), 36)
        width = 26 + load_font(22).getlength(name)
        if x and x + width > PANEL_PX:
            x, y = 0, y + 34
        yield x, y, name, color
        x += width + 28
