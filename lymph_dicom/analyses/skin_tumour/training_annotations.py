"""Reads, rasterizes and samples the tissue annotations of training slides."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from lymph_dicom.analyses.common.patches import convert_mask_to_polygons
from lymph_dicom.analyses.skin_tumour.analysis import NON_NEOPLASTIC
from lymph_dicom.analyses.skin_tumour.tissue_map import BACKGROUND, TUMOUR
from lymph_dicom.geometry.types import PixelBox, Points
from lymph_dicom.roi.polygons import Area, extract_polygons, merge_polygons, to_keyhole_rings
from lymph_dicom.roi.reader import read_annotation_files
from lymph_dicom.roi.selection import project_shape
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.tissue.features import compute_optical_density, is_stained
from lymph_dicom.training.classification.dataset import (
    MAX_CLASS_NAME_LENGTH,
    RESERVED_NAMES,
    Cohort,
    Example,
    normalize_label,
    open_row_slide,
    translate_row_errors,
)

UNLABELED = 255
INFLAMMATION = "inflammation or necrosis"
SYNONYMS = {
    TUMOUR: re.compile(r"tumou?r"),
    INFLAMMATION: re.compile(r"(inflamm(ation)?|necrosis)(\W+(or |and )?necrosis)?"),
    BACKGROUND: re.compile(r"background|glass"),
}
MAX_OPEN_SLIDE_COUNT = 32

Annotations = dict[str, Area]  # by tissue class; no two overlap


def read_annotations(example: Example, diagnoses: Sequence[str], background_mpp: float) -> Annotations:
    """Return each class's area. Smaller shapes cover larger ones; unstained area is background."""
    row, path = example.row, example.row.resolve_path("annotations")
    with translate_row_errors(row), open_row_slide(row) as slide:
        shapes = [
            shape
            for annotation_set in read_annotation_files([path], slide).values()
            for shape in annotation_set.shapes
        ]
        image = shapely.box(0, 0, *slide.size_um)
        labeled_areas = [
            (
                "" if shape.negative else _resolve_tissue_class(shape.labels, example, diagnoses),
                extract_polygons(project_shape(shape, slide, path.name).area_um & image),
            )
            for shape in shapes
            if shape.labels or shape.negative
        ]
        box = PixelBox.from_bounds(image.bounds, background_mpp)
        background = extract_polygons(
            convert_mask_to_polygons(
                ~is_stained(compute_optical_density(slide.read_region(box, background_mpp))),
                box,
                background_mpp,
            )
            & image
        )
    labeled_areas = [*sorted(labeled_areas, key=lambda pair: pair[1].area), (BACKGROUND, background)]
    tree, pieces = shapely.STRtree([area for _, area in labeled_areas]), defaultdict(list)
    for index, (name, area) in enumerate(labeled_areas):
        covering_areas = [labeled_areas[other][1] for other in tree.query(area) if other < index]
        pieces[name].append(extract_polygons(area - merge_polygons(covering_areas)))
    annotations = {
        name: area for name, parts in pieces.items() if name and (area := merge_polygons(parts)).area
    }
    if TUMOUR not in annotations:
        raise row.build_error(
            f"{path.name} marks no tumour on this slide. Label it 'tumour' or '{row['label']}'."
        )
    return annotations


def _resolve_tissue_class(labels: Sequence[str], example: Example, diagnoses: Sequence[str]) -> str:
    """Return the class of a shape with `labels`. If it also has a name, its class is the last label."""
    for label in map(normalize_label, labels):
        if label == normalize_label(example.row["label"]):
            return TUMOUR
        if label in map(normalize_label, diagnoses):
            raise example.row.build_error(
                f"its annotations contain '{label}', which contradicts its label. Correct one."
            )
        if tissue_class := next(
            (name for name, pattern in SYNONYMS.items() if pattern.fullmatch(label)), None
        ):
            return tissue_class
    name = normalize_label(labels[-1])
    if name in (*RESERVED_NAMES, normalize_label(NON_NEOPLASTIC)) or len(name) > MAX_CLASS_NAME_LENGTH:
        raise example.row.build_error(f"'{name}' is reserved or too long for a tissue class. Relabel it.")
    return name


def rasterize_annotations(
    annotations: Annotations, tissues: Sequence[str], box: PixelBox, mpp: float
) -> NDArray[np.uint8]:
    labels = np.full((box.height, box.width), UNLABELED, np.uint8)
    for name, area in annotations.items():
        clipped_area = extract_polygons(shapely.clip_by_rect(area, *box.add_margin(2).to_bounds_um(mpp)))
        for ring_um in to_keyhole_rings(clipped_area) if clipped_area else ():
            ring_px = np.round(ring_um / mpp - (box.left + 0.5, box.top + 0.5)).astype(np.int32)
            cv2.fillPoly(labels, [ring_px], [tissues.index(name)])
    return labels


def sample_points(area: Area, point_count: int, rng: np.random.Generator) -> Points:
    """Sample uniformly from `area` by triangulation, which also works for thin shapes."""
    triangles = shapely.get_parts(shapely.constrained_delaunay_triangles(area))
    sizes = shapely.area(triangles)
    corners = shapely.get_coordinates(rng.choice(triangles, point_count, p=sizes / sizes.sum())).reshape(
        point_count, 4, 2
    )
    return np.einsum("nc,ncx->nx", rng.dirichlet((1, 1, 1), point_count), corners[:, :3])


class SlideCache:
    """An LRU cache of open slides, since training reads a few patches from each in turn."""

    def __init__(self, cohort: Cohort) -> None:
        self._cohort = cohort
        self._readers: dict[int, SlideReader] = {}

    @contextmanager
    def open(self, index: int) -> Iterator[SlideReader]:
        row = self._cohort.examples[index].row
        with translate_row_errors(row):
            self._readers[index] = self._readers.pop(index) if index in self._readers else open_row_slide(row)
            if len(self._readers) > MAX_OPEN_SLIDE_COUNT:
                self._readers.pop(next(iter(self._readers))).close()
            yield self._readers[index]
