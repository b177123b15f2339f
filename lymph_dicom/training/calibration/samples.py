"""Analyzes the rows of a manifest of size classes with the same pipeline as any other slide."""

from pathlib import Path

import numpy as np

from lymph_dicom.analyses.base import AnalysisConfig, ProgressCallback
from lymph_dicom.analyses.nuclear_size.classification import CLASSES, TOO_LARGE, TOO_SMALL
from lymph_dicom.analyses.nuclear_size.nucleus_table import DIAMETER
from lymph_dicom.api import analyze
from lymph_dicom.reasons import ReasonCode
from lymph_dicom.result import AnalysisResult
from lymph_dicom.training.calibration.fitting import NORMAL, Sample
from lymph_dicom.training.classification.dataset import (
    Example,
    open_row_slide,
    read_cohort,
    translate_row_errors,
)

LABELS = (NORMAL, *CLASSES)
QUALITY_FAILURES = (ReasonCode.NO_TISSUE, ReasonCode.BLURRED, ReasonCode.FOLDED, ReasonCode.WRONG_STAIN)


def read_labeled_examples(manifest: Path) -> list[tuple[Example, str]]:
    """Validate every row of `manifest` before any slow analysis, and return each with its label."""
    cohort = read_cohort(manifest, classes=LABELS)
    for example in cohort.examples:
        _list_roi_paths(example)
    return [(example, LABELS[label]) for example, label in zip(cohort.examples, cohort.labels, strict=True)]


def analyze_example(
    example: Example, config: AnalysisConfig, default_species: str, lymphoid: bool = False
) -> AnalysisResult:
    with translate_row_errors(example.row), open_row_slide(example.row) as slide:
        return analyze(
            slide,
            _list_roi_paths(example),
            model=config.model,
            profile=config.profile,
            species=example.species,
            default_species=default_species,
            parameters={"lymphoid": lymphoid},
        )


def measure_samples(
    manifest: Path, config: AnalysisConfig, default_species: str, progress: ProgressCallback
) -> list[Sample]:
    examples, samples = read_labeled_examples(manifest), []
    for example, label in examples:
        result = analyze_example(example, config, default_species)
        if result.finding.reason_code == ReasonCode.NOT_LYMPHOID:  # the label states that it is lymphoid
            result = analyze_example(example, config, default_species, lymphoid=True)
        if result.finding.reason_code in QUALITY_FAILURES:
            raise example.row.build_error(f"{result.finding.reason}. Replace or remove the row.")
        objects = result.objects
        assert objects.exclusion is not None
        # The size limits are being fitted, so they exclude nothing here.
        diameters_um = objects.measurements[DIAMETER][np.isin(objects.exclusion, ["", TOO_SMALL, TOO_LARGE])]
        species, digests = (
            result.method.parameters["species"].casefold(),
            (example.image_digest, example.case_digest),
        )
        samples.append(Sample(label, example.row.case, species, diameters_um, digests))
        progress(len(samples), len(examples))
    return samples


def _list_roi_paths(example: Example) -> list[Path]:
    return [example.row.resolve_path("roi")] if example.row.cells.get("roi") else []
