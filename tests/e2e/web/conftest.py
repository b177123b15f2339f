import pytest

from lymph_dicom.demo.mock_pacs import MockPacs
from lymph_dicom.web.viewer_installer import VIEWER, install_viewer_library
from tests.support.browser import FaultInjectingProxy, get_tarball, launch_browser
from tests.support.environment import find_free_port
from tests.support.review_page import ReviewPage
from tests.support.web import WebServiceProcess


@pytest.fixture(scope="session")
def pacs(tmp_path_factory):
    with MockPacs(tmp_path_factory.mktemp("pacs")) as pacs:
        yield pacs


@pytest.fixture(scope="session")
def viewer_port():
    """The port of the only other origin that may read DICOMweb."""
    return find_free_port()


@pytest.fixture(scope="session")
def service(tmp_path_factory, pacs, viewer_port):
    directory = tmp_path_factory.mktemp("service")
    install_viewer_library(directory / "viewer", get_tarball(VIEWER))
    with WebServiceProcess(
        directory,
        pacs=pacs.address,
        wait_for_roi=True,
        quiet_period=0,
        viewer_dir=directory / "viewer",
        http_origins=[f"http://127.0.0.1:{viewer_port}"],
    ) as service:
        yield service
        assert "Traceback" not in service.log, service.log


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser_process(request):
    with launch_browser(request.param) as browser:
        yield browser


@pytest.fixture
def browser(browser_process):
    """A new tab, which has no history and no session storage."""
    first_tab = browser_process.driver.current_window_handle
    browser_process.open_tab()
    browser_process.script_errors.clear()
    try:
        yield browser_process
        assert browser_process.list_requested_hosts() <= {"127.0.0.1", ""}
        assert browser_process.script_errors == []
    finally:
        browser_process.driver.storage.delete_cookies()
        browser_process.close_extra_tabs(first_tab)


@pytest.fixture
def page(browser, service):
    with FaultInjectingProxy(service.url).serve() as proxy:
        yield ReviewPage(browser, service, proxy)
