"""Where the identity of an imported slide comes from."""

import pytest

from lymph_dicom.config.name_pattern import compile_name_pattern
from lymph_dicom.errors import ManifestError
from lymph_dicom.service.imports.identity import IdentityResolver, SlideIdentity


def resolve_identity(directory, name, manifest_text=None, **options):
    if manifest_text:
        (directory / "Manifest.CSV").write_text(manifest_text)
    return IdentityResolver(**options).resolve_identity(directory / name, list(directory.iterdir()))


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        ("{accession}_{patient_id}_*", "L26-1_P7_HE_2.svs", SlideIdentity("P7", accession="L26-1")),
        ("{accession}_{patient_id}", "L26-1_P7.svs", SlideIdentity("P7", accession="L26-1")),
        ("{accession}_{patient_id}", "L26_1_P7.svs", SlideIdentity()),
        ("{accession}_{patient_id}", "scan.svs", SlideIdentity()),
        ("*_{species}_{patient_id}", "a_b_cat_P7.ndpi", SlideIdentity("P7", species="cat")),
        (r"p(?P<patient_id>\d+)(_(?P<species>\w+))?", "P7.svs", SlideIdentity("7")),
    ],
)
def test_name_pattern_yields_identity_only_for_unique_split(tmp_path, pattern, name, expected):
    assert resolve_identity(tmp_path, name, name_pattern=pattern) == expected


@pytest.mark.parametrize(
    "pattern", ["slide", "{patient}", "{accession}{patient_id}", "{patient_id}*", "*_{patient_id}_*", "(?P<x"]
)
def test_compile_name_pattern_invalid_or_ambiguous_raises(pattern):
    with pytest.raises(ValueError):
        compile_name_pattern(pattern)


@pytest.mark.parametrize(
    "manifest_text",
    [
        "slide,patient_id,accession,mpp\na.svs,007,A1,0.5\nb.svs,8,A2,\n",
        "Week 3\n\nSlide;Patient ID;Accession Number;MPP\n;;;\nA.SVS ; 007;A1;0,5\n",
        "slide\tPatientID\taccession\tmpp\n.\\a\t007\tA1\t0.5\nother\\a.svs\t9\tA9\t\n",
    ],
)
def test_manifest_as_saved_by_spreadsheet_yields_identity(tmp_path, manifest_text):
    assert resolve_identity(tmp_path, "a.svs", manifest_text) == SlideIdentity("007", accession="A1", mpp=0.5)


def test_manifest_with_conflicting_rows_raises(tmp_path):
    with pytest.raises(ManifestError, match="2 and 3"):
        resolve_identity(tmp_path, "a.svs", "slide,patient_id\na.svs,1\na,2\n")


@pytest.mark.parametrize(("patient_id", "expected_accession"), [("P7", "A1"), ("P8", "")])
def test_lower_priority_source_fills_fields_only_for_same_patient(tmp_path, patient_id, expected_accession):
    manifest_text = f"slide,patient_id\nA1_P7.svs,{patient_id}\n"
    identity = resolve_identity(tmp_path, "A1_P7.svs", manifest_text, name_pattern="{accession}_{patient_id}")

    assert identity == SlideIdentity(patient_id, accession=expected_accession)


@pytest.mark.parametrize(
    ("slide_name", "is_beside_manifest", "expected"),
    [("share/a.svs", False, "P1"), ("share/older/a.svs", False, ""), ("share/a.svs", True, "")],
)
def test_manifest_elsewhere_names_files_of_imported_directory(
    tmp_path, slide_name, is_beside_manifest, expected
):
    (manifest_path := tmp_path / "week.csv").write_text("slide,patient_id\na.svs,P1\n")
    if is_beside_manifest:
        (tmp_path / "a.svs").touch()
    resolver = IdentityResolver(manifest_path=manifest_path, import_directory=tmp_path / "share")

    assert resolver.resolve_identity(tmp_path / slide_name, []).patient_id == expected
