"""The pixel spacing comes from the file or the caller."""

import numpy as np
import pytest

from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.slides.dicom.instances import read_instance_header
from lymph_dicom.slides.errors import LowResolutionError, PixelSpacingError
from lymph_dicom.slides.factory import open_slide
from lymph_dicom.slides.validation import validate_resolution
from tests.support.slides import downsample_by_two, make_tiled_dataset, make_tissue, save_datasets


def set_spacing(dataset, spacing_mm):
    dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing = spacing_mm
    return dataset


def test_open_slide_pixel_spacing_lists_rows_first(tmp_path):
    dataset = set_spacing(make_tiled_dataset(make_tissue(), ImagedVolumeWidth=None), [0.0003, 0.00025])
    assert open_slide([save_datasets(tmp_path, dataset)]).size_um == pytest.approx((420 * 0.25, 300 * 0.3))


@pytest.mark.parametrize(
    ("spacing_mm", "message"),
    [
        (None, None),
        ([0.00025], None),
        ([0, 0], "0 µm/px"),
        ([-0.00025, -0.00025], "-0.25 µm/px"),
        ([1, 1], "1000 µm/px"),
        ([0.25, 0.25], "250 µm/px"),
        ([2.5e-7, 2.5e-7], "0.00025 µm/px"),
        ([0.001, 0.00025], "0.25 × 1 µm/px"),
    ],
)
def test_open_slide_missing_or_implausible_spacing_requires_mpp(tmp_path, spacing_mm, message):
    base = set_spacing(make_tiled_dataset(make_tissue(), ImagedVolumeWidth=None), spacing_mm)
    save_datasets(
        tmp_path,
        base,
        set_spacing(
            make_tiled_dataset(downsample_by_two(make_tissue()), like=base, ImagedVolumeWidth=None),
            spacing_mm,
        ),
    )
    with pytest.raises(PixelSpacingError, match=message) as raised:
        open_slide([tmp_path])
    assert raised.value.parameter == "mpp"
    slide = open_slide([tmp_path], 0.3)
    assert [level.mpp_y for level in slide.levels] == [0.3, 0.6]
    assert "0.3 µm/px" in slide.notes[0]
    assert np.array_equal(slide.read_region(PixelBox(0, 0, 420, 300), 0.3), make_tissue())
    assert np.isfinite(slide.levels[0].convert_mm_to_um([[1, 1]])).all()


@pytest.mark.parametrize(
    ("attributes", "expected_mpp"),
    [
        ({"PixelSpacing": [0.0003, 0.0003], "ImagedVolumeWidth": None}, 0.3),
        ({}, 0.25),
        ({"ImagedVolumeHeight": 0.2}, None),
        ({"ImagedVolumeWidth": 7, "ImagedVolumeHeight": 5}, None),
    ],
    ids=["top-level spacing", "imaged volume", "volume of another shape", "placeholder volume"],
)
def test_read_instance_header_without_pixel_measures_uses_other_attributes(
    tmp_path, attributes, expected_mpp
):
    save_datasets(tmp_path, set_spacing(make_tiled_dataset(make_tissue(), **attributes), None))
    assert read_instance_header(tmp_path / "0.dcm").mpp == (expected_mpp and (expected_mpp, expected_mpp))


def test_open_slide_swapped_spacing_raises(tmp_path):
    save_datasets(tmp_path, set_spacing(make_tiled_dataset(make_tissue(), (0.25, 0.3)), [0.00025, 0.0003]))
    with pytest.raises(PixelSpacingError, match=r"0\.25 × 0\.3"):
        open_slide([tmp_path])


def test_open_slide_square_area_with_anisotropic_pixels_is_accepted(tmp_path):
    save_datasets(tmp_path, make_tiled_dataset(make_tissue(), (0.25, 0.3), matrix_size=(2400, 2000)))
    assert open_slide([tmp_path]).size_um == (600, 600)


def test_open_slide_real_15_mm_square_is_accepted(tmp_path):
    assert (
        open_slide(
            [save_datasets(tmp_path, make_tiled_dataset(make_tissue(), matrix_size=(60_000, 60_000)))]
        ).size_um[0]
        == 15_000
    )


@pytest.mark.parametrize("mpp", [0, -0.25, 250, float("nan"), float("inf")])
def test_open_slide_out_of_range_mpp_raises(tmp_path, mpp):
    with pytest.raises(PixelSpacingError, match=f"{mpp:g}"):
        open_slide([save_datasets(tmp_path, make_tiled_dataset(make_tissue()))], mpp)


def test_open_slide_override_mpp_keeps_slide_coordinates(tmp_path):
    save_datasets(tmp_path, make_tiled_dataset(make_tissue(), 0.25, origin_mm=(20, 40)))
    original, overridden = open_slide([tmp_path]), open_slide([tmp_path], 0.5)
    assert overridden.size_um == (210, 150)
    assert "0.25 µm/px" in overridden.notes[0]
    in_mm = [
        level.convert_um_to_mm(level.convert_px_to_um([[100, 7]]))
        for level in (original.levels[0], overridden.levels[0])
    ]
    np.testing.assert_allclose(*in_mm, atol=1e-12)


def test_validate_resolution_coarse_slide_raises(tmp_path):
    slide = open_slide([save_datasets(tmp_path, make_tiled_dataset(make_tissue(), (0.55, 0.7)))])
    validate_resolution(slide, 0.7)
    with pytest.raises(LowResolutionError, match=r"0\.55 × 0\.7 µm/px.* 0\.6"):
        validate_resolution(slide, 0.6)
