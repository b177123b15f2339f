"""The validation report as a PDF."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from reportlab.platypus import Flowable, HRFlowable, Spacer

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
from lymph_dicom.outputs.report.panels import Panel
from lymph_dicom.outputs.report.style import ACCENT_COLOR, BORDER_COLOR, FILL_COLOR, MUTED_COLOR
from lymph_dicom.result import INTENDED_USE
from lymph_dicom.training.validation.text import STATISTIC_HEADINGS, list_statistic_rows

TITLE = "Validation of the nuclear size class"
METHOD = (
    "Each image was analyzed with the unchanged profile, and its verdict compared with its label. Every case "
    "has equal weight. Sensitivity, specificity and kappa exclude indeterminate images. Intervals of "
    "proportions are exact (Clopper-Pearson) for the number of cases; those of kappa are from a Bayesian "
    "bootstrap of cases. The laboratory sets its own acceptance criteria."
)
PANEL_PT = 158
SECTIONS_PER_PAGE, ROWS_PER_PAGE = 3, 45

Report = Mapping[str, Any]


def render_validation_pdf(report: Report, discordant_sections: Sequence[list[Flowable]]) -> bytes:
    """Return the summary page, then `discordant_sections`, then the list of all images."""
    pages = [_build_summary_page(report)]
    for start in range(0, len(discordant_sections), SECTIONS_PER_PAGE):
        sections = discordant_sections[start : start + SECTIONS_PER_PAGE]
        pages.append(
            [
                *_build_heading("Discordant and indeterminate images"),
                *(item for section in sections for item in section),
            ]
        )
    rows = [
        (row["line"], row["case"], row["image"], row["label"], row["verdict"], _format_diameter(row))
        for row in report["results"]
    ]
    omitted_rows = [(row["line"], row["case"], row["image"], row["reason"]) for row in report["omitted"]]
    for title, headings, weights, table_rows in (
        (
            "All scored images",
            ("Line", "Case", "Image", "Label", "Verdict", "Median"),
            (1, 3, 5, 2, 2, 2),
            rows,
        ),
        ("Omitted rows", ("Line", "Case", "Image", "Reason"), (1, 3, 5, 6), omitted_rows),
    ):
        for start in range(0, len(table_rows), ROWS_PER_PAGE):
            pages.append(
                [
                    *_build_heading(title),
                    _build_grid(headings, table_rows[start : start + ROWS_PER_PAGE], weights),
                ]
            )
    for number, page in enumerate(pages, start=1):
        page.insert(0, build_paragraph(f"Page {number} of {len(pages)}", 7, MUTED_COLOR, align_right=True))
    footer = f"{report['software']} · profile {report['profile']} · {report['created_at']} · {INTENDED_USE}"
    return render_pages(
        TITLE,
        datetime.fromisoformat(report["created_at"]),
        pages,
        [build_paragraph(footer, 6.5, MUTED_COLOR)],
    )


def build_discordant_section(row: Report, panels: Sequence[Panel]) -> list[Flowable]:
    """Describe one entry of the report's results. `panels` are compressed now, to bound memory use."""
    counts = ", ".join(f"{count:,} {name}" for name, count in row["counts"].items())
    cells = [
        [
            build_paragraph(panel.title, 7, MUTED_COLOR),
            build_image(panel.image, PANEL_PT),
            build_legend(panel.legend),
        ]
        for panel in panels
    ]
    return [
        build_paragraph(
            f"Case {row['case'][:60]}: labeled {row['label']}, called {row['verdict']}", 9, bold=True
        ),
        build_paragraph(
            f"{row['headline']}. Median diameter: {_format_diameter(row)}. Nuclei: {counts}.", 7.5
        ),
        build_paragraph(f"Line {row['line']}: {row['image']}", 7, MUTED_COLOR, max_length=140),
        build_table([cells], [WIDTH_PT / len(cells)] * len(cells)),
        Spacer(0, 8),
    ]


