"""Each artifact is located within a synthetic tile."""

import cv2
import numpy as np
import pytest

from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.reasons import ReasonCode
from lymph_dicom.tissue.tile_quality import assess_tile
from tests.support.artifacts import add_fold, add_noise, blur_pixels, replace_eosin

TISSUE = draw_phantom(512, 0.5, 6).pixels
ARTIFACTS = {
    "blur": (lambda: blur_pixels(TISSUE, 1.5), ReasonCode.BLURRED),
    "fold": (lambda: add_fold(TISSUE, slice(400, 480)), ReasonCode.FOLDED),
    "dab": (lambda: replace_eosin(TISSUE, 1), ReasonCode.WRONG_STAIN),
    "hematoxylin": (lambda: replace_eosin(TISSUE, 0), ReasonCode.WRONG_STAIN),
    "background": (lambda: add_noise(np.full_like(TISSUE, 240)), ReasonCode.NO_TISSUE),
}


@pytest.mark.parametrize("zoom", [1, 2])
@pytest.mark.parametrize("artifact", ARTIFACTS)
def test_check_block_fails_only_affected_half(artifact, zoom):
    make_pixels, expected_code = ARTIFACTS[artifact]
    pixels = cv2.resize(
        np.vstack([TISSUE[:256], make_pixels()[256:]]), None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC
    )

    quality = assess_tile(pixels, 0.5 / zoom)

    assert quality.check_block(0, 0, 256 * zoom, 256 * zoom) is None
    assert quality.check_block(0, 288 * zoom, 256 * zoom, 512 * zoom).code == expected_code


def test_assess_tile_passes_lymphoid_aggregate_in_stroma():
    pixels = draw_phantom(512, 0.5, 6).pixels // 3 + np.array([160, 120, 140], np.uint8)
    pixels[180:330, 180:330] = draw_phantom(150, 0.5, 4.5).pixels

    assert assess_tile(pixels, 0.5).check_block(180, 180, 330, 330) is None


@pytest.mark.parametrize("shape", [(1, 1), (3, 300), (301, 2), (33, 47)])
def test_assess_tile_covers_any_shape(shape):
    quality = assess_tile(TISSUE[: shape[0], : shape[1]], 0.25)

    assert np.multiply(quality.issues.shape, quality.cell_size_px[::-1]) == pytest.approx(shape)
