"""Properties of all DICOM outputs."""

import tracemalloc
from dataclasses import replace

import highdicom as hd
import pydicom
import pytest
import shapely

from lymph_dicom import PRODUCT_NAME
from lymph_dicom.errors import SettingsError
from lymph_dicom.outputs.dicom.sr import build_sr
from lymph_dicom.outputs.types import DICOM_OUTPUTS
from lymph_dicom.outputs.writer import write_outputs
from lymph_dicom.roi.types import Region, RegionOrigin
from lymph_dicom.slides.factory import open_slide
from lymph_dicom.utils.dicom import build_dataset
from tests.support import environment
from tests.support.results import (
    FIRST_RUN,
    VERIFIED_RUN,
    make_empty_result,
    make_mapped_result,
    make_nuclear_result,
    make_tissue_result,
)
from tests.support.validators import list_dciodvfy_errors, list_pixelmed_errors, run_dsrdump

BARE = dict.fromkeys(
    [
        "PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyID", "StudyDate", "StudyTime",
        "AccessionNumber", "ReferringPhysicianName", "FrameOfReferenceUID", "TotalPixelMatrixOriginSequence",
        "ImageOrientationSlide", "ContainerIdentifier", "SpecimenDescriptionSequence", "SpecificCharacterSet",
    ]
)  # fmt: skip
DOG = {
    "PatientSpeciesCodeSequence": [
        build_dataset(
            CodeValue="448771007", CodingSchemeDesignator="SCT", CodeMeaning="Canis lupus familiaris"
        )
    ],
    "PatientBreedDescription": "Boxer",
    **dict.fromkeys(["PatientBreedCodeSequence", "BreedRegistrationSequence", "ResponsiblePerson"]),
    **dict.fromkeys(["ResponsibleOrganization", "PatientSexNeutered"]),
}
AWKWARD = "Größe\\1 (x)\n\x00" + "é" * 200


def make_awkward_result(slide):
    result = make_nuclear_result(slide, [Region(shapely.box(5, 5, 90, 90), AWKWARD, RegionOrigin.AUTOMATIC)])
    signed = replace(VERIFIED_RUN.verification, observer=AWKWARD, organization="", comment=AWKWARD)
    categories = tuple(
        replace(category, name=category.name + AWKWARD) for category in result.objects.categories
    )
    return replace(
        result,
        method=replace(result.method, title=AWKWARD, profile=AWKWARD, parameters={"a=b,c": AWKWARD}),
        objects=replace(result.objects, categories=categories),
        notes=(AWKWARD,) * 30,
        run=replace(VERIFIED_RUN, verification=signed),
    )


@pytest.fixture
def write_all_dicom(tmp_path):
    return lambda result: [pydicom.dcmread(path) for path in write_outputs(result, tmp_path, DICOM_OUTPUTS)]


def assert_valid(result, directory):
    paths = write_outputs(result, directory, DICOM_OUTPUTS)
    assert {path.name: list_dciodvfy_errors(path) for path in paths} == {path.name: [] for path in paths}
    assert hd.seg.segread(directory / "seg.dcm").number_of_segments == len(result.objects.categories)
    assert hd.sr.srread(directory / "sr.dcm").content.get_planar_roi_measurement_groups()
    assert "Measurement Group" in run_dsrdump(directory / "sr.dcm")


@pytest.mark.parametrize(
    "make_result",
    [make_nuclear_result, make_empty_result, make_tissue_result, make_awkward_result, make_mapped_result],
)
def test_outputs_pass_dciodvfy_for_any_result(make_slide, tmp_path, make_result):
    slide = make_slide(size_px=(4000, 4000) if make_result is make_mapped_result else (600, 400))
    assert_valid(make_result(slide), tmp_path)


@pytest.mark.parametrize(
    "attributes",
    [BARE, DOG, {"PatientSpeciesDescription": "Homo sapiens"}, {"SpecimenDescriptionSequence": None}],
    ids=["bare", "dog", "human", "container only"],
)
def test_outputs_pass_dciodvfy_when_slide_lacks_attributes(make_slide, tmp_path, attributes):
    assert_valid(make_mapped_result(make_slide(size_px=(4000, 4000), **attributes)), tmp_path)


