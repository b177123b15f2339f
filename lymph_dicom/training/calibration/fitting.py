"""Fits one species' size thresholds to normal lymphocytes and to pathologists' labels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

import numpy as np
from numpy.typing import NDArray

from lymph_dicom.analyses.nuclear_size.classification import (
    CLASSES,
    MIN_NUCLEUS_COUNT,
    Diameters,
    compute_vote,
)
from lymph_dicom.analyses.nuclear_size.profile import (
    BUILT_IN_PROFILES,
    REFERENCE_LIMITS_UM,
    CalibrationRecord,
    SizeThresholds,
    VoteRule,
)
from lymph_dicom.errors import ManifestError
from lymph_dicom.result import INDETERMINATE
from lymph_dicom.training.calibration.grid_search import GridSearch
from lymph_dicom.training.validation.metrics import compute_exact_interval

NORMAL = "normal"  # the label of a region of small non-neoplastic lymphocytes
MIN_NORMAL_NUCLEUS_COUNT = 100  # as many as the paper measured
MIN_CASES_PER_CLASS = 3
FOLD_COUNT = 5
PERMUTATION_COUNT = 1999
MAX_P_VALUE = 0.005  # the bound on the probability that random labels are accepted


class ChanceLevelError(ManifestError):
    """The fitted cut-offs were not shown to be better than chance."""


@dataclass(frozen=True, eq=False)
class Sample:
    """The measurable nuclei of one labeled image."""

    label: str
    case: str
    species: str
    diameters_um: Diameters
    digests: tuple[str, ...] = ()  # of its image and its case


@dataclass(frozen=True)
class Calibration:
    thresholds: SizeThresholds
    normal_nucleus_count: int = 0
    fitted_f1: float | None = None
    accuracy: float | None = None  # of images, cross-validated by case
    confusion: dict[str, dict[str, int]] = field(default_factory=dict)  # by label, then by verdict
    p_value: float | None = None


def calibrate_species(
    samples: Sequence[Sample], species: str, initial: SizeThresholds | None, rule: VoteRule
) -> Calibration:
    """Fit the reference and the cut-offs for `rule`. Without samples, either keeps its `initial` value."""
    normal = [sample.diameters_um for sample in samples if sample.label == NORMAL]
    labeled = [sample for sample in samples if sample.label != NORMAL]
    normal_um = np.concatenate([np.empty(0), *normal])
    if normal:
        cut_offs = (initial or BUILT_IN_PROFILES["default"].species["dog"]).cut_offs
        initial = SizeThresholds(reference_um=_compute_reference_um(normal_um, species), cut_offs=cut_offs)
    elif initial is None:
        raise ManifestError(
            f"The profile has no reference diameter for {species}. Add rows labeled '{NORMAL}'."
        )
    if not labeled:
        return Calibration(initial, len(normal_um))

    def build_thresholds(
        cut_offs: tuple[float, ...], record: CalibrationRecord | None = None
    ) -> SizeThresholds:
        values = {"reference_um": initial.reference_um, "cut_offs": cut_offs, "calibration": record}
        return SizeThresholds.model_validate(values | {"fitted": True})

    folds = _assign_folds(labeled, species)
    labels = np.array([CLASSES.index(sample.label) for sample in labeled])
    cases = np.unique([sample.case for sample in labeled], return_inverse=True)[1]
    search = GridSearch([sample.diameters_um / initial.reference_um for sample in labeled], rule)
    # The last subset contains every image, and its fit is the result.
    *fold_fits, final_fit = search.fit(labels, np.arange(FOLD_COUNT + 1)[:, None] != folds)
    confusion = {label: dict.fromkeys((*CLASSES, INDETERMINATE), 0) for label in CLASSES}
    correct = np.zeros(len(labeled), bool)
    for index, (sample, fold) in enumerate(zip(labeled, folds, strict=True)):
        verdict = compute_vote(sample.diameters_um, build_thresholds(fold_fits[fold].cut_offs), rule).verdict
        confusion[sample.label][verdict] += 1
        correct[index] = verdict == sample.label

    # Images of one case are not independent, so each case has a total weight of 1.
    weights, case_count = 1 / np.bincount(cases)[cases], int(cases.max()) + 1
    accuracy = float(np.average(correct, weights=weights))
    lower_bound, _ = compute_exact_interval(accuracy, case_count)
    chance = float(np.bincount(labels, weights).max()) / case_count  # of always giving the commonest class
    p_value = _run_permutation_test(search, labels, cases, weights)
    if lower_bound <= chance or p_value > MAX_P_VALUE:
        raise ChanceLevelError(
            f"No cut-offs for {species} are shown to beat chance, so no profile was written. Held-out "
            f"accuracy on {case_count} cases is {accuracy:.0%}, with a lower bound of {lower_bound:.0%} "
            f"(must exceed {chance:.0%}), and shuffled labels fit as well with p = {p_value:.2g} (must be at "
            f"most {MAX_P_VALUE}). Check the labels and mpp, use regions of {MIN_NUCLEUS_COUNT} nuclei or "
            "more, and add cases."
        )
    record = CalibrationRecord(
        case_count=case_count,
        accuracy=round(accuracy, 4),
        accuracy_lower_bound=round(lower_bound, 4),
        date=datetime.now(UTC).date(),
        source_digests=tuple(sorted({digest for sample in labeled for digest in sample.digests})),
    )
    thresholds = build_thresholds(final_fit.cut_offs, record)
    return Calibration(thresholds, len(normal_um), final_fit.f1, float(correct.mean()), confusion, p_value)


def _run_permutation_test(
    search: GridSearch, labels: NDArray[np.integer], cases: NDArray[np.integer], weights: NDArray[np.floating]
) -> float:
    """Return the probability that the search fits shuffled labels at least as well as `labels`.

    A binomial bound alone ignores that the folds share training cases. Each shuffle repeats the whole
    search, and moves a case's images of one label together.
    """
    groups, group_indices = np.unique(cases * len(CLASSES) + labels, return_inverse=True)
    shuffled = np.random.default_rng(0).permuted(
        np.tile(groups % len(CLASSES), (PERMUTATION_COUNT, 1)), axis=1
    )
    recalls = search.compute_best_recalls(np.vstack([labels, shuffled[:, group_indices]]), weights)
    return float(np.mean(recalls > recalls[0] - 1e-5))


def _compute_reference_um(normal_um: Diameters, species: str) -> float:
    """Return the median, since any region of lymphocytes also contains a few larger nuclei."""
    if len(normal_um) < MIN_NORMAL_NUCLEUS_COUNT:
        raise ManifestError(
            f"The '{NORMAL}' regions for {species} contain {len(normal_um)} nuclei, and the reference "
            f"requires {MIN_NORMAL_NUCLEUS_COUNT}. Add more regions."
        )
    reference_um, (min_um, max_um) = round(float(np.median(normal_um)), 3), REFERENCE_LIMITS_UM
    if not min_um <= reference_um <= max_um:
        raise ManifestError(
            f"The '{NORMAL}' nuclei for {species} measure {reference_um:.1f} µm, outside the {min_um:g} to "
            f"{max_um:g} µm of a small lymphocyte. Check the mpp and regions of those rows."
        )
    return reference_um


def _assign_folds(samples: Sequence[Sample], species: str) -> NDArray[np.integer]:
    """Return each sample's fold. A case is in one fold, and folds are stratified by class."""
    cases_by_label = {
        label: {sample.case for sample in samples if sample.label == label} for label in CLASSES
    }
    for label, cases in cases_by_label.items():
        if len(cases) < MIN_CASES_PER_CLASS:
            raise ManifestError(
                f"Fitting requires {MIN_CASES_PER_CLASS} cases of each class, and '{label}' has "
                f"{len(cases)} for {species}. Add cases."
            )
    ordered_cases = dict.fromkeys(case for cases in cases_by_label.values() for case in sorted(cases))
    case_folds = {case: index % FOLD_COUNT for index, case in enumerate(ordered_cases)}
    return np.array([case_folds[sample.case] for sample in samples])
