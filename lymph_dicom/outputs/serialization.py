"""The result.npz format, from which a result is written again without repeating the analysis.

The file is a NumPy archive: one array per column of the objects, and a JSON `description` of the
rest. Nothing is pickled. Every stored key is a literal in this module, so that renaming a field of a
result type does not change the format.
"""

import json
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import shapely

from lymph_dicom.errors import LymphDicomError, SlideError
from lymph_dicom.geometry.types import Outlines
from lymph_dicom.reasons import Reason, ReasonCode
from lymph_dicom.result import (
    AnalysisMetadata,
    AnalysisResult,
    Category,
    Detections,
    ExcludedArea,
    Finding,
    Histogram,
    HotSpot,
    Mitoses,
    Predecessor,
    Quantity,
    RunInfo,
    SizeMap,
    Verification,
)
from lymph_dicom.roi.types import Region, RegionOrigin
from lymph_dicom.slides.base import Level
from lymph_dicom.slides.info import SlideInfo
from lymph_dicom.utils.files import open_atomic_writer

FORMAT_VERSION = 2  # added source, size_map, hot_spots, excluded_areas, mitoses and software_version
FORMAT_1_SOFTWARE_VERSION = "0.1.0"

Json = dict[str, Any]
Arrays = Mapping[str, Any]


def save_result(result: AnalysisResult, path: Path) -> None:
    """Write `result` to `path` atomically."""
    objects, histogram, size_map, mitoses = result.objects, result.histogram, result.size_map, result.mitoses
    description = {
        "format_version": FORMAT_VERSION,
        "slide": _encode_slide_identity(result.slide),
        "source": _encode_slide(result.slide),
        "method": _encode_method(result.method),
        "finding": _encode_finding(result.finding),
        "regions": [_encode_region(region, finding) for region, finding in result.regions],
        "kind": objects.kind,
        "categories": [_encode_category(category) for category in objects.categories],
        "quantities": [_encode_quantity(quantity) for quantity in objects.measurements],
        "notes": result.notes,
        "histogram": histogram
        and {"quantity": _encode_quantity(histogram.quantity), "cut_offs": histogram.cut_offs},
        "run": _encode_run(result.run),
        "hot_spots": [
            {"wkb_um": hot_spot.shape_um.wkb_hex, "finding": _encode_finding(hot_spot.finding)}
            for hot_spot in result.hot_spots
        ],
        "excluded_areas": [
            {"wkb_um": area.shape_um.wkb_hex, "reason_code": area.reason.code, "reason": area.reason.text}
            for area in result.excluded_areas
        ],
        "size_map": size_map
        and {"origin_um": size_map.origin_um, "cell_um": size_map.cell_um, "sampled": size_map.sampled},
        "mitoses": mitoses
        and {
            "area_mm2": mitoses.area_mm2,
            "model_name": mitoses.model_name,
            "model_sha256": mitoses.model_sha256,
            "most_active_wkb_um": shapely.to_wkb(mitoses.most_active_um, hex=True),
        },
    }
    arrays: Json = {
        "description": np.frombuffer(json.dumps(description, default=np.generic.item).encode(), np.uint8),
        "points_um": objects.outlines.points_um,
        "starts": objects.outlines.starts,
        "centroid_um": objects.centroid_um,
        "category": objects.category,
        "region": objects.region,
        **{f"measurement_{index}": values for index, values in enumerate(objects.measurements.values())},
    }
    if objects.exclusion is not None:
        arrays["reasons"], arrays["reason"] = np.unique(objects.exclusion.astype(str), return_inverse=True)
    if size_map:
        arrays["map_diameter_um"], arrays["map_category"] = size_map.diameter_um, size_map.category
    if mitoses:
        arrays["mitosis_positions_um"], arrays["mitosis_probabilities"] = (
            mitoses.positions_um,
            mitoses.probabilities,
        )
    with open_atomic_writer(path) as file:
        np.savez(file, **arrays)


