"""The product as users get it: installed outside the checkout, with no extras."""

import json
import shlex
import subprocess
import sys

import pytest

from lymph_dicom.demo.mock_pacs import MockPacs
from lymph_dicom.inference.model_card import BUNDLED_MODELS_DIRECTORY, find_bundled_model
from lymph_dicom.tissue.lymphoid import DEFAULT_TISSUE_MODEL
from tests.support.environment import find_free_port, require_executable, skip_missing_requirement, wait_until
from tests.support.golden_service import REVIEWER_TOKEN, extract_data_directory
from tests.support.markdown import CHECKOUT, list_code_blocks
from tests.support.serve_command import run_serve_command
from tests.support.web import create_http_client

GOLDEN_PROFILE_PATH = CHECKOUT / "tests/data/golden/profile/laboratory.json"


def run_command(*command, cwd):
    process = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def build_wheel(directory):
    run_command(sys.executable, "-m", "build", "--wheel", "--outdir", directory, CHECKOUT, cwd=directory)
    return next(directory.glob("*.whl"))


def get_git_url(_directory):
    require_executable("git")
    if not (CHECKOUT / ".git").exists():
        skip_missing_requirement("a git checkout")
    return f"git+{CHECKOUT.as_uri()}"


@pytest.fixture(scope="module")
def venv_directory(tmp_path_factory):
    """Both sources share one environment, so that the dependencies are installed once."""
    directory = tmp_path_factory.mktemp("venv")
    run_command(sys.executable, "-m", "venv", directory, cwd=directory)
    return directory


@pytest.fixture(scope="module", params=[build_wheel, get_git_url])
def executable(request, venv_directory, tmp_path_factory):
    directory, pip = tmp_path_factory.mktemp("source"), venv_directory / "bin/pip"
    source = request.param(directory)
    run_command(pip, "install", "--no-compile", "-c", CHECKOUT / "constraints.txt", source, cwd=directory)
    yield venv_directory / "bin/lymph-dicom"
    run_command(pip, "uninstall", "--yes", "lymph-dicom", cwd=directory)


def test_base_install_analyzes_with_every_bundled_model_without_pytorch(executable, tmp_path):
    packages = json.loads(run_command(executable.with_name("pip"), "list", "--format=json", cwd=tmp_path))
    assert not {package["name"].lower() for package in packages} & {"torch", "tensorflow"}

    assert "Large (provisional" in run_command(executable, "demo", cwd=tmp_path)
    analyze = [executable, "analyze", "demo-output/slide.dcm", "--roi", "demo-output/roi.dcm", "--json"]
    summary = json.loads(run_command(*analyze, "--out", "results", cwd=tmp_path))
    assert [region["verdict"] for region in summary["regions"]] == ["small", "intermediate", "large"]
    # A profile of format 1 selects the segmenter of release 0.1.0.
    format_1_summary = json.loads(run_command(*analyze, "--profile", GOLDEN_PROFILE_PATH, cwd=tmp_path))
    assert format_1_summary["regions"][-1]["verdict"] == "large"

    used_models = [summary["model"], summary["mitoses"]["model"], format_1_summary["model"]]
    used_names = {find_bundled_model(model["sha256"]).name for model in used_models}
    assert summary["parameters"]["tissue"].startswith("checked by ")
    used_names.add(DEFAULT_TISSUE_MODEL.name)
    assert used_names == {path.name for path in BUNDLED_MODELS_DIRECTORY.iterdir()}


def test_documented_upgrade_keeps_uids_and_allows_verification(executable, tmp_path, monkeypatch):
    """Runs the `lymph-dicom` lines of the upgrade. The fixture and `serve` replace pip and systemctl."""
    monkeypatch.setenv("LYMPH_DICOM_DATA_DIR", str(extract_data_directory(tmp_path / "data")["data_dir"]))
    (block,) = list_code_blocks(CHECKOUT / "docs/operations.md", "", heading="Upgrade")
    for program, *arguments in map(shlex.split, block.replace("/backup/", "").splitlines()):
        if program == "lymph-dicom":
            run_command(executable, *arguments, cwd=tmp_path)
    assert (tmp_path / "before-upgrade").stat().st_size > 0

    def show_slide():
        return json.loads(run_command(executable, "show", "--slide", 2, "--json", cwd=tmp_path))[0]

    slide = show_slide()
    released_run = slide["runs"][-1]
    pending_uids = {row["sop_instance_uid"] for row in slide["deliveries"] if row["state"] == "pending"}
    assert (released_run["version"], len(pending_uids)) == ("0.1.0", 2)

    port = find_free_port()
    with MockPacs(tmp_path / "pacs") as pacs:
        serve = [executable, "serve", "--port", port, "--http-port", 0, "--pacs", pacs.address]
        with run_serve_command(serve, tmp_path) as review_url:
            run_command(
                executable.with_name("echoscu"), "-aec", "LYMPH_DICOM", "127.0.0.1", port, cwd=tmp_path
            )
            run_command(executable, "resend", "--failed", "--pacs", pacs.address, cwd=tmp_path)
            assert {dataset.SOPInstanceUID for dataset in pacs.read_datasets()} == pending_uids

            response = create_http_client(review_url, REVIEWER_TOKEN).post(
                f"/slides/2/runs/{released_run['run_id']}/verdict", data={"verdict": "small"}
            )
            assert response.status_code == 202, response.text
            wait_until(lambda: len(pacs.list_paths()) > len(pending_uids))
        (report,) = (item for item in pacs.read_datasets() if item.get("VerificationFlag") == "VERIFIED")

    (predecessor,) = report.PredecessorDocumentsSequence[0].ReferencedSeriesSequence
    assert predecessor.ReferencedSOPSequence[0].ReferencedSOPInstanceUID in pending_uids
    assert [run["version"] for run in show_slide()["runs"]] == ["0.1.0"] * 3  # the release that analyzed
    run_command(executable, "audit", "verify", cwd=tmp_path)
