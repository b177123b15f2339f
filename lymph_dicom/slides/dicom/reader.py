"""The reader for DICOM slides, and each level's transforms between pixels, µm and slide millimeters.

This package reads DICOM itself for correctness, not speed: wsidicom and OpenSlide are about as fast. Real
converters mislabel color spaces, omit required attributes and give each level its own frame of reference.
Those libraries reject such slides or return wrong colors, and a wrong color or a corrupt tile that is
decoded without an error changes the measurements.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
from pydicom import Dataset

from lymph_dicom.errors import SlideError
from lymph_dicom.geometry.types import PixelBox, Points, Rgb
from lymph_dicom.slides.base import Level
from lymph_dicom.slides.dicom.areas import (
    Area,
    can_combine,
    find_integer_downsample,
    get_direction_cosines,
    group_by_area,
    validate_unique_base,
)
from lymph_dicom.slides.dicom.header import translate_read_errors
from lymph_dicom.slides.dicom.instances import (
    DEFAULT_ORIENTATION,
    InstanceHeader,
    describe_missing_frames,
    is_open_ended,
)
from lymph_dicom.slides.dicom.provenance import read_provenance
from lymph_dicom.slides.dicom.spacing import validate_spacing_consistency
from lymph_dicom.slides.dicom.tiled_image import TiledImage
from lymph_dicom.slides.errors import IncompleteSlideError, NotASlideError
from lymph_dicom.slides.focus import MAX_FOCUS_SENSITIVE_MPP
from lymph_dicom.slides.icc import resolve_icc_profile
from lymph_dicom.slides.resampling import PyramidReader, list_sufficient_levels
from lymph_dicom.slides.validation import Mpp, resolve_mpp, validate_dimensions

_MISSING_PLANES_NOTE = "The slide states more focal planes than are present, so a sharper one may be missing."
_UNKNOWN_END_NOTE = "The slide does not state how many files it has; missing tiles were read as background."


@dataclass(frozen=True, eq=False)
class DicomLevel(Level):
    images: tuple[TiledImage, ...] = field(repr=False)  # one for each scanned area
    # The slide coordinates of (0, 0) µm, and their change per µm in x (first row) and in y.
    corner_mm: Points = field(repr=False)
    steps_mm: Points = field(repr=False)

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def headers(self) -> Sequence[Dataset]:
        return [header for image in self.images for header in image.headers]

    @property
    def instances(self) -> Sequence[InstanceHeader]:
        return [instance for image in self.images for instance in image.instances]

    @property
    def frame_of_reference_uid(self) -> str | None:
        return self.instances[0].frame_of_reference_uid

    @property
    def tile_width(self) -> int:
        return self.instances[0].tile_width

    @property
    def tile_height(self) -> int:
        return self.instances[0].tile_height

    def find_frame_corner_px(self, instance_uid: str, frame_number: int) -> tuple[int, int] | None:
        """Return the top-left corner of the one-based `frame_number`, or None if there is no such frame."""
        return self.images[0].find_frame_corner_px(instance_uid, frame_number)

    def convert_um_to_px(self, points_um: Points) -> Points:
        return (np.asarray(points_um, float) - self.offset_um) / (self.mpp_x, self.mpp_y)

    def convert_px_to_um(self, points_px: Points) -> Points:
        return np.asarray(points_px, float) * (self.mpp_x, self.mpp_y) + self.offset_um

    def convert_um_to_mm(self, points_um: Points) -> Points:
        return np.asarray(points_um, float) @ self.steps_mm + self.corner_mm

    def convert_mm_to_um(self, points_mm: Points) -> Points:
        if get_direction_cosines(self.instances[0]) is None:
            raise SlideError(
                f"{self.instances[0].path.name} states no usable ImageOrientationSlide, so slide coordinates "
                "cannot be mapped to it. Specify the region in pixels, or convert the slide again."
            )
        return (np.asarray(points_mm, float) - self.corner_mm) @ np.linalg.inv(self.steps_mm)


class DicomReader(PyramidReader[DicomLevel]):
    """Reads `instances`, which belong to one scan. `mpp` overrides the spacing of the base level.

    If the scan has several scanned areas, `levels` describes the smallest image that contains them all.
    """

    def __init__(self, instances: Sequence[InstanceHeader], mpp: float | None = None, name: str = "") -> None:
        self.name, self.override_mpp = name or instances[0].path.name, mpp
        self.paths = tuple(instance.path.absolute() for instance in instances)
        areas, area_notes = _select_areas(self.name, instances)
        base = areas[0][0][0]
        base_images = [TiledImage(area[0]) for area in areas]
        header = base_images[0].headers[0]
        base_mpp, spacing_notes = resolve_mpp(self.name, base.mpp, mpp)
        with translate_read_errors(base.path):
            if mpp is None:
                validate_spacing_consistency(self.name, base_mpp, header)
            self.properties, source_notes = read_provenance(header)
            self.icc_profile, icc_notes = resolve_icc_profile(_find_icc_profile(header))
        self._pyramids = [
            _build_pyramid(image, area[1:], _scale_spacing(area[0][0], base, base_mpp))
            for area, image in zip(areas, base_images, strict=True)
        ]
        self.levels, self.area_count = self._pyramids[0], len(areas)
        if len(areas) > 1:
            self._pyramids = _translate_pyramids(self._pyramids)
            self.levels = _build_combined_levels(self._pyramids)
            validate_dimensions(self.name, self.levels[0].width, self.levels[0].height)
        self.instance_uids = tuple(sorted(instance.uid for instance in self.levels[0].instances))
        self.patient_id, self.stain = base.patient_id, base.stain
        self.species = next(filter(None, (instance.species for instance in [base, *instances])), None)
        image_notes = dict.fromkeys(note for image in base_images for note in image.notes)
        self.notes = (*area_notes, *source_notes, *spacing_notes, *icc_notes, *image_notes)

    def find_level(self, frame_of_reference_uid: str | None, instance_uid: str | None) -> DicomLevel | None:
        """Return the finest stored level that has either UID. Its transforms apply to that level's file."""
        for level in (level for pyramid in self._pyramids for level in pyramid):
            for instance in level.instances:
                has_frame = (
                    frame_of_reference_uid and instance.frame_of_reference_uid == frame_of_reference_uid
                )
                if has_frame or instance.uid == instance_uid:
                    return level
        return None

    def close(self) -> None:
        for pyramid in self._pyramids:
            for level in pyramid:
                level.images[0].close()

    def _list_pyramids(self) -> Sequence[Sequence[DicomLevel]]:
        return self._pyramids

    def _get_tile_size(self, level: DicomLevel) -> tuple[int, int]:
        return level.tile_width, level.tile_height

    def _read_level(self, level: DicomLevel, box: PixelBox) -> Rgb | None:
        return level.images[0].read(box)


