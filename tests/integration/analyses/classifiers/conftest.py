from functools import cache

import pytest

from tests.support import tissue_examples
from tests.support.small_models import train_small_model


@pytest.fixture(scope="session")
def sheets(tmp_path_factory):
    markers = {"CD8": lambda label: "positive", "CD56": lambda label: "+" if label == "small cell" else "neg"}
    return tissue_examples.write_sheets_manifest(tmp_path_factory.mktemp("sheets"), **markers)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, sheets):
    """Trains an analysis's small model when a test first asks for it."""
    return cache(lambda kind: train_small_model(kind, tmp_path_factory.mktemp(kind), sheets))
