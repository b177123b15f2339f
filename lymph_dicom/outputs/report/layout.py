"""ReportLab building blocks. Text is escaped, and set in a font that has its glyphs."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from io import BytesIO
from itertools import groupby
from threading import Lock
from typing import Any
from xml.sax.saxutils import escape

import PIL.Image
from reportlab import rl_config
from reportlab.lib import colors
from reportlab.lib.enums import TA_LEFT, TA_RIGHT
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.ttfonts import TTFont
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Flowable, Image, KeepInFrame, Paragraph, Table

from lymph_dicom import PRODUCT_NAME
from lymph_dicom.outputs.report.style import TEXT_COLOR, Color, get_font_path
from lymph_dicom.outputs.text import truncate_text
from lymph_dicom.utils.text import escape_control_characters

MARGIN_PT = 38
WIDTH_PT = A4[0] - 2 * MARGIN_PT
MAX_FOOTER_PT = 80
ALL_CELLS = (0, 0), (-1, -1)
# DejaVu has no East Asian glyphs. PDF readers supply fonts for these standard names.
EAST_ASIAN_FONTS = {
    "HYGothic-Medium": re.compile("[\u1100-\u11ff\u3130-\u318f\uac00-\ud7af]"),
    "HeiseiKakuGo-W5": re.compile("[\u3000-\u30ff\uff00-\uffef]"),
    "STSong-Light": re.compile("[\u3400-\u9fff\uf900-\ufaff]"),
}

_render_lock = Lock()  # a ReportLab font reads its file through one shared position


def to_pdf_color(color: Color) -> colors.Color:
    return colors.Color(*(channel / 255 for channel in color))


def build_paragraph(
    text: str,
    size_pt: float = 8,
    color: Color = TEXT_COLOR,
    *,
    bold: bool = False,
    align_right: bool = False,
    max_length: int = 2000,
) -> Paragraph:
    return Paragraph(_to_markup(text, max_length), _get_style(size_pt, color, bold, align_right))


def build_legend(entries: Sequence[tuple[str, Color]]) -> Paragraph:
    items = [
        f'<font color="#{bytes(color).hex()}">●</font>&nbsp;{_to_markup(name, 36, "&nbsp;")}'
        for name, color in entries
    ]
    return Paragraph("&nbsp; ".join(items), _get_style(6.5, TEXT_COLOR, False, False))


def build_image(image: PIL.Image.Image, side_length_pt: float, is_photo: bool = True) -> Image:
    """Embed a square `image`, as JPEG if it `is_photo` and losslessly otherwise."""
    buffer = BytesIO()
    image.save(buffer, "JPEG" if is_photo else "BMP", quality=90, subsampling=0)
    buffer.seek(0)
    return Image(buffer, side_length_pt, side_length_pt)


def build_table(
    rows: Sequence[Sequence[Any]], widths_pt: Sequence[float], *commands: tuple, padding_pt: float = 1.5
) -> Table:
    """Return a top-aligned table with vertical `padding_pt` and the extra style `commands`."""
    paddings = {"LEFT": 0, "RIGHT": 0, "TOP": padding_pt, "BOTTOM": padding_pt}
    style = [
        ("VALIGN", *ALL_CELLS, "TOP"),
        ("FONT", *ALL_CELLS, _register_font(bold=False), 1),
        *((f"{side}PADDING", *ALL_CELLS, padding) for side, padding in paddings.items()),
        *commands,
    ]
    return Table(rows, widths_pt, style=style, hAlign="LEFT")


def render_pages(
    title: str, created_at: datetime, pages: Sequence[list[Flowable]], footer: list[Flowable]
) -> bytes:
    """Render each item of `pages` on one A4 page, shrinking it if needed so that no caveat is cut off."""
    file = BytesIO()
    with _render_lock, _use_binary_streams():
        canvas = Canvas(file, A4, invariant=True, initialFontName=_register_font(bold=False), lang="en")
        canvas.setTitle(title)
        canvas.setAuthor(PRODUCT_NAME)
        canvas.setCreator(PRODUCT_NAME)
        canvas.setSubject("")
        canvas.setDateFormatter(lambda *_: f"D:{created_at.astimezone(UTC):%Y%m%d%H%M%S}Z")
        for body in pages:
            footer_frame = KeepInFrame(WIDTH_PT, MAX_FOOTER_PT, footer)
            footer_height_pt = footer_frame.wrapOn(canvas, WIDTH_PT, MAX_FOOTER_PT)[1]
            footer_frame.drawOn(canvas, MARGIN_PT, MARGIN_PT - 12)
            max_height_pt = A4[1] - 2 * MARGIN_PT - footer_height_pt
            body_frame = KeepInFrame(WIDTH_PT, max_height_pt, body)
            height_pt = body_frame.wrapOn(canvas, WIDTH_PT, max_height_pt)[1]
            body_frame.drawOn(canvas, MARGIN_PT, A4[1] - MARGIN_PT - height_pt)
            canvas.showPage()
        canvas.save()
    return file.getvalue()


@contextmanager
def _use_binary_streams() -> Iterator[None]:
    """Suspend ASCII85, which ReportLab encodes in pure Python and configures only per process."""
    previous_value, rl_config.useA85 = rl_config.useA85, 0
    try:
        yield
    finally:
        rl_config.useA85 = previous_value


@cache
def _register_font(*, bold: bool) -> str:
    """Register the bundled font under a name that no other user of ReportLab has, and return the name."""
    name = f"{PRODUCT_NAME}-{'bold' if bold else 'regular'}"
    pdfmetrics.registerFont(TTFont(name, get_font_path(bold)))
    return name


@cache
def _get_style(size_pt: float, color: Color, bold: bool, align_right: bool) -> ParagraphStyle:
    return ParagraphStyle(
        "text",
        fontName=_register_font(bold=bold),
        fontSize=size_pt,
        leading=size_pt * 1.32,
        textColor=to_pdf_color(color),
        alignment=TA_RIGHT if align_right else TA_LEFT,
    )


def _to_markup(text: str, max_length: int, space: str = " ") -> str:
    text = truncate_text(escape_control_characters(" ".join(text.split())), max_length)
    runs = ((name, escape("".join(run), {" ": space})) for name, run in groupby(text, _find_fallback_font))
    return "".join(f'<font name="{name}">{run}</font>' if name else run for name, run in runs)


@cache
def _find_fallback_font(character: str) -> str | None:
    name = next((name for name, pattern in EAST_ASIAN_FONTS.items() if pattern.match(character)), None)
    if name:
        pdfmetrics.registerFont(UnicodeCIDFont(name))
    return name