def load_result(path: Path, slide_info: SlideInfo | None = None) -> AnalysisResult:
    """Read the result at `path`.

    `slide_info` replaces the stored description of the slide. It must have the same base level and
    scale, because the outlines are in µm from that level's corner.
    """
    try:
        with np.load(path, allow_pickle=False) as arrays:
            stored = json.loads(arrays["description"].tobytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise LymphDicomError(
                    f"{path} has format_version {stored['format_version']}, from a later release. "
                    "Upgrade lymph-dicom to open it."
                )
            if slide_info and stored["slide"] != _encode_slide_identity(slide_info):
                raise SlideError(
                    f"{path} was measured on another slide than {slide_info.name}, or at another scale. "
                    "Open the slide that was analyzed, or analyze this one."
                )
            return _decode_result(stored, arrays, slide_info or _decode_slide(stored, path))
    except (BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
        raise LymphDicomError(
            f"{path} is damaged or is not a saved result. Analyze the slide again."
        ) from error


def _decode_result(stored: Json, arrays: Arrays, slide_info: SlideInfo) -> AnalysisResult:
    histogram, size_map, mitoses = stored["histogram"], stored.get("size_map"), stored.get("mitoses")
    return AnalysisResult(
        slide=slide_info,
        method=_decode_method(stored["method"]),
        finding=_decode_finding(stored["finding"]),
        regions=tuple(_decode_region(region) for region in stored["regions"]),
        objects=Detections(
            kind=stored["kind"],
            categories=tuple(_decode_category(category) for category in stored["categories"]),
            outlines=Outlines(arrays["points_um"], arrays["starts"]),
            centroid_um=arrays["centroid_um"],
            category=arrays["category"],
            region=arrays["region"],
            measurements={
                _decode_quantity(quantity): arrays[f"measurement_{index}"]
                for index, quantity in enumerate(stored["quantities"])
            },
            exclusion=arrays["reasons"][arrays["reason"]] if "reason" in arrays else None,
        ),
        notes=tuple(stored["notes"]),
        histogram=histogram
        and Histogram(_decode_quantity(histogram["quantity"]), tuple(histogram["cut_offs"])),
        run=_decode_run(stored["run"]),
        hot_spots=tuple(
            HotSpot(shapely.from_wkb(hot_spot["wkb_um"]), _decode_finding(hot_spot["finding"]))
            for hot_spot in stored.get("hot_spots", ())
        ),
        excluded_areas=tuple(
            ExcludedArea(
                shapely.from_wkb(area["wkb_um"]), Reason(ReasonCode(area["reason_code"]), area["reason"])
            )
            for area in stored.get("excluded_areas", ())
        ),
        size_map=size_map
        and SizeMap(
            origin_um=tuple(size_map["origin_um"]),
            cell_um=size_map["cell_um"],
            diameter_um=arrays["map_diameter_um"],
            category=arrays["map_category"],
            sampled=size_map["sampled"],
        ),
        mitoses=mitoses
        and Mitoses(
            positions_um=arrays["mitosis_positions_um"],
            probabilities=arrays["mitosis_probabilities"],
            area_mm2=mitoses["area_mm2"],
            model_name=mitoses["model_name"],
            model_sha256=mitoses["model_sha256"],
            most_active_um=shapely.from_wkb(mitoses["most_active_wkb_um"]),
        ),
    )


def _encode_slide_identity(slide: SlideInfo) -> Json:
    base = slide.levels[0]
    return {
        "size_px": [int(base.width), int(base.height)],
        "mpp": [round(base.mpp_x, 6), round(base.mpp_y, 6)],
        "instances": sorted(slide.instance_uids),
    }


def _encode_slide(slide: SlideInfo) -> Json:
    return {
        "name": slide.name,
        "paths": [str(path) for path in slide.paths],
        "levels": [[level.width, level.height, level.mpp_x, level.mpp_y] for level in slide.levels],
        "override_mpp": slide.override_mpp,
        "species": slide.species,
        "properties": dict(slide.properties),
    }


def _decode_slide(stored: Json, path: Path) -> SlideInfo:
    """Restore the slide's description. A file of version 1 holds only its identity."""
    identity, source = stored["slide"], stored.get("source", {})
    return SlideInfo(
        name=source.get("name", path.name),
        paths=tuple(map(Path, source.get("paths", ()))),
        levels=tuple(
            Level(*level) for level in source.get("levels", [identity["size_px"] + identity["mpp"]])
        ),
        override_mpp=source.get("override_mpp"),
        instance_uids=tuple(identity["instances"]),
        species=source.get("species"),
        properties=source.get("properties", {}),
    )


def _encode_method(method: AnalysisMetadata) -> Json:
    return {
        "analysis": method.analysis,
        "title": method.title,
        "classes": method.classes,
        "model_name": method.model_name,
        "model_sha256": method.model_sha256,
        "profile": method.profile,
        "parameters": dict(method.parameters),
        "software_version": method.software_version,
    }


def _decode_method(stored: Json) -> AnalysisMetadata:
    return AnalysisMetadata(
        analysis=stored["analysis"],
        title=stored["title"],
        classes=tuple(stored["classes"]),
        model_name=stored["model_name"],
        model_sha256=stored["model_sha256"],
        profile=stored["profile"],
        parameters=stored["parameters"],
        software_version=stored.get("software_version", FORMAT_1_SOFTWARE_VERSION),
    )


def _encode_quantity(quantity: Quantity) -> Json:
    return {"key": quantity.key, "label": quantity.label, "unit": quantity.unit}


def _decode_quantity(stored: Json) -> Quantity:
    return Quantity(stored["key"], stored["label"], stored["unit"])


def _encode_category(category: Category) -> Json:
    return {"name": category.name, "colour": category.colour, "excluded": category.excluded}


def _decode_category(stored: Json) -> Category:
    return Category(stored["name"], tuple(stored["colour"]), stored["excluded"])


def _encode_finding(finding: Finding) -> Json:
    return {
        "verdict": finding.verdict,
        "headline": finding.headline,
        "counts": dict(finding.counts),
        "measurements": [
            [_encode_quantity(quantity), value] for quantity, value in finding.measurements.items()
        ],
        "reason": finding.reason,
        "reason_code": finding.reason_code,
        "provisional": finding.provisional,
        "borderline": finding.borderline,
        "count_vote": finding.count_vote,
    }


def _decode_finding(stored: Json) -> Finding:
    return Finding(
        verdict=stored["verdict"],
        headline=stored["headline"],
        counts=stored["counts"],
        measurements={_decode_quantity(quantity): value for quantity, value in stored["measurements"]},
        reason=stored["reason"],
        reason_code=ReasonCode(code) if (code := stored.get("reason_code")) else None,
        provisional=stored["provisional"],
        borderline=stored["borderline"],
        count_vote=stored.get("count_vote", ""),
    )


def _encode_region(region: Region, finding: Finding) -> Json:
    return {
        "wkb_um": region.shape_um.wkb_hex,
        "label": region.label,
        "origin": region.origin,
        "finding": _encode_finding(finding),
    }


def _decode_region(stored: Json) -> tuple[Region, Finding]:
    region = Region(shapely.from_wkb(stored["wkb_um"]), stored["label"], RegionOrigin(stored["origin"]))
    return region, _decode_finding(stored["finding"])


def _encode_run(run: RunInfo) -> Json:
    predecessor, verification = run.predecessor, run.verification
    return {
        "number": run.number,
        "key": run.key,
        "created_at": run.created_at.isoformat(),
        "predecessor": predecessor
        and {
            "run_number": predecessor.run_number,
            "series_uid": predecessor.series_uid,
            "sop_instance_uid": predecessor.sop_instance_uid,
        },
        "verification": verification
        and {
            "observer": verification.observer,
            "organization": verification.organization,
            "verdict": verification.verdict,
            "verified_at": verification.verified_at.isoformat(),
            "comment": verification.comment,
            "confirmed_mitosis_indices": verification.confirmed_mitosis_indices,
        },
    }


def _decode_run(stored: Json) -> RunInfo:
    predecessor, verification = stored["predecessor"], stored["verification"]
    indices = verification and verification.get("confirmed_mitosis_indices")
    return RunInfo(
        number=stored["number"],
        key=stored["key"],
        created_at=datetime.fromisoformat(stored["created_at"]),
        predecessor=predecessor
        and Predecessor(
            predecessor["run_number"], predecessor["series_uid"], predecessor["sop_instance_uid"]
        ),
        verification=verification
        and Verification(
            observer=verification["observer"],
            organization=verification["organization"],
            verdict=verification["verdict"],
            verified_at=datetime.fromisoformat(verification["verified_at"]),
            comment=verification["comment"],
            confirmed_mitosis_indices=None if indices is None else tuple(indices),
        ),
    )
