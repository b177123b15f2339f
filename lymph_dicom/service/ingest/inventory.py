"""The levels and ROIs that are available for a slide. Stored files never change, so headers are cached."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from pydicom import Dataset
from sqlalchemy.orm import Session

from db.models import Instance, Slide
from db.queries import indexing
from db.states import InstanceType, IssueCode
from lymph_dicom.errors import RegionError
from lymph_dicom.roi.documents import RoiDocument, read_roi_document, select_current_documents
from lymph_dicom.roi.shapes import AnnotationSet
from lymph_dicom.service.ingest.supersession import drop_superseded
from lymph_dicom.slides.dicom.instances import (
    describe_missing_frames,
    is_open_ended,
    list_complete_levels,
    list_tissue_levels,
    read_instance_header,
)
from lymph_dicom.utils.dicom import build_dataset

MAX_REFERENCE_COUNT = 10_000  # databases limit the number of parameters in a query

read_image_header = lru_cache(maxsize=4096)(read_instance_header)


@dataclass(frozen=True)
class RoiHeader:
    document: RoiDocument  # without its annotations, which can be large
    labels: frozenset[str]


@lru_cache(maxsize=4096)
def read_roi_header(path: Path) -> RoiHeader:
    document = read_roi_document(path)
    reference_count = len(document.frames_of_reference | document.image_uids | document.predecessors)
    if reference_count > MAX_REFERENCE_COUNT:
        raise RegionError(
            f"The ROI references {reference_count:,} images and earlier reports; the limit is "
            f"{MAX_REFERENCE_COUNT:,}. Save each slide's regions in a separate report."
        )
    labels = frozenset(label for shape in document.annotations.shapes for label in shape.labels[:1])
    return RoiHeader(replace(document, annotations=AnnotationSet()), labels)


def build_roi_reference(roi: Instance) -> Dataset:
    """Return the PredecessorDocumentsSequence item with which a new report replaces `roi`."""
    instance = build_dataset(
        ReferencedSOPClassUID=roi.sop_class_uid, ReferencedSOPInstanceUID=roi.sop_instance_uid
    )
    series = build_dataset(SeriesInstanceUID=roi.series_uid, ReferencedSOPSequence=[instance])
    return build_dataset(StudyInstanceUID=roi.study_uid, ReferencedSeriesSequence=[series])


@dataclass(frozen=True)
class InventoryLevel:
    image_ids: frozenset[int]
    mpp: float | None  # None if the header has no pixel spacing
    is_open_ended: bool = False  # the headers do not show that its last instance has arrived


@dataclass(frozen=True)
class SlideInventory:
    levels: Sequence[InventoryLevel] = ()  # the complete levels, finest first
    missing_reason: str = ""  # what is missing, if no level is complete
    known_roi_ids: Sequence[int] = ()  # of every document that added or withdrew regions, oldest first
    rois: Sequence[Instance] = ()  # the documents that no other replaces
    has_purged_images: bool = False
    review_page_labels: frozenset[str] = frozenset()

    @property
    def image_ids(self) -> list[int]:
        return sorted(image_id for level in self.levels for image_id in level.image_ids)

    @property
    def finest_mpp(self) -> float | None:
        return self.levels[0].mpp if self.levels else None


def select_current_images(slide: Slide, images: Sequence[Instance], data_root: Path) -> list[Instance]:
    """Return the unpurged `images` of `slide` that no rescan or intact copy among them replaces."""
    images_by_header = {
        read_image_header(data_root / image.path): image
        for image in sorted(images, key=lambda image: image.id)
        if not image.purged_at
    }
    suspect_ids = {
        image_id
        for run in slide.runs
        if run.issue_code == IssueCode.SLIDE_CORRUPT
        for image_id in run.image_ids
    }
    suspect_uids = {header.uid for header, image in images_by_header.items() if image.id in suspect_ids}
    return [images_by_header[header] for header in drop_superseded(list(images_by_header), suspect_uids)]


def load_slide_inventory(session: Session, slide: Slide, data_root: Path) -> SlideInventory:
    images = [instance for instance in slide.instances if instance.kind == InstanceType.IMAGE]
    image_ids = {
        data_root / image.path: image.id for image in select_current_images(slide, images, data_root)
    }
    headers = [read_image_header(path) for path in image_ids]
    levels = [
        InventoryLevel(
            image_ids=frozenset(image_ids[header.path] for header in level),
            mpp=max(level[0].mpp) if level[0].mpp else None,
            is_open_ended=is_open_ended(level),
        )
        for level in list_complete_levels(headers)
    ]
    if tissue_levels := list_tissue_levels(headers):
        missing_reason = describe_missing_frames(tissue_levels[0])
    else:
        missing_reason = "its pixels were purged" if slide.purged_at else "no image of the tissue has arrived"
    documents = _load_roi_documents(session, slide, data_root)
    rois = [documents[document] for document in select_current_documents(list(documents))]
    return SlideInventory(
        levels=levels,
        missing_reason=missing_reason,
        known_roi_ids=[roi.id for roi in documents.values()],
        rois=rois,
        has_purged_images=any(image.purged_at for image in images),
        review_page_labels=frozenset(
            label
            for roi in rois
            if roi.is_from_review_page
            for label in read_roi_header(data_root / roi.path).labels
        ),
    )


def _load_roi_documents(session: Session, slide: Slide, data_root: Path) -> dict[RoiDocument, Instance]:
    documents = {
        read_roi_header(data_root / instance.path).document: instance
        for instance in slide.source_instances
        if instance.kind == InstanceType.ROI
    }
    # A report without shapes references no slide, but withdraws the ROIs that it names as predecessors.
    for instance in indexing.list_ignored_rois(session, slide.case.study_uid):
        document = read_roi_header(data_root / instance.path).document
        withdrawn_uids = document.predecessors & {other.sop_instance_uid for other in documents}
        if withdrawn_uids and not document.describe_mismatch(slide.case):
            documents[document] = instance
    return dict(sorted(documents.items(), key=lambda item: item[1].id))
