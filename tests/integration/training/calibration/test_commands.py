"""A laboratory calibrates a profile on synthetic images, and validates it on others."""

import json
from itertools import product

import pytest
from PIL import Image

from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.service.jobs.verification import verify_verdict
from tests.support.artifacts import blur_pixels
from tests.support.environment import run_cli
from tests.support.service import ServiceProcess, make_phantom_slide, make_roi_report
from tests.support.validators import extract_pdf_text

# The default profile calls both of the larger two large.
DIAMETERS_UM = {"normal": 4.5, "small": 5.0, "intermediate": 6.8, "large": 8.8}
HEADER = "image,label,mpp,case"


def run_json(directory, *arguments):
    return json.loads(run_cli(*arguments, "--json", cwd=directory).stdout)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory, lines = tmp_path_factory.mktemp("calibration"), [HEADER]
    for seed, ((label, diameter_um), case) in enumerate(product(DIAMETERS_UM.items(), range(3))):
        Image.fromarray(draw_phantom(512, 0.25, diameter_um, seed).pixels).save(
            directory / f"{label}{case}.bmp"
        )
        lines.append(f"{label}{case}.bmp,{label.title()},0.25,{label}{case}")
    (directory / "cases.csv").write_text("\n".join(lines))
    return directory


@pytest.fixture(scope="module")
def calibration(directory):
    return run_json(directory, "calibrate", "cases.csv", "--out", "lab.json")["species"]["dog"]


def test_calibrate_changes_verdict_and_removes_provisional(directory, calibration):
    assert calibration["scale"]["reference_um"] == pytest.approx(4.5, rel=0.1)
    assert (calibration["accuracy"], calibration["cases"]) == (1, 9)

    analyze = [directory, "analyze", "intermediate0.bmp", "--mpp", 0.25]
    assert run_json(*analyze)["verdict"] == "large"
    summary = run_json(*analyze, "--profile", "lab.json")
    assert (summary["verdict"], summary["provisional"]) == ("intermediate", False)
    assert summary["parameters"]["calibration"].startswith("9 cases")
    assert run_json(*analyze, "--profile", "lab.json", "--species", "cat")["provisional"]
    assert "exists" in run_cli("calibrate", "cases.csv", "--out", "lab.json", cwd=directory, status=1).stderr


def test_evaluate_scores_only_independent_cases(directory, calibration):
    lines = [HEADER, "small0.bmp,small,0.25,renamed", "normal0.bmp,normal,0.25,N"]
    for seed, (size, label, case) in enumerate(
        [
            ("small", "small", "A"),
            ("intermediate", "intermediate", "B"),
            ("large", "large", "C"),
            ("intermediate", "large", "<b>D&"),
            ("large", "large", "blurred"),
            ("large", "large", "LARGE0"),
        ],
        start=50,
    ):
        pixels = draw_phantom(512, 0.25, DIAMETERS_UM[size], seed).pixels
        Image.fromarray(blur_pixels(pixels, 2, 0.25) if case == "blurred" else pixels).save(
            directory / f"{seed}.bmp"
        )
        lines.append(f"{seed}.bmp,{label},0.25,{case}")
    (directory / "new.csv").write_text("\n".join(lines))
    command = ["evaluate", "nuclear-size", "new.csv", "--profile", "lab.json", "--out", "report"]

    run_cli(*command, cwd=directory)

    report = json.loads((directory / "report/validation.json").read_text())
    assert [row["line"] for row in report["omitted"]] == [2, 3, 9]
    assert report["confusion"]["large"] == {"small": 0, "intermediate": 1, "large": 1, "indeterminate": 1}
    assert (report["accuracy"]["value"], report["indeterminate_rate"]["value"]) == (0.75, 0.2)
    assert [row["reason_code"] for row in report["discordant"]] == [None, "blurred"]
    text = " ".join(extract_pdf_text((directory / "report/validation.pdf").read_bytes()))
    for expected in (
        "Case <b>D&: labeled large, called intermediate",
        "to 9 cases",
        report["profile"],
        "75.0%",
    ):
        assert expected in text
    assert "exists" in run_cli(*command, cwd=directory, status=1).stderr


def test_evaluate_calibration_manifest_is_rejected(directory, calibration):
    stderr = run_cli(
        "evaluate", "nuclear-size", "cases.csv", "--profile", "lab.json", cwd=directory, status=1
    ).stderr

    assert "No row of cases.csv can be scored" in stderr


def test_evaluate_verified_slides_changes_nothing(tmp_path):
    images = [make_phantom_slide(), make_phantom_slide(diameter_um=4.2), make_phantom_slide()]
    with ServiceProcess(tmp_path) as service:
        for image in images:
            service.send(image, make_roi_report(image))
        service.wait_until_idle()
        for image, verdict in zip(images, ["intermediate", "small"], strict=False):
            verify_verdict(service.database, service.list_runs(image)[-1].id, "Reader", verdict)
        service.wait_until_idle()
        event_count = len(service.list_events())

        report = run_json(tmp_path, "evaluate", "nuclear-size", "--verified", "--data-dir", service.data_dir)

        assert len(service.list_events()) == event_count
        assert [len(service.list_runs(image)) for image in images] == [2, 2, 1]
    assert [(row["label"], row["verdict"]) for row in report["results"]] == [
        ("intermediate", "large"),
        ("small", "small"),
    ]
