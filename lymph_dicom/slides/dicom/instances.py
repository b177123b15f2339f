"""The parsed header of a slide instance, and the grouping of instances into scans and levels."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydicom import Dataset
from pydicom.misc import is_dicom
from pydicom.uid import UID, VLWholeSlideMicroscopyImageStorage

from lymph_dicom.slides.dicom.header import read_header_summary, translate_read_errors
from lymph_dicom.slides.errors import RESEND_HINT, CorruptSlideError, NotASlideError
from lymph_dicom.slides.species import read_species
from lymph_dicom.slides.stain import Stain, read_stain

DEFAULT_ORIENTATION = (0.0, -1.0, 0.0, -1.0, 0.0, 0.0)

_MAX_PLANE_DRIFT_MM = 0.001  # between the origins of two focal planes of one level


@dataclass(frozen=True)
class InstanceHeader:
    """The attributes of one whole-slide instance that identify it and determine its geometry."""

    path: Path
    uid: str
    study_uid: str
    series_uid: str
    pyramid_uid: str | None
    frame_of_reference_uid: str | None
    concatenation_uid: str | None
    patient_id: str
    patient_name: str
    species: str | None
    accession_number: str
    stain: Stain
    study_date: str  # not validated
    container_id: str
    flavor: str  # VOLUME, LABEL, OVERVIEW or THUMBNAIL
    width: int
    height: int
    tile_width: int
    tile_height: int
    mpp: tuple[float, float] | None  # x, y; not validated
    origin_mm: tuple[float, float] | None
    z_offset_um: float | None  # of the first frame
    orientation: tuple[float, ...] | None
    organization: str  # TILED_FULL, TILED_SPARSE, or "" from writers that predate these terms
    focal_plane_count: int
    optical_path_count: int
    optical_path_ids: tuple[str, ...]
    frame_count: int
    frame_offset: int  # the number of frames in the earlier parts of its concatenation
    part_count: int | None  # InConcatenationTotalNumber

    @property
    def is_tissue(self) -> bool:
        return self.flavor == "VOLUME"

    @property
    def tiled_full(self) -> bool:
        return self.organization == "TILED_FULL"

    @property
    def tiles_per_plane(self) -> int:
        return math.ceil(self.width / self.tile_width) * math.ceil(self.height / self.tile_height)

    @property
    def scan_keys(self) -> frozenset[str]:
        """Keys of at most 100 characters. Instances of a study that share one are one scan.

        The database stores these strings, so their format must not change.
        """
        # Instances of different patients or containers never share a key, even if they repeat a UID.
        identity = self.patient_id, normalize_patient_name(self.patient_name), self.container_id
        identity_hash = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        uids = {
            "instance": self.uid,
            "series": self.series_uid,
            "pyramid": self.pyramid_uid,
            "frame": self.frame_of_reference_uid,
            "concatenation": self.concatenation_uid,
        }
        return frozenset(f"{identity_hash}:{name}:{uid}"[:100] for name, uid in uids.items() if uid)

    @property
    def plane_key(self) -> tuple[float | None, tuple[str, ...]]:
        """A value that differs between the focal planes and optical paths of a level, if they state them."""
        return self.z_offset_um, self.optical_path_ids

    def is_same_level(self, other: "InstanceHeader") -> bool:
        """Return whether `other` is a part, focal plane or optical path of the same level."""
        grid_fields = "width", "height", "tile_width", "tile_height", "mpp", "orientation"
        if any(getattr(self, name) != getattr(other, name) for name in grid_fields):
            return False
        if math.dist(self.origin_mm or (0, 0), other.origin_mm or (0, 0)) > _MAX_PLANE_DRIFT_MM:
            return False
        return self.frame_of_reference_uid == other.frame_of_reference_uid or self.is_other_plane(other)

    def is_other_plane(self, other: "InstanceHeader") -> bool:
        """Return whether both instances state a z offset, and the offsets differ."""
        return None not in (self.z_offset_um, other.z_offset_um) and self.z_offset_um != other.z_offset_um


def normalize_patient_name(patient_name: str) -> str:
    """Return `patient_name` without letter case and trailing empty components, for comparison."""
    return patient_name.casefold().rstrip("^= ")


def read_instance_header(path: Path) -> InstanceHeader:
    """Read the header at `path`. Raises NotASlideError unless it is a whole-slide image."""
    with translate_read_errors(path):
        if not is_dicom(path):
            raise NotASlideError(f"{path.name} is not a DICOM file. Specify the files of a DICOM slide.")
        with path.open("rb") as file:
            return parse_instance_header(read_header_summary(file), path)


def parse_instance_header(header: Dataset, path: Path) -> InstanceHeader:
    """Extract an InstanceHeader from `header`, which was read from `path`."""

    def get_text(keyword: str) -> str:
        return str(header.get(keyword) or "").strip()

    def get_count(keyword: str, default: int = 0) -> int:
        if (value := int(header.get(keyword) or default)) < 1:
            raise CorruptSlideError(f"{path.name} is damaged: it states no {keyword}. {RESEND_HINT}")
        return value

    file_meta = getattr(header, "file_meta", Dataset())
    sop_class = get_text("SOPClassUID") or file_meta.MediaStorageSOPClassUID
    if sop_class != VLWholeSlideMicroscopyImageStorage:
        raise NotASlideError(
            f"{path.name} is not a whole-slide image but {UID(sop_class).name}. Specify the slide."
        )
    image_type = header.get("ImageType") or []
    has_flavor = len(image_type) > 2 and not isinstance(image_type, str)
    origin = (header.get("TotalPixelMatrixOriginSequence") or [Dataset()])[0]
    origin_mm = _parse_numbers([origin.get(f"{axis}OffsetInSlideCoordinateSystem") for axis in "XY"], 2)
    positions = _get_functional_group(header, "PlanePositionSlideSequence"), origin
    z_offsets = (
        _parse_numbers([position.get("ZOffsetInSlideCoordinateSystem")], 1) for position in positions
    )
    optical_paths = header.get("OpticalPathSequence") or []
    return InstanceHeader(
        stain=read_stain(header),
        z_offset_um=next((z_offset[0] for z_offset in z_offsets if z_offset), None),
        optical_path_ids=tuple(
            str(optical_path.get("OpticalPathIdentifier")) for optical_path in optical_paths
        ),
        path=path,
        uid=get_text("SOPInstanceUID") or str(file_meta.MediaStorageSOPInstanceUID),
        study_uid=get_text("StudyInstanceUID"),
        series_uid=get_text("SeriesInstanceUID"),
        pyramid_uid=get_text("PyramidUID") or None,
        frame_of_reference_uid=get_text("FrameOfReferenceUID") or None,
        concatenation_uid=get_text("ConcatenationUID") or None,
        patient_id=get_text("PatientID"),
        patient_name=get_text("PatientName"),
        species=read_species(header),
        study_date=get_text("StudyDate"),
        accession_number=get_text("AccessionNumber"),
        container_id=get_text("ContainerIdentifier"),
        flavor=image_type[2].upper() if has_flavor else "VOLUME",
        width=get_count("TotalPixelMatrixColumns"),
        height=get_count("TotalPixelMatrixRows"),
        tile_width=get_count("Columns"),
        tile_height=get_count("Rows"),
        mpp=_read_mpp(header),
        origin_mm=(origin_mm[0], origin_mm[1]) if origin_mm else None,
        orientation=_parse_numbers(header.get("ImageOrientationSlide"), 6),
        organization=get_text("DimensionOrganizationType"),
        focal_plane_count=get_count("TotalPixelMatrixFocalPlanes", 1),
        optical_path_count=get_count("NumberOfOpticalPaths", len(optical_paths) or 1),
        frame_count=get_count("NumberOfFrames", 1),
        frame_offset=int(header.get("ConcatenationFrameOffsetNumber") or 0),
        part_count=int(header.get("InConcatenationTotalNumber") or 0) or None,
    )


def group_slides(instances: Iterable[InstanceHeader]) -> list[list[InstanceHeader]]:
    """Partition `instances` into scans. An instance that occurs twice is listed once."""
    scans: list[tuple[set[tuple[str, str]], dict[str, InstanceHeader]]] = []
    for instance in instances:
        keys = {(instance.study_uid, key) for key in instance.scan_keys}
        members: dict[str, InstanceHeader] = {}
        for scan in [scan for scan in scans if not keys.isdisjoint(scan[0])]:
            scans.remove(scan)
            keys |= scan[0]
            members |= scan[1]
        members.setdefault(instance.uid, instance)
        scans.append((keys, members))
    return [list(members.values()) for _, members in scans]


def list_tissue_levels(instances: Iterable[InstanceHeader]) -> list[list[InstanceHeader]]:
    """Group the tissue `instances` of one scan by level, complete or not, finest first."""
    levels: list[list[InstanceHeader]] = []
    tissue_instances = {instance.uid: instance for instance in instances if instance.is_tissue}.values()
    for parts in _group_concatenations(tissue_instances):
        if level := next((level for level in levels if level[0].is_same_level(parts[0])), None):
            level += parts
        else:
            levels.append(parts)
    levels.sort(key=lambda level: -level[0].width * level[0].height)
    if all(instance.mpp for instance in tissue_instances):
        levels.sort(key=lambda level: level[0].mpp or ())
    return levels


def list_complete_levels(instances: Iterable[InstanceHeader]) -> list[list[InstanceHeader]]:
    """Return the tissue levels of one scan that have all their frames, finest first."""
    return [level for level in list_tissue_levels(instances) if not describe_missing_frames(level)]


def describe_missing_frames(level: Sequence[InstanceHeader]) -> str:
    """Return a clause that says which frames of `level` are missing, or "" if it is complete."""
    for parts in _group_concatenations(level):
        first, frame_count = parts[0], 0
        if first.concatenation_uid and len(parts) < (first.part_count or 0):
            return f"only {len(parts)} of its {first.part_count} parts are present"
        for part in parts:
            if part.frame_offset != frame_count:
                return f"the part that starts at frame {frame_count + 1:,} is missing"
            frame_count += part.frame_count
        # A single instance with one complete plane is usable, whatever number of planes it states.
        layer_count = first.focal_plane_count * first.optical_path_count if first.concatenation_uid else 1
        expected_count = first.tiles_per_plane * layer_count
        # Without a part count, only a full grid shows that the last part is present.
        is_uncounted = (
            first.concatenation_uid and not first.part_count and first.organization != "TILED_SPARSE"
        )
        if (first.tiled_full or is_uncounted) and frame_count < expected_count:
            return f"only {frame_count:,} of its {expected_count:,} frames are present"
    return ""


def has_same_scale(instance: InstanceHeader, other: InstanceHeader) -> bool:
    """Return whether both instances state a pixel spacing, and the two agree within 5%."""
    if not (instance.mpp and other.mpp):
        return False
    return all(math.isclose(*pair, rel_tol=0.05) for pair in zip(instance.mpp, other.mpp, strict=True))


def is_open_ended(level: Sequence[InstanceHeader]) -> bool:
    """Return whether the usable `level` may have further instances that are not present.

    That holds for a sparse concatenation without a part count, and if focal planes are missing.
    """
    first, frame_count = level[0], sum(instance.frame_count for instance in level)
    if first.tiled_full:
        return frame_count < first.tiles_per_plane * first.focal_plane_count
    return bool(first.concatenation_uid) and not first.part_count and frame_count < first.tiles_per_plane


def _read_mpp(header: Dataset) -> tuple[float, float] | None:
    """Return the (x, y) spacing in µm from PixelSpacing, wherever it is, or else from the imaged volume."""
    for dataset in (_get_functional_group(header, "PixelMeasuresSequence"), header):
        if spacing_mm := _parse_numbers(dataset.get("PixelSpacing"), 2):
            # PixelSpacing lists the row spacing, which is y, first.
            return round(spacing_mm[1] * 1000, 9), round(spacing_mm[0] * 1000, 9)
    volume_mm = _parse_numbers([header.get("ImagedVolumeWidth"), header.get("ImagedVolumeHeight")], 2)
    # A converter that does not know the scale writes a placeholder: whole millimeters, or another shape.
    if not volume_mm or any(side_mm.is_integer() for side_mm in volume_mm):
        return None
    mpp_x = volume_mm[0] * 1000 / header.TotalPixelMatrixColumns
    mpp_y = volume_mm[1] * 1000 / header.TotalPixelMatrixRows
    return (round(mpp_x, 6), round(mpp_y, 6)) if math.isclose(mpp_x, mpp_y, rel_tol=0.01) else None


def _get_functional_group(header: Dataset, keyword: str) -> Dataset:
    """Return the shared group `keyword`, or else the first frame's, or else an empty dataset."""
    for sequence_keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        if (groups := header.get(sequence_keyword)) and groups[0].get(keyword):
            return groups[0].get(keyword)[0]
    return Dataset()


def _group_concatenations(instances: Iterable[InstanceHeader]) -> list[list[InstanceHeader]]:
    """Return the ordered parts of each concatenation, and each other instance in a list of its own."""
    groups = defaultdict(list)
    for instance in sorted(instances, key=lambda instance: (instance.frame_offset, instance.uid)):
        groups[instance.concatenation_uid or instance.uid].append(instance)
    return list(groups.values())


def _parse_numbers(values: Any, expected_count: int) -> tuple[float, ...] | None:
    """Return `values` as floats, or None unless they are `expected_count` finite numbers."""
    try:
        numbers = tuple(map(float, values))
    except (TypeError, ValueError):
        return None
    return numbers if len(numbers) == expected_count and all(map(math.isfinite, numbers)) else None
