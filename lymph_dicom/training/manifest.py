"""Splits the rows of a manifest into training and validation sets."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from lymph_dicom.errors import ManifestError
from lymph_dicom.utils.manifest import ManifestRow


def split_by_case(
    rows: Sequence[ManifestRow], validation_fraction: float, seed: int
) -> tuple[list[ManifestRow], list[ManifestRow]]:
    """Return training and validation rows. Every source with two or more cases contributes to both."""
    source_by_case = {row.case: row.source for row in rows}
    cases_by_source = defaultdict(list)
    for case, source in sorted(source_by_case.items()):
        cases_by_source[source].append(case)
    groups = [cases for cases in cases_by_source.values() if len(cases) > 1] or [sorted(source_by_case)]
    if len(groups[0]) < 2:
        raise ManifestError(f"{rows[0].manifest} has one case, and validation needs another: add more.")
    rng = np.random.default_rng(seed)
    validation_cases: set[str] = set()
    for cases in groups:
        case_count = min(max(1, round(validation_fraction * len(cases))), len(cases) - 1)
        validation_cases.update(rng.choice(cases, case_count, replace=False).tolist())
    return [row for row in rows if row.case not in validation_cases], [
        row for row in rows if row.case in validation_cases
    ]
