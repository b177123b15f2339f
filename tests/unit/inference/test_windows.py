import numpy as np

from lymph_dicom.inference import windows


def test_score_windows_centers_each_window_and_mirrors_edges(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_BATCH_SIZE", 2)
    y, x = np.indices((20, 30), np.uint8)
    pixels = np.dstack([x, y, x])

    def read_corner(batch):
        return (100.0 * batch[:, 0, 0, 1] + batch[:, 0, 0, 0])[:, None]

    centers_px = np.array([[10.2, 6.8], [1, 2], [29.9, 19.9]])
    assert windows.score_windows(read_corner, pixels, centers_px, 8).tolist() == [306, 203, 1626]
