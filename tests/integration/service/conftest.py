import pytest

from lymph_dicom.demo.mock_pacs import MockPacs
from tests.support.fault_injection import FaultInjector
from tests.support.inline_service import InlineService
from tests.support.servers import Postgres


@pytest.fixture(scope="module")
def pacs(tmp_path_factory):
    with MockPacs(tmp_path_factory.mktemp("pacs")) as pacs:
        yield pacs


@pytest.fixture(scope="module")
def fault_injector(tmp_path_factory):
    return FaultInjector(tmp_path_factory.mktemp("fault_injector"))


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def inline_service(tmp_path, monkeypatch):
    with InlineService(tmp_path / "data", monkeypatch) as service:
        yield service
