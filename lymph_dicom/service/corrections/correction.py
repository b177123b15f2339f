"""Moves a slide to another patient or accession, or corrects its name or species."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from pydicom import dcmread
from pydicom.uid import generate_uid
from sqlalchemy import select
from sqlalchemy.orm import Session

from db import transitions
from db.audit import SERVICE_ACTOR, AuditAction, record_event
from db.database import Database
from db.models import AuditEvent, Case, Instance, Slide
from db.queries import indexing
from db.states import InstanceState, InstanceType
from db.storage import DataDirectory, ensure_private_directory, fsync_paths
from db.types import get_utc_now
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import LymphDicomError, SettingsError, TransientError
from lymph_dicom.service.corrections.change import (
    Change,
    ChangeReport,
    begin_change,
    list_deliveries,
    validate_data_owner,
)
from lymph_dicom.service.corrections.removal import finish_removals, queue_removal
from lymph_dicom.service.corrections.rewriting import Identity, rewrite_file
from lymph_dicom.service.corrections.withdrawal import (
    list_companion_runs,
    list_slide_runs,
    reissue_results,
    withdraw_runs,
)
from lymph_dicom.service.ingest.inventory import read_image_header, read_roi_header
from lymph_dicom.service.jobs.reprocessing import get_slide
from lymph_dicom.slides.dicom.instances import InstanceHeader, normalize_patient_name
from lymph_dicom.slides.species import normalize_species
from storescp.validation import is_uid

MAX_VALUE_LENGTHS = {"patient_id": 64, "patient_name": 64, "accession": 16, "species": 64, "study_uid": 64}
PIXEL_SAMPLE_BYTES = 1 << 22


@dataclass(frozen=True)
class _Rewrite:
    """Corrected copies of `instance_ids`, which are in `directory` until the transaction moves them."""

    instance_ids: Sequence[int]
    identity: Identity
    uid_map: Mapping[str, str]
    directory: Path


def correct_slide(
    database: Database,
    settings: Settings,
    slide_id: int,
    values: Mapping[str, str],
    actor: str,
    reason: str,
    is_dry_run: bool,
) -> tuple[Identity, Identity, ChangeReport]:
    """Apply `values`, which are Identity fields; withdraw the slide's results and issue them again.

    Returns the identities before and after, and the report.
    """
    validate_data_owner(database)
    with TemporaryDirectory(dir=database.data_directory.incoming) as directory:
        # Copying gigabytes must not hold the write lock.
        with database.open_read_session() as session:
            slide = get_slide(session, slide_id)
            previous = Identity.from_case(slide.case)
            corrected = _resolve_identity(session, previous, values)
            sources = _list_sources(session, settings, slide)
            if any(instance.purged_at for instance in sources):
                raise LymphDicomError(
                    f"Slide {slide_id} was purged. Send or retrieve it again, then correct it."
                )
            rewrite = _plan_rewrite(session, sources, corrected, Path(directory))
        if not is_dry_run:
            _write_copies(settings, sources, previous, rewrite)
        with begin_change(database, settings, actor, reason, is_dry_run) as change:
            slide = get_slide(change.session, slide_id)
            sources = _list_sources(change.session, settings, slide)
            if _plan_rewrite(change.session, sources, corrected, Path(directory)) != rewrite:
                raise TransientError(
                    f"Slide {slide_id} changed during the correction. Run the command again."
                )
            _apply_correction(change, slide, sources, rewrite)
    if not is_dry_run:
        finish_removals(database)
        database.notify_service()
    return previous, corrected, change.report


def _apply_correction(change: Change, slide: Slide, sources: Sequence[Instance], rewrite: _Rewrite) -> None:
    current_run, identity = slide.current_run, rewrite.identity
    has_new_species = identity.species != slide.case.species
    kinds = {source: source.kind for source in sources if source.slide}
    companion_slides = _withdraw_slide(change, slide, sources, identity)
    _move_slide(change, slide, identity)
    if change.is_dry_run:
        change.report.slide_ids += [slide.id, *(other.id for other in companion_slides)]
        return
    previous_ids, previous_paths = {}, {}
    for source in sources:
        copy = _store_copy(change, source, rewrite)
        if source in kinds:
            copy.kind, copy.frame_of_reference_uid = kinds[source], source.frame_of_reference_uid
            transitions.mark_instance_catalogued(copy, slide)
        if copy.kind == InstanceType.IMAGE:
            copy.scan_keys = sorted(read_image_header(change.settings.data_dir / copy.path).scan_keys)
        elif source not in kinds:  # a shapeless report, which has no slide
            copy.kind, copy.state = InstanceType.ROI, InstanceState.IGNORED
        change.session.flush()
        previous_ids[source.id], previous_paths[source.path] = copy.id, copy.path
    if current_run:  # The next run inherits the choice of ROIs only if it finds them unchanged.
        current_run.known_roi_ids = [previous_ids.get(roi_id, roi_id) for roi_id in current_run.known_roi_ids]
        current_run.roi_paths = [previous_paths.get(path, path) for path in current_run.roi_paths]
    reissue_results(change, slide, identity.species if has_new_species else None)
    for other in companion_slides:
        reissue_results(change, other)


def adopt_resent_slide(
    session: Session, settings: Settings, image: Instance, header: InstanceHeader, case: Case
) -> Slide | None:
    """If `image` is a stored scan that was sent again under the corrected `case`, move that slide to it.

    The slide's earlier images and results are withdrawn, and its ROIs are corrected and indexed again.
    """
    original = _find_original(session, settings, image, header, case)
    if not (original and (slide := original.slide)):
        return None
    previous = Identity.from_case(slide.case)
    reason = f"{image.calling_ae} sent the same scan again with other patient or study data."
    change = Change(session, settings, SERVICE_ACTOR, reason)
    sources = _list_sources(session, settings, slide)
    rois = [instance for instance in sources if instance.kind == InstanceType.ROI]
    with TemporaryDirectory(dir=DataDirectory(settings.data_dir).incoming) as directory:
        rewrite = _plan_rewrite(session, rois, Identity.from_case(case), Path(directory))
        uid_map = {original.sop_instance_uid: image.sop_instance_uid, original.series_uid: image.series_uid}
        rewrite = replace(rewrite, uid_map={**rewrite.uid_map, **uid_map})
        _write_copies(settings, rois, previous, rewrite)
        companion_slides = _withdraw_slide(change, slide, sources, rewrite.identity)
        _move_slide(change, slide, rewrite.identity)
        for roi in rois:
            _store_copy(change, roi, rewrite)
    slide.current_run = None
    for other in companion_slides:
        reissue_results(change, other)
    return slide


def _find_original(
    session: Session, settings: Settings, image: Instance, header: InstanceHeader, case: Case
) -> Instance | None:
    """Find an image of another case with the same frame of reference, label and pixel data."""
    if not (header.frame_of_reference_uid and header.is_tissue):
        return None
    for other in indexing.list_referenced_images(session, [header.frame_of_reference_uid], []):
        slide = other.slide
        if not slide or other.purged_at or slide.case is case or slide.container_id != header.container_id:
            continue
        # A sender that repeats its original mistake must not undo an administrator's correction.
        corrections = select(AuditEvent.actor).filter_by(slide_id=slide.id, action=AuditAction.CORRECTED)
        if set(session.scalars(corrections)) <= {SERVICE_ACTOR}:
            digests = {_hash_pixel_sample(settings.data_dir / instance.path) for instance in (image, other)}
            if len(digests) == 1:
                return other
    return None


def _hash_pixel_sample(path: Path) -> tuple[int, bytes]:
    """Return the length of the pixel data and a hash of its middle, where the tissue is."""
    with path.open("rb") as file:
        dcmread(file, stop_before_pixels=True, specific_tags=["SOPInstanceUID"])
        length = path.stat().st_size - file.tell()
        file.seek(max(0, length - PIXEL_SAMPLE_BYTES) // 2, os.SEEK_CUR)
        return length, hashlib.sha256(file.read(PIXEL_SAMPLE_BYTES)).digest()


def _resolve_identity(session: Session, previous: Identity, values: Mapping[str, str]) -> Identity:
    """Complete `values` from the target patient's stored cases, and else from `previous`."""
    for name, value in values.items():
        is_valid = is_uid(value) if name == "study_uid" else value.isprintable() and "\\" not in value
        if not is_valid or len(value) > MAX_VALUE_LENGTHS[name]:
            raise SettingsError(
                f"{name} '{value}' is not a DICOM value of at most {MAX_VALUE_LENGTHS[name]} characters.",
                parameter=name,
            )
    identity = replace(previous, **values)
    identity = replace(identity, species=normalize_species(identity.species))
    if identity == previous:
        raise LymphDicomError("The slide already has these values, so there is nothing to correct.")
    if (identity.patient_id, identity.accession) == (previous.patient_id, previous.accession):
        return identity
    cases = select(Case).where(Case.slides.any()).order_by(Case.id.desc())
    accession_cases = session.scalars(cases.filter_by(accession=identity.accession)).all()
    target = next((case for case in accession_cases if case.patient_id == identity.patient_id), None)
    if identity.accession not in ("", previous.accession) and accession_cases and not target:
        raise LymphDicomError(
            f"Accession {identity.accession} belongs to patient {accession_cases[0].patient_id}, not to "
            f"{identity.patient_id}. Pass --patient-id too, or correct that accession's slides first."
        )
    # An archive files a study under one patient and one accession number, so the slide needs another study.
    study_uid = generate_uid(
        entropy_srcs=[repr((previous.study_uid, identity.patient_id, identity.accession))]
    )
    defaults = {"study_uid": target.study_uid if target else study_uid}
    is_other_patient = identity.patient_id != previous.patient_id
    if is_other_patient and (patient_case := session.scalar(cases.filter_by(patient_id=identity.patient_id))):
        defaults |= {
            "patient_name": patient_case.patient_name,
            "species": patient_case.species or identity.species,
        }
    return replace(identity, **{name: value for name, value in defaults.items() if name not in values})


