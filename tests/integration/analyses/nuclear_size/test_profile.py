import json

import pytest

from lymph_dicom.analyses.nuclear_size.profile import BUILT_IN_PROFILES, VoteRule, load_profile
from lymph_dicom.errors import ModelError
from lymph_dicom.segmentation.base import load_segmenter

DOG = {"reference_um": 4.2, "cut_offs": [0.8, 1.2, 1.5, 3.0]}
CALIBRATION = {"case_count": 30, "accuracy": 0.8, "accuracy_lower_bound": 0.6, "date": "2026-03-01"}


def load_json(tmp_path, **content):
    (tmp_path / "profile.json").write_text(json.dumps({"name": "lab", "species": {"dog": DOG}} | content))
    return load_profile(str(tmp_path / "profile.json"))


def test_profile_format_1_without_checksum_selects_released_segmenter_and_count_vote(tmp_path):
    profile = load_json(tmp_path, format=1)
    assert (profile.select_segmenter(None).name, profile.vote) == ("nuclei-unet", VoteRule.COUNT)


def test_profile_format_2_round_trips_with_its_segmenter(tmp_path):
    digest = load_segmenter(None).sha256
    species = {"dog": DOG | {"fitted": True, "calibration": CALIBRATION | {"source_digests": ["0f"]}}}
    profile = load_json(tmp_path, format=2, vote="area", model_sha256=digest, species=species)
    profile.write_file(tmp_path / "copy.json")
    assert load_profile(str(tmp_path / "copy.json")).identity == profile.identity
    assert json.loads((tmp_path / "copy.json").read_text())["species"] == species
    assert profile.select_segmenter(None).sha256 == digest


def test_profile_identity_depends_on_vote(tmp_path):
    assert len({load_json(tmp_path, format=2, vote=rule).identity for rule in VoteRule}) == 2
    assert [profile.identity for profile in BUILT_IN_PROFILES.values()] == list(BUILT_IN_PROFILES)


def test_profile_with_unavailable_segmenter_raises_model_error(tmp_path):
    with pytest.raises(ModelError) as caught:
        load_json(tmp_path, format=2, model_sha256="0" * 64).select_segmenter(None)
    assert caught.value.parameter == "model"


@pytest.mark.parametrize(
    "content", [{"format": 1, "vote": "area"}, {"format": 3}, {"format": 2, "vote": "mean"}]
)
def test_load_profile_with_invalid_content_raises_model_error(tmp_path, content):
    with pytest.raises(ModelError):
        load_json(tmp_path, **content)
