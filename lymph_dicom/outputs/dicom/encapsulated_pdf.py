"""The report as an Encapsulated PDF."""

from pydicom import Dataset
from pydicom.uid import EncapsulatedPDFStorage

from lymph_dicom.outputs.dicom.common import build_base_dataset, build_instance_reference
from lymph_dicom.outputs.types import OutputType
from lymph_dicom.result import AnalysisResult
from lymph_dicom.slides.dicom.reader import DicomReader
from lymph_dicom.utils.dicom import build_dataset


def build_encapsulated_pdf(result: AnalysisResult, slide: DicomReader, pdf: bytes) -> Dataset:
    """Wrap the rendered report `pdf` in an instance of the slide's study."""
    level = slide.levels[0]
    document = build_base_dataset(result, level, OutputType.PDF, EncapsulatedPDFStorage)
    document.update(
        build_dataset(
            ConversionType="WSD",
            AcquisitionDateTime="",
            BurnedInAnnotation="YES",  # the page names the patient
            DocumentTitle=document.SeriesDescription,
            ConceptNameCodeSequence=[],
            VerificationFlag="VERIFIED" if result.run.verification else "UNVERIFIED",
            SourceInstanceSequence=[build_instance_reference(header) for header in level.headers],
            MIMETypeOfEncapsulatedDocument="application/pdf",
            EncapsulatedDocument=pdf + bytes(len(pdf) % 2),
            EncapsulatedDocumentLength=len(pdf),
        )
    )
    return document
