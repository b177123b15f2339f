"""Validation accepts valid instances, and raises only StoreError for invalid ones."""

import subprocess
from contextlib import suppress
from io import BytesIO

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid

from storescp.errors import StoreError
from storescp.validation import compute_fingerprint, read_instance_summary, validate_instance
from tests.support.environment import require_executable
from tests.support.network import encode_dataset, make_small_slide

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_validate_instance_accepts_real_files_with_valid_identity(data):
    causes = {}
    paths = sorted([*data.glob("slides/dicom/**/*.d*m"), *data.glob("roi/**/*.dcm")])
    for path in paths:
        summary = read_instance_summary(path)
        summary.file_meta.MediaStorageSOPInstanceUID = summary.header.SOPInstanceUID  # as a sender announces
        try:
            validate_instance(summary)
        except StoreError as error:
            causes[path.name] = error.cause
    assert len(paths) > 30
    assert causes == {
        "multiframe.dcm": "StudyInstanceUID is missing or empty",
        "test_slide_coordinates.dcm": "The SOP class or transfer syntax is not supported",
        "small_dicom.dcm": "SOPInstanceUID is not a UID",  # it has 66 characters
    }


@pytest.mark.parametrize("options", ["+ti", "+ti -e", "+te -e +g", "+te +p 256 16"])
def test_fingerprint_is_independent_of_encoding(tmp_path, options):
    original, converted = tmp_path / "original.dcm", tmp_path / "converted.dcm"
    make_small_slide(matrix_size=(500, 500)).save_as(original, enforce_file_format=True)
    subprocess.run([require_executable("dcmconv"), *options.split(), original, converted], check=True)
    assert read_instance_summary(converted).pixel_bytes == 96 * 96 * 3
    assert compute_fingerprint(converted) == compute_fingerprint(original)


SLIDE = make_small_slide(side_length_px=32, syntax=uid.JPEGBaseline8Bit, matrix_size=(99, 99))
SLIDE.save_as(FILE := BytesIO(), enforce_file_format=True)


@settings(max_examples=300)
@given(
    st.dictionaries(st.integers(1, len(encode_dataset(SLIDE))), st.integers(0, 255), min_size=1, max_size=30)
)
def test_validation_of_corrupt_file_raises_only_store_error(tmp_path_factory, changes):
    content, path = bytearray(FILE.getvalue()), tmp_path_factory.getbasetemp() / "damaged.dcm"
    for from_the_end, value in changes.items():
        content[-from_the_end] = value
    path.write_bytes(content)
    with suppress(StoreError):
        validate_instance(summary := read_instance_summary(path))
        assert summary.fragment_count or summary.pixel_bytes
        summary.get_text("PatientID")
        compute_fingerprint(path)
