"""Classifies patches, and turns their classes into findings for each region and for the slide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from lymph_dicom.analyses.common.quality_filter import RegionQualityFilter
from lymph_dicom.analyses.common.regions import Indices, find_first_regions, find_objects_by_region
from lymph_dicom.geometry.types import Points, Rgb
from lymph_dicom.inference.runtime import Network
from lymph_dicom.reasons import Reason, ReasonCode
from lymph_dicom.result import INDETERMINATE, Category, Finding, Quantity
from lymph_dicom.roi.types import Region
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.tissue.quality import find_failed_objects
from lymph_dicom.utils.text import capitalize_first_letter

Probabilities = NDArray[np.floating]  # (n, classes)

BORDERLINE_MARGIN = 0.1  # between the first and second class, as a fraction of the votes
CONFIDENCE = Quantity("confidence_percent", "Probability of its class", "%")
LEADING_VOTES = Quantity("leading_vote_percent", "Leading share of votes", "%")
EXCLUDED = Category("excluded", (150, 150, 150), excluded=True)
FAILED_REGION, FAILED_TILE = "failed region", "failed tile"  # values of Detections.exclusion
# The Okabe-Ito palette, then Tol's muted palette: both are distinguishable with color blindness.
COLORS = (
    *((86, 180, 233), (213, 94, 0), (240, 228, 66), (0, 158, 115), (0, 114, 178), (230, 159, 0)),
    *((204, 121, 167), (51, 34, 136), (153, 153, 51), (136, 34, 85), (68, 170, 153), (221, 204, 119)),
)


@dataclass(frozen=True, eq=False)
class PatchPredictions:
    class_indices: NDArray[np.integer]
    probabilities: Probabilities

    @classmethod
    def from_ensemble(cls, member_probabilities: Sequence[Probabilities]) -> Self:
        """Take the members' majority for each patch; the mean probability breaks ties."""
        mean = np.mean(member_probabilities, axis=0)
        vote_counts = sum(np.eye(mean.shape[1])[member.argmax(axis=1)] for member in member_probabilities)
        return cls((vote_counts + mean / 2).argmax(axis=1), mean)

    def __len__(self) -> int:
        return len(self.class_indices)

    def __getitem__(self, selection: Indices | NDArray[np.bool_]) -> Self:
        return type(self)(self.class_indices[selection], self.probabilities[selection])

    @property
    def class_counts(self) -> NDArray[np.integer]:
        return np.bincount(self.class_indices, minlength=self.probabilities.shape[1])

    @property
    def majority_index(self) -> int | None:
        """The most frequent class; None on a tie or without patches."""
        (leaders,) = np.nonzero(self.class_counts == self.class_counts.max())
        return int(leaders[0]) if len(leaders) == 1 else None

    @property
    def confidence_percent(self) -> NDArray[np.floating]:
        return 100 * self.probabilities[np.arange(len(self)), self.class_indices]


def classify_patches(network: Network, patches: Sequence[Rgb], input_px: int) -> Probabilities:
    logits = network(resize_patches(patches, input_px))
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def resize_patches(patches: Sequence[Rgb], side_px: int) -> NDArray[np.uint8]:
    interpolation = cv2.INTER_AREA if len(patches[0]) > side_px else cv2.INTER_CUBIC
    return np.stack([cv2.resize(patch, (side_px, side_px), interpolation=interpolation) for patch in patches])


def build_categories(names: Sequence[str]) -> list[Category]:
    return [Category(name, COLORS[index % len(COLORS)]) for index, name in enumerate(names)]


def build_class_percentages(
    classes: Sequence[str], fractions: NDArray[np.floating], key: str, label: str
) -> dict[Quantity, float]:
    """Return one measurement for each of `classes`, with the key `<class>_<key>_percent`."""
    return {
        Quantity(f"{name.replace(' ', '_')}_{key}_percent", f"{label} {name}", "%"): 100 * float(fraction)
        for name, fraction in zip(classes, fractions, strict=True)
    }


def format_headline(verdict: str, evidence: str, borderline: bool) -> str:
    return f"{capitalize_first_letter(verdict)} ({evidence}{', borderline' * borderline})"


