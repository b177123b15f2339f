"""Lists the slides of a batch, each with its ROI files, from a directory or a manifest."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from lymph_dicom.errors import LymphDicomError, ManifestError, SlideError
from lymph_dicom.roi.documents import RoiDocument, read_roi_document
from lymph_dicom.roi.formats.detection import is_dicom
from lymph_dicom.roi.sidecars import match_roi_files
from lymph_dicom.slides.dicom.instances import InstanceHeader, group_slides, read_instance_header
from lymph_dicom.slides.errors import NotASlideError
from lymph_dicom.slides.formats import SLIDE_SUFFIXES, list_slide_files
from lymph_dicom.utils.manifest import ManifestRow, read_manifest

IMAGE_SUFFIXES = SLIDE_SUFFIXES | {".bmp", ".jpeg", ".jpg", ".png"}
# Manifest columns that are inputs. The others are copied to the results.
INPUT_COLUMNS = ("image", "roi", "roi_label", "mpp", "species")


@dataclass(frozen=True)
class BatchItem:
    """One slide. `error` is set if its inputs are already known to be invalid."""

    name: str  # its path, relative to the directory or manifest
    slide_paths: Sequence[Path] = ()
    roi_paths: Sequence[Path] = ()
    overrides: Mapping[str, object] = field(default_factory=dict)  # arguments of `analyze`
    extra_cells: Mapping[str, str] = field(default_factory=dict)
    error: str = ""


def list_batch_items(source: Path, output_directory: Path) -> list[BatchItem]:
    """List the slides under the directory `source`, or in the manifest `source`."""
    if not source.exists():
        raise SlideError(f"{source} does not exist. Specify a directory of slides or a CSV manifest.")
    if not source.is_dir():
        return list(map(_parse_manifest_row, read_manifest(source, ["image"])))
    if not (items := sorted(_iter_directory_items(source, output_directory), key=lambda item: item.name)):
        raise SlideError(f"{source} contains no slide or image file.")
    return items


def _parse_manifest_row(row: ManifestRow) -> BatchItem:
    extra_cells = {name: value for name, value in row.cells.items() if name and name not in INPUT_COLUMNS}
    item = BatchItem(row["image"], extra_cells=extra_cells)
    try:
        slide_path = row.resolve_path("image")
        overrides = {
            "mpp": row.cells.get("mpp") and row.mpp,
            "species": row.cells.get("species"),
            "roi_labels": row.cells.get("roi_label"),
        }
        roi_paths = [row.resolve_path("roi")] if row.cells.get("roi") else []
    except ManifestError as error:
        return replace(item, error=str(error))
    overrides = {name: value for name, value in overrides.items() if value}
    return replace(item, slide_paths=[slide_path], roi_paths=roi_paths, overrides=overrides)


def _iter_directory_items(root: Path, output_directory: Path) -> Iterator[BatchItem]:
    headers, documents = [], {}
    paths = list(_iter_files(root, output_directory))
    sidecars = match_roi_files(paths, paths)
    for path in paths:
        name = path.relative_to(root).as_posix()
        try:
            if path.suffix.lower() == ".dcm" or is_dicom(path):
                try:
                    headers.append(read_instance_header(path))
                except NotASlideError:
                    documents[path] = read_roi_document(path)
            elif path.suffix.lower() in IMAGE_SUFFIXES:
                yield BatchItem(name, [path], sidecars[path])
        except LymphDicomError as error:
            yield BatchItem(name, error=str(error))
    yield from _iter_dicom_items(root, headers, documents, sidecars)


def _iter_files(directory: Path, output_directory: Path) -> Iterator[Path]:
    """Yield the visible files under `directory`, without outputs and the parts of multi-file slides."""
    paths = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    companions = {file for path in paths for file in list_slide_files(path)[1:]}
    for path in paths:
        if not path.is_dir():
            if path not in companions:
                yield path
        elif path.resolve() != output_directory.resolve() and not directory.is_relative_to(path.resolve()):
            yield from _iter_files(path, output_directory)


def _iter_dicom_items(
    root: Path,
    headers: Sequence[InstanceHeader],
    documents: Mapping[Path, RoiDocument],
    sidecars: Mapping[Path, Sequence[Path]],
) -> Iterator[BatchItem]:
    """Group `headers` into scans, and give each the ROI `documents` that reference it."""
    roi_paths_by_uid = defaultdict(list)
    for path, document in documents.items():
        if not document.ignore_code:
            for uid in document.frames_of_reference | document.image_uids:
                roi_paths_by_uid[uid].append(path)
    unmatched_paths = {path for paths in roi_paths_by_uid.values() for path in paths}
    for scan in group_slides(headers):
        if not (levels := [header for header in scan if header.is_tissue]):
            continue
        base_path = max(levels, key=lambda header: header.width * header.height).path
        uids = {uid for header in scan for uid in (header.uid, header.frame_of_reference_uid) if uid}
        roi_paths = sorted({path for uid in uids for path in roi_paths_by_uid.get(uid, ())})
        unmatched_paths -= set(roi_paths)
        # A report without shapes references no image, but withdraws the ROIs that it names as predecessors.
        roi_uids = {documents[path].sop_instance_uid for path in roi_paths}
        roi_paths += [
            path
            for path, document in documents.items()
            if document.ignore_code and document.predecessors & roi_uids
        ]
        name = base_path.relative_to(root).as_posix()
        yield BatchItem(
            name,
            [header.path for header in scan],
            [*roi_paths, *(roi for header in scan for roi in sidecars[header.path])],
        )
    for path in unmatched_paths:
        yield BatchItem(
            path.relative_to(root).as_posix(), error=f"{path.name} is an ROI of no slide in {root}."
        )
