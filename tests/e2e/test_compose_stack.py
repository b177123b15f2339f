"""The Compose stack's own configuration files, run without containers in a private network namespace."""

import json
import os
import re
import subprocess
import tomllib
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import requests

from tests.support.browser import OHIF, detect_nuclei, launch_browser, open_ohif_series, unpack_package
from tests.support.environment import require_executable, wait_until
from tests.support.orthanc import enter_loopback_namespace
from tests.support.service import make_phantom_slide, make_roi_report
from tests.support.web import WebServiceProcess, create_http_client

COMPOSE = Path(__file__).parents[2] / "deploy/compose"
GATEWAY, SERVICE, ORTHANC, PROXY = (f"172.28.112.{host}" for host in (1, 2, 3, 4))
OHIF_URL, REVIEW_URL, ORTHANC_URL = (f"http://127.0.0.1:{port}" for port in (3000, 8080, 8042))
YELLOW = (255, 234, 0)  # OHIF's, for an ANN


def set_source_address(target, source):
    """Route later connections to `target` from `source`, as between containers."""
    route = ["route", "replace", "table", "local", "local", target, "dev", "lo", "src", source]
    subprocess.run([require_executable("ip"), *route], check=True)


def write_patched_config(name, directory, replacements):
    text = (COMPOSE / name).read_text()
    (directory / name).write_text(
        re.sub("|".join(replacements), lambda match: str(replacements[match[0]]), text)
    )
    return directory / name


@contextmanager
def run_http_server(command, url, **variables):
    def get_status_code():
        assert process.poll() is None
        with suppress(requests.ConnectionError):
            return create_http_client(url).get("/").status_code

    with subprocess.Popen(command, env=os.environ | variables) as process:
        try:
            wait_until(get_status_code)
            yield
        finally:
            process.terminate()


@contextmanager
def run_stack(directory):
    dist = unpack_package(OHIF) / "dist"
    replacements = {"/tmp": directory, "/srv/ohif": dist, "/etc/ohif": COMPOSE}
    nginx = [
        require_executable("nginx"),
        "-e",
        "stderr",
        "-c",
        write_patched_config("nginx.conf", directory, replacements),
    ]
    nginx += ["-g", "master_process off;"]  # or, under root, its worker could not read these directories
    orthanc = [
        require_executable("Orthanc"),
        write_patched_config("orthanc.json", directory, {'"/orthanc"': json.dumps(str(directory))}),
    ]
    settings = tomllib.loads((COMPOSE / "lymph-dicom.toml").read_text())
    with enter_loopback_namespace():
        for address in (GATEWAY, SERVICE, ORTHANC, PROXY):
            subprocess.run([require_executable("ip"), "address", "add", address, "dev", "lo"], check=True)
        set_source_address(SERVICE, source=PROXY)
        set_source_address(ORTHANC, source=SERVICE)
        with (
            WebServiceProcess(directory, port=11112, **settings) as service,
            run_http_server(orthanc, ORTHANC_URL, ORTHANC_PASSWORD="for-this-test"),
            run_http_server(nginx, REVIEW_URL),
        ):
            yield service


def test_compose_stack_forwards_slide_to_orthanc_and_shows_nuclei_in_ohif(tmp_path):
    image = make_phantom_slide()
    with run_stack(tmp_path) as service, launch_browser("chromium") as browser:
        assert not service.try_send(image)  # it does not come from the Docker host
        set_source_address("127.0.0.1", source=GATEWAY)
        service.send(image, make_roi_report(image))
        set_source_address("127.0.0.1", source="127.0.0.1")
        service.wait_until_idle()

        series = create_http_client(ORTHANC_URL).get("/series?expand", auth=("admin", "for-this-test")).json()
        modalities = sorted(entry["MainDicomTags"]["Modality"] for entry in series)
        assert modalities == ["ANN", "DOC", "SEG", "SM", "SR", "SR"]
        for url, path in ((ORTHANC_URL, "/series"), (OHIF_URL, "/dicomweb/studies"), (REVIEW_URL, "/")):
            assert create_http_client(url).get(path).status_code == 401

        browser.open_url(OHIF_URL)
        browser.find_element("[name=token]").send_keys(service.create_user_token("Reader"), "\n")
        browser.find_element("body", "1-1 of 1")  # in OHIF's list of studies

        browser.open_url(f"{OHIF_URL}/microscopy?StudyInstanceUIDs={image.StudyInstanceUID}")
        browser.click_element("button", "Confirm and hide")
        browser.click_element("[data-cy=seriesList-btn]")
        open_ohif_series(browser, "^ANN")

        def has_outlined_nuclei(pixels):
            outlines = np.abs(pixels.astype(int) - YELLOW).max(axis=2) < 90
            return outlines.sum() > 4000 and detect_nuclei(pixels).mean() > 0.03

        browser.wait_for_pixels("[data-cy=viewport-pane]", has_outlined_nuclei)

        browser.open_url(REVIEW_URL)
        assert image.AccessionNumber in browser.driver.page_source
        assert {event.actor for event in service.list_events(action="viewed")} == {"Reader"}