def test_outputs_are_valid_for_real_slide_without_patient_or_origin(data, tmp_path):
    with open_slide([data / "slides/dicom/wsi2dcm-cmu1-pyramid"]) as slide:
        result = make_nuclear_result(slide, [Region(shapely.box(200, 200, 400, 400), "Skin")])
        assert_valid(result, tmp_path)
    image = hd.seg.segread(tmp_path / "seg.dcm").get_total_pixel_matrix(combine_segments=True)
    columns, rows = (result.objects.centroid_um / slide.levels[0].mpp_x).astype(int).T

    assert (image[rows, columns] == result.objects.category + 1).all()


@pytest.mark.parametrize("make_result", [make_awkward_result, make_tissue_result, make_mapped_result])
def test_sr_passes_pixelmed(make_slide, tmp_path, make_result):
    slide = make_slide(size_px=(4000, 4000), **BARE if make_result is make_tissue_result else DOG)
    (path,) = write_outputs(make_result(slide), tmp_path, ["sr"])

    assert list_pixelmed_errors(path) == []


def test_validators_report_injected_errors(slide, tmp_path):
    sr = build_sr(make_nuclear_result(slide), slide)
    del sr.CompletionFlag
    sr.ContentSequence[-3].ConceptCodeSequence[0].CodeValue = "0"  # the procedure
    sr.ContentSequence[-1].RelationshipType = "SELECTED FROM"
    sr.save_as(tmp_path / "sr.dcm")
    errors = " ".join(list_dciodvfy_errors(tmp_path / "sr.dcm") + list_pixelmed_errors(tmp_path / "sr.dcm"))

    assert (
        "CompletionFlag" in errors and "Error: Template 1500" in errors and "illegal relationship" in errors
    )


@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        ("ISO_IR 100", "Müller^Zoë"),
        ("ISO_IR 144", "Иванов^Шарик"),
        ("GB18030", "Wang^XiaoDong=王^小东"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎=やまだ^たろう"),
        (["", "ISO 2022 IR 149"], "Hong^Gildong=洪^吉洞=홍^길동"),
    ],
)
def test_names_survive_any_character_set(make_slide, write_dicom, character_set, name):
    word = name.split("^")[-1]
    specimen = build_dataset(SpecimenIdentifier=word, SpecimenUID="1.2.3", SpecimenShortDescription=word)
    slide = make_slide(
        SpecificCharacterSet=character_set,
        PatientName=name,
        OtherPatientIDsSequence=[build_dataset(PatientID=word, TypeOfPatientID="TEXT")],
        SpecimenDescriptionSequence=[specimen],
    )
    objects = {
        output: write_dicom(make_nuclear_result(slide), output) for output in ("seg", "sr", "ann", "pdf")
    }

    for dataset in objects.values():
        assert (dataset.PatientName, dataset.OtherPatientIDsSequence[0].PatientID) == (name, word)
    assert objects["seg"].SpecimenDescriptionSequence[0].SpecimenShortDescription == word


def test_patient_and_study_are_copied_without_modifying_slide(make_slide, write_all_dicom):
    slide = make_slide(AccessionNumber="A17", IssuerOfPatientID="Clinic", **DOG)
    header = slide.levels[0].headers[0]

    for dataset in write_all_dicom(make_nuclear_result(slide)):
        for keyword in ("StudyInstanceUID", "PatientID", "IssuerOfPatientID", "AccessionNumber"):
            assert dataset[keyword].value == header[keyword].value
        assert (dataset.PatientSpeciesCodeSequence[0].CodeValue, dataset.PatientBreedDescription) == (
            "448771007",
            "Boxer",
        )
        assert dataset.ManufacturerModelName == PRODUCT_NAME
    assert "PatientSexNeutered" not in header


def test_same_run_gives_identical_bytes(slide, tmp_path):
    once, again = (write_outputs(make_nuclear_result(slide), tmp_path / name) for name in ("once", "again"))

    assert [path.read_bytes() for path in once] == [path.read_bytes() for path in again]


