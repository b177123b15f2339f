"""Prepares slides and the stored summary of any analysis for the templates."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sqlalchemy import Row
from sqlalchemy.orm import Session

from db.models import Case, Run, Slide
from db.queries import worklist
from lymph_dicom.outputs.histogram import compute_ticks
from lymph_dicom.outputs.text import get_review_action
from lymph_dicom.reasons import ReasonCode
from lymph_dicom.result import INDETERMINATE, MITOTIC_COUNT_AREA_MM2, WITHHELD, Quantity
from lymph_dicom.roi.types import RegionOrigin
from lymph_dicom.service.jobs.verification import list_verdict_choices
from lymph_dicom.utils.text import format_person_name
from lymph_dicom.web.notices import REJECTED_ROI_CODES, Notice, list_slide_notices

Json = dict[str, Any]

INCONCLUSIVE_VERDICTS = (INDETERMINATE, WITHHELD, "unsuitable")  # these contradict no other slide
MAX_CHART_TICKS = 7


@dataclass(frozen=True)
class SlideRow:
    slide: Slide
    status: str
    headline: str
    case_slide_count: int
    has_differing_verdicts: bool
    notices: Sequence[Notice]


@dataclass(frozen=True)
class ClassShare:
    name: str
    color: list[int]
    object_count: int
    percent: float | None  # of the included objects; None for a category that is excluded from the vote


@dataclass(frozen=True)
class Chart:
    """A stacked histogram. Positions are percentages of the plot, from its bottom-left corner."""

    axis_label: str
    bar_width: float
    bars: list[tuple[float, float, float, list[int]]]  # left, bottom, height, color
    cut_offs: list[tuple[float, str]]
    ticks: list[tuple[float, str]]


@dataclass(frozen=True)
class MitosisView:
    description: str
    candidates: list[tuple[list[float], str]]  # position in µm, and "accepted", "rejected" or ""


@dataclass(frozen=True)
class ResultView:
    summary: Json
    review_action: str
    verdict_choices: list[str]
    shares: list[ClassShare]
    measurements: list[tuple[str, str]]  # label, and value with unit
    regions: list[tuple[Json, list[tuple[str, str]]]]
    chart: Chart | None
    mitoses: MitosisView | None
    delivery_counts: dict[tuple[str, str], int]  # by destination and state

    @property
    def is_withheld(self) -> bool:
        return bool(self.summary["verdict"] == WITHHELD)

    @property
    def has_drawn_regions(self) -> bool:
        return all(region["origin"] == RegionOrigin.DRAWN for region in self.summary["regions"])

    @property
    def has_non_lymphoid_tissue(self) -> bool:
        findings = [self.summary, *self.summary["regions"], *self.summary.get("excluded_areas", ())]
        return any(finding.get("reason_code") == ReasonCode.NOT_LYMPHOID for finding in findings)


def format_headline(run: Run | None, notices: Sequence[Notice] = ()) -> str:
    """Return the verdict of `run` with its qualifiers or its verifier, or "" if it has no result."""
    if not (run and run.result):
        return ""
    if run.verified_by:
        return f"{run.result.verdict}, verified by {format_person_name(run.verified_by)}"
    if run.result.verdict == WITHHELD and any(notice.code in REJECTED_ROI_CODES for notice in notices):
        return "Class withheld: no usable region has arrived"
    return run.result.headline


def build_slide_rows(session: Session, matches: Sequence[Row]) -> list[SlideRow]:
    """Add its case's summary and its notices to each (slide, status) of `matches`."""
    slides = [slide for slide, _ in matches]
    slides_by_case = defaultdict(list)
    for slide, _ in worklist.list_case_slides(session, [slide.case for slide in slides]):
        slides_by_case[_get_case_key(slide.case)].append(slide)
    notices = list_slide_notices(session, slides)
    rows = []
    for slide, status in matches:
        case_slides = slides_by_case[_get_case_key(slide.case)]
        headline, has_differing_verdicts = (
            format_headline(slide.current_run, notices[slide.id]),
            _has_differing_verdicts(case_slides),
        )
        rows.append(
            SlideRow(slide, status, headline, len(case_slides), has_differing_verdicts, notices[slide.id])
        )
    return rows


