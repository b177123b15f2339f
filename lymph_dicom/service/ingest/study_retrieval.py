"""Retrieves the slides and ROIs of the studies that match a query, for the `retrieve` command."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from db import audit
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import SettingsError
from lymph_dicom.net.base import PacsClient
from lymph_dicom.net.client import create_pacs_client
from lymph_dicom.net.connection import PeerConnection
from lymph_dicom.net.errors import PeerError
from lymph_dicom.net.query import (
    StudyMatch,
    StudyQuery,
    list_roi_series,
    list_slide_series,
    list_slide_studies,
)
from lymph_dicom.service.ingest.retrieval import count_missing_instances, retrieve_complete_series
from storescp.storage import InstanceStore


@dataclass
class RemoteStudy:
    """A study in the destination `source_name`. The series map to their SOP Instance UIDs."""

    source_name: str
    client: PacsClient
    match: StudyMatch
    slide_series: Mapping[str, Sequence[str]]
    roi_series: Mapping[str, Sequence[str]]
    errors: list[PeerError] = field(default_factory=list)

    @property
    def image_uids(self) -> list[str]:
        return [uid for uids in self.slide_series.values() for uid in uids]


def create_source_clients(settings: Settings, source_name: str | None) -> dict[str, PacsClient]:
    """Return a client for `source_name`, else for each destination with `retrieve`, else for each PACS."""
    sources = {name: entry for name, entry in settings.all_destinations.items() if not entry.is_hl7}
    if not sources:
        raise SettingsError("No PACS is configured. Set pacs or destinations.", parameter="pacs")
    if source_name and source_name not in sources:
        raise SettingsError(f"There is no PACS named '{source_name}'. Choose from {', '.join(sources)}.")
    names = [source_name] if source_name else [name for name in sources if sources[name].retrieve] or sources
    return {name: create_pacs_client(PeerConnection(sources[name], settings.ae_title)) for name in names}


def iter_remote_studies(source_name: str, client: PacsClient, query: StudyQuery) -> Iterator[RemoteStudy]:
    """Yield the studies that match `query` and contain a slide. Raises PeerError."""
    for match in list_slide_studies(client, query):
        if slide_series := {
            uid: list(rows) for uid, rows in list_slide_series(client, match.study_uid).items()
        }:
            yield RemoteStudy(
                source_name, client, match, slide_series, list_roi_series(client, match.study_uid)
            )


def retrieve_study(study: RemoteStudy, instance_store: InstanceStore, actor: str) -> None:
    """Retrieve each series of `study` that is not yet completely stored. Failures go to `study.errors`."""
    retrieved_uids = []
    # ROIs come first, so that no slide is analyzed without its regions in the meantime.
    for series_uid, instance_uids in {**study.roi_series, **study.slide_series}.items():
        if count_missing_instances(instance_store, instance_uids):
            try:
                retrieve_complete_series(
                    study.client, instance_store, study.match.study_uid, series_uid, instance_uids
                )
                retrieved_uids.append(series_uid)
            except PeerError as error:
                study.errors.append(error)
    if retrieved_uids:
        with instance_store.database.begin_write_transaction() as session:
            audit.record_event(
                session,
                actor,
                audit.AuditAction.FETCHED,
                patient_id=study.match.patient_id,
                accession=study.match.accession,
                details={"source": study.source_name, "series_uids": retrieved_uids},
            )
