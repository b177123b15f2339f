"""Runs the code blocks of the README and the tutorials, and compares the output that they show."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import shapely
from PIL import Image
from pydicom import dcmread

from tests.support.environment import wait_until
from tests.support.markdown import CHECKOUT, list_code_blocks
from tests.support.orthanc import Orthanc, enter_loopback_namespace
from tests.support.serve_command import run_serve_command
from tests.support.web import create_http_client

TUTORIALS_DIRECTORY = CHECKOUT / "docs/tutorials"
SKIN_ROI_PX = (1000, 700, 1400, 1200)


@pytest.fixture(autouse=True)
def activate_environment(tmp_path, monkeypatch):
    """Start in an empty directory, with the virtual environment active."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def run_shell_block(block):
    process = subprocess.run(["bash", "-e", "-c", block], capture_output=True, text=True)
    assert process.returncode == 0, block + process.stdout + process.stderr
    return process.stdout + process.stderr


def assert_page_shows_excerpt(page_path, output):
    """Compare lines in order. Numbers are masked, because int8 results differ between processors."""

    def normalize_lines(text):
        return [" ".join(re.sub(r"\d[\d.,]*", "#", line).split()) for line in text.splitlines()]

    (excerpt,) = list_code_blocks(page_path, "text")
    remaining_lines = iter(normalize_lines(output))
    for expected_line in normalize_lines(excerpt):
        assert expected_line == "..." or expected_line in remaining_lines, output


def read_summary(directory):
    return json.loads(Path(directory, "result.json").read_text("utf-8"))


def test_readme_example_prints_shown_output():
    page_path = CHECKOUT / "README.md"
    _installation, example = list_code_blocks(page_path, "sh")
    *_, analyze_output = map(run_shell_block, example.splitlines())
    assert_page_shows_excerpt(page_path, analyze_output)
    assert read_summary("results")["verdict"] == "large"


def test_first_slide_tutorial_measures_skin_without_class(data):
    page_path = TUTORIALS_DIRECTORY / "first-slide.md"
    shutil.copy(data / "slides/vendor/cmu-1-small-region.svs", "slide.svs")
    annotation = {
        "type": "Feature",
        "geometry": shapely.box(*SKIN_ROI_PX).__geo_interface__,
        "properties": {"objectType": "annotation", "classification": {"name": "Tumor"}},
    }
    Path("slide.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [annotation]}))

    output, _ = map(run_shell_block, list_code_blocks(page_path, "sh"))

    assert_page_shows_excerpt(page_path, output)
    vendor_summary, dicom_summary = read_summary("results"), read_summary("dicom-results")
    assert vendor_summary["reason_code"] == "not_lymphoid"
    assert dicom_summary["counts"] == vendor_summary["counts"]
    assert {dcmread(f"dicom-results/{name}.dcm").PatientID for name in ("seg", "sr")} == {"4711"}


def test_service_tutorial_delivers_verified_report(tmp_path):
    serve, doctor, send, cases, add_user, show = list_code_blocks(TUTORIALS_DIRECTORY / "service.md", "sh")

    def wait_for_results(expected_count):
        wait_until(lambda: len(pacs.call_api("instances")) >= expected_count, timeout_s=300, interval_s=0.5)
        return pacs.read_datasets(dcmread("demo-output/slide.dcm").StudyInstanceUID)

    # The tutorial's fixed ports are private to the namespace.
    with (
        enter_loopback_namespace(),
        Orthanc(tmp_path / "orthanc", DicomPort=4242) as pacs,
        run_serve_command(shlex.split(serve), tmp_path) as review_url,
    ):
        assert review_url == "http://127.0.0.1:8112"
        run_shell_block(doctor)
        run_shell_block(send)
        assert {result.Modality for result in wait_for_results(4)} == {"SEG", "ANN", "SR", "DOC"}
        assert "to review" in run_shell_block(cases)

        token = run_shell_block(add_user).split()[0]
        confirm_request = create_http_client(review_url, token).post(
            "/slides/1/runs/1/verdict", data={"verdict": "large"}
        )
        assert confirm_request.status_code == 202
        reports = {
            result.VerificationFlag: result for result in wait_for_results(6) if result.Modality == "SR"
        }
        assert "verified" in run_shell_block(show)

    assert reports["VERIFIED"].VerifyingObserverSequence[0].VerifyingObserverName == "Family^Given"
    (predecessor,) = reports["VERIFIED"].PredecessorDocumentsSequence[0].ReferencedSeriesSequence
    assert (
        predecessor.ReferencedSOPSequence[0].ReferencedSOPInstanceUID == reports["UNVERIFIED"].SOPInstanceUID
    )


def test_study_tutorial_separates_diagnoses(data):
    page_path = TUTORIALS_DIRECTORY / "study.md"
    (manifest,) = list_code_blocks(page_path, "csv")
    Path("cases.csv").write_text(manifest)
    for number, name in enumerate(["cll-1", "cll-3", "dlbcl"], start=1):
        with Image.open(data / f"lymphoma/human/{name}.jpg") as image:
            image.crop((0, 0, 400, 400)).save(f"case-{number}.jpg", quality=95)
    Path("tutorial.py").write_text("\n".join(list_code_blocks(page_path, "python")))

    variables = runpy.run_path("tutorial.py")

    assert list(variables["slides"]["error"]) == ["", "", ""]
    assert variables["diameters_um"]["CLL"] < variables["diameters_um"]["DLBCL"]
    assert variables["included"]["diameter_um"].median() == pytest.approx(
        variables["diameters_um"]["DLBCL"], abs=0.001
    )
    assert variables["saved_result"].counts == variables["result"].counts
    assert Path("case-3/report.pdf").exists()
