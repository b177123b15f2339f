import pytest

from lymph_dicom.demo.mock_pacs import MockPacs
from tests.support.servers import Postgres


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module", params=["SQLite", "PostgreSQL"])
def create_database_settings(request):
    """Gives the settings for an empty database of each kind."""
    if request.param == "SQLite":
        return dict
    return lambda: {"database_url": request.getfixturevalue("postgres").create_database()}


@pytest.fixture(scope="module")
def pacs(tmp_path_factory):
    with MockPacs(tmp_path_factory.mktemp("pacs")) as pacs:
        yield pacs
