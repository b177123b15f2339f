"""Analyzes each labeled image with a frozen profile, and writes the validation report."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lymph_dicom import PRODUCT_NAME, __version__
from lymph_dicom.analyses.base import AnalysisConfig, ProgressCallback
from lymph_dicom.analyses.nuclear_size.profile import Profile, load_profile
from lymph_dicom.analyses.registry import load_analysis
from lymph_dicom.errors import LymphDicomError, ManifestError
from lymph_dicom.outputs.report.panels import draw_panels
from lymph_dicom.result import AnalysisResult
from lymph_dicom.training.calibration.fitting import NORMAL
from lymph_dicom.training.calibration.samples import analyze_example, read_labeled_examples
from lymph_dicom.training.classification.dataset import Example, open_row_slide
from lymph_dicom.training.validation.metrics import compute_agreement
from lymph_dicom.training.validation.pdf import build_discordant_section, render_validation_pdf
from lymph_dicom.utils.files import compute_file_sha256, open_atomic_writer

JSON_FILE_NAME, PDF_FILE_NAME = "validation.json", "validation.pdf"


def evaluate_profile(
    manifest: Path,
    config: AnalysisConfig,
    default_species: str,
    output_directory: Path | None,
    progress: ProgressCallback,
    source: str = "",
    notes: Sequence[str] = (),
) -> dict[str, Any]:
    """Return the report, and write it as JSON and PDF in `output_directory` if that is given.

    `source` replaces the name of `manifest` in the report, and `notes` are added to it.
    """
    if output_directory:
        _prepare_output_directory(output_directory)
    metadata, profile = load_analysis(config).method, load_profile(config.profile)
    examples, omitted = _select_independent_examples(manifest, profile)
    created_at, results, discordant_sections = datetime.now(UTC), [], []
    for example, label in examples:
        result = analyze_example(example, config, default_species)
        results.append(_summarize_result(example, label, result))
        if output_directory and result.verdict != label:
            with open_row_slide(example.row) as slide:
                panels = draw_panels(result, slide)
            section = build_discordant_section(results[-1], [panels.chart, panels.classes, panels.tissue])
            discordant_sections.append(section)
        progress(len(results), len(examples))

    species_names = {row["species"] for row in results}
    report = {
        "format": 1,
        "analysis": config.analysis,
        "software": f"{PRODUCT_NAME} {__version__}",
        "created_at": created_at.isoformat(timespec="seconds"),
        "source": source or manifest.name,
        "manifest_sha256": compute_file_sha256(manifest),
        "profile": metadata.profile,
        "vote": profile.vote.value,
        "model": metadata.model_name,
        "model_sha256": metadata.model_sha256,
        "species": {
            name: thresholds.model_dump(mode="json", exclude={"calibration": {"source_digests"}})
            | {"cut_offs_um": thresholds.cut_offs_um}
            for name, thresholds in profile.species.items()
            if name in species_names
        },
        "cases": len({example.row.case for example, _ in examples}),
        "images": len(results),
        **compute_agreement(
            [row["label"] for row in results],
            [row["verdict"] for row in results],
            [example.row.case for example, _ in examples],
        ),
        "discordant": [row for row in results if row["verdict"] != row["label"]],
        "results": results,
        "omitted": omitted,
        "notes": [*notes, *_list_profile_notes(profile, species_names)],
    }
    if output_directory:
        contents = {
            PDF_FILE_NAME: render_validation_pdf(report, discordant_sections),
            JSON_FILE_NAME: (json.dumps(report, indent=2, ensure_ascii=False) + "\n").encode(),
        }
        for name, content in contents.items():
            with open_atomic_writer(output_directory / name) as file:
                file.write(content)
    return report


def _prepare_output_directory(directory: Path) -> None:
    for name in (JSON_FILE_NAME, PDF_FILE_NAME):
        if (directory / name).exists():
            raise LymphDicomError(
                f"{directory / name} exists, and a validation record is never replaced.",
                parameter="output_directory",
            )
    directory.mkdir(parents=True, exist_ok=True)


def _select_independent_examples(
    manifest: Path, profile: Profile
) -> tuple[list[tuple[Example, str]], list[dict[str, Any]]]:
    """Return the rows to score, and the omitted rows with their reasons."""
    records = [thresholds.calibration for thresholds in profile.species.values() if thresholds.calibration]
    fitted_digests = {digest for record in records for digest in record.source_digests}
    examples, omitted = [], []
    for example, label in read_labeled_examples(manifest):
        if label == NORMAL:
            omitted.append(_identify_example(example) | {"reason": f"'{NORMAL}' is not a size class"})
        elif example.image_digest in fitted_digests or example.case_digest in fitted_digests:
            omitted.append(
                _identify_example(example) | {"reason": "the profile was fitted to this image or case name"}
            )
        else:
            examples.append((example, label))
    if not examples:
        raise ManifestError(
            f"No row of {manifest} can be scored: each is labeled '{NORMAL}', or has an image or a case name "
            f"that the profile {profile.name} was fitted to. List other cases, under other names."
        )
    return examples, omitted


def _identify_example(example: Example) -> dict[str, Any]:
    return {"line": example.row.line, "case": example.row["case"], "image": example.row["image"]}


def _summarize_result(example: Example, label: str, result: AnalysisResult) -> dict[str, Any]:
    return _identify_example(example) | {
        "species": result.method.parameters["species"].casefold(),
        "label": label,
        "verdict": result.verdict,
        "headline": result.finding.headline,
        "reason_code": result.finding.reason_code,
        "counts": dict(result.finding.counts),
        "median_diameter_um": result.measurements.get("median_diameter_um"),
    }


def _list_profile_notes(profile: Profile, species_names: set[str]) -> list[str]:
    notes = []
    for name in sorted(species_names):
        if not (thresholds := profile.species.get(name)):
            notes.append(f"The profile has no cut-offs for {name}, so those images are indeterminate.")
        elif not thresholds.fitted:
            notes.append(f"The cut-offs for {name} are provisional: they were not fitted to labeled cases.")
        elif not (thresholds.calibration and thresholds.calibration.source_digests):
            notes.append(
                f"The profile does not record its cases for {name}, so independence was not checked."
            )
    if len(species_names) > 1:
        notes.append(f"The statistics pool the species {', '.join(sorted(species_names))}.")
    return notes
