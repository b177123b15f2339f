import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lymph_dicom.inference.runtime import batch_concurrent_calls


def test_batch_concurrent_calls_returns_each_callers_output():
    batch_sizes, all_started = [], threading.Barrier(8)

    def run_network(pixels):
        batch_sizes.append(len(pixels))
        return np.sort(pixels.reshape(len(pixels), -1))[:, -1]  # releases the GIL, so that calls queue

    network = batch_concurrent_calls(run_network)

    def call_network(index):
        all_started.wait()
        return network(np.full((1 + index % 2, 256, 256 + index % 3, 3), index, np.uint8)).tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call_network, range(64))) == [[index] * (1 + index % 2) for index in range(64)]
    assert sum(batch_sizes) == 96


def test_batch_concurrent_calls_propagates_error_and_remains_usable():
    network = batch_concurrent_calls(lambda pixels: pixels.reshape(1, 12))
    with pytest.raises(ValueError, match="reshape"):
        network(np.zeros((1, 3, 3, 3), np.uint8))
    assert network(np.zeros((1, 2, 2, 3), np.uint8)).shape == (1, 12)
