"""Fonts and colors that the picture and the report share."""

from functools import cache
from pathlib import Path

from PIL import ImageFont

Color = tuple[int, int, int]

TEXT_COLOR = (33, 41, 52)
MUTED_COLOR = (96, 106, 120)
BORDER_COLOR = (217, 222, 229)
FILL_COLOR = (243, 245, 248)
ACCENT_COLOR = (0, 90, 156)
WHITE = (255, 255, 255)

PANEL_PX = 640


def get_font_path(bold: bool = False) -> Path:
    """Return the bundled DejaVu Sans, which covers Latin, Greek and Cyrillic names."""
    return Path(__file__).parent / "fonts" / ("DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf")


@cache
def load_font(size_px: int, bold: bool = False) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(get_font_path(bold), size_px, layout_engine=ImageFont.Layout.BASIC)
