"""A profile that release 0.1.0 calibrated on synthetic fields gives that release's result."""

import json
from pathlib import Path

import pytest

from tests.support.environment import run_cli

GOLDEN_DIRECTORY = Path(__file__).parents[2] / "data/golden/profile"
RELEASED_OUTPUT = json.loads((GOLDEN_DIRECTORY / "analyze.json").read_text("utf-8"))


@pytest.fixture(scope="module")
def output():
    image_path, profile_path = GOLDEN_DIRECTORY / "field.jpg", GOLDEN_DIRECTORY / "laboratory.json"
    return json.loads(
        run_cli("analyze", image_path, "--mpp", 0.25, "--profile", profile_path, "--json").stdout
    )


def list_key_paths(value, prefix=()):
    """Yield the path and the JSON type of each non-null value; list items share one path."""
    if value is not None:
        yield (*prefix, "number" if type(value) in (int, float) else type(value).__name__)
    if isinstance(value, dict):
        for key, item in value.items():
            yield (*prefix, key)
            yield from list_key_paths(item, (*prefix, key))
    elif isinstance(value, list):
        for item in value:
            yield from list_key_paths(item, (*prefix, "[]"))


def test_profile_format_1_keeps_its_identity_and_segmenter(output):
    """Both values feed the trigger digest, so a change would analyze every stored slide again."""
    assert output["profile"] == RELEASED_OUTPUT["profile"] == "laboratory@4e2770b0"
    assert output["model"] == RELEASED_OUTPUT["model"]


def test_profile_format_1_gives_released_finding(output):
    assert (output["verdict"], output["provisional"]) == (RELEASED_OUTPUT["verdict"], False)
    assert output["counts"] == pytest.approx(RELEASED_OUTPUT["counts"], abs=1)
    assert output["median_diameter_um"] == pytest.approx(RELEASED_OUTPUT["median_diameter_um"], rel=0.005)
    assert output["parameters"].items() >= RELEASED_OUTPUT["parameters"].items()


def test_analyze_json_keeps_released_keys_and_types(output):
    assert set(list_key_paths(output)) >= set(list_key_paths(RELEASED_OUTPUT))