def _list_sources(session: Session, settings: Settings, slide: Slide) -> list[Instance]:
    """Return the images and ROIs of `slide`, and the shapeless reports that withdraw one of its ROIs."""
    sources = slide.source_instances
    uids = {instance.sop_instance_uid for instance in sources}
    reports = indexing.list_ignored_rois(session, slide.case.study_uid)
    return sources + [
        report
        for report in reports
        if read_roi_header(settings.data_dir / report.path).document.predecessors & uids
    ]


def _plan_rewrite(
    session: Session, sources: Sequence[Instance], identity: Identity, directory: Path
) -> _Rewrite:
    """Replace the UIDs of forwarded instances only, because an archive refuses a UID that it has rejected.

    The others keep theirs, so that results and later ROIs still refer to the scanner's copy in the PACS.
    """
    forwarded = [delivery.instance for delivery in list_deliveries(session, sources)]
    uids = {uid for instance in forwarded for uid in (instance.sop_instance_uid, instance.series_uid)}
    uid_map = {uid: generate_uid(entropy_srcs=[uid, repr(identity)]) for uid in uids}
    return _Rewrite([instance.id for instance in sources], identity, uid_map, directory)


def _write_copies(
    settings: Settings, sources: Sequence[Instance], previous: Identity, rewrite: _Rewrite
) -> None:
    for source in sources:
        target_path = rewrite.directory / str(source.id)
        rewrite_file(
            settings.data_dir / source.path, target_path, previous, rewrite.identity, rewrite.uid_map
        )


