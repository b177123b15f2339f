"""The position of each frame of a level, and the selection of one focal plane and optical path."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.tag import Tag

from lymph_dicom.geometry.types import Rgb
from lymph_dicom.slides.dicom.areas import build_several_images_error
from lymph_dicom.slides.dicom.header import PER_FRAME_GROUPS
from lymph_dicom.slides.dicom.instances import InstanceHeader
from lymph_dicom.slides.errors import AmbiguousSlideError
from lymph_dicom.slides.focus import FocalStack, format_plane_note
from lymph_dicom.slides.validation import MAX_FOCAL_PLANES, validate_limit

# `part` indexes the level's instances, and `frame` that instance's frames.
FRAME_POSITION = np.dtype([("left", "i4"), ("top", "i4"), ("part", "i4"), ("frame", "i4")])
FramePositions = NDArray[np.void]
DecodeTile = Callable[[int, int], Rgb]  # takes `part` and `frame`

_BRIGHTFIELD_CODE = "111744"


def validate_frame_positions(instance: InstanceHeader, header: Dataset) -> None:
    """Raise AmbiguousSlideError unless `header` determines where the frames of `instance` lie."""
    if not (instance.tiled_full or PER_FRAME_GROUPS in header or instance.tiles_per_plane == 1):
        raise _build_missing_positions_error(instance)
    frame_count, tile_count = instance.frame_offset + instance.frame_count, instance.tiles_per_plane
    has_surplus = frame_count > tile_count * instance.focal_plane_count * instance.optical_path_count
    if instance.tiled_full and (has_surplus or (frame_count % tile_count and not instance.concatenation_uid)):
        raise AmbiguousSlideError(
            f"{instance.path.name} has {frame_count:,} frames for a grid of {tile_count:,} tiles, so their "
            "positions are unknown. Convert the slide again."
        )


def compute_frame_positions(instance: InstanceHeader, header: Dataset, part: int) -> FramePositions:
    """Return the position of every frame of `instance`, in stored order."""
    frames = np.zeros(instance.frame_count, FRAME_POSITION)
    frames["part"], frames["frame"] = part, np.arange(len(frames))
    if instance.tiled_full or instance.tiles_per_plane == 1:
        tile_indices = (frames["frame"] + instance.frame_offset) % instance.tiles_per_plane
        rows, columns = np.divmod(tile_indices, -(-instance.width // instance.tile_width))
        frames["left"], frames["top"] = columns * instance.tile_width, rows * instance.tile_height
        return frames
    for field, axis in (("left", "Column"), ("top", "Row")):
        keyword = f"{axis}PositionInTotalImagePixelMatrix"
        values = b"".join(find_per_frame_values(header, keyword, rb"(?:SL\x04\0|\x04\0\0\0)(....)"))
        if len(values) != 4 * len(frames):
            raise _build_missing_positions_error(instance)
        frames[field] = np.frombuffer(values, "<i4") - 1
    return frames


def select_frames(
    instances: Sequence[InstanceHeader], headers: Sequence[Dataset], decode_tile: DecodeTile
) -> tuple[FramePositions, list[str]]:
    """Return one frame for each position in the level, and notes on the selected path and plane."""
    parts = list(zip(instances, headers, strict=True))
    frames = np.concatenate([compute_frame_positions(*part, index) for index, part in enumerate(parts)])
    notes: list[str] = []
    if not _has_duplicate_positions(frames) and all(
        len(_read_optical_paths(header)) < 2 for header in headers
    ):
        return frames, notes
    path_ids = np.concatenate([_get_frame_path_ids(*part) for part in parts])
    z_offsets = np.concatenate([_get_frame_z_offsets(*part) for part in parts])
    unique_ids = set(path_ids.tolist())
    if len(unique_ids) > 1:
        is_brightfield = dict(item for header in headers for item in _read_optical_paths(header).items())
        selected_id = min(unique_ids, key=lambda path_id: (not is_brightfield.get(path_id), path_id))
        frames, z_offsets = frames[path_ids == selected_id], z_offsets[path_ids == selected_id]
        rule = "the first in bright field" if is_brightfield.get(selected_id) else "the first"
        notes.append(f"The slide has {len(unique_ids)} optical paths; {rule} ({selected_id}) was read.")
    if _has_duplicate_positions(frames):
        planes = _split_focal_planes(frames, z_offsets)
        stack = FocalStack(
            len(planes), len(planes[0]), lambda plane, tile: decode_tile(*planes[plane][tile].tolist()[2:])
        )
        is_declared = instances[0].focal_plane_count > 1 or np.ptp(z_offsets) > 0
        if not (is_declared or stack.has_same_content()):
            raise build_several_images_error(instances)
        index = stack.select_sharpest_plane()
        frames = planes[index]
        notes.append(format_plane_note(len(planes), index))
    return frames, notes


def find_per_frame_values(header: Dataset, keyword: str, value_pattern: bytes) -> list[bytes]:
    """Return each match of `value_pattern` that follows the tag of `keyword` in the per-frame groups.

    The groups are searched unparsed, because pydicom would build a million objects for a large slide.
    """
    groups = header.get_item(PER_FRAME_GROUPS)
    if groups is None:
        return []
    tag = Tag(keyword)
    tag_pattern = re.escape(tag.group.to_bytes(2, "little") + tag.element.to_bytes(2, "little"))
    return re.findall(tag_pattern + value_pattern, groups.value, re.DOTALL)


def _find_per_frame_text(header: Dataset, keyword: str) -> list[str]:
    # The pattern captures the length, then enough bytes for the longest DS or SH.
    values = find_per_frame_values(header, keyword, rb"(?:DS|SH)?+(?=(.\0(?:\0\0)?+.{0,16}))")
    return [value[2:].removeprefix(b"\0\0")[: value[0]].decode("latin-1").strip(" \0") for value in values]


def _read_optical_paths(header: Dataset) -> dict[str, bool]:
    """Map each optical path identifier in `header` to whether the path is brightfield."""
    return {
        str(path.get("OpticalPathIdentifier", number)): any(
            code.get("CodeValue") == _BRIGHTFIELD_CODE
            for code in path.get("IlluminationTypeCodeSequence") or []
        )
        for number, path in enumerate(header.get("OpticalPathSequence") or [], 1)
    }


def _get_frame_path_ids(instance: InstanceHeader, header: Dataset) -> NDArray[np.str_]:
    path_ids = list(_read_optical_paths(header)) or [""]
    if instance.tiled_full:
        # TILED_FULL orders frames by optical path, then by focal plane, then by tile.
        layers = (np.arange(instance.frame_count) + instance.frame_offset) // instance.tiles_per_plane
        return np.take(path_ids, layers // instance.focal_plane_count, mode="clip")
    per_frame_ids = _find_per_frame_text(header, "OpticalPathIdentifier")
    if len(per_frame_ids) == instance.frame_count:
        return np.array(per_frame_ids)
    return np.full(instance.frame_count, path_ids[0])


def _get_frame_z_offsets(instance: InstanceHeader, header: Dataset) -> NDArray[np.float64]:
    """Return keys that sort frames at one position by focal plane. Equal keys keep the stored order."""
    values = [] if instance.tiled_full else _find_per_frame_text(header, "ZOffsetInSlideCoordinateSystem")
    if len(values) == instance.frame_count:
        with suppress(ValueError):
            return np.array(values, np.float64)
    return np.full(instance.frame_count, instance.z_offset_um or 0.0)


def _encode_positions(frames: FramePositions) -> NDArray[np.int64]:
    return (frames["top"].astype(np.int64) << 32) + frames["left"]


def _has_duplicate_positions(frames: FramePositions) -> bool:
    return bool((np.diff(np.sort(_encode_positions(frames))) == 0).any())


def _split_focal_planes(frames: FramePositions, z_offsets: NDArray[np.float64]) -> list[FramePositions]:
    """Split `frames` by the rank of `z_offsets`: z varies within a plane that follows a tilted section."""
    frames = frames[np.lexsort((z_offsets, _encode_positions(frames)))]
    _, starts, counts = np.unique(_encode_positions(frames), return_index=True, return_counts=True)
    validate_limit("The slide", "focal planes", int(counts.max()), MAX_FOCAL_PLANES, "Export fewer planes.")
    return [frames[starts + np.minimum(plane, counts - 1)] for plane in range(counts.max())]


def _build_missing_positions_error(instance: InstanceHeader) -> AmbiguousSlideError:
    return AmbiguousSlideError(
        f"{instance.path.name} does not state its frame positions: it is not TILED_FULL, and not every frame "
        "has a PlanePositionSlideSequence. Convert the slide again with a tool that writes one of them."
    )
