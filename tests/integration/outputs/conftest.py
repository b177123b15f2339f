import pydicom
import pytest

from lymph_dicom.outputs.writer import write_outputs
from tests.support.results import open_blank_slide


@pytest.fixture
def make_slide(tmp_path_factory):
    slides = []

    def open_new_slide(**options):
        slides.append(open_blank_slide(tmp_path_factory.mktemp("slide") / "slide.dcm", **options))
        return slides[-1]

    yield open_new_slide
    for slide in slides:
        slide.close()


@pytest.fixture
def slide(make_slide):
    return make_slide(origin_mm=(20, 30))


@pytest.fixture
def write_dicom(tmp_path_factory):
    """Write one DICOM output of a result, and read it back with `read`."""

    def write_and_read(result, output, read=pydicom.dcmread):
        (path,) = write_outputs(result, tmp_path_factory.mktemp("output"), [output])
        return read(path)

    return write_and_read
