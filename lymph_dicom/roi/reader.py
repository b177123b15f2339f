"""Reading of ROI files, in any mix of formats, into the regions of one slide."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lymph_dicom.roi import limits
from lymph_dicom.roi.errors import NoRegionSelectedError
from lymph_dicom.roi.formats.detection import is_dicom, read_annotation_file, translate_read_errors
from lymph_dicom.roi.selection import (
    ProjectedShape,
    format_labels,
    get_label,
    is_exclusion,
    is_region,
    project_shape,
    select_regions,
)
from lymph_dicom.roi.shapes import AnnotationSet, Shape, SkipReason, format_skipped
from lymph_dicom.roi.transforms import validate_annotation_scale
from lymph_dicom.roi.types import RegionSelection
from lymph_dicom.slides.base import SlideReader


@dataclass
class ProjectedAnnotations:
    """The shapes of several ROI files on one slide."""

    shapes: list[ProjectedShape]  # regions and exclusions that have an area, in file order
    unselected: list[Shape]  # regions without a requested label
    skipped: Counter[SkipReason]


def read_regions(paths: Sequence[Path], slide: SlideReader, labels: Sequence[str] = ()) -> RegionSelection:
    """Combine the ROI files `paths`, oldest first. With `labels`, use only regions that have one of them."""
    annotations = project_annotations(read_annotation_files(paths, slide), slide, labels)
    candidates = [item for item in annotations.shapes if is_region(item.shape, labels)]
    if not candidates:
        raise _build_no_region_error(annotations, labels)
    exclusions = [item for item in annotations.shapes if is_exclusion(item.shape, labels)]
    selection = select_regions(candidates, exclusions, slide)
    notes = []
    if annotations.skipped:
        notes.append(f"Skipped, as they are not regions: {format_skipped(annotations.skipped)}.")
    if annotations.unselected:
        unselected = format_labels(map(get_label, annotations.unselected))
        notes.append(f"Only regions labelled {format_labels(labels)} were measured, and not {unselected}.")
    return RegionSelection(selection.regions, (*notes, *selection.notes))


def project_annotations(
    files: Mapping[Path, AnnotationSet], slide: SlideReader, labels: Sequence[str] = ()
) -> ProjectedAnnotations:
    """Check the limits, and project the regions with one of `labels` and all exclusions onto `slide`."""
    shapes = [shape for annotations in files.values() for shape in annotations.shapes]
    region_shapes = {shape for shape in shapes if is_region(shape, labels)}
    limits.validate_count(len(region_shapes), limits.MAX_REGIONS, "regions")
    used_shapes = region_shapes | {shape for shape in shapes if is_exclusion(shape, labels)}
    limits.validate_count(len(used_shapes), limits.MAX_SHAPES, "regions and areas to subtract")
    limits.validate_count(sum(shape.vertex_count for shape in used_shapes), limits.MAX_VERTICES, "vertices")
    projected = ProjectedAnnotations([], [shape for shape in shapes if shape not in used_shapes], Counter())
    for path, annotations in files.items():
        with translate_read_errors(path):
            validate_annotation_scale(annotations, slide)
            projected.shapes += _project_shapes(annotations, used_shapes, slide, path.name)
        projected.skipped += annotations.count_skipped()
    return projected


def read_annotation_files(paths: Sequence[Path], slide: SlideReader) -> dict[Path, AnnotationSet]:
    """Parse each of `paths`, omitting a DICOM document that another one replaces."""
    dicom_paths = [path for path in paths if is_dicom(path)]
    dicom_files = {}
    if dicom_paths:
        from lymph_dicom.roi.documents import read_current_annotations  # pydicom is slow to import

        dicom_files = read_current_annotations(dicom_paths, slide)
    source_name = slide.properties.get("lymph-dicom.source-name", slide.name)
    return {
        path: dicom_files[path]
        if path in dicom_files
        else read_annotation_file(path, source_name, keep_detections=False)
        for path in paths
        if path in dicom_files or path not in dicom_paths
    }


def _project_shapes(
    annotations: AnnotationSet, used_shapes: set[Shape], slide: SlideReader, file_name: str
) -> list[ProjectedShape]:
    """Project the `used_shapes` of one file, and count those without area in `annotations.skipped`."""
    projected = [
        project_shape(shape, slide, file_name) for shape in annotations.shapes if shape in used_shapes
    ]
    non_empty = [item for item in projected if not item.area_um.is_empty]
    annotations.skipped[SkipReason.EMPTY] += len(projected) - len(non_empty)
    if len(annotations.shapes) == len(projected) and not non_empty:
        content = f", only {text}" if (text := format_skipped(annotations.count_skipped())) else ""
        raise NoRegionSelectedError(
            f"The file holds no region{content}. Draw a polygon, rectangle or ellipse around the tissue."
        )
    return non_empty


def _build_no_region_error(annotations: ProjectedAnnotations, labels: Sequence[str]) -> NoRegionSelectedError:
    shapes = [*annotations.unselected, *(item.shape for item in annotations.shapes)]
    available = format_labels(label for shape in shapes for label in shape.labels)
    if labels:
        hint = f"Choose among {available}." if available else "No region has a label: do not select by one."
        return NoRegionSelectedError(f"No region is labelled {format_labels(labels)}. {hint}")
    if not shapes:
        return NoRegionSelectedError(
            "The latest ROI withdraws the earlier ones and adds none. Draw a region."
        )
    return NoRegionSelectedError(
        f"The ROI marks only areas to subtract ({available or 'negative regions'}). Draw a region to analyze."
    )
