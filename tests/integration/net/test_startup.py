"""Settings that only `serve` can check."""

from tests.support.environment import run_cli


def test_serve_with_missing_model_fails_at_startup(tmp_path):
    (config := tmp_path / "service.toml").write_text(
        "data_dir = 'data'\nport = 0\n[[routes]]\nmodel = 'absent'"
    )

    (line,) = run_cli("serve", "--config", config, status=1).stderr.splitlines()
    assert str(tmp_path / "absent") in line
