"""The report's page of mitotic figures."""

from PIL import Image, ImageDraw
from reportlab.platypus import Flowable, Spacer

from lymph_dicom.geometry.types import PixelBox, Points
from lymph_dicom.outputs.mitoses import MITOSIS_COLOR, MitoticCount
from lymph_dicom.outputs.report.layout import WIDTH_PT, build_image, build_paragraph, build_table
from lymph_dicom.outputs.report.style import MUTED_COLOR
from lymph_dicom.slides.base import SlideReader

COLUMN_COUNT = 7
MAX_FIGURES = 49
CROP_PX = 128
CROP_MPP = 0.25
GAP_PT = 5


def build_gallery(count: MitoticCount, slide: SlideReader) -> list[Flowable]:
    """Show up to MAX_FIGURES of the figures in `count`, which must have at least one."""
    cell_pt = (WIDTH_PT + GAP_PT) / COLUMN_COUNT - 0.1
    cells = [
        [
            build_image(_read_crop(slide, position_um), cell_pt - GAP_PT),
            build_paragraph(f"x {position_um[0]:.0f}, y {position_um[1]:.0f}", 6, MUTED_COLOR),
        ]
        for position_um in count.positions_um[:MAX_FIGURES]
    ]
    caption = f"Each image is {CROP_PX * CROP_MPP:g} µm wide. Positions are in µm from the image's corner."
    if len(cells) < len(count.positions_um):
        caption = f"{len(cells)} of {len(count.positions_um):,} are shown, most probable first. {caption}"
    cells += [[]] * (-len(cells) % COLUMN_COUNT)
    rows = [cells[start : start + COLUMN_COUNT] for start in range(0, len(cells), COLUMN_COUNT)]
    return [
        build_paragraph(count.format_sentence(), 9, bold=True),
        build_paragraph(caption, 7.5, MUTED_COLOR),
        Spacer(0, 6),
        build_table(rows, [cell_pt] * (COLUMN_COUNT - 1) + [cell_pt - GAP_PT], padding_pt=2),
    ]


def _read_crop(slide: SlideReader, position_um: Points) -> Image.Image:
    """Read the tissue around `position_um`, and circle the figure without covering it."""
    left, top = (round(value_um / CROP_MPP) - CROP_PX // 2 for value_um in position_um)
    box = PixelBox(left, top, CROP_PX, CROP_PX)
    image = Image.fromarray(slide.tolerate_corruption().read_region(box, CROP_MPP))
    ImageDraw.Draw(image).circle((CROP_PX / 2, CROP_PX / 2), CROP_PX / 3, outline=MITOSIS_COLOR)
    return image
