"""Modules that all DICOM outputs share: the slide's patient, study and specimen, and the run's identity.

highdicom builds only the content. Its SOP classes reject a slide that lacks type 2 attributes, use
the time of writing as the content time, and load 22 MB of tables first.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from zlib import crc32

from pydicom import DataElement, Dataset, FileDataset, FileMetaDataset
from pydicom.dataset import validate_file_meta
from pydicom.uid import UID, ExplicitVRLittleEndian, generate_uid

from lymph_dicom import PRODUCT_NAME, __version__
from lymph_dicom.errors import SlideError
from lymph_dicom.outputs.dicom import codes
from lymph_dicom.outputs.text import format_run_name, truncate_dicom_text
from lymph_dicom.outputs.types import OutputType
from lymph_dicom.result import WITHHELD, AnalysisResult, RunInfo
from lymph_dicom.slides.dicom.reader import DicomLevel
from lymph_dicom.utils.dicom import ANIMAL_TYPE_2_KEYWORDS, TYPE_2_KEYWORDS, build_dataset

MODALITIES = {
    OutputType.SEG: "SEG",
    OutputType.SR: "SR",
    OutputType.ANN: "ANN",
    OutputType.PDF: "DOC",
    OutputType.MAP: "OT",
}
UNKNOWN_VALUE = "not stated"
MAX_DESCRIPTION_BYTES = 64
MIN_TITLE_BYTES = 8

PATIENT_AND_TRIAL_TAGS = range(0x0010_0001, 0x0012_0060)
SPECIES_KEYWORDS = ["PatientSpeciesDescription", "PatientSpeciesCodeSequence"]
CONTAINER_KEYWORDS = ["IssuerOfTheContainerIdentifierSequence", "ContainerTypeCodeSequence"]
COPIED_KEYWORDS = [
    "PatientIdentityRemoved", "DeidentificationMethod", "DeidentificationMethodCodeSequence",
    "StudyInstanceUID", "StudyDescription", "IssuerOfAccessionNumberSequence", "ProcedureCodeSequence",
    "AdmissionID", "IssuerOfAdmissionIDSequence",
]  # fmt: skip


def derive_run_uid(run: RunInfo, *purpose: object) -> UID:
    """Return a UID that depends only on `run.key` and `purpose`."""
    return generate_uid(entropy_srcs=["/".join(map(str, (PRODUCT_NAME, run.key, *purpose)))])


def build_base_dataset(
    result: AnalysisResult, level: DicomLevel, output_type: OutputType, sop_class_uid: str
) -> Dataset:
    """Return the common modules of the only instance of a new series in the study of `level`."""
    header, run = level.headers[0], result.run
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"):
        if not header.get(keyword):
            raise SlideError(
                f"{result.slide.name} has no {keyword}, so no DICOM output can reference it. "
                "Convert the slide again, or disable the DICOM outputs."
            )
    instance_uid = derive_run_uid(run, output_type)
    file_meta = FileMetaDataset()
    file_meta.FileMetaInformationGroupLength = 0  # pydicom computes it
    file_meta.MediaStorageSOPClassUID = UID(sop_class_uid)
    file_meta.MediaStorageSOPInstanceUID = instance_uid
    file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    validate_file_meta(file_meta)  # adds the remaining elements, so that a plain save_as writes a valid file
    dataset = FileDataset("", copy_patient_and_study(header), bytes(128), file_meta, is_implicit_VR=False)
    dataset.update(
        build_dataset(
            SpecificCharacterSet="ISO_IR 192",
            SOPClassUID=sop_class_uid,
            SOPInstanceUID=instance_uid,
            InstanceNumber=1,
            Modality=MODALITIES[output_type],
            SeriesInstanceUID=derive_run_uid(run, output_type, "series"),
            SeriesNumber=_compute_series_number(result, output_type),
            SeriesDescription=format_series_description(result, header),
            Manufacturer=PRODUCT_NAME,
            ManufacturerModelName=PRODUCT_NAME,
            DeviceSerialNumber=truncate_dicom_text(result.method.model_sha256[:16] or UNKNOWN_VALUE),
            SoftwareVersions=__version__,
            ContentQualification="RESEARCH",
            CodingSchemeIdentificationSequence=[
                build_dataset(CodingSchemeDesignator=codes.SCHEME, CodingSchemeName=PRODUCT_NAME)
            ],
        )
    )
    # One offset applies to every time in an instance, so the run's time is converted to the study's zone.
    created_at = run.created_at.astimezone()
    with suppress(ValueError):
        study_zone = datetime.strptime(header.get("TimezoneOffsetFromUTC") or "", "%z").tzinfo
        created_at = created_at.astimezone(study_zone)
        dataset.TimezoneOffsetFromUTC = f"{created_at:%z}"
    dataset.InstanceCreationDate = dataset.SeriesDate = dataset.ContentDate = f"{created_at:%Y%m%d}"
    dataset.InstanceCreationTime = dataset.SeriesTime = dataset.ContentTime = f"{created_at:%H%M%S}"
    return dataset


def format_series_description(result: AnalysisResult, header: Dataset) -> str:
    """Name the slide, the run and its status, but not the verdict: a superseded series stays listed.

    The slide's label and the run take precedence over the other parts if the text is too long.
    """
    suffix = format_run_name(result.run)
    if result.run.verification:
        suffix += ", verified"
    elif result.finding.verdict == WITHHELD:
        suffix += ", withheld"
    elif result.finding.provisional:
        suffix += ", provisional"
    label = truncate_dicom_text(str(header.get("ContainerIdentifier") or result.slide.name), 1024)
    free_bytes = MAX_DESCRIPTION_BYTES - len(f": {suffix}")
    if len(label.encode()) > free_bytes:  # the labels of one case differ at the end
        label = ".." + label.encode()[2 - free_bytes :].decode(errors="ignore")
    free_bytes -= len(label.encode())
    if result.has_automatic_regions and free_bytes >= len(automatic := ", automatic fields"):
        suffix, free_bytes = suffix + automatic, free_bytes - len(automatic)
    if free_bytes - 2 < MIN_TITLE_BYTES:
        return f"{label}: {suffix}"
    return f"{label}: {truncate_dicom_text(result.method.title, free_bytes - 2)}, {suffix}"


def _compute_series_number(result: AnalysisResult, output_type: OutputType) -> int:
    """Return nine digits: five from a hash of the slide, three for the run and one for the output.

    A writer cannot know the study's other slides, and scanners often number every slide 1.
    """
    slide_digits = 10_000 + crc32(result.slide.instance_uids[0].encode()) % 90_000
    return (slide_digits * 1000 + result.run.number % 1000) * 10 + list(MODALITIES).index(output_type)


def build_overlay_attributes(result: AnalysisResult, level: DicomLevel, output_type: OutputType) -> Dataset:
    """Return the attributes by which a viewer matches an overlay to `level` and lists it."""
    header = level.headers[0]
    dataset = build_dataset(
        FrameOfReferenceUID=get_frame_of_reference_uid(level),
        PositionReferenceIndicator="SLIDE_CORNER",
        ReferencedSeriesSequence=build_series_references(level.headers, "ReferencedInstanceSequence"),
        ContentLabel=result.objects.kind.upper(),
        ContentDescription=format_series_description(result, header),
        ContentCreatorName="",
    )
    if header.get("ContainerIdentifier"):
        identifier, uid = get_specimen_identity(header)
        dataset.update(build_dataset(**dict.fromkeys(CONTAINER_KEYWORDS)))
        dataset.update(
            _copy_elements(
                header, ["ContainerIdentifier", "SpecimenDescriptionSequence", *CONTAINER_KEYWORDS]
            )
        )
        dataset.SpecimenDescriptionSequence = dataset.get("SpecimenDescriptionSequence") or [Dataset()]
        dataset.SpecimenDescriptionSequence[0].update({"SpecimenIdentifier": identifier, "SpecimenUID": uid})
        for description in dataset.SpecimenDescriptionSequence:
            description.setdefault("IssuerOfTheSpecimenIdentifierSequence", None)
            description.setdefault("SpecimenPreparationSequence", None)
    elif output_type != OutputType.SEG:
        dataset.Laterality = ""  # required unless the subject is a specimen or the modality is SEG
    return dataset


def get_frame_of_reference_uid(level: DicomLevel) -> str:
    return level.frame_of_reference_uid or _derive_slide_uid(level.headers[0], "frame of reference")


def get_specimen_identity(header: Dataset) -> tuple[str, str]:
    """Return the specimen's identifier and UID. Slim needs both, even if `header` has neither."""
    specimen = (header.get("SpecimenDescriptionSequence") or [Dataset()])[0]
    identifier = specimen.get("SpecimenIdentifier") or header.get("ContainerIdentifier") or UNKNOWN_VALUE
    return str(identifier), specimen.get("SpecimenUID") or _derive_slide_uid(header, "specimen")


