"""The result types that every analysis returns and every output writer reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Literal, Self
from uuid import uuid4

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import MultiPolygon, Polygon

from lymph_dicom import __version__
from lymph_dicom.geometry.types import Outlines, Points
from lymph_dicom.reasons import Reason, ReasonCode
from lymph_dicom.roi.types import Region, RegionOrigin
from lymph_dicom.slides.info import SlideInfo

INDETERMINATE = "indeterminate"
WITHHELD = "withheld"  # measured, but no user has confirmed that the slide shows the disease
REVIEWER_VERDICTS = ("reactive", "not lymphoma", "unsuitable")  # allowed besides an analysis's classes
MITOTIC_COUNT_AREA_MM2 = 2.37  # the standard area of ten high-power fields
INTENDED_USE = "Research use, decision support."
HOT_SPOT_NOTE = "A hot spot is an area to review, not a diagnosis: germinal centers have large nuclei too."
AUTOMATIC_FIELDS_NOTE = "The fields were chosen automatically, not by a pathologist."

Unit = Literal["um", "um2", "um4", "mm2", "%", "count", "ratio", "deg", "deg2", "bit", "bit2"]
_UNIT_SYMBOLS = {
    "um": "µm",
    "um2": "µm²",
    "um4": "µm⁴",
    "mm2": "mm²",
    "%": "%",
    "count": "",
    "ratio": "",
    "deg": "°",
    "deg2": "deg²",
    "bit": "bit",
    "bit2": "bit²",
}


@dataclass(frozen=True)
class Category:
    """A class of detected object: one SEG segment, and one color in every image."""

    name: str
    colour: tuple[int, int, int]
    excluded: bool = False  # detected, but excluded from the vote


@dataclass(frozen=True)
class Quantity:
    """The name and unit of a measurement."""

    key: str  # in JSON and CSV, with the unit as suffix: "median_diameter_um"
    label: str  # for display: "Median diameter"
    unit: Unit

    @property
    def symbol(self) -> str:
        return _UNIT_SYMBOLS[self.unit]

    def format_value(self, value: float) -> str:
        """Format `value` with its unit for display: "6.42 µm", "12.3%"."""
        if self.unit == "count":
            return f"{value:,.0f}"
        if self.unit in ("%", "deg"):
            return f"{value:.1f}{self.symbol}"
        number = f"{value:.2g}" if 0 < abs(value) < 0.1 else f"{value:,.2f}"
        return f"{number} {self.symbol}".rstrip()


@dataclass(frozen=True, eq=False)
class Detections:
    """Nuclei, patches or tissue segments, as columns. Where two overlap, the later one is on top."""

    kind: Literal["nucleus", "tissue"]
    categories: tuple[Category, ...]
    outlines: Outlines
    centroid_um: Points
    category: NDArray[np.integer]  # index into `categories`
    region: NDArray[np.integer]  # index of the first region that contains the centroid
    measurements: Mapping[Quantity, NDArray[np.floating]] = field(default_factory=dict)
    exclusion: NDArray[np.str_] | None = None  # the reason for exclusion; "" for an included object


@dataclass(frozen=True)
class Finding:
    """The conclusion for one region, or for the slide."""

    verdict: str  # a class name, INDETERMINATE or WITHHELD
    headline: str  # the verdict with its qualifiers; display this wherever it fits
    counts: Mapping[str, int]  # by category name
    measurements: Mapping[Quantity, float]  # finite; an undefined measurement is absent
    reason: str = ""  # why there is no class
    provisional: bool = False
    borderline: bool = False
    reason_code: ReasonCode | None = None
    count_vote: str = ""  # the most frequent size class, whatever rule gave the verdict; "" if not applicable

    def to_indeterminate(self, reason: Reason) -> Self:
        """Return a copy with no class, for `reason`. Counts and measurements are retained."""
        return replace(
            self,
            verdict=INDETERMINATE,
            headline=f"Indeterminate: {reason.text}",
            reason=reason.text,
            reason_code=reason.code,
            borderline=False,
            count_vote="",
        )


@dataclass(frozen=True)
class Histogram:
    """The object measurement to plot, and the cut-offs to mark on it."""

    quantity: Quantity
    cut_offs: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class SizeMap:
    """Nuclear size on a grid of square cells, smoothed over each cell's neighbors."""

    origin_um: tuple[float, float]  # the top-left corner of cell (0, 0); a multiple of `cell_um`
    cell_um: float
    diameter_um: NDArray[np.float32]  # (rows, columns): the area-weighted mean; NaN without a value
    category: NDArray[np.int8]  # (rows, columns): index into AnalysisMetadata.classes; -1 without a value
    sampled: bool = False  # whether the values outside refined areas come from a grid of samples


