import numpy as np

from lymph_dicom.segmentation.mitoses import select_mitoses


def test_select_mitoses_counts_split_figure_once_and_drops_negative_scores():
    centroids_um = np.array([[0, 0], [8, 0], [40, 0], [80, 0], [91, 0]], float)
    scores = np.array([1, 2, -0.1, 3, 3])
    assert select_mitoses(centroids_um, scores).tolist() == [1, 3, 4]
