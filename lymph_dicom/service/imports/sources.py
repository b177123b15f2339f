"""Finds the files to import, with their ROI files and identities. It only reads them."""

import hashlib
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydicom.misc import is_dicom

from lymph_dicom.errors import ManifestError
from lymph_dicom.roi.sidecars import match_roi_files
from lymph_dicom.service.imports.identity import LOCAL_MANIFEST_NAME, IdentityResolver, SlideIdentity
from lymph_dicom.slides.formats import SLIDE_SUFFIXES, list_slide_files
from lymph_dicom.utils.files import compute_file_sha256

DICOM_SUFFIXES = (".dcm", ".dicom")


@dataclass(frozen=True)
class Source:
    """A vendor slide or a DICOM file, as it was when it was found."""

    path: Path
    signature: str
    identity: SlideIdentity
    identity_error: str
    roi_paths: tuple[Path, ...]
    roi_signature: str


def find_sources(path: Path, resolver: IdentityResolver, errors: list[OSError]) -> Iterator[Source]:
    """Yield the file `path`, or the slides and DICOM files below the directory `path`.

    What cannot be listed or read is appended to `errors`.
    """
    if path.is_file():
        sibling_paths = list(path.parent.iterdir())
        slide_paths = [path, *(other for other in sibling_paths if other != path and _is_importable(other))]
        yield from _build_sources([path], slide_paths, sibling_paths, resolver, errors)
        return
    for directory, directory_names, file_names in os.walk(path, onerror=errors.append):
        # Hidden entries are snapshots, trash, partial copies and macOS resource forks.
        paths = [Path(directory, name) for name in sorted(file_names) if not name.startswith((".", "~"))]
        mrxs_names = {file.stem for file in paths if file.suffix.lower() == ".mrxs"}
        directory_names[:] = sorted(
            name for name in directory_names if not name.startswith(".") and name not in mrxs_names
        )
        slide_paths = list(filter(_is_importable, paths))
        yield from _build_sources(slide_paths, slide_paths, paths, resolver, errors)


def _is_importable(path: Path) -> bool:
    return path.suffix.lower() in SLIDE_SUFFIXES or _is_dicom_file(path)


def _is_dicom_file(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in DICOM_SUFFIXES:
        return True
    if path.name != "DICOMDIR" and (not suffix or suffix[1:].isdigit()):  # DICOM files are often named by UID
        with suppress(OSError):
            return path.is_file() and is_dicom(path)
    return False


def _build_sources(
    paths: Sequence[Path],
    slide_paths: Collection[Path],
    sibling_paths: Sequence[Path],
    resolver: IdentityResolver,
    errors: list[OSError],
) -> Iterator[Source]:
    # A DICOM ROI names its slide itself, so it is imported like any other DICOM file.
    slide_set = set(slide_paths)
    roi_paths_by_slide = match_roi_files(
        slide_paths, [path for path in sibling_paths if path not in slide_set]
    )
    manifest_paths = [path for path in sibling_paths if path.name.lower() == LOCAL_MANIFEST_NAME]
    for path in paths:
        identity, identity_error = SlideIdentity(), ""
        try:
            identity = resolver.resolve_identity(path, manifest_paths, use_pattern=not _is_dicom_file(path))
        except ManifestError as error:
            identity_error = str(error)
        roi_paths = tuple(roi_paths_by_slide.get(path, ()))
        try:
            signature, roi_signature = compute_signature(list_slide_files(path)), compute_signature(roi_paths)
        except OSError as error:
            errors.append(error)
        else:
            yield Source(path, signature, identity, identity_error, roi_paths, roi_signature)


def compute_signature(paths: Iterable[Path]) -> str:
    """Hash the sizes and times of `paths`. The change time also moves while a preallocated copy is filled."""
    statuses = (path.stat() for path in paths)
    return compute_text_hash(
        [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
    )


def compute_content_hash(paths: Iterable[Path]) -> str:
    return compute_text_hash([compute_file_sha256(path) for path in paths])


def compute_text_hash(*values: object) -> str:
    """Hash `values`, which must be built-in types: their representation is a stored format."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()
