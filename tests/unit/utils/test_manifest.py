import pytest

from lymph_dicom.errors import ManifestError
from lymph_dicom.utils.manifest import read_manifest


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        (tmp_path / "cases.csv").write_text(text, "utf-8")
        return read_manifest(tmp_path / "cases.csv", ["image", "case"])

    return read_text


def test_manifest_row_normalizes_case_name(read):
    rows = read("image,case\na,Dög 1\nb,dög\N{NO-BREAK SPACE}1\nc,DO\N{COMBINING DIAERESIS}G  1")
    assert {row.case for row in rows} == {"dög 1"}


def test_read_manifest_numbers_lines_after_multiline_cell(read):
    rows = read('image,case,remark\na,1,"pale,\nthick"\nb,2,')
    assert [(row["image"], row.line) for row in rows] == [("a", 2), ("b", 4)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('image,case,remark\na,1,\nb,2,"thick\nc,3,', "line 3: a quotation mark is never closed"),
        ("image,case,mpp,MPP\na,1,0.25,0.5", "two columns named 'mpp'"),
    ],
)
def test_read_manifest_with_ambiguous_input_raises_manifest_error(read, text, cause):
    with pytest.raises(ManifestError, match=cause):
        read(text)
