import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.environment import require_test_data

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

if os.environ.get("PYTEST_XDIST_WORKER"):
    # OpenMP threads spin while they wait, so parallel workers would starve each other's training.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

SCOPES = {
    "unit": "runs in-process, without a server, browser, PyTorch or real data",
    "integration": "uses models, real data, subprocesses or servers",
    "e2e": "drives the installed or running product from outside",
}


def pytest_configure(config):
    for scope, description in SCOPES.items():
        config.addinivalue_line("markers", f"{scope}: {description}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each test with the name of its top-level directory, before -m selects by marker."""
    for item in items:
        scope = item.path.relative_to(Path(__file__).parent).parts[0]
        if scope not in SCOPES:
            raise pytest.UsageError(f"{item.path} must be under one of tests/{{{','.join(SCOPES)}}}.")
        item.add_marker(scope)


@pytest.fixture(scope="session")
def data():
    return require_test_data()