def _build_summary_page(report: Report) -> list[Flowable]:
    facts = [
        ("Data", f"{report['source']} (manifest SHA-256 {report['manifest_sha256']:.16})"),
        (
            "Scored",
            f"{report['images']:,} images of {report['cases']:,} cases; {len(report['discordant']):,} "
            f"discordant or indeterminate; {len(report['omitted']):,} rows omitted",
        ),
        ("Profile", f"{report['profile']}, vote by {report['vote']}"),
        ("Segmenter", f"{report['model']} (SHA-256 {report['model_sha256']:.16})"),
        *((f"Cut-offs, {name}", _describe_thresholds(values)) for name, values in report["species"].items()),
    ]
    confusion = report["confusion"]
    verdicts = next(iter(confusion.values()))
    confusion_rows = [(label, *counts.values(), sum(counts.values())) for label, counts in confusion.items()]
    diagonal = [
        ("BACKGROUND", (index, index), (index, index), to_pdf_color(FILL_COLOR))
        for index in range(1, len(confusion) + 1)
    ]
    return [
        *_build_heading(TITLE, 16),
        build_table(
            [[build_paragraph(name, 8, MUTED_COLOR), build_paragraph(text)] for name, text in facts],
            [90, WIDTH_PT - 90],
        ),
        *_build_heading("Confusion matrix: images by label (rows) and verdict (columns)"),
        _build_grid(("Label", *verdicts, "Total"), confusion_rows, (1,) * (len(verdicts) + 2), *diagonal),
        *_build_heading("Agreement"),
        _build_grid(STATISTIC_HEADINGS, list_statistic_rows(report), (3, 1, 1.4, 0.6)),
        *_build_heading("Method and limits"),
        *(build_paragraph(text, 7.5) for text in (METHOD, *report["notes"])),
        *_build_heading("Approval"),
        _build_grid(
            ("Name and role", "Decision", "Date", "Signature"),
            [("",) * 4],
            (3, 2, 1.5, 3),
            ("BOTTOMPADDING", (0, 1), (-1, 1), 26),
        ),
    ]


def _describe_thresholds(values: Report) -> str:
    cut_offs = ", ".join(f"{cut_off:.2f}" for cut_off in values["cut_offs_um"])
    status = "Fitted" if values["fitted"] else "Provisional"
    if record := values["calibration"]:
        status += (
            f" on {record['date']} to {record['case_count']} cases; held-out accuracy "
            f"{record['accuracy']:.0%}, lower bound {record['accuracy_lower_bound']:.0%}"
        )
    return f"{cut_offs} µm (reference {values['reference_um']:.2f} µm). {status}."


def _format_diameter(row: Report) -> str:
    return "none" if row["median_diameter_um"] is None else f"{row['median_diameter_um']:.2f} µm"


def _build_heading(text: str, size_pt: float = 9.5) -> list[Flowable]:
    rule = HRFlowable("100%", 0.6, color=to_pdf_color(ACCENT_COLOR), spaceBefore=2, spaceAfter=4)
    return [Spacer(0, 9), build_paragraph(text, size_pt, ACCENT_COLOR, bold=True), rule]


def _build_grid(
    headings: Sequence[str], rows: Sequence[Sequence[object]], weights: Sequence[float], *commands: tuple
) -> Flowable:
    """Return a ruled table whose column widths are proportional to `weights`."""
    cells = [
        [build_paragraph(heading, 7.5, bold=True) for heading in headings],
        *([build_paragraph(str(value), 7.5, max_length=80) for value in row] for row in rows),
    ]
    widths_pt = [WIDTH_PT * weight / sum(weights) for weight in weights]
    style = ("LINEBELOW", *ALL_CELLS, 0.4, to_pdf_color(BORDER_COLOR)), ("LEFTPADDING", *ALL_CELLS, 3)
    return build_table(cells, widths_pt, *style, *commands, padding_pt=2.2)
