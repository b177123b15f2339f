"""The labeled images or slides of a manifest, validated before training starts."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import shapely
from numpy.typing import NDArray

from lymph_dicom.analyses.common.regions import Indices, merge_region_shapes
from lymph_dicom.errors import ManifestError, RegionError, SlideError
from lymph_dicom.result import INDETERMINATE, WITHHELD
from lymph_dicom.roi.field_sampling import select_fields
from lymph_dicom.roi.polygons import Area
from lymph_dicom.roi.reader import read_regions
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.slides.factory import open_slide
from lymph_dicom.slides.species import normalize_species
from lymph_dicom.utils.files import list_files
from lymph_dicom.utils.manifest import ManifestRow, read_manifest

COLUMNS = ("image", "label", "case")
MAX_CLASS_NAME_LENGTH = 32
MAX_CLASS_COUNT = 32
RESERVED_NAMES = (INDETERMINATE, WITHHELD, "excluded")
DIGEST_CHUNK_SIZE = 2**20  # bytes hashed at the start, middle and end of a file
DIGEST_LENGTH = 24


@dataclass(frozen=True, eq=False)
class Example:
    row: ManifestRow
    mpp: float  # of its finest level
    size_um: tuple[float, float]
    species: str | None
    image_digest: str

    @cached_property
    def row_digest(self) -> str:
        """Identifies the image and its ROI, since one slide can be in several rows."""
        roi_digest = compute_file_digest(self.row.resolve_path("roi")) if self.row.cells.get("roi") else ""
        return compute_text_digest(self.image_digest + roi_digest)

    @property
    def case_digest(self) -> str:
        """Stored in a model directory instead of the case's name."""
        return compute_text_digest(self.row.case)

    @contextmanager
    def open_area(self, whole_slide: bool = False) -> Iterator[tuple[SlideReader, Area]]:
        """Yield the slide and its ROI; without an ROI, the `whole_slide` or automatically selected fields."""
        with translate_row_errors(self.row), open_row_slide(self.row) as slide:
            if self.row.cells.get("roi"):
                yield slide, merge_region_shapes(read_regions([self.row.resolve_path("roi")], slide).regions)
            elif whole_slide:
                yield slide, shapely.box(0, 0, *slide.size_um)
            else:
                yield slide, merge_region_shapes(select_fields(slide).regions)


@dataclass(frozen=True, eq=False)
class Cohort:
    manifest: Path
    examples: Sequence[Example]
    classes: tuple[str, ...]
    labels: NDArray[np.integer]  # indices into `classes`

    def __len__(self) -> int:
        return len(self.examples)

    def select_rows(self, rows: Indices) -> Self:
        return replace(self, examples=[self.examples[row] for row in rows], labels=self.labels[rows])

    @cached_property
    def cases(self) -> NDArray[np.integer]:
        """The index of each example's case."""
        return np.unique([example.row.case for example in self.examples], return_inverse=True)[1]

    def compute_common_mpp(self, min_mpp: float) -> float:
        """Return the coarsest image's resolution. Reading all at it keeps sharpness from leaking labels."""
        return max(min_mpp, *(example.mpp for example in self.examples))

    def validate_resolution(self, max_mpp: float) -> None:
        for example in self.examples:
            if example.mpp > max_mpp:
                raise example.row.build_error(
                    f"the image has {example.mpp:.3g} µm/px, and {max_mpp:.3g} or finer is required. "
                    "Correct its mpp, or remove the row."
                )

    def resolve_species(self, species: str | None) -> str | None:
        """Return the one species that `species`, the manifest and the slides specify; None if none does."""
        candidates = {example.species for example in self.examples} | {species and normalize_species(species)}
        names = sorted(filter(None, candidates))
        if len(names) > 1:
            raise ManifestError(
                f"{self.manifest} mixes the species {' and '.join(names)}. "
                "Use a separate manifest and model for each species."
            )
        return names[0] if names else None