def _withdraw_slide(
    change: Change, slide: Slide, sources: Sequence[Instance], identity: Identity
) -> set[Slide]:
    """Withdraw the results and `sources` of `slide`, and return the other slides whose results used it."""
    companion_runs = list_companion_runs(change, slide) if identity.study_uid != slide.case.study_uid else []
    withdraw_runs(change, [*list_slide_runs(change, slide), *companion_runs], sources)
    for source in sources:  # Corrected copies replace these files.
        source.purged_at = source.purged_at or get_utc_now()
        queue_removal(change.session, source.path)
    return {run.slide for run in companion_runs}


def _move_slide(change: Change, slide: Slide, identity: Identity) -> None:
    """Audit the move under each patient separately, so that erasing one leaves no trace in the other's."""
    _record_identity(change, slide, "before")
    patient = identity.patient_id, normalize_patient_name(identity.patient_name)
    cases = indexing.list_study_cases(change.session, identity.study_uid)
    matches = (
        case for case in cases if (case.patient_id, normalize_patient_name(case.patient_name)) == patient
    )
    case = next(matches, None) or Case(study_uid=identity.study_uid, study_date=slide.case.study_date)
    case.patient_id, case.patient_name = identity.patient_id, identity.patient_name
    case.accession, case.species = identity.accession, identity.species
    slide.case = case
    _record_identity(change, slide, "after")


def _record_identity(change: Change, slide: Slide, role: str) -> None:
    details = {"identity": role, "patient_name": slide.case.patient_name, "species": slide.case.species}
    details |= {"study_uid": slide.case.study_uid, "reason": change.reason}
    record_event(change.session, change.actor, AuditAction.CORRECTED, slide=slide, details=details)


def _store_copy(change: Change, source: Instance, rewrite: _Rewrite) -> Instance:
    """Move the corrected copy of the withdrawn `source` into the data directory, and add its row."""
    data_directory = DataDirectory(change.settings.data_dir)
    uid = rewrite.uid_map.get(source.sop_instance_uid, source.sop_instance_uid)
    # Another path than the source's, which must stay intact until the commit; a retry overwrites it.
    name = hashlib.sha256(repr((source.path, rewrite.identity)).encode()).hexdigest()[:32]
    path = ensure_private_directory(data_directory.instances / name[:2]) / f"{name}.dcm"
    (rewrite.directory / str(source.id)).replace(path)
    fsync_paths(path.parent)
    if uid == source.sop_instance_uid:
        source.sop_instance_uid = f"replaced-{source.id}"
        change.session.flush()
    copy = Instance(
        sop_instance_uid=uid,
        sop_class_uid=source.sop_class_uid,
        transfer_syntax_uid=source.transfer_syntax_uid,
        study_uid=rewrite.identity.study_uid,
        series_uid=rewrite.uid_map.get(source.series_uid, source.series_uid),
        path=data_directory.to_relative_path(path),
        size_bytes=path.stat().st_size,
        calling_ae=source.calling_ae,
        called_ae=source.called_ae,
        address=source.address,
        received_at=source.received_at,
    )
    change.session.add(copy)
    return copy
