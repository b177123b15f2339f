"""The PDF, as Poppler reads it."""

from dataclasses import replace

import highdicom as hd
import pytest
import shapely

from lymph_dicom.outputs.text import NOT_APPLICABLE_NOTE
from lymph_dicom.outputs.writer import write_outputs
from lymph_dicom.result import REVIEWER_VERDICTS, WITHHELD
from lymph_dicom.roi.types import Region
from tests.support.results import (
    MEDIAN,
    MODEL_SHA256,
    VERIFIED_RUN,
    make_nuclear_result,
    make_tissue_result,
    make_verified_run,
)
from tests.support.validators import extract_pdf_text, run_dsrdump


@pytest.fixture
def read_page(write_dicom):
    def extract_only_page(result):
        (text,) = extract_pdf_text(write_dicom(result, "pdf").EncapsulatedDocument)
        return text

    return extract_only_page


def test_pdf_names_patient_slide_verdict_and_method(make_slide, read_page):
    slide = make_slide(PatientName="Müller^Rex", PatientSpeciesDescription="Hund", AccessionNumber="A17")
    result = make_nuclear_result(slide)
    text = read_page(result)

    for expected in (
        "Rex Müller", "PATIENT-1", "dog", "SLIDE-1", "A17", "Run 1", "Large (provisional)", "Cortex",
        f"Median diameter {result.finding.measurements[MEDIAN]:.2f} µm", "profile default", MODEL_SHA256,
    ):  # fmt: skip
        assert expected in text


@pytest.mark.parametrize("name", ["Иванов", "Παππάς", "Nguyễn", "山田太郎", "やまだ", "홍길동"])
def test_pdf_keeps_names_in_other_scripts(make_slide, read_page, name):
    assert name in read_page(make_nuclear_result(make_slide(PatientName=name)))


@pytest.mark.parametrize(("verdict", "action"), [("intermediate", "Overruled"), ("large", "Confirmed")])
def test_pdf_shows_verified_verdict_above_algorithm_verdict(slide, read_page, verdict, action):
    run = replace(VERIFIED_RUN, verification=replace(VERIFIED_RUN.verification, verdict=verdict))
    text = read_page(make_nuclear_result(slide, run=run))

    assert "Run 2 replaces run 1" in text
    assert f"{action} by Pathologist Test, Test lab" in text
    assert f"{verdict.capitalize()} Crushed. The algorithm's verdict Large (provisional)" in text


def test_pdf_escapes_markup_in_user_text(make_slide, read_page):
    expected = "<b>$x^2$ &amp; (\\)"
    slide = make_slide(PatientID="<img src='x'/>")
    text = read_page(
        make_nuclear_result(slide, [Region(shapely.box(5, 5, 90, 90), expected)], notes=(expected,))
    )

    assert text.count(expected) == 2 and "<img src='x'/>" in text


def test_pdf_fits_many_regions_and_lists_differing_one(make_slide, read_page):
    regions = [Region(shapely.box(40 * n, 0, 40 * n + 30, 30), f"Field {n + 1}") for n in range(60)]
    notes = tuple(f"Note {n}. " + "A long caveat. " * 20 for n in range(25))
    result = make_nuclear_result(make_slide(size_px=(10_000, 400)), regions, notes=notes)
    odd = replace(result.finding, verdict="small", headline="Small")
    text = read_page(replace(result, regions=(*result.regions[:-1], (regions[-1], odd))))

    assert "Field 60 Small" in text and "And 48 more: 48 large." in text
    assert all(note.strip() in text for note in notes)


def test_pdf_shows_all_tissue_measurements(slide, read_page):
    text = read_page(make_tissue_result(slide))

    assert "Squamous cell carcinoma" in text and "cut-offs" not in text
    assert all(f"Irregularity, moment {n} {n / 7:.2f}" in text for n in range(30))


def test_pdf_starts_with_laboratory_header(slide, tmp_path):
    laboratory = "Test <laboratory>\r\n\r\nStreet 1\nTown"
    (path,) = write_outputs(make_nuclear_result(slide), tmp_path, ["report"], laboratory=laboratory)

    assert extract_pdf_text(path.read_bytes())[0].count("Test <laboratory> Street 1 · Town") == 1


def test_first_verdict_on_withheld_slide_is_neither_overruled_nor_withheld(slide, tmp_path):
    regions = [Region(shapely.box(10 * n, 0, 10 * n + 9, 90), "Field") for n in range(13)]
    result = make_nuclear_result(slide, regions, run=make_verified_run(verdict="large"))
    finding = replace(result.finding, verdict=WITHHELD, headline="Class withheld: no region")
    result = replace(result, finding=finding, regions=tuple((region, finding) for region in regions))
    write_outputs(result, tmp_path, ["report", "sr"])
    texts = [*extract_pdf_text((tmp_path / "report.pdf").read_bytes()), run_dsrdump(tmp_path / "sr.dcm")]

    for text in map(str.lower, texts):
        assert "classified by pathologist test" in text
        assert "withheld" not in text and "overruled" not in text


@pytest.mark.parametrize("verdict", REVIEWER_VERDICTS)
def test_reviewer_verdict_is_reported_and_invalidates_classes(slide, read_page, write_dicom, verdict):
    result = make_nuclear_result(slide, run=make_verified_run(verdict=verdict))
    slide_group = write_dicom(result, "sr", hd.sr.srread).content.get_planar_roi_measurement_groups()[-1]

    assert f"{verdict.capitalize()} Crushed. {NOT_APPLICABLE_NOTE}" in read_page(result)
    assert slide_group.finding_type.CodeValue == verdict
