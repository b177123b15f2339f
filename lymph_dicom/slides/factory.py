"""Selection of the reader for a path. The format is detected from the content, not the suffix."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from os import PathLike
from pathlib import Path

from pydicom.misc import is_dicom

from lymph_dicom.errors import SlideError
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.slides.dicom.areas import group_by_area
from lymph_dicom.slides.dicom.header import translate_read_errors
from lymph_dicom.slides.dicom.instances import (
    InstanceHeader,
    group_slides,
    read_instance_header,
)
from lymph_dicom.slides.dicom.reader import DicomReader
from lymph_dicom.slides.errors import AmbiguousSlideError, NotASlideError

_MAX_LISTED_SLIDES = 10


def open_slide(
    paths: str | PathLike[str] | Sequence[str | PathLike[str]],
    mpp: float | None = None,
    *,
    include_sibling_files: bool = True,
) -> SlideReader:
    """Open a DICOM slide, a vendor file or a plain image.

    Parameters
    ----------
    paths : path or sequence of paths
        One file, a directory that contains one DICOM slide, or the instances of one DICOM slide.
    mpp : float, optional
        The pixel spacing of the base level in µm. Overrides the value in the file.
    include_sibling_files : bool
        Whether a single DICOM file selects its whole scan from the same directory, as in slide viewers.

    Returns
    -------
    SlideReader
        The open slide, which is a context manager.

    Raises
    ------
    SlideError
        If the input is unreadable or ambiguous, or has no plausible pixel spacing.
    """
    input_paths = [Path(paths)] if isinstance(paths, str | PathLike) else [Path(path) for path in paths]
    if len(input_paths) == 1 and not input_paths[0].is_dir():
        return _open_file(input_paths[0], mpp, include_sibling_files)
    instances = [
        instance
        for path in input_paths
        for instance in (_read_directory(path) if path.is_dir() else [read_instance_header(path)])
    ]
    name = input_paths[0].resolve().name if len(input_paths) == 1 else ""
    return DicomReader(_select_only_scan(instances, name or "The list of files"), mpp, name)


def _open_file(path: Path, mpp: float | None, include_sibling_files: bool) -> SlideReader:
    with translate_read_errors(path):
        is_dicom_file = is_dicom(path)
    if is_dicom_file:
        return _open_instance(read_instance_header(path), mpp, include_sibling_files)
    from lymph_dicom.slides.file_factory import open_non_dicom_file  # imports OpenSlide and tifffile

    return open_non_dicom_file(path, mpp)


def _read_directory(directory: Path) -> list[InstanceHeader]:
    """Read the slide instances under `directory`. A corrupt one is an error: it may be the base level."""
    instances = []
    for path in _filter_visible_files(directory.rglob("*")):
        with suppress(NotASlideError):
            instances.append(read_instance_header(path))
    return instances


def _select_only_scan(instances: Sequence[InstanceHeader], input_name: str) -> list[InstanceHeader]:
    scans = group_slides(instances)
    # A label or overview image with UIDs of its own does not count as a second slide.
    scans = [scan for scan in scans if any(instance.is_tissue for instance in scan)] or scans[:1]
    if not scans:
        raise NotASlideError(f"{input_name} contains no DICOM slide. Specify the slide's file.")
    if len(scans) > 1:
        listing = "; ".join(map(_describe_scan, scans[:_MAX_LISTED_SLIDES]))
        listing += "; and more" if len(scans) > _MAX_LISTED_SLIDES else ""
        raise AmbiguousSlideError(
            f"{input_name} contains {len(scans)} slides: {listing}. Specify a file of the slide to analyze."
        )
    return scans[0]


def _open_instance(requested: InstanceHeader, mpp: float | None, include_sibling_files: bool) -> DicomReader:
    """Open the scanned area that `requested` shows, with its other parts, focal planes and levels."""
    open_instances = partial(DicomReader, mpp=mpp, name=requested.path.name)
    if not (include_sibling_files and requested.is_tissue):
        return open_instances([requested])
    areas = group_by_area(_find_scan(requested))
    area = next(area for area in areas if any(requested in level for level in area))
    instances = [instance for level in area for instance in level if _is_related(instance, requested)]
    reader = None
    with suppress(AmbiguousSlideError):
        reader = open_instances(instances)
    if not (reader and any(requested in level.instances for level in reader.levels)):
        # A sibling shows a different image, so only the requested one is read.
        reader = open_instances([instance for instance in instances if _is_same_image(instance, requested)])
    if len(areas) > 1:
        note = f"The slide has {len(areas)} scanned areas; only that of {requested.path.name} was read."
        reader.notes = (*reader.notes, note)
    return reader


def _find_scan(requested: InstanceHeader) -> list[InstanceHeader]:
    siblings = []
    for path in _filter_visible_files(requested.path.parent.glob("*")):
        with suppress(SlideError):
            siblings.append(read_instance_header(path))
    return next(scan for scan in group_slides([requested, *siblings]) if requested in scan)


def _is_same_image(instance: InstanceHeader, requested: InstanceHeader) -> bool:
    return instance is requested or (instance.concatenation_uid or "") == requested.concatenation_uid


def _is_related(instance: InstanceHeader, requested: InstanceHeader) -> bool:
    """Return whether `instance` adds frames or a level to `requested`, and is not just another copy."""
    if _is_same_image(instance, requested):
        return True
    if instance.is_same_level(requested):
        is_same_series = instance.series_uid == requested.series_uid
        return is_same_series or instance.is_other_plane(requested) or not requested.tiled_full
    return instance.mpp != requested.mpp or requested.mpp is None


def _filter_visible_files(paths: Iterable[Path]) -> list[Path]:
    return sorted(path for path in paths if path.is_file() and not path.name.startswith("."))


def _describe_scan(scan: Sequence[InstanceHeader]) -> str:
    largest = max(scan, key=lambda instance: instance.width * instance.height)
    identifiers = {"slide": largest.container_id, "patient": largest.patient_id}
    details = [f"{name} {value}" for name, value in identifiers.items() if value]
    return f"{largest.path} ({', '.join([*details, f'{largest.width} × {largest.height} px'])})"