@dataclass(frozen=True)
class HotSpot:
    """A connected area whose size class is larger than the slide's: an area to review, not a diagnosis."""

    shape_um: Polygon | MultiPolygon
    finding: Finding  # of the nuclei inside it

    @property
    def verdict(self) -> str:
        return self.finding.verdict

    @property
    def area_mm2(self) -> float:
        return self.shape_um.area / 1e6

    @property
    def center_um(self) -> tuple[float, float]:
        """The centroid, or an interior point if the centroid lies outside the shape."""
        centroid = self.shape_um.centroid
        center = centroid if self.shape_um.contains(centroid) else self.shape_um.representative_point()
        return center.x, center.y


@dataclass(frozen=True, eq=False)
class Mitoses:
    """Mitotic figures. They are candidates until a Verification confirms them."""

    positions_um: Points  # in order of decreasing probability
    probabilities: NDArray[np.floating]
    area_mm2: float  # of the tissue that was searched
    model_name: str
    model_sha256: str
    # The searched tissue with the most figures in MITOTIC_COUNT_AREA_MM2; None if less was searched.
    most_active_um: Polygon | MultiPolygon | None = None

    @property
    def count(self) -> int:
        return len(self.positions_um)

    def count_most_active(self, indices: Sequence[int] | None = None) -> int | None:
        """Count the figures in `most_active_um`: all of them, or those with these `indices`."""
        if self.most_active_um is None:
            return None
        positions_um = self.positions_um if indices is None else self.positions_um[list(indices)]
        return int(shapely.intersects_xy(self.most_active_um, positions_um).sum())


@dataclass(frozen=True)
class ExcludedArea:
    """All the tiles that were excluded from the vote for one reason."""

    shape_um: Polygon | MultiPolygon
    reason: Reason


@dataclass(frozen=True)
class AnalysisMetadata:
    """The analysis, model and profile that produced a result."""

    analysis: str  # "nuclear-size"
    title: str  # what the verdict is: "Nuclear size class"
    classes: tuple[str, ...]  # the possible verdicts
    model_name: str
    model_sha256: str
    profile: str = ""
    parameters: Mapping[str, str] = field(default_factory=dict)
    software_version: str = __version__  # of the analysis; a later release may write its outputs again


@dataclass(frozen=True)
class Verification:
    """A pathologist's confirmation of the verdict, or its replacement by another."""

    observer: str
    organization: str
    verdict: str
    verified_at: datetime
    comment: str = ""
    confirmed_mitosis_indices: tuple[int, ...] | None = None  # None if the candidates were not reviewed


@dataclass(frozen=True)
class Predecessor:
    """The report that a run replaces."""

    run_number: int
    series_uid: str
    sop_instance_uid: str


@dataclass(frozen=True)
class RunInfo:
    """The identity of a run. Every output UID derives from `key`, so writing outputs is idempotent."""

    number: int = 1
    key: str = field(default_factory=lambda: uuid4().hex)
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    predecessor: Predecessor | None = None
    verification: Verification | None = None


