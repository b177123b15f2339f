import os
import signal
import subprocess
import sys

import highdicom
from PIL import Image

from tests.support.browser import launch_browser
from tests.support.environment import run_cli


def test_demo_classifies_each_region_and_ignores_configuration(tmp_path):
    site_environment = {"LYMPH_DICOM_DATA_DIR": str(tmp_path / "real"), "LYMPH_DICOM_PROFILE": "who"}
    stdout = run_cli("demo", cwd=tmp_path, env=os.environ | site_environment).stdout

    assert "synthetic" in stdout
    for diameter_um, verdict in [("4.3", "Small"), ("5.6", "Intermediate"), ("7.5", "Large")]:
        (row,) = [line for line in stdout.splitlines() if f"Drawn at {diameter_um}" in line]
        assert f"{verdict} (provisional" in row
    output_directory = tmp_path / "demo-output"
    assert highdicom.seg.segread(output_directory / "seg.dcm").number_of_segments == 4
    assert Image.open(output_directory / "picture.png").width > 1000
    assert list(tmp_path.iterdir()) == [output_directory]


def test_demo_nonempty_output_directory_is_rejected(tmp_path):
    (tmp_path / "report.pdf").write_text("a real report")
    assert "--out" in run_cli("demo", "--out", tmp_path, status=1).stderr
    assert (tmp_path / "report.pdf").read_text() == "a real report"


def test_demo_serve_link_opens_result(tmp_path):
    command = [sys.executable, "-m", "lymph_dicom", "demo", "--serve"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as demo:
        try:
            link = next(line for line in demo.stdout if line.startswith("Open ")).split()[1]
            with launch_browser("chromium") as browser:
                browser.open_url(link)
                browser.click_element("td a", "Phantom Synthetic")
                assert "largest class: large" in browser.find_element(".headline").text
        finally:
            demo.send_signal(signal.SIGINT)
    assert demo.returncode == 0
