"""Annotation shapes as a file stores them: not yet repaired or transformed to a slide."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

import numpy as np
from numpy.typing import ArrayLike

from lymph_dicom.geometry.types import Points
from lymph_dicom.roi import limits
from lymph_dicom.roi.errors import RoiFormatError

ELLIPSE_VERTEX_COUNT = 180  # the polygon's area is 0.02% below the ellipse's
MAX_LABEL_LENGTH = 64  # of a DICOM LO value
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class Unit(Enum):
    PX = auto()  # of the referenced DICOM image, or else of OpenSlide's level 0
    QUPATH_PX = auto()  # of the finest level, from the corner of the scanned area
    VIEWER_PX = auto()  # of the finest level as ImageScope or HALO displays it
    IMAGE_UM = auto()  # from the corner of the finest level
    SLIDE_MM = auto()  # the DICOM slide coordinate system
    HAMAMATSU_NM = auto()  # from the center of the physical slide


@dataclass(frozen=True)
class CoordinateSystem:
    """The unit of a shape's coordinates and, in DICOM, what they refer to."""

    unit: Unit = Unit.PX
    frame_of_reference_uid: str = ""
    image_uid: str = ""
    frame_number: int | None = None  # pixels are relative to this frame; 0 if the frame is unspecified

    @property
    def is_dicom(self) -> bool:
        return bool(self.frame_of_reference_uid or self.image_uid)


class SkipReason(StrEnum):
    """Kinds of annotation that are not regions. The values appear in notes."""

    POINT = "points"
    LINE = "lines and rulers"
    DETECTION = "cell detections"
    EMPTY = "shapes with no area"
    ALGORITHM = "another algorithm's annotations"
    EARLIER_RESULT = "regions of an earlier result"
    NOT_ON_A_SLIDE = "marks on images that are not slides"


@dataclass(frozen=True, eq=False)
class Shape:
    polygons: Sequence[Sequence[Points]]  # each is an exterior ring followed by its holes
    labels: Sequence[str] = ()  # name, class and group; the first is displayed, and any of them selects
    coordinate_system: CoordinateSystem = CoordinateSystem()
    negative: bool = False  # subtracted from other shapes
    layer: object = None  # a negative shape with a layer is subtracted from that layer only
    free_text: str | None = None  # the one of `labels` that is a name, if the shape also has a class

    @property
    def vertex_count(self) -> int:
        return sum(len(ring) for polygon in self.polygons for ring in polygon)


@dataclass(eq=False)
class AnnotationSet:
    """The content of one ROI file."""

    shapes: list[Shape] = field(default_factory=list)
    detections: list[Shape] = field(default_factory=list)  # of cells: training data, never regions
    skipped: Counter[SkipReason] = field(default_factory=Counter)
    mpp: float | None = None  # of the annotated image, if the file records it

    def add_outline(
        self, outline: Points | SkipReason, labels: Sequence[str], coordinate_system: CoordinateSystem
    ) -> None:
        """Add a shape with the single ring `outline`, or count the reason why there is none."""
        if isinstance(outline, SkipReason):
            self.skipped[outline] += 1
        else:
            self.shapes.append(Shape([[outline]], labels, coordinate_system))

    def count_skipped(self) -> Counter[SkipReason]:
        return self.skipped + Counter({SkipReason.DETECTION: len(self.detections)})


def format_skipped(counts: Counter[SkipReason]) -> str:
    """Return `counts` as text, such as "points (3), lines and rulers (1)"."""
    return ", ".join(f"{reason} ({count:,})" for reason in SkipReason if (count := counts[reason]))


def normalize_labels(*texts: object) -> tuple[str, ...]:
    """Return the distinct non-blank `texts`, each as one line of at most MAX_LABEL_LENGTH characters."""
    word_lists = (CONTROL_CHARACTERS.sub(" ", str(text)).split() for text in texts if text is not None)
    lines = (" ".join(words)[:MAX_LABEL_LENGTH].strip() for words in word_lists)
    return tuple(dict.fromkeys(line for line in lines if line))


def parse_points(values: ArrayLike) -> Points:
    """Return the x and y of each row of `values`."""
    points = np.asarray(values, dtype=float)
    if points.size == 0:
        return np.empty((0, 2))
    if points.ndim != 2 or points.shape[1] < 2 or not (np.abs(points[:, :2]) < limits.MAX_COORDINATE).all():
        raise RoiFormatError(
            "A coordinate is missing or is not a plausible number. Export the regions again."
        )
    return points[:, :2]


def parse_text_points(pairs: Iterable[Iterable[str | None]]) -> Points:
    """Parse (x, y) strings. Viewers write the locale's decimal separator, and never group thousands."""
    return parse_points([[float((text or "nan").replace(",", ".")) for text in pair] for pair in pairs])


def is_closed(line: Points) -> bool:
    return len(line) > 3 and np.array_equal(line[0], line[-1])


def build_rectangle(corners: Points) -> Points:
    """Return the axis-aligned rectangle with two opposite `corners`."""
    (left, top), (right, bottom) = corners
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)])


def build_ellipse(axis_ends: Points) -> Points:
    """Return an ellipse. `axis_ends` holds both ends of one axis, then both ends of the other."""
    first_axis, second_axis = (axis_ends[1] - axis_ends[0]) / 2, (axis_ends[3] - axis_ends[2]) / 2
    angles = np.linspace(0, 2 * np.pi, ELLIPSE_VERTEX_COUNT, endpoint=False)[:, None]
    return axis_ends.mean(axis=0) + np.cos(angles) * first_axis + np.sin(angles) * second_axis


def build_ellipse_in_box(corners: Points) -> Points:
    """Return the ellipse inscribed in the rectangle with two opposite `corners`."""
    (left, top), (right, bottom) = corners
    x, y = corners.mean(axis=0)
    return build_ellipse(np.array([(left, y), (right, y), (x, top), (x, bottom)]))


def build_circle(center: Points, radius: float) -> Points:
    return build_ellipse_in_box(np.array([center - radius, center + radius]))