def list_case_rows(session: Session, slide: Slide) -> list[SlideRow]:
    """Return the rows of all slides in the case of `slide`, oldest first."""
    case_key = _get_case_key(slide.case)
    matches = worklist.list_case_slides(session, [slide.case])
    return build_slide_rows(session, [match for match in matches if _get_case_key(match[0].case) == case_key])


def _get_case_key(case: Case) -> Hashable:
    """Some scanners create a study for each slide, so one patient's accession number also defines a case."""
    return (case.patient_id, case.patient_name, case.accession) if case.accession else case.id


def _has_differing_verdicts(slides: Sequence[Slide]) -> bool:
    verdicts_by_analysis = defaultdict(set)
    for slide in slides:
        if (run := slide.current_run) and run.result and run.result.verdict not in INCONCLUSIVE_VERDICTS:
            verdicts_by_analysis[run.analysis].add(run.result.verdict)
    return any(len(verdicts) > 1 for verdicts in verdicts_by_analysis.values())


def build_result_view(run: Run) -> ResultView:
    assert run.result
    summary = run.result.summary
    return ResultView(
        summary=summary,
        review_action=get_review_action(summary["verdict"], run.result.verdict).capitalize(),
        verdict_choices=list_verdict_choices(run.result),
        shares=_compute_shares(summary),
        measurements=_format_measurements(summary, summary),
        regions=[(region, _format_measurements(region, summary)) for region in summary["regions"]],
        chart=summary["histogram"] and _build_chart(summary["histogram"], summary["categories"]),
        mitoses=_build_mitosis_view(run),
        delivery_counts=Counter((delivery.destination, delivery.state) for delivery in run.deliveries),
    )


def _build_mitosis_view(run: Run) -> MitosisView | None:
    result = (run.reviewed_run or run).result
    if not (result and (mitoses := result.summary.get("mitoses"))):
        return None
    positions_um, confirmed_indices = mitoses["positions_um"], run.verified_mitosis_indices
    description = f"{len(positions_um):,} in {mitoses['area_mm2']:.2f} mm²"
    if mitoses["most_active_count"] is not None:
        description += f" ({mitoses['most_active_count']:,} in the most active {MITOTIC_COUNT_AREA_MM2} mm²)"
    decisions = [""] * len(positions_um)
    if confirmed_indices is not None:
        description += f"; {len(confirmed_indices):,} confirmed"
        decisions = ["rejected"] * len(positions_um)
        for index in confirmed_indices:
            decisions[index] = "accepted"
    return MitosisView(f"{description}.", list(zip(positions_um, decisions, strict=True)))


def _compute_shares(summary: Json) -> list[ClassShare]:
    counts = [(category, summary["counts"].get(category["name"], 0)) for category in summary["categories"]]
    included_count = sum(object_count for category, object_count in counts if not category["excluded"])
    return [
        ClassShare(
            category["name"],
            category["colour"],
            object_count,
            100 * object_count / included_count if included_count and not category["excluded"] else None,
        )
        for category, object_count in counts
    ]


def _format_measurements(finding: Json, summary: Json) -> list[tuple[str, str]]:
    quantities = [
        Quantity(key, entry["label"], entry["unit"]) for key, entry in summary["quantities"].items()
    ]
    return [
        (quantity.label, quantity.format_value(finding[quantity.key]))
        for quantity in quantities
        if finding.get(quantity.key) is not None
    ]


def _build_chart(histogram: Json, categories: list[Json]) -> Chart:
    low, high = histogram["low"], histogram["high"]
    counts = np.array([histogram["counts"][category["name"]] for category in categories])
    heights = 100 * counts / max(1, counts.sum(axis=0).max())
    bottoms, bar_width = heights.cumsum(axis=0) - heights, 100 / counts.shape[1]
    quantity = Quantity(histogram["key"], histogram["label"], histogram["unit"])

    def to_percent(value: float) -> float:
        return 100 * (value - low) / (high - low)

    return Chart(
        axis_label=f"{quantity.label} ({quantity.symbol})" if quantity.symbol else quantity.label,
        bar_width=bar_width,
        bars=[
            (column * bar_width, bottoms[row, column], heights[row, column], categories[row]["colour"])
            for row, column in np.argwhere(counts)
        ],
        cut_offs=[(to_percent(value), f"{value:.2f}") for value in histogram["cut_offs"]],
        ticks=[(to_percent(value), f"{value:g}") for value in compute_ticks(low, high, MAX_CHART_TICKS)],
    )
