"""What a user can request on the review page, and the rules that protect a verified verdict."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import shapely

from db.models import Slide
from db.queries.runs import find_latest_valid_run, find_verified_run
from lymph_dicom.errors import LymphDicomError, RegionError
from lymph_dicom.service.app import Service
from lymph_dicom.service.auth.credentials import AuthenticatedUser
from lymph_dicom.service.ingest.inventory import build_roi_reference, load_slide_inventory
from lymph_dicom.service.jobs.reprocessing import RunOverrides, get_slide, reprocess_slide
from lymph_dicom.service.jobs.verification import SupersededRunError, verify_verdict
from lymph_dicom.utils.text import format_person_name

if TYPE_CHECKING:
    from lymph_dicom.slides.dicom.reader import DicomReader

# No verdict may be verified between the check for one and the request that would replace it.
# A thread lock is enough, because one `serve` process owns the data directory.
_verdict_lock = Lock()


class NamedUserRequiredError(LymphDicomError):
    """The service token cannot give or replace a verdict."""


class ConfirmationRequiredError(LymphDicomError):
    """The request would replace the verdict of run `verified_run_id`, and does not acknowledge that."""

    def __init__(self, message: str, verified_run_id: int) -> None:
        super().__init__(message)
        self.verified_run_id = verified_run_id


@dataclass(frozen=True)
class RegionEdits:
    """Changes to the regions of a slide."""

    new_rings_um: Sequence[Sequence[tuple[float, float]]] = ()
    upload: tuple[str, BinaryIO] | None = None  # the name and content of an ROI file
    replace_all: bool = False  # whether to withdraw all earlier regions
    removed_numbers: Sequence[int] = ()  # the regions of run `run_id` to withdraw
    run_id: int | None = None


def submit_verdict(
    service: Service,
    user: AuthenticatedUser,
    run_id: int,
    verdict: str,
    comment: str,
    confirmed_mitosis_indices: Sequence[int] | None,
) -> None:
    """Queue the verified report of run `run_id` in the name of `user`."""
    if not user.is_named:
        raise NamedUserRequiredError("A verdict needs a named user. Sign in with your own token.")
    with _verdict_lock:
        verify_verdict(
            service.database,
            run_id,
            user.name,
            verdict,
            organization=user.organization,
            comment=" ".join(comment.split()),
            confirmed_mitosis_indices=confirmed_mitosis_indices,
        )


def submit_reprocessing(
    service: Service,
    user: AuthenticatedUser,
    slide_id: int,
    overrides: RunOverrides,
    replace_verified_run_id: int | None,
) -> None:
    """Queue a run of a slide with `overrides`. `replace_verified_run_id` must name any verified verdict."""
    with _verdict_lock:
        with service.database.open_read_session() as session:
            _validate_replacement(get_slide(session, slide_id), user, replace_verified_run_id)
        reprocess_slide(
            service.database, service.settings, slide_id, user.name, overrides, displace_verified=True
        )


def submit_regions(
    service: Service,
    user: AuthenticatedUser,
    slide_id: int,
    reader: "DicomReader",
    edits: RegionEdits,
    replace_verified_run_id: int | None,
) -> None:
    """Store `edits` as an SR, which starts a run like an ROI that a viewer sent.

    `replace_verified_run_id` must name any verified verdict. Raises RegionError, and stores nothing,
    if the edits and the earlier ROIs together leave no valid region.
    """
    from lymph_dicom.roi.reader import read_regions
    from lymph_dicom.roi.writer import build_roi_report_from_files

    data_root = service.database.data_directory.root
    with service.database.open_read_session() as session:
        slide = get_slide(session, slide_id)
        earlier_rois = load_slide_inventory(session, slide, data_root).rois
        removed_shapes_um = [] if edits.replace_all else _list_removed_shapes(slide, edits)
    earlier_paths = [] if edits.replace_all else [data_root / roi.path for roi in earlier_rois]
    observer = user.name if user.is_named else None
    if not (edits.new_rings_um or edits.upload or removed_shapes_um):
        raise RegionError("There is nothing to analyze. Draw a region, or choose an ROI file.")
    with TemporaryDirectory() as temporary_directory:
        paths = [_save_upload(*edits.upload, Path(temporary_directory))] if edits.upload else []
        if removed_shapes_um:
            # An ROI object is replaced as a whole, so the new one repeats the remaining shapes.
            paths, earlier_paths = [*earlier_paths, *paths], []
        outlines_um = [np.reshape(ring_um, (-1, 2)) for ring_um in edits.new_rings_um]
        report = build_roi_report_from_files(
            reader, paths, observer, outlines_um=outlines_um, omit_shapes_um=removed_shapes_um
        )
        report.save_as(report_path := Path(temporary_directory, "Your regions"), enforce_file_format=True)
        read_regions([*earlier_paths, report_path], reader)  # raises now what the run would fail with
    if earlier_rois and not earlier_paths:
        report.PredecessorDocumentsSequence = [build_roi_reference(roi) for roi in earlier_rois]
    with _verdict_lock:
        with service.database.open_read_session() as session:
            _validate_replacement(get_slide(session, slide_id), user, replace_verified_run_id)
        service.node.store_dataset(report, user.name)


def _validate_replacement(slide: Slide, user: AuthenticatedUser, acknowledged_run_id: int | None) -> None:
    if not (run := find_verified_run(slide)):
        return
    if not user.is_named:
        raise NamedUserRequiredError("This would replace a verified verdict. Sign in with your own token.")
    if run.id != acknowledged_run_id:
        raise ConfirmationRequiredError(
            f"{format_person_name(run.verified_by or '')} signed the verdict “{run.verified_verdict}” "
            f"in run {run.number}. A new analysis withdraws that verdict.",
            run.id,
        )


def _list_removed_shapes(slide: Slide, edits: RegionEdits) -> list[shapely.Geometry]:
    if not edits.removed_numbers:
        return []
    displayed_run = next((run for run in slide.runs if run.id == edits.run_id), None)
    latest_run = find_latest_valid_run(slide)
    # A verification has the regions of the run that it reviewed.
    if not (displayed_run and latest_run and displayed_run.roi_paths == latest_run.roi_paths):
        raise SupersededRunError(
            "The regions have changed. Show the latest run, and remove the region there."
        )
    outlines_um = {region.number: region.outline_um for region in displayed_run.regions}
    if unknown_numbers := set(edits.removed_numbers) - set(outlines_um):
        raise RegionError(f"Run {displayed_run.number} has no region {min(unknown_numbers)}.")
    return [shapely.from_wkt(outlines_um[number]) for number in edits.removed_numbers]


def _save_upload(file_name: str, content: BinaryIO, directory: Path) -> Path:
    # The name appears in error messages, and must not be able to leave the directory.
    path = directory / (re.sub(r"[^\w.-]", "_", file_name)[-60:].lstrip(".") or "upload")
    with path.open("wb") as file:
        shutil.copyfileobj(content, file)
    return path