def _select_areas(slide_name: str, instances: Sequence[InstanceHeader]) -> tuple[list[Area], list[str]]:
    """Return the scanned areas that are read, each with a complete base level, and notes for the result."""
    all_areas = group_by_area(instances)
    if not all_areas:
        flavors = " and ".join(sorted({instance.flavor.lower() for instance in instances}))
        raise NotASlideError(
            f"{slide_name} contains only the {flavors} image, not the tissue. Specify the slide's directory."
        )
    areas: list[Area] = []
    notes = []
    for area in all_areas:
        base = area[0][0]
        if areas and not can_combine(all_areas[0][0][0], base):
            notes.append(
                f"The scanned area in {base.path.name} has another scale or orientation and was not read. "
                "Analyze that file separately."
            )
            continue
        # A coarser level is no substitute: pixel coordinates in an ROI refer to the finest.
        if missing_frames := describe_missing_frames(area[0]):
            raise IncompleteSlideError(
                f"{slide_name} is incomplete: {missing_frames}. Specify all its files."
            )
        areas.append([level for level in area if not describe_missing_frames(level)])
        validate_unique_base(areas[-1])
        if is_open_ended(area[0]):
            notes.append(_MISSING_PLANES_NOTE if base.tiled_full else _UNKNOWN_END_NOTE)
    if len(areas) > 1:
        notes.append(f"The slide has {len(areas)} scanned areas, which were read as one image.")
    return areas, list(dict.fromkeys(notes))


def _find_icc_profile(header: Dataset) -> bytes | None:
    datasets = [*(header.get("OpticalPathSequence") or []), header]
    return next(filter(None, (dataset.get("ICCProfile") for dataset in datasets)), None)


def _scale_spacing(instance: InstanceHeader, base: InstanceHeader, base_mpp: Mpp) -> Mpp:
    """Return the spacing of `instance`, scaled by the override that gave `base` the spacing `base_mpp`."""
    if not (instance.mpp and base.mpp and min(base.mpp) > 0) or instance.mpp == base.mpp:
        return base_mpp
    return instance.mpp[0] * (base_mpp[0] / base.mpp[0]), instance.mpp[1] * (base_mpp[1] / base.mpp[1])


def _build_pyramid(base_image: TiledImage, coarser_levels: Area, base_mpp: Mpp) -> list[DicomLevel]:
    levels = [base_level := _build_level(base_image, base_mpp, (0.0, 0.0))]
    for instances in coarser_levels:
        # The base level has all the content, so skipping an unusable level costs only time.
        with suppress(SlideError):
            if alignment := _align_level(instances[0], base_level):
                level = _build_level(TiledImage(instances), *alignment, base_level)
                # A level without all the focal planes may lack the sharpest one.
                if (
                    level.mpp_x > MAX_FOCUS_SENSITIVE_MPP
                    or level.images[0].plane_count >= base_image.plane_count
                ):
                    levels.append(level)
    return sorted(levels, key=lambda level: level.mpp_x)