def count_votes(
    classes: Sequence[str], predictions: PatchPredictions, empty_reason: str, differential_count: int = 0
) -> Finding:
    """Return the most frequent class, or an indeterminate finding with `empty_reason` if no patch votes."""
    counts = predictions.class_counts
    finding = Finding(INDETERMINATE, "", dict(zip(classes, counts.tolist(), strict=True)), {})
    if not len(predictions):
        return finding.to_indeterminate(Reason(ReasonCode.TOO_FEW_OBJECTS, empty_reason))
    fractions, means = counts / len(predictions), predictions.probabilities.mean(axis=0)
    ranking = np.lexsort([-means, -counts])
    measurements = {
        LEADING_VOTES: 100 * float(fractions.max()),
        **build_class_percentages(classes, fractions, "vote", "Votes for"),
        **build_class_percentages(classes, means, "probability", "Mean probability of"),
    }
    finding = replace(finding, measurements=measurements)
    if predictions.majority_index is None:
        tied_classes = (classes[index] for index in ranking if counts[index] == counts.max())
        return finding.to_indeterminate(Reason(ReasonCode.TIE, f"a tie between {' and '.join(tied_classes)}"))
    verdict = classes[predictions.majority_index]
    borderline = bool(fractions[ranking[0]] - fractions[ranking[1]] < BORDERLINE_MARGIN)
    headline = format_headline(verdict, f"{counts.max():,} of {len(predictions):,} patches", borderline)
    runners_up = [index for index in ranking[1 : differential_count + 1] if counts[index]]
    if runners_up:
        headline += "; differentials: " + ", ".join(
            f"{classes[index]} ({counts[index]:,})" for index in runners_up
        )
    return replace(finding, verdict=verdict, headline=headline, borderline=borderline)


@dataclass(frozen=True, eq=False)
class VoteResult:
    slide_finding: Finding
    region_findings: tuple[tuple[Region, Finding], ...]
    region_indices: Indices  # of each object's first region
    exclusions: NDArray[np.str_]  # "" for an object that votes
    notes: tuple[str, ...]

    @property
    def voting_mask(self) -> NDArray[np.bool_]:
        return self.exclusions == ""


def vote_by_region(
    slide: SlideReader,
    regions: Sequence[Region],
    centers_um: Points,
    size_um: tuple[float, float],
    rule: Callable[[Indices, Sequence[Region]], Finding],
    model_issue: Reason | None,
    checked_regions: Sequence[Region] = (),
) -> VoteResult:
    """Apply `rule` to each region and then to all voting regions, with the indices of their objects.

    Objects, which have `size_um`, are omitted if they fail a quality check. A `model_issue` or a failed
    region makes a finding indeterminate. `checked_regions` replaces `regions` in the region checks.
    """
    quality_filter = RegionQualityFilter(slide, checked_regions or regions)
    indices_by_region = find_objects_by_region(regions, centers_um)
    in_voting_region = quality_filter.get_voting_mask(indices_by_region, len(centers_um))
    # If every region fails, there is no class, and all objects are reported as measurements.
    failed = (
        np.zeros(len(centers_um), bool)
        if quality_filter.slide_reason
        else find_failed_objects(slide, centers_um, size_um)
    )

    def build_finding(indices: Indices, scope: Sequence[Region], region_issue: Reason | None) -> Finding:
        finding = rule(indices if region_issue else indices[~failed[indices]], scope)
        reason = model_issue or region_issue
        return finding.to_indeterminate(reason) if reason else finding

    findings = list(
        map(build_finding, indices_by_region, ([region] for region in regions), quality_filter.reasons)
    )
    voting_regions = [regions[index] for index in quality_filter.voting_indices]
    pooled = build_finding(np.flatnonzero(in_voting_region), voting_regions, quality_filter.slide_reason)
    notes = list(quality_filter.notes)
    if failed_count := np.count_nonzero(failed & in_voting_region):
        notes.append(f"Left out of the vote for blur, a fold or the stain: {failed_count:,} objects.")
    return VoteResult(
        slide_finding=_add_minority_classes(pooled, findings),
        region_findings=tuple(zip(regions, findings, strict=True)),
        region_indices=find_first_regions(indices_by_region, len(centers_um)),
        exclusions=np.select([~in_voting_region, failed], [FAILED_REGION, FAILED_TILE], ""),
        notes=tuple(notes),
    )


def _add_minority_classes(pooled: Finding, region_findings: Sequence[Finding]) -> Finding:
    """Name other regions' classes in the headline, since a pooled vote can hide a small focus."""
    others = sorted({finding.verdict for finding in region_findings} - {pooled.verdict, INDETERMINATE})
    if not others:
        return pooled
    return replace(
        pooled, headline=f"{pooled.headline}; regions disagree, and some are {' or '.join(others)}"
    )