def test_uids_are_unique_per_run_and_output(slide, write_all_dicom):
    runs = [FIRST_RUN, replace(FIRST_RUN, key="another")]
    objects = [dataset for run in runs for dataset in write_all_dicom(make_nuclear_result(slide, run=run))]

    assert (
        len({uid for dataset in objects for uid in (dataset.SOPInstanceUID, dataset.SeriesInstanceUID)}) == 16
    )


def test_content_time_is_in_study_time_zone(make_slide, write_all_dicom):
    for dataset in write_all_dicom(make_nuclear_result(make_slide(TimezoneOffsetFromUTC="+1200"))):
        assert (dataset.ContentDate, dataset.ContentTime, dataset.TimezoneOffsetFromUTC) == (
            "20260305",
            "003000",
            "+1200",
        )


def test_series_description_names_run_predecessor_and_status(slide, write_all_dicom):
    fields = [Region(shapely.box(5, 5, 90, 90), "Field 1", RegionOrigin.AUTOMATIC)]
    result = make_nuclear_result(slide, fields, run=replace(VERIFIED_RUN, verification=None))

    for dataset in write_all_dicom(result):
        assert dataset.SeriesDescription == "SLIDE-1: run 2 replaces run 1, provisional, automatic fields"


def test_series_of_two_slides_differ_in_number_and_description(make_slide, write_all_dicom):
    run = replace(VERIFIED_RUN, verification=None)
    labels = [f"{'Ü' * 28}-{suffix}" for suffix in ("A1", "A2")]
    first, second = (
        write_all_dicom(make_nuclear_result(make_slide(ContainerIdentifier=label), run=run))
        for label in labels
    )

    assert len({dataset.SeriesNumber for dataset in first + second}) == 8
    for dataset, suffix in ((first[0], "A1"), (second[0], "A2")):
        assert dataset.SeriesDescription.endswith(f"Ü-{suffix}: run 2 replaces run 1, provisional")
        assert len(dataset.SeriesDescription.encode()) <= 64


def test_derived_images_copy_lossy_compression_attributes(make_slide, write_dicom):
    slide = make_slide(
        size_px=(4000, 4000), syntax=pydicom.uid.JPEGBaseline8Bit, LossyImageCompressionRatio=12.5
    )

    for output in ("seg", "map"):
        image = write_dicom(make_mapped_result(slide), output)
        assert (image.LossyImageCompression, image.LossyImageCompressionRatio) == ("01", 12.5)
        assert image.LossyImageCompressionMethod == "ISO_10918_1"


def test_unknown_output_name_is_rejected(slide, tmp_path):
    with pytest.raises(SettingsError, match=r"'segg'.*seg, sr, ann") as error_info:
        write_outputs(make_nuclear_result(slide), tmp_path, ["segg"])

    assert error_info.value.parameter == "outputs"


def measure_peak_bytes(result, directory):
    tracemalloc.start()
    try:
        write_outputs(result, directory)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_and_file_size_are_independent_of_slide_size(make_slide, tmp_path):
    regions = [Region(shapely.box(10, 10, 138, 138), "ROI")]
    small, huge = (make_nuclear_result(make_slide(size_px=(side, side)), regions) for side in (600, 200_000))

    assert (
        measure_peak_bytes(huge, tmp_path / "huge")
        < 1.5 * measure_peak_bytes(small, tmp_path / "small") + 2e7
    )
    sizes = [(tmp_path / name / "seg.dcm").stat().st_size for name in ("small", "huge")]
    assert sizes[1] == pytest.approx(sizes[0], abs=100)


def test_large_roi_peak_memory_is_bounded_by_largest_file(make_slide, tmp_path):
    side_px = 20_000 if environment.SOAK else 2500
    result = make_nuclear_result(make_slide(size_px=(side_px, side_px)), pitch_um=7)
    peak = measure_peak_bytes(result, tmp_path)
    groups = pydicom.dcmread(tmp_path / "ann.dcm").AnnotationGroupSequence

    assert peak < 2.5 * (tmp_path / "seg.dcm").stat().st_size + 6e7
    assert sum(group.NumberOfAnnotations for group in groups) == len(result.objects.outlines)
