"""Stored colors are converted to sRGB with the slide's ICC profile, in every format."""

from importlib.resources import files

import numpy as np
import pytest
import tifffile
from PIL import Image

from lymph_dicom.slides.factory import open_slide
from tests.support.slides import (
    make_linear_rgb_profile,
    make_tiled_dataset,
    make_tissue,
    measure_difference,
    read_base_level,
    save_datasets,
    to_linear_rgb,
)
from tests.support.vendor_slides import write_svs


def write_dicom(path, pixels, profile):
    dataset = make_tiled_dataset(pixels)
    dataset.OpticalPathSequence[0].ICCProfile = profile
    save_datasets(path, dataset)


WRITERS = {
    "dicom": write_dicom,
    "slide.svs": lambda path, pixels, profile: write_svs(path, [pixels], iccprofile=profile),
    "slide.tif": lambda path, pixels, profile: tifffile.imwrite(path, pixels, iccprofile=profile),
    "field.png": lambda path, pixels, profile: Image.fromarray(pixels).save(path, icc_profile=profile),
}


@pytest.mark.parametrize("name", WRITERS)
def test_read_region_scanner_profile_returns_srgb(tmp_path, name):
    stored_pixels = to_linear_rgb(make_tissue())
    WRITERS[name](tmp_path / name, stored_pixels, make_linear_rgb_profile())
    assert measure_difference(stored_pixels, make_tissue()) > 40
    assert measure_difference(read_base_level(tmp_path / name, 0.25), make_tissue()) < 1


@pytest.mark.parametrize("name", WRITERS)
def test_read_region_invalid_profile_returns_stored_pixels(tmp_path, name):
    WRITERS[name](tmp_path / name, make_tissue(), b"not a profile" * 20)
    assert np.array_equal(read_base_level(tmp_path / name, 0.25), make_tissue())


def test_open_slide_invalid_profile_adds_note(tmp_path):
    write_dicom(tmp_path, make_tissue(), b"not a profile" * 20)
    (note,) = open_slide(tmp_path).notes
    assert "ICC" in note


def test_read_region_srgb_preference_profile_returns_stored_pixels(tmp_path):
    write_dicom(
        tmp_path,
        make_tissue(),
        (files("highdicom") / "_icc_profiles/sRGB_v4_ICC_preference.icc").read_bytes(),
    )
    assert np.array_equal(read_base_level(tmp_path), make_tissue())