@dataclass(frozen=True, eq=False, repr=False)
class AnalysisResult:
    """The result of one analysis of one slide.

    It references no open file, so it remains valid after the slide is closed, and can be pickled.
    A Jupyter notebook displays it as an overlay. Positions are in µm from the image's top-left corner.

    Attributes
    ----------
    slide : SlideInfo
        The name, paths and resolution levels of the slide.
    method : AnalysisMetadata
        The analysis, model and profile.
    finding : Finding
        The verdict, counts and measurements for the slide.
    regions : tuple of (Region, Finding)
        Each analyzed region with its own finding.
    objects : Detections
        The outline, class and measurements of each nucleus or patch.
    size_map : SizeMap or None
        Nuclear size over the analyzed area.
    hot_spots : tuple of HotSpot
        Areas with a larger size class than the slide's, by decreasing class and then area.
    mitoses : Mitoses or None
        Candidate mitotic figures. If nuclear-size gives none, a note says why.
    excluded_areas : tuple of ExcludedArea
        The tiles that did not vote, by reason.
    """

    slide: SlideInfo
    method: AnalysisMetadata
    finding: Finding
    regions: tuple[tuple[Region, Finding], ...]
    objects: Detections
    notes: tuple[str, ...]  # display `caveats`, which includes these
    histogram: Histogram | None = None
    run: RunInfo = field(default_factory=RunInfo)
    size_map: SizeMap | None = None
    hot_spots: tuple[HotSpot, ...] = ()
    mitoses: Mitoses | None = None
    excluded_areas: tuple[ExcludedArea, ...] = ()

    @property
    def verdict(self) -> str:
        """A class name, "indeterminate" or "withheld"."""
        return self.finding.verdict

    @property
    def counts(self) -> dict[str, int]:
        """The number of objects in each class."""
        return dict(self.finding.counts)

    @property
    def measurements(self) -> dict[str, float]:
        """The measurements of the slide by key, such as "median_diameter_um"."""
        return {quantity.key: value for quantity, value in self.finding.measurements.items()}

    @property
    def has_automatic_regions(self) -> bool:
        """Whether the software, and not a user, selected the regions."""
        return any(region.origin == RegionOrigin.AUTOMATIC for region, _ in self.regions)

    @property
    def caveats(self) -> list[str]:
        """The notes and the mandatory warnings. Every output that can contain text includes them all."""
        is_verified = self.run.verification is not None
        subject = "The algorithm's verdict" if is_verified else "The verdict"
        mandatory_notes = {
            AUTOMATIC_FIELDS_NOTE: self.has_automatic_regions,
            "The verdict is withheld.": self.verdict == WITHHELD and not is_verified,
            f"{subject} is provisional.": self.finding.provisional
            and not (is_verified and self.verdict == WITHHELD),
            HOT_SPOT_NOTE: bool(self.hot_spots),
            INTENDED_USE: True,
        }
        applicable_notes = [note for note, applies in mandatory_notes.items() if applies]
        return list(dict.fromkeys([*self.notes, *applicable_notes]))

    @property
    def object_table(self) -> dict[str, NDArray[Any]]:
        """One row for each nucleus or patch, as columns: `pandas.DataFrame(result.object_table)`."""
        objects = self.objects
        return {
            "region": np.array([region.label for region, _ in self.regions], object)[objects.region],
            "class": np.array([category.name for category in objects.categories], object)[objects.category],
            "x_um": objects.centroid_um[:, 0],
            "y_um": objects.centroid_um[:, 1],
            **{quantity.key: values for quantity, values in objects.measurements.items()},
            **({} if objects.exclusion is None else {"exclusion": objects.exclusion}),
        }

    @property
    def region_table(self) -> list[dict[str, Any]]:
        """One row for each region, as records: `pandas.DataFrame(result.region_table)`."""
        return [
            {
                "region": region.label,
                "origin": region.origin.value,
                "verdict": finding.verdict,
                "reason": finding.reason,
                **{f"count_{name}": count for name, count in finding.counts.items()},
                **{quantity.key: value for quantity, value in finding.measurements.items()},
            }
            for region, finding in self.regions
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-compatible summary that `lymph-dicom analyze --json` prints."""
        from lymph_dicom.outputs.summary import build_summary

        return build_summary(self)

    def _repr_png_(self) -> bytes | None:
        """Return the overlay that Jupyter displays, or None if the slide has no file to reopen."""
        from lymph_dicom.outputs.report.panels import draw_panels
        from lymph_dicom.outputs.report.png import render_png

        if not self.slide.paths:
            return None
        with self.slide.open() as slide:
            return render_png(self, draw_panels(self, slide))

    def __repr__(self) -> str:
        return f"<AnalysisResult {self.slide.name!r}: {self.finding.headline}>"
