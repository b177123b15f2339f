import pytest
from pydicom.uid import JPEGBaseline8Bit

from lymph_dicom.demo.mock_pacs import MockPacs
from tests.support import environment
from tests.support.service import make_phantom_slide
from tests.support.web import WebServiceProcess


@pytest.fixture(scope="session")
def pacs(tmp_path_factory):
    with MockPacs(tmp_path_factory.mktemp("pacs")) as pacs:
        yield pacs


@pytest.fixture(scope="session")
def viewer_port():
    """The port of the only other origin that may read DICOMweb."""
    return environment.find_free_port()


@pytest.fixture(scope="session")
def service(tmp_path_factory, pacs, viewer_port):
    directory = tmp_path_factory.mktemp("service")
    with WebServiceProcess(
        directory,
        pacs=pacs.address,
        wait_for_roi=True,
        quiet_period=0,
        viewer_dir=directory / "viewer",
        http_origins=[f"http://127.0.0.1:{viewer_port}"],
        http_proxy={"addresses": ["127.0.0.2"], "user_header": "X-User", "organization": "Proxied lab"},
    ) as service:
        yield service
        assert "Traceback" not in service.log and "Exception" not in service.log, service.log


@pytest.fixture(scope="session")
def case(service):
    """An image and its run, for tests that change neither."""
    image = make_phantom_slide(
        syntax=JPEGBaseline8Bit,
        SpecificCharacterSet="ISO_IR 192",
        PatientName="Müller^Bello",
        StudyDate="20260304",
    )
    return service.analyze_slide(image)
