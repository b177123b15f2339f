"""IHE IOCM rejection notes: Key Object Selection documents that tell an archive to hide instances."""

from collections.abc import Sequence
from datetime import datetime

from pydicom import Dataset, FileMetaDataset
from pydicom.uid import (
    ExplicitVRLittleEndian,
    KeyObjectSelectionDocumentStorage,
    SegmentationStorage,
    VLWholeSlideMicroscopyImageStorage,
    generate_uid,
)

from db.models import Instance
from lymph_dicom import PRODUCT_NAME, __version__
from lymph_dicom.outputs.dicom.common import (
    build_instance_reference,
    build_series_references,
    copy_patient_and_study,
)
from lymph_dicom.utils.dicom import build_dataset

IMAGE_SOP_CLASSES = (SegmentationStorage, VLWholeSlideMicroscopyImageStorage)
SERIES_NUMBER = 8999


def build_rejection_note(identity: Dataset, instances: Sequence[Instance]) -> Dataset:
    """Return a note that rejects `instances`, which are in the patient and study of the header `identity`."""
    headers = [
        build_dataset(
            SOPClassUID=instance.sop_class_uid,
            SOPInstanceUID=instance.sop_instance_uid,
            SeriesInstanceUID=instance.series_uid,
        )
        for instance in instances
    ]
    created_at = datetime.now().astimezone()
    # For the alternative, "Rejected for Quality Reasons", IOCM allows an archive to keep showing the objects.
    title = build_dataset(
        CodeValue="113037", CodingSchemeDesignator="DCM", CodeMeaning="Rejected for Patient Safety Reasons"
    )
    evidence = build_dataset(
        StudyInstanceUID=identity.StudyInstanceUID,
        ReferencedSeriesSequence=build_series_references(headers, "ReferencedSOPSequence"),
    )
    note = copy_patient_and_study(identity)
    note.update(
        build_dataset(
            SpecificCharacterSet="ISO_IR 192",
            SOPClassUID=KeyObjectSelectionDocumentStorage,
            SOPInstanceUID=generate_uid(),
            InstanceNumber=1,
            ContentDate=f"{created_at:%Y%m%d}",
            ContentTime=f"{created_at:%H%M%S}",
            Modality="KO",
            SeriesInstanceUID=generate_uid(),
            SeriesNumber=SERIES_NUMBER,
            SeriesDescription="Rejection note",
            ReferencedPerformedProcedureStepSequence=[],
            Manufacturer=PRODUCT_NAME,
            ManufacturerModelName=PRODUCT_NAME,
            SoftwareVersions=__version__,
            CurrentRequestedProcedureEvidenceSequence=[evidence],
            ValueType="CONTAINER",
            ConceptNameCodeSequence=[title],
            ContinuityOfContent="SEPARATE",
            ContentTemplateSequence=[build_dataset(MappingResource="DCMR", TemplateIdentifier="2010")],
            ContentSequence=list(map(_build_content_item, headers)),
        )
    )
    note.file_meta = FileMetaDataset()
    note.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    return note


def _build_content_item(header: Dataset) -> Dataset:
    return build_dataset(
        RelationshipType="CONTAINS",
        ValueType="IMAGE" if header.SOPClassUID in IMAGE_SOP_CLASSES else "COMPOSITE",
        ReferencedSOPSequence=[build_instance_reference(header)],
    )
