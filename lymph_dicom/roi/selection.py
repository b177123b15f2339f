"""Selection of a run's regions from annotation shapes: filter by label, subtract and clip."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import shapely

from lymph_dicom.roi import limits
from lymph_dicom.roi.errors import NoRegionSelectedError, RoiLimitError
from lymph_dicom.roi.exclusion_classes import has_exclusion_term, is_exclusion_class
from lymph_dicom.roi.polygons import Area, extract_polygons, merge_polygons, repair_polygons, smooth_ring
from lymph_dicom.roi.shapes import Shape, normalize_labels
from lymph_dicom.roi.transforms import build_transform_to_um
from lymph_dicom.roi.types import Region, RegionSelection
from lymph_dicom.slides.base import SlideReader

MAX_LISTED_LABELS = 100
MIN_AREA_UM2 = 0.01  # rounding leaves less than this where two outlines coincide


@dataclass(frozen=True, eq=False)
class ProjectedShape:
    """A shape as a valid area on the slide."""

    shape: Shape
    area_um: Area
    file_name: str


def project_shape(shape: Shape, slide: SlideReader, file_name: str) -> ProjectedShape:
    """Repair `shape`, which is from the file `file_name`, and transform it to micrometers on `slide`."""
    to_um = build_transform_to_um(shape.coordinate_system, slide)
    polygons_um = [[smooth_ring(to_um(ring)) for ring in rings] for rings in shape.polygons]
    return ProjectedShape(shape, repair_polygons(polygons_um), file_name)


def is_exclusion(shape: Shape, requested_labels: Sequence[str]) -> bool:
    """Return whether `shape` is subtracted. Necrosis that is in `requested_labels` is an ordinary region."""
    classes = _to_keys(_list_exclusion_classes(shape))
    return shape.negative or (bool(classes) and classes.isdisjoint(_to_keys(requested_labels)))


def is_region(shape: Shape, requested_labels: Sequence[str]) -> bool:
    """Return whether `shape` is analyzed. Without `requested_labels`, every label is selected."""
    is_selected = not requested_labels or not _to_keys(requested_labels).isdisjoint(_to_keys(shape.labels))
    return is_selected and not is_exclusion(shape, requested_labels)


def select_regions(
    candidates: Sequence[ProjectedShape], exclusions: Sequence[ProjectedShape], slide: SlideReader
) -> RegionSelection:
    """Clip `candidates` to `slide` and subtract `exclusions`. The notes list every shape not measured."""
    # Viewers round the image's edge by up to a pixel, which needs no note.
    padded_image_um = shapely.box(0, 0, *slide.size_um).buffer(slide.levels[0].mpp_x, join_style="mitre")
    regions: dict[bytes, Region] = {}
    applied_exclusions: dict[ProjectedShape, None] = {}
    outside, clipped, erased, duplicates, ambiguous = (list[str]() for _ in range(5))
    for candidate, area_um, overlapping in subtract_exclusions(candidates, exclusions, slide):
        applied_exclusions |= dict.fromkeys(overlapping)
        if area_um.area < MIN_AREA_UM2:
            (erased if overlapping else outside).append(get_label(candidate.shape))
        elif (key := area_um.normalize().wkb) in regions:
            duplicates.append(get_label(candidate.shape))
        else:
            label = next(iter(candidate.shape.labels), f"Region {len(regions) + 1}")
            regions[key] = Region(area_um, label)
            if not padded_image_um.covers(candidate.area_um):
                clipped.append(label)
            if not _list_exclusion_classes(candidate.shape):
                ambiguous += list(filter(has_exclusion_term, candidate.shape.labels))[:1]

    subtracted = [_get_exclusion_label(item.shape) for item in applied_exclusions]
    if not regions and not erased:
        raise _build_outside_error(candidates[0], slide)
    if not regions:
        raise NoRegionSelectedError(
            f"Nothing is left of {format_labels(erased)} once {format_labels(subtracted)} is subtracted. "
            "Draw a region that extends beyond it."
        )
    _validate_total_area([region.shape_um for region in regions.values()])
    labels_by_note = {
        "Subtracted from the regions": subtracted,
        "Left out, as nothing remains after subtraction": erased,
        "Not measured, as areas to subtract that overlap no region": [
            _get_exclusion_label(item.shape) for item in exclusions if item not in applied_exclusions
        ],
        "Measured and not subtracted, as only a class such as Necrosis or Ignore is subtracted": ambiguous,
        "Clipped to the image's edge": clipped,
        "Left out, as wholly outside the image": outside,
        "Left out, as duplicates of another region": duplicates,
    }
    notes = [f"{note}: {format_labels(labels)}." for note, labels in labels_by_note.items() if labels]
    return RegionSelection(tuple(regions.values()), tuple(notes))


def subtract_exclusions(
    candidates: Sequence[ProjectedShape], exclusions: Sequence[ProjectedShape], slide: SlideReader
) -> Iterator[tuple[ProjectedShape, Area, list[ProjectedShape]]]:
    """Yield each of `candidates`, what remains of it on `slide`, and the `exclusions` that overlap it."""
    image_um = shapely.box(0, 0, *slide.size_um)
    exclusion_tree = shapely.STRtree([exclusion.area_um for exclusion in exclusions])
    for candidate in candidates:
        area_um = extract_polygons(candidate.area_um & image_um)
        # A DICOM shape references its slide. In other formats this is the only sign of a wrong file.
        if area_um.area < MIN_AREA_UM2 and not candidate.shape.coordinate_system.is_dicom:
            raise _build_outside_error(candidate, slide)
        overlapping = [
            exclusions[index]
            for index in sorted(exclusion_tree.query(area_um, predicate="intersects"))
            if not exclusions[index].shape.negative
            or exclusions[index].shape.layer in (None, candidate.shape.layer)
        ]
        if overlapping:
            area_um = extract_polygons(area_um - merge_polygons([other.area_um for other in overlapping]))
        yield candidate, area_um, overlapping


def get_label(shape: Shape) -> str:
    return next(iter(shape.labels), "unlabelled")


def format_labels(labels: Iterable[str]) -> str:
    """Quote each distinct one of `labels`, with its count if it is repeated."""
    items = [
        f"{label!r} ({count:,})" if count > 1 else repr(label) for label, count in Counter(labels).items()
    ]
    suffix = f" and {len(items) - MAX_LISTED_LABELS} more" if len(items) > MAX_LISTED_LABELS else ""
    return ", ".join(items[:MAX_LISTED_LABELS]) + suffix


def _to_keys(labels: Sequence[str]) -> set[str]:
    return {label.casefold() for label in normalize_labels(*labels)}


def _list_exclusion_classes(shape: Shape) -> list[str]:
    return [label for label in shape.labels if label != shape.free_text and is_exclusion_class(label)]


def _get_exclusion_label(shape: Shape) -> str:
    return "negative region" if shape.negative else _list_exclusion_classes(shape)[0]


def _build_outside_error(candidate: ProjectedShape, slide: SlideReader) -> NoRegionSelectedError:
    left, top, right, bottom = candidate.area_um.bounds
    label, (width, height) = get_label(candidate.shape), slide.size_um
    return NoRegionSelectedError(
        f"{candidate.file_name}: {label!r} lies wholly outside the image: it spans x {left:,.0f} to "
        f"{right:,.0f} and y {top:,.0f} to {bottom:,.0f} µm, and {slide.name} is {width:,.0f} × "
        f"{height:,.0f} µm. Check that it was drawn on this slide."
    )


def _validate_total_area(areas_um: Sequence[Area]) -> None:
    area_mm2 = merge_polygons(areas_um).area / 1e6
    if area_mm2 > limits.MAX_AREA_MM2:
        raise RoiLimitError(
            f"The regions cover {area_mm2:,.0f} mm², and the limit is {limits.MAX_AREA_MM2} mm². "
            "Draw smaller ones: a few square millimeters hold tens of thousands of nuclei."
        )