def read_cohort(manifest: Path, extra_columns: Sequence[str] = (), classes: Sequence[str] = ()) -> Cohort:
    """Read `manifest`. Every label must be one of `classes`; if that is empty, the labels define it."""
    rows = read_manifest(manifest, [*COLUMNS, *extra_columns])
    classes = tuple(classes) or _collect_classes(rows)
    class_indices = {normalize_label(name): index for index, name in enumerate(classes)}
    for row in rows:
        if normalize_label(row["label"]) not in class_indices:
            raise row.build_error(f"there is no class '{row['label']}'. Use {', '.join(classes)}.")
    examples = [_read_example(row) for row in rows]
    first_rows: dict[str, ManifestRow] = {}
    for example in examples:
        first_row = first_rows.setdefault(example.image_digest, example.row)
        if first_row.case != example.row.case:
            raise example.row.build_error(
                f"the image is the same as on line {first_row.line}, under another case, so it could be on "
                "both sides of a split. Remove one row, or give both the same case."
            )
    return Cohort(
        manifest, examples, classes, np.array([class_indices[normalize_label(row["label"])] for row in rows])
    )


def normalize_label(label: str) -> str:
    """Return equal keys for "Mast cell", "mast-cell" and "MAST_CELL", but not for "CD20+" and "CD20-"."""
    return re.sub(r"(?<=\w)-(?=\w)|[\s_]+", " ", label.casefold()).strip()


def open_row_slide(row: ManifestRow) -> SlideReader:
    return open_slide([row.resolve_path("image")], row.mpp if row.cells.get("mpp") else None)


@contextmanager
def translate_row_errors(row: ManifestRow) -> Iterator[None]:
    """Re-raise slide and region errors as a ManifestError that names the line of `row`."""
    try:
        yield
    except (SlideError, RegionError) as error:
        hint = " Use the mpp column." if error.parameter == "mpp" else ""
        raise row.build_error(f"{error}{hint}") from error


def compute_text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:DIGEST_LENGTH]


def compute_file_digest(path: Path) -> str:
    """Hash three chunks of the file `path`, or of each file under that directory."""
    digest = hashlib.sha256()
    for file_path in list_files(path):
        size = file_path.stat().st_size
        with file_path.open("rb") as file:
            for offset in (0, size // 2, max(0, size - DIGEST_CHUNK_SIZE)):
                file.seek(offset)
                digest.update(file.read(DIGEST_CHUNK_SIZE))
    return digest.hexdigest()[:DIGEST_LENGTH]


def _collect_classes(rows: Sequence[ManifestRow]) -> tuple[str, ...]:
    """Return the distinct labels of `rows`, each in its first spelling."""
    names: dict[str, str] = {}
    for row in rows:
        name = " ".join(row["label"].split())
        if normalize_label(name) in RESERVED_NAMES:
            raise row.build_error(f"the label '{name}' is reserved. Remove the row, or rename the class.")
        if len(name) > MAX_CLASS_NAME_LENGTH or not name.isprintable() or "\\" in name:
            raise row.build_error(
                f"a label has at most {MAX_CLASS_NAME_LENGTH} printable characters and no backslash."
            )
        names.setdefault(normalize_label(name), name)
    if not 2 <= len(names) <= MAX_CLASS_COUNT:
        raise ManifestError(
            f"{rows[0].manifest} has {len(names)} distinct labels; 2 to {MAX_CLASS_COUNT} are required."
        )
    return tuple(names[key] for key in sorted(names))


def _read_example(row: ManifestRow) -> Example:
    with translate_row_errors(row), open_row_slide(row) as slide:
        mpp = max(slide.levels[0].mpp_x, slide.levels[0].mpp_y)
        species = normalize_species(row["species"]) if row.cells.get("species") else slide.species
        return Example(row, mpp, slide.size_um, species, compute_file_digest(row.resolve_path("image")))
