"""Runs a complete `serve` command line, as the documentation gives it."""

import re
import subprocess
from contextlib import contextmanager

from tests.support.environment import wait_until

REVIEW_URL_PATTERN = re.compile(r"review page is at (http://[\d.:]+)")


@contextmanager
def run_serve_command(command, directory):
    """Yield the URL of the review page. Afterwards, assert that SIGTERM stops the service cleanly."""
    log_path = directory / "serve.log"
    with (
        log_path.open("w") as log,
        subprocess.Popen(list(map(str, command)), cwd=directory, stderr=log) as process,
    ):

        def find_review_url():
            assert process.poll() is None, log_path.read_text()
            return REVIEW_URL_PATTERN.search(log_path.read_text())

        try:
            yield wait_until(find_review_url)[1]
        finally:
            process.terminate()
    assert process.returncode == 0, log_path.read_text()
