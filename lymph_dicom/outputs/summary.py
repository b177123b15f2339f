"""The JSON summary of a result, which `analyze --json` prints. All its keys are public."""

from typing import Any

from lymph_dicom.outputs.histogram import compute_histogram
from lymph_dicom.outputs.text import get_headline
from lymph_dicom.result import AnalysisResult, Detections, Finding, Histogram, Mitoses, Verification

Json = dict[str, Any]


def build_summary(result: AnalysisResult) -> Json:
    """Return the figures of `result` as JSON values. The slide is not read."""
    method, run, size_map = result.method, result.run, result.size_map
    findings = [result.finding, *(finding for _, finding in result.regions)]
    quantities = [quantity for finding in findings for quantity in finding.measurements]
    # Scripts rely on these keys, so they are null and not absent where nothing could be measured.
    required_keys = ["median_diameter_um"] if result.objects.kind == "nucleus" else []
    null_values = dict.fromkeys([*required_keys, *(quantity.key for quantity in quantities)])
    return {
        **_summarize_finding(result, result.finding, null_values),
        "regions": [
            {
                "number": number,
                "label": region.label,
                "origin": region.origin.value,
                **_summarize_finding(result, finding, null_values),
            }
            for number, (region, finding) in enumerate(result.regions, 1)
        ],
        "hot_spots": [
            {
                **_summarize_finding(result, hot_spot.finding, {}),
                "center_um": [round(value, 1) for value in hot_spot.center_um],
                "area_mm2": _round_value(hot_spot.area_mm2),
            }
            for hot_spot in result.hot_spots
        ],
        "size_map": size_map and {"cell_um": float(size_map.cell_um), "sampled": bool(size_map.sampled)},
        "excluded_areas": [
            {
                "reason": area.reason.text,
                "reason_code": area.reason.code.value,
                "area_mm2": _round_value(area.shape_um.area / 1e6),
            }
            for area in result.excluded_areas
        ],
        "mitoses": result.mitoses and _summarize_mitoses(result.mitoses, run.verification),
        "fields_chosen_automatically": result.has_automatic_regions,
        "notes": list(result.caveats),
        "categories": [
            {"name": category.name, "colour": list(category.colour), "excluded": category.excluded}
            for category in result.objects.categories
        ],
        "quantities": {
            quantity.key: {"label": quantity.label, "unit": quantity.unit} for quantity in quantities
        },
        "histogram": result.histogram and _summarize_histogram(result.objects, result.histogram),
        "slide": result.slide.name,
        "analysis": method.analysis,
        "title": method.title,
        "model": {"name": method.model_name, "sha256": method.model_sha256},
        "profile": method.profile,
        "parameters": dict(method.parameters),
        "version": method.software_version,
        "run": {
            "number": run.number,
            "key": run.key,
            "created_at": run.created_at.isoformat(),
            "replaces": run.predecessor.run_number if run.predecessor else None,
        },
        "verification": run.verification and _summarize_verification(run.verification),
    }


def _summarize_finding(result: AnalysisResult, finding: Finding, null_values: dict[str, None]) -> Json:
    return {
        "verdict": finding.verdict,
        "headline": get_headline(result, finding),
        "reason": finding.reason,
        "reason_code": finding.reason_code and finding.reason_code.value,
        "count_vote": finding.count_vote or None,
        "provisional": bool(finding.provisional),
        "borderline": bool(finding.borderline),
        "counts": {name: int(count) for name, count in finding.counts.items()},
        **null_values,
        **{quantity.key: _round_value(value) for quantity, value in finding.measurements.items()},
    }


def _summarize_mitoses(mitoses: Mitoses, verification: Verification | None) -> Json:
    indices = verification.confirmed_mitosis_indices if verification else None
    return {
        "count": mitoses.count,
        "area_mm2": _round_value(mitoses.area_mm2),
        "positions_um": mitoses.positions_um.astype(float).round(1).tolist(),
        "probabilities": mitoses.probabilities.astype(float).round(3).tolist(),
        "most_active_count": mitoses.count_most_active(),
        "confirmed_indices": None if indices is None else list(indices),
        "confirmed_count": None if indices is None else len(indices),
        "confirmed_most_active_count": None if indices is None else mitoses.count_most_active(indices),
        "model": {"name": mitoses.model_name, "sha256": mitoses.model_sha256},
    }


def _round_value(value: float) -> float:
    return float(f"{value:.6g}")


def _summarize_histogram(objects: Detections, histogram: Histogram) -> Json:
    bins = compute_histogram(objects, histogram)
    names = [category.name for category in objects.categories]
    return {
        "key": histogram.quantity.key,
        "label": histogram.quantity.label,
        "unit": histogram.quantity.unit,
        "low": bins.low,
        "high": bins.high,
        "cut_offs": [float(cut_off) for cut_off in histogram.cut_offs],
        "counts": dict(zip(names, bins.counts.tolist(), strict=True)),
    }


def _summarize_verification(verification: Verification) -> Json:
    return {
        "observer": verification.observer,
        "organization": verification.organization,
        "verdict": verification.verdict,
        "verified_at": verification.verified_at.isoformat(),
        "comment": verification.comment,
    }
