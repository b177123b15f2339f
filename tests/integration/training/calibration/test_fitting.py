from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from lymph_dicom.analyses.nuclear_size.classification import CLASSES, compute_vote
from lymph_dicom.analyses.nuclear_size.profile import (
    BUILT_IN_PROFILES,
    Profile,
    SizeThresholds,
    VoteRule,
    load_profile,
)
from lymph_dicom.errors import ManifestError, ModelError
from lymph_dicom.training.calibration import grid_search
from lymph_dicom.training.calibration.fitting import ChanceLevelError, Sample, calibrate_species
from tests.support.environment import require_package

DOG = BUILT_IN_PROFILES["default"].species["dog"]
# The default profile would call both of the larger two large.
MEANS_UM = {"small": 5.0, "intermediate": 6.8, "large": 8.8}


def make_samples(cases=4, case_spread=0.03, seed=0):
    random = np.random.default_rng(seed)
    return [
        Sample(
            label, f"{label}-{case}", "dog", random.normal(um * random.normal(1, case_spread), 0.1 * um, 300)
        )
        for (label, um), case in product(MEANS_UM.items(), range(cases))
    ]


@pytest.mark.parametrize("rule", VoteRule)
def test_grid_search_matches_exhaustive_scikit_learn_f1(monkeypatch, rule):
    require_package("sklearn")
    from sklearn.metrics import f1_score

    assert len(grid_search.build_grid()) > 178_000
    coarse = grid_search.build_grid()[::701]
    monkeypatch.setattr(grid_search, "build_grid", lambda: coarse)
    samples = [
        *make_samples(case_spread=0.2),
        Sample("small", "sparse", "dog", np.linspace(4, 5, 49)),
        Sample("small", "oversize", "dog", np.append(np.linspace(4, 5, 60), np.full(70, 15.0))),
    ]
    labels = [sample.label for sample in samples]

    def compute_f1(cut_offs):
        thresholds = SizeThresholds(reference_um=DOG.reference_um, cut_offs=cut_offs, fitted=True)
        verdicts = [compute_vote(sample.diameters_um, thresholds, rule).verdict for sample in samples]
        return f1_score(labels, verdicts, labels=CLASSES, average="macro")

    search = grid_search.GridSearch([sample.diameters_um / DOG.reference_um for sample in samples], rule)
    (fit,) = search.fit(np.array([CLASSES.index(label) for label in labels]), np.ones((1, len(labels)), bool))
    assert fit.f1 < 1
    assert fit.f1 == pytest.approx(max(compute_f1(tuple(row / 100)) for row in coarse))
    assert fit.f1 == pytest.approx(compute_f1(fit.cut_offs))


def test_calibration_explicit_vote_rule_is_used():
    """Small reactive cells outnumber the tumour cells in every case, but cover less area."""
    reactive_um = np.linspace(4.25, 4.35, 330)
    samples = [
        replace(sample, diameters_um=np.append(sample.diameters_um, reactive_um)) for sample in make_samples()
    ]

    assert calibrate_species(samples, "dog", DOG, VoteRule.AREA).accuracy == 1
    with pytest.raises(ChanceLevelError):
        calibrate_species(samples, "dog", DOG, VoteRule.COUNT)


@pytest.mark.parametrize("images_per_case", [1, 4])
def test_calibration_with_random_labels_is_rejected(images_per_case):
    samples, rng = make_samples(cases=3), np.random.default_rng(1)
    for _ in range(5):
        labels = rng.permutation([sample.label for sample in samples])
        shuffled = [replace(sample, label=label) for sample, label in zip(samples, labels, strict=True)]
        with pytest.raises(ChanceLevelError):
            calibrate_species(shuffled * images_per_case, "dog", DOG, VoteRule.AREA)


def test_calibration_record_has_exact_lower_bound():
    record = calibrate_species(make_samples(cases=3) * 2, "dog", DOG, VoteRule.AREA).thresholds.calibration

    assert (record.case_count, record.accuracy) == (9, 1)
    assert record.accuracy_lower_bound == pytest.approx(0.025 ** (1 / 9), abs=1e-4)


def test_cross_validation_excludes_case_from_its_own_fit():
    # The cut-off moves to include this outlier when fitted with it, but not when it is held out.
    odd = [Sample("intermediate", "odd", "dog", np.linspace(5.3, 5.5, 300))] * 5
    outcome = calibrate_species([*make_samples(case_spread=0), *odd], "dog", DOG, VoteRule.COUNT)
    assert outcome.fitted_f1 == pytest.approx(1)
    assert outcome.confusion["intermediate"] == {
        "small": 5,
        "intermediate": 4,
        "large": 0,
        "indeterminate": 0,
    }
    assert outcome.accuracy == pytest.approx(12 / 17)


def test_reference_only_calibration_stays_provisional():
    outcome = calibrate_species(
        [Sample("normal", "a", "horse", np.linspace(4, 5, 101))], "horse", None, VoteRule.AREA
    )
    assert outcome.thresholds == SizeThresholds(reference_um=4.5, cut_offs=DOG.cut_offs, fitted=False)


@pytest.mark.parametrize(
    ("samples", "start", "cause"),
    [
        (make_samples(cases=2), DOG, "3 cases of each class"),
        (
            [replace(sample, diameters_um=np.linspace(4, 6, 300)) for sample in make_samples()],
            DOG,
            "No cut-offs",
        ),
        (make_samples(), None, "no reference diameter"),
        ([Sample("normal", "a", "dog", np.full(99, 4.0))], DOG, "99 nuclei"),
        ([Sample("normal", "a", "dog", np.full(200, 9.0))], DOG, "9.0 µm"),
    ],
)
def test_calibration_rejects_insufficient_or_implausible_samples(samples, start, cause):
    with pytest.raises(ManifestError, match=cause):
        calibrate_species(samples, "dog", start, VoteRule.AREA)


def test_profile_rejects_other_model_and_unordered_cut_offs(tmp_path):
    path = tmp_path / "lab.json"
    Profile(name="lab", model_sha256="a" * 64, species={"dog": DOG}).write_file(path)
    assert load_profile(str(path)).identity.startswith("lab@")
    with pytest.raises(ModelError, match="another model"):
        load_profile(str(path)).select_segmenter(None)
    path.write_text(path.read_text().replace("1.22", "1.6"))
    with pytest.raises(ModelError, match="larger than the one before"):
        load_profile(str(path))


def test_profile_species_are_case_insensitive():
    assert list(Profile(name="lab", species={"Dog": DOG, "HORSE": DOG}).species) == ["dog", "horse"]
    with pytest.raises(ValueError, match="named twice"):
        Profile(name="lab", species={"Dog": DOG, "dog": DOG})