def _translate_pyramids(pyramids: Sequence[list[DicomLevel]]) -> list[list[DicomLevel]]:
    """Offset each area's levels to their position in the combined image."""
    first_level = pyramids[0][0]
    corners_mm = np.array([pyramid[0].corner_mm for pyramid in pyramids])
    # Whole pixels keep every area on one grid, so that its pixels are copied and not interpolated.
    corners_px = np.round(first_level.convert_um_to_px(first_level.convert_mm_to_um(corners_mm)))
    shifts_um = first_level.convert_px_to_um(corners_px - corners_px.min(axis=0))
    return [
        [
            replace(
                level,
                offset_um=tuple((shift_um + level.offset_um).tolist()),
                corner_mm=level.corner_mm - shift_um @ level.steps_mm,
            )
            for level in pyramid
        ]
        for pyramid, shift_um in zip(pyramids, shifts_um, strict=True)
    ]


def _build_combined_levels(pyramids: Sequence[list[DicomLevel]]) -> list[DicomLevel]:
    """Return levels that cover all `pyramids`, at the spacings and in the coordinates of the first."""
    base_levels = [pyramid[0] for pyramid in pyramids]
    size_um = np.max(
        [level.convert_px_to_um(np.array([level.width, level.height])) for level in base_levels], axis=0
    )
    levels = []
    for level in pyramids[0]:
        width, height = np.ceil(np.round(size_um / (level.mpp_x, level.mpp_y), 6)).astype(int).tolist()
        images = tuple(list_sufficient_levels(pyramid, level.mpp_x)[-1].images[0] for pyramid in pyramids)
        levels.append(replace(level, width=width, height=height, offset_um=(0.0, 0.0), images=images))
    return levels


def _align_level(instance: InstanceHeader, base_level: DicomLevel) -> tuple[Mpp, tuple[float, float]] | None:
    """Return the spacing and offset in µm of a coarser level, or None if it does not cover `base_level`."""
    base, base_mpp = base_level.instances[0], np.array([base_level.mpp_x, base_level.mpp_y])
    mpp = np.array(_scale_spacing(instance, base, (base_level.mpp_x, base_level.mpp_y)))
    if (mpp == base_mpp).all():
        mpp *= find_integer_downsample(instance, base) or 1
    is_rotated = (
        instance.orientation and base.orientation and not np.allclose(instance.orientation, base.orientation)
    )
    if is_rotated or (mpp < base_mpp * 1.05).any():
        return None
    offset_um = np.zeros(2)
    # Most writers repeat one origin on all levels, and mean that the top-left corners coincide.
    is_comparable = instance.frame_of_reference_uid == base.frame_of_reference_uid and base.origin_mm
    if is_comparable and instance.origin_mm and instance.origin_mm != base.origin_mm:
        offset_um = (instance.origin_mm - base_level.corner_mm) @ np.linalg.inv(base_level.steps_mm) - mpp / 2
        offset_um[abs(offset_um) < mpp / 20] = 0
    size_um = base_mpp * (base.width, base.height)
    excess_um = offset_um + mpp * (instance.width, instance.height) - size_um
    tolerance_um = 1.5 * mpp + size_um / 1000
    max_padding_um = tolerance_um + np.minimum(2 * mpp * (instance.tile_width, instance.tile_height), size_um)
    if ((offset_um > tolerance_um) | (excess_um < -tolerance_um) | (excess_um > max_padding_um)).any():
        return None
    return (float(mpp[0]), float(mpp[1])), (float(offset_um[0]), float(offset_um[1]))


def _build_level(
    image: TiledImage, mpp: Mpp, offset_um: tuple[float, float], base_level: DicomLevel | None = None
) -> DicomLevel:
    instance = image.instances[0]
    if base_level and base_level.frame_of_reference_uid == instance.frame_of_reference_uid:
        corner_mm, steps_mm = base_level.corner_mm, base_level.steps_mm
    else:
        # Viewers compute slide coordinates from the header's spacing, so an override must not move them.
        header_mpp = instance.mpp if instance.mpp and min(instance.mpp) > 0 else mpp
        directions = get_direction_cosines(instance)
        if directions is None:
            directions = np.reshape(DEFAULT_ORIENTATION, (2, 3))[:, :2]
        steps_mm = directions * (np.divide(header_mpp, mpp) / 1000)[:, None]
        # The origin is the center of the first pixel.
        corner_mm = (instance.origin_mm or (0.0, 0.0)) - (np.divide(mpp, 2) + offset_um) @ steps_mm
    return DicomLevel(
        instance.width, instance.height, *mpp, (image,), corner_mm, steps_mm, offset_um=offset_um
    )
