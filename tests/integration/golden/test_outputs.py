"""A saved result and an output directory that release 0.1.0 wrote for a synthetic slide."""

import csv
import json
import shutil
from pathlib import Path

import pydicom
import pytest

from lymph_dicom import __version__
from lymph_dicom.outputs.serialization import load_result
from lymph_dicom.outputs.writer import write_outputs
from lymph_dicom.slides.factory import open_slide
from lymph_dicom.slides.info import SlideInfo

GOLDEN_DIRECTORY = Path(__file__).parents[2] / "data/golden/outputs"
RELEASED_OUTPUTS = GOLDEN_DIRECTORY / "directory"


@pytest.fixture(scope="module")
def result():
    with open_slide([GOLDEN_DIRECTORY / "slide.dcm"]) as slide:
        return load_result(GOLDEN_DIRECTORY / "result.npz", SlideInfo.from_reader(slide))


@pytest.fixture(scope="module")
def output_directory(result, tmp_path_factory):
    directory = tmp_path_factory.mktemp("outputs")
    write_outputs(result, directory)
    return directory


def assert_contains(actual, expected, key="", prose_keys=("notes", "version", "ANNOTATION_DESCRIPTION")):
    """Assert that `actual` has every key and value of `expected`. Prose may be reworded."""
    if key in prose_keys:
        assert type(actual) is type(expected) and actual
    elif isinstance(expected, dict):
        for child_key, value in expected.items():
            assert_contains(actual[child_key], value, child_key)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item, key)
    else:
        assert actual == expected, key


def read_csv_rows(directory):
    with (directory / "nuclei.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_load_result_version_1_keeps_regions_exclusions_and_verification(result):
    verification = result.run.verification

    assert [region.label for region, _ in result.regions] == ["Cortex", "Rinde ä"]
    assert len(result.regions[0][0].shape_um.interiors) == 1
    assert sum(reason != "" for reason in result.objects.exclusion) == result.finding.counts["excluded"] > 0
    assert (verification.observer, verification.verdict) == ("Test^Pathologist", "intermediate")
    assert (result.run.number, result.run.predecessor.sop_instance_uid) == (2, "1.2.3.4.5")


def test_load_result_version_1_needs_no_slide(result):
    loaded = load_result(GOLDEN_DIRECTORY / "result.npz")

    assert (loaded.finding, loaded.slide.size_um) == (result.finding, result.slide.size_um)


@pytest.mark.parametrize("file_name", ["result.json", "nuclei.geojson"])
def test_json_outputs_keep_released_keys_and_values(output_directory, file_name):
    actual, expected = (
        json.loads((directory / file_name).read_bytes()) for directory in (output_directory, RELEASED_OUTPUTS)
    )

    assert_contains(actual, expected)


def test_csv_keeps_released_columns_and_values(output_directory):
    actual_rows, expected_rows = read_csv_rows(output_directory), read_csv_rows(RELEASED_OUTPUTS)

    assert list(actual_rows[0])[: len(expected_rows[0])] == list(expected_rows[0])
    for actual, expected in zip(actual_rows, expected_rows, strict=True):
        assert bool(actual.pop("notes")) == bool(expected.pop("notes"))
        assert_contains(actual, expected)


def test_dicom_outputs_keep_released_uids_and_pixels(output_directory):
    for file_name in ("seg.dcm", "sr.dcm", "ann.dcm"):
        actual, expected = (
            pydicom.dcmread(path / file_name) for path in (output_directory, RELEASED_OUTPUTS)
        )
        for keyword in ("SOPInstanceUID", "SeriesInstanceUID", "PixelData"):
            assert actual.get(keyword) == expected.get(keyword)


def test_outputs_state_the_release_that_analyzed(output_directory):
    report = pydicom.dcmread(output_directory / "sr.dcm")
    sr_versions = {
        item.TextValue
        for element in report.iterall()
        if element.keyword == "ContentSequence"
        for item in element.value
        if item.ValueType == "TEXT" and item.ConceptNameCodeSequence[0].CodeValue == "111003"
    }
    summary = json.loads((output_directory / "result.json").read_bytes())

    assert (sr_versions, summary["version"], report.SoftwareVersions) == ({"0.1.0"}, "0.1.0", __version__)


def test_write_outputs_replaces_released_directory(result, tmp_path):
    directory = shutil.copytree(RELEASED_OUTPUTS, tmp_path / "outputs")
    write_outputs(result, directory, ["json", "sr"])

    assert {path.name for path in directory.iterdir()} == {"result.json", "sr.dcm"}
