"""The data, executables and packages that tests need. A missing one skips the test, or fails it in CI."""

import os
import shutil
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

SOAK = bool(os.environ.get("LYMPH_DICOM_TEST_SOAK"))


def skip_missing_requirement(requirement):
    if os.environ.get("LYMPH_DICOM_TEST_STRICT"):
        pytest.fail(f"needs {requirement}")
    pytest.skip(f"needs {requirement}", allow_module_level=True)


def require_test_data():
    directory = os.environ.get("LYMPH_DICOM_TEST_DATA")
    if not directory or not Path(directory).is_dir():
        skip_missing_requirement("the real data: set LYMPH_DICOM_TEST_DATA")
    return Path(directory).resolve()


def require_executable(name):
    """Skip virtual environments, where pynetdicom installs programs with the same names as dcmtk's."""
    search_paths = [*os.get_exec_path(), "/usr/sbin"]
    directories = [path for path in search_paths if not Path(path, "../pyvenv.cfg").exists()]
    return shutil.which(name, path=os.pathsep.join(directories)) or skip_missing_requirement(
        f"the program {name}"
    )


def require_package(module):
    if find_spec(module) is None:
        skip_missing_requirement(f"the package {module}")


def run_cli(*arguments, status=0, **options):
    """Run the command line in a subprocess, and assert that it exits with `status`."""
    command = [sys.executable, "-m", "lymph_dicom", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == status, process.stdout + process.stderr
    assert "Traceback" not in process.stderr, process.stderr
    return process


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout_s=120, interval_s=0.05):
    """Poll `condition` and return its first true value. A timeout reports where it is defined."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        code = getattr(condition, "__code__", None)
        location = f"{code.co_filename}:{code.co_firstlineno}" if code else condition
        assert time.monotonic() < deadline, f"the condition at {location} is {value!r} after {timeout_s} s"
        time.sleep(interval_s)
    return value
