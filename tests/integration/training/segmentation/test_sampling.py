import numpy as np
import pytest

from lymph_dicom.training.segmentation.dataset import LabeledImage
from tests.support.environment import require_package

require_package("torch")

import torch  # noqa: E402

from lymph_dicom.training.segmentation.sampling import LabeledCropSampler  # noqa: E402


def test_sample_batch_offsets_point_to_centroid_under_any_transform():
    y, x = np.indices((160, 160))
    disc = np.hypot(x - 78, y - 83) < 14
    pixels = np.where(disc[..., None], 40, 240).repeat(3, -1).astype(np.uint8)
    sampler = LabeledCropSampler(
        [LabeledImage(pixels, disc.astype(np.int32), 0.25, "")], 0.25, torch.device("cpu")
    )
    torch.manual_seed(0)
    batch = sampler.sample_batch(32, 128)

    checked_count = 0
    for crop, foreground, offsets_px, valid in zip(
        batch.pixels, batch.foreground, batch.offsets_px, batch.valid, strict=True
    ):
        mask = (foreground * valid > 0.5).numpy()
        if mask.any() and not (mask[[0, -1]].any() or mask[:, [0, -1]].any()):
            points_px = np.argwhere(mask)[:, ::-1]
            targets_px = points_px + offsets_px.numpy()[:, mask].T
            assert targets_px == pytest.approx(np.broadcast_to(points_px.mean(0), targets_px.shape), abs=0.5)
            assert crop.numpy()[mask].mean() < 80
            checked_count += 1
    assert checked_count > 10
