"""The PDF report."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime

from reportlab.platypus import Flowable, HRFlowable, Spacer

from lymph_dicom import PRODUCT_NAME
from lymph_dicom.outputs.mitoses import find_mitotic_count
from lymph_dicom.outputs.report.gallery import build_gallery
from lymph_dicom.outputs.report.layout import (
    ALL_CELLS,
    WIDTH_PT,
    build_image,
    build_legend,
    build_paragraph,
    build_table,
    render_pages,
    to_pdf_color,
)
from lymph_dicom.outputs.report.maps import draw_region_map, draw_size_map
from lymph_dicom.outputs.report.panels import Panel, Panels
from lymph_dicom.outputs.report.style import ACCENT_COLOR, BORDER_COLOR, FILL_COLOR, MUTED_COLOR
from lymph_dicom.outputs.text import (
    NOT_APPLICABLE_NOTE,
    format_key_figures,
    format_review,
    format_run_name,
    get_headline,
    is_superseded,
)
from lymph_dicom.result import REVIEWER_VERDICTS, AnalysisResult, Finding
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.slides.dicom.reader import DicomReader
from lymph_dicom.utils.text import capitalize_first_letter, format_person_name

GAP_PT = 12
PANEL_PT = (WIDTH_PT - 2 * GAP_PT) / 3
MAX_MEASUREMENTS_IN_COLUMN = 18
MAX_REGION_ROWS = 12
MAX_HOT_SPOT_ROWS = 5


def render_pdf(result: AnalysisResult, slide: SlideReader, panels: Panels, laboratory: str = "") -> bytes:
    """Return the report of `result`. The lines of `laboratory` head each page.

    Mitotic figures are on a second page.
    """
    size_map = result.size_map and draw_size_map(result, result.size_map, slide)
    overview = [
        _build_panel(panel)
        for panel in (size_map or panels.exclusions, draw_region_map(result, slide))
        if panel
    ]
    is_short = len(result.counts) + len(result.measurements) <= MAX_MEASUREMENTS_IN_COLUMN
    measurements = [
        _build_title("Measurements of the slide"),
        _build_measurement_table(result.finding, 1 if is_short else 3),
    ]
    pages = [
        [
            [_build_verdict_box(result), Spacer(0, 6), _build_notes(result)],
            [_build_row([_build_panel(panel) for panel in (panels.classes, panels.tissue, panels.chart)])],
            [_build_row([*overview, measurements])]
            if is_short
            else [_build_row(overview), Spacer(0, 6), *measurements],
            _build_region_table(result),
        ]
    ]
    if (mitotic_count := find_mitotic_count(result)) and len(mitotic_count.positions_um):
        pages.append([build_gallery(mitotic_count, slide)])
    bodies = [
        [
            flowable
            for section in (_build_heading(result, laboratory), [_build_case_table(slide)], *sections)
            for flowable in (*section, Spacer(0, 6))
        ]
        for sections in pages
    ]
    title = f"{result.method.title}, {format_run_name(result.run)}"
    return render_pages(title, result.run.created_at, bodies, _build_footer(result))


def _build_title(text: str) -> Flowable:
    return build_paragraph(text, 8, bold=True, max_length=60)


def _build_heading(result: AnalysisResult, laboratory: str) -> list[Flowable]:
    name, *address = [line for line in laboratory.splitlines() if line.strip()] or [""]
    letterhead = [
        build_paragraph(name, 10, bold=True, max_length=200),
        build_paragraph(" · ".join(address), 7.5, MUTED_COLOR, max_length=400),
        Spacer(0, 6),
    ]
    title = build_paragraph(result.method.title, 16, ACCENT_COLOR, bold=True, max_length=80)
    run = [
        build_paragraph(capitalize_first_letter(format_run_name(result.run)), bold=True, align_right=True),
        build_paragraph(_format_time(result.run.created_at), 7.5, MUTED_COLOR, align_right=True),
    ]
    return [
        *(letterhead if name else []),
        build_table([[title, run]], [WIDTH_PT - 140, 140]),
        HRFlowable(
            WIDTH_PT, 0.8, hAlign="LEFT", color=to_pdf_color(ACCENT_COLOR), spaceBefore=4, spaceAfter=0
        ),
    ]


def _build_case_table(slide: SlideReader) -> Flowable:
    cells = [
        [build_paragraph(name, 6.5, MUTED_COLOR), build_paragraph(value or "not stated", 8.5, max_length=200)]
        for name, value in _list_case_fields(slide).items()
    ]
    rows = [cells[start : start + 3] for start in range(0, len(cells), 3)]
    widths_pt = [PANEL_PT + GAP_PT] * (len(rows[0]) - 1) + [PANEL_PT]
    return build_table(rows, widths_pt, ("RIGHTPADDING", (0, 0), (-2, -1), GAP_PT), padding_pt=2)


def _list_case_fields(slide: SlideReader) -> dict[str, str]:
    if not isinstance(slide, DicomReader):
        return {"Slide": slide.name, "Species": slide.species or ""}
    header = slide.levels[0].headers[0]

    def get_text(keyword: str) -> str:
        return str(header.get(keyword) or "")

    birth_date = _format_date(get_text("PatientBirthDate"))
    description = [slide.species, get_text("PatientBreedDescription"), get_text("PatientSex"), birth_date]
    return {
        "Patient": format_person_name(get_text("PatientName")),
        "Patient ID": get_text("PatientID"),
        "Species, sex and birth": ", ".join(filter(None, description)),
        "Slide": get_text("ContainerIdentifier") or slide.name,
        "Accession number": get_text("AccessionNumber"),
        "Study date": _format_date(get_text("StudyDate")),
    }


def _format_date(dicom_date: str) -> str:
    return f"{dicom_date[:4]}-{dicom_date[4:6]}-{dicom_date[6:]}" if len(dicom_date) == 8 else dicom_date


def _format_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M %Z}"


def _build_verdict_box(result: AnalysisResult) -> Flowable:
    headline, verification = (
        capitalize_first_letter(get_headline(result, result.finding)),
        result.run.verification,
    )
    lines = [
        build_paragraph(headline, 15 if len(headline) < 50 and not verification else 11, bold=True),
        Spacer(0, 3),
        build_paragraph(format_key_figures(result), 8.5),
    ]
    if calibration := result.method.parameters.get("calibration"):
        lines.append(
            build_paragraph(f"Validation of the profile {result.method.profile}: {calibration}", 8.5)
        )
    mitotic_count = find_mitotic_count(result)
    mitosis_lines = [build_paragraph(mitotic_count.format_sentence(), 8.5)] if mitotic_count else []
    if not (mitotic_count and mitotic_count.is_confirmed):
        lines, mitosis_lines = [*lines, *mitosis_lines], []
    if verification:
        signature = [
            format_review(result, verification),
            verification.organization,
            _format_time(verification.verified_at),
        ]
        lines = [
            build_paragraph(", ".join(filter(None, signature)), 7.5, MUTED_COLOR),
            build_paragraph(capitalize_first_letter(verification.verdict), 15, bold=True),
            *mitosis_lines,
            build_paragraph(verification.comment, 8.5),
            build_paragraph(NOT_APPLICABLE_NOTE if verification.verdict in REVIEWER_VERDICTS else "", 8.5),
            Spacer(0, 6),
            build_paragraph("The algorithm's verdict", 7.5, MUTED_COLOR),
            *lines,
        ]
    return build_table(
        [[lines]],
        [WIDTH_PT],
        ("BACKGROUND", *ALL_CELLS, to_pdf_color(FILL_COLOR)),
        ("LINEBEFORE", *ALL_CELLS, 2.5, to_pdf_color(ACCENT_COLOR), "butt"),
        ("LEFTPADDING", *ALL_CELLS, 12),
        ("RIGHTPADDING", *ALL_CELLS, 12),
        padding_pt=8,
    )


def _build_notes(result: AnalysisResult) -> Flowable:
    rows = [[build_paragraph("•", 7.5, MUTED_COLOR), build_paragraph(note, 7.5)] for note in result.caveats]
    return build_table(rows, [12, WIDTH_PT - 12], padding_pt=0.6)


def _build_panel(panel: Panel) -> list[Flowable]:
    image = build_image(panel.image, PANEL_PT, panel.is_photo)
    return [_build_title(panel.title), Spacer(0, 3), image, Spacer(0, 3), build_legend(panel.legend)]


def _build_row(cells: Sequence[list[Flowable]]) -> Flowable:
    """Set up to three `cells` side by side."""
    widths_pt = [PANEL_PT + GAP_PT, PANEL_PT + GAP_PT, PANEL_PT]
    return build_table([[*cells, *[""] * (3 - len(cells))]], widths_pt, padding_pt=0)


def _build_measurement_table(finding: Finding, column_count: int) -> Flowable:
    """List the counts and measurements of `finding` in column-major order."""
    figures = [(f"Count, {name}", f"{count:,}") for name, count in finding.counts.items()]
    figures += [
        (quantity.label, quantity.format_value(value)) for quantity, value in finding.measurements.items()
    ]
    entries = [
        [
            build_paragraph(label, 7, MUTED_COLOR, max_length=64),
            build_paragraph(value, 7, align_right=True),
            "",
        ]
        for label, value in figures
    ]
    row_count = max(-(-len(entries) // column_count), 1)
    entries += [["", "", ""]] * (column_count * row_count - len(entries))
    rows = [[cell for entry in entries[row::row_count] for cell in entry][:-1] for row in range(row_count)]
    return build_table(rows, ([PANEL_PT - 44, 44, GAP_PT] * column_count)[:-1], padding_pt=1)


def _build_region_table(result: AnalysisResult) -> list[Flowable]:
    """List the first hot spots, and the regions, preferring those whose verdict differs from the slide's."""
    findings = [finding for _, finding in result.regions]
    order = sorted(range(len(findings)), key=lambda index: findings[index].verdict == result.finding.verdict)
    entries = [
        (str(index + 1), result.regions[index][0].label, findings[index])
        for index in sorted(order[:MAX_REGION_ROWS])
    ]
    entries += [
        (f"H{number}", f"Hot spot, {hot_spot.area_mm2:.2f} mm²", hot_spot.finding)
        for number, hot_spot in enumerate(result.hot_spots[:MAX_HOT_SPOT_ROWS], 1)
    ]
    quantity = next(iter(result.finding.measurements), None)
    titles = ["", "Region", "Verdict", "Found", quantity.label if quantity else ""]
    rows = [
        [
            build_paragraph(title, 6.5, MUTED_COLOR, align_right=column > 2, max_length=32)
            for column, title in enumerate(titles)
        ]
    ]
    for number, label, finding in entries:
        value = "–"
        if quantity and quantity in finding.measurements:
            value = quantity.format_value(finding.measurements[quantity])
        rows.append(
            [
                build_paragraph(number, 7, ACCENT_COLOR, bold=True),
                build_paragraph(label, 7, max_length=64),
                build_paragraph(capitalize_first_letter(get_headline(result, finding)), 7, max_length=160),
                build_paragraph(f"{sum(finding.counts.values()):,}", 7, align_right=True),
                build_paragraph(value, 7, align_right=True),
            ]
        )
    table = build_table(
        rows,
        [24, 150, WIDTH_PT - 300, 46, 80],
        ("LINEBELOW", *ALL_CELLS, 0.4, to_pdf_color(BORDER_COLOR)),
        ("RIGHTPADDING", (1, 0), (2, -1), 5),
        padding_pt=1.4,
    )
    remarks = []
    if unlisted := Counter(
        "measured" if is_superseded(result, findings[index]) else findings[index].verdict
        for index in order[MAX_REGION_ROWS:]
    ):
        totals = ", ".join(f"{count} {verdict}" for verdict, count in unlisted.most_common())
        remarks.append(f"And {unlisted.total()} more: {totals}.")
    if len(result.hot_spots) > MAX_HOT_SPOT_ROWS:
        remarks.append(f"There are {len(result.hot_spots)} hot spots in all.")
    return [table, Spacer(0, 3), build_paragraph(" ".join(remarks), 7, MUTED_COLOR)]


def _build_footer(result: AnalysisResult) -> list[Flowable]:
    method = result.method
    settings = {"analysis": method.analysis, "profile": method.profile, **method.parameters}
    settings_text = " · ".join(
        f"{name} {value}" for name, value in settings.items() if value and name != "calibration"
    )
    model = [f"model {method.model_name}", method.model_sha256 and f"SHA-256 {method.model_sha256}"]
    return [
        HRFlowable("100%", 0.4, color=to_pdf_color(BORDER_COLOR), spaceAfter=3),
        build_paragraph(f"{PRODUCT_NAME} {method.software_version} · {settings_text}", 6.5, MUTED_COLOR),
        build_paragraph(" · ".join(filter(None, model)), 6.5, MUTED_COLOR),
    ]
