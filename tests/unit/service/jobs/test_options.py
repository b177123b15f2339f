"""The stored form of a run's options."""

import pytest

from lymph_dicom.service.jobs.options import RunOptions

REQUIRED_KEYS = {"roi_labels": ["Tumour"], "default_species": "cat", "classify_without_roi": True}


@pytest.mark.parametrize(
    ("stored", "expected_parameters"),
    [
        ({**REQUIRED_KEYS, "tumour_model": None}, {}),
        (
            {
                **REQUIRED_KEYS,
                "tumour_model": "/models/skin",
                "species": "dog",
                "mpp": 0.5,
                "markers": {"CD8": True},
            },
            {"markers": {"CD8": True}},
        ),
    ],
)
def test_run_options_released_json_round_trips(stored, expected_parameters):
    options = RunOptions.model_validate(stored)

    assert (options.to_stored(), options.parameters) == (stored, expected_parameters)