def build_instance_reference(header: Dataset) -> Dataset:
    return build_dataset(
        ReferencedSOPClassUID=header.SOPClassUID, ReferencedSOPInstanceUID=header.SOPInstanceUID
    )


def build_series_references(headers: Sequence[Dataset], keyword: str) -> list[Dataset]:
    """Return one item per series of `headers`, with its instances in the sequence `keyword`."""
    references: dict[str, list[Dataset]] = {}
    for header in headers:
        references.setdefault(header.SeriesInstanceUID, []).append(build_instance_reference(header))
    return [build_dataset(SeriesInstanceUID=uid, **{keyword: items}) for uid, items in references.items()]


def _derive_slide_uid(header: Dataset, purpose: str) -> str:
    """Return a substitute for a missing UID that is the same in every run on the slide."""
    return generate_uid(entropy_srcs=[PRODUCT_NAME, purpose, header.SeriesInstanceUID])


def copy_patient_and_study(header: Dataset) -> Dataset:
    """Return the Patient and General Study modules of `header`, with every type 2 attribute."""
    patient_tags = [tag for tag in list(header.keys()) if int(tag) in PATIENT_AND_TRIAL_TAGS]
    dataset = _copy_elements(header, [*patient_tags, *COPIED_KEYWORDS, *TYPE_2_KEYWORDS])
    for keyword in SPECIES_KEYWORDS:
        if keyword in dataset and dataset[keyword].is_empty:
            del dataset[keyword]
    # Validators treat a patient with any species, even Homo sapiens, as an animal.
    is_animal = any(keyword in dataset for keyword in SPECIES_KEYWORDS)
    for keyword in TYPE_2_KEYWORDS + ANIMAL_TYPE_2_KEYWORDS * is_animal:
        dataset.setdefault(keyword, None)
    return dataset


def _copy_elements(source: Dataset, tags: Iterable[int | str]) -> Dataset:
    """Copy `tags`, decoding text at every depth, because the character set of `source` may differ."""
    copy = Dataset()
    for element in (source[tag] for tag in tags if tag in source):
        if element.is_private or element.keyword == "SpecificCharacterSet":
            continue
        value = element.value
        if element.VR == "SQ":
            value = [_copy_elements(item, list(item.keys())) for item in value]
        elif element.VR == "PN" and element.VM == 1:
            value = str(value)
        elif element.VR == "PN" and element.VM > 1:
            value = [str(name) for name in value]
        copy.add(
            DataElement(element.tag, element.VR, value, already_converted=element.VR not in ("SQ", "PN"))
        )
    return copy
