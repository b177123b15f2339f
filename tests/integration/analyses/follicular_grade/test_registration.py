"""Registration on real pairs of sections, scored against their published landmarks."""

import cv2
import numpy as np
import pytest

from benchmarks.methods import PAIRS, compute_landmark_error_percent, read_section
from lymph_dicom.analyses.follicular_grade.registration import RegistrationError, register_sections


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize(("angle_deg", "mirrored"), [(0, False), (137, False), (250, True)])
def test_register_sections_in_any_orientation_has_error_under_one_percent(data, pair, angle_deg, mirrored):
    (fixed, landmarks), (moving, targets) = (read_section(data, name) for name in pair)
    if angle_deg:
        transform = cv2.getRotationMatrix2D((500, 400), angle_deg, 1) + np.array([[0, 0, 330], [0, 0, 420]])
        if mirrored:
            transform[0] = (0, 0, 1699) - transform[0]
        moving = cv2.warpAffine(moving, transform, (1700, 1700), borderValue=(244, 244, 244))
        targets = targets @ transform[:, :2].T + transform[:, 2]

    assert (
        compute_landmark_error_percent(register_sections(fixed, moving).to_moving, fixed, landmarks, targets)
        <= 1
    )


@pytest.mark.parametrize("names", [(PAIRS[0][0], PAIRS[1][1]), (PAIRS[1][0], PAIRS[0][1])])
def test_register_sections_rejects_other_block(data, names):
    with pytest.raises(RegistrationError, match="does not align"):
        register_sections(*(read_section(data, name)[0] for name in names))


def test_register_sections_rejects_wrong_scale(data):
    fixed, moving = (read_section(data, name)[0] for name in PAIRS[1])

    with pytest.raises(RegistrationError, match="scales"):
        register_sections(fixed, moving[::2, ::2].copy())


def test_register_sections_rejects_symmetric_tissue():
    oval = cv2.ellipse(
        np.full((400, 400, 3), 245, np.uint8), (200, 200), (170, 110), 0, 0, 360, (200, 90, 160), -1
    )

    with pytest.raises(RegistrationError, match="orientation"):
        register_sections(oval, oval)


def test_register_sections_rejects_background():
    background = np.full((300, 300, 3), 245, np.uint8)

    with pytest.raises(RegistrationError, match="no tissue"):
        register_sections(background, background)
