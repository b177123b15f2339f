import numpy as np
import pytest

from lymph_dicom.training.segmentation.metrics import average_scores, score_image


def draw_squares(*squares):
    labels = np.zeros((20, 100), np.int32)
    for number, (left, side) in enumerate(squares, start=1):
        labels[:side, left : left + side] = number
    return labels


def test_score_image_matches_geometry():
    # One exact, one too small, one missed and one invented.
    score = score_image(draw_squares((0, 10), (20, 10), (40, 10)), draw_squares((0, 10), (20, 8), (70, 4)))
    assert score.dice == pytest.approx(2 * 164 / (300 + 180))
    assert score.f1 == pytest.approx(2 / 3)
    assert score.pq == pytest.approx((1 + 0.64) / 3)
    assert score.matched_diameter_ratio == pytest.approx(0.9)
    assert score.all_diameter_ratio == pytest.approx(0.8)


def test_average_scores_cancels_bias_but_not_error():
    means = average_scores([score_image(draw_squares((0, 10)), draw_squares((0, side))) for side in (9, 11)])
    assert means["matched_diameter_error_percent"] == pytest.approx(10)
    assert means["matched_diameter_bias_percent"] == pytest.approx(0)


def test_score_image_without_predictions_is_perfect_only_for_empty_ground_truth():
    assert score_image(draw_squares(), draw_squares()).f1 == 1
    assert score_image(draw_squares((0, 10)), draw_squares()).f1 == 0
