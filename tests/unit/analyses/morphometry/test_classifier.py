import numpy as np
import pytest

from lymph_dicom.analyses.morphometry.analysis import TreeSettings
from lymph_dicom.analyses.morphometry.classifier import predict_pooled


@pytest.mark.parametrize(("pooling", "expected"), [("features", [0, 1]), ("probabilities", [0.75, 0.25])])
def test_predict_pooled_averages_before_or_after_classifier(pooling, expected):
    fields = np.array([[0.0], [0.0], [0.0], [8.0]])

    probabilities = predict_pooled(lambda rows: np.hstack([rows <= 1, rows > 1]), fields, pooling)

    assert probabilities == pytest.approx(expected)


def test_card_without_pooling_key_averages_features():
    assert TreeSettings.model_validate({"classes": ["a", "b"], "mpp": 0.5}).pooling == "features"
