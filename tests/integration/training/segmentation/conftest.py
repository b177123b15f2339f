import pytest

from tests.support.environment import require_test_data


@pytest.fixture
def manifest(tmp_path):
    """Four real images of two cases."""
    directory = require_test_data() / "nuclei"
    header, *rows = (directory / "train.csv").read_text().splitlines()
    selected_rows = [
        row for case in ("tnbc-02", "tnbc-11") for row in [r for r in rows if r.endswith(case)][:2]
    ]
    (tmp_path / "tnbc").symlink_to(directory / "tnbc")
    (tmp_path / "cases.csv").write_text("\n".join([header, *selected_rows]))
    return tmp_path / "cases.csv"
