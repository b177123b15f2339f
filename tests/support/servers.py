"""Real PostgreSQL and Redis servers on loopback, for as long as a `with` block lasts."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from tests.support.environment import find_free_port, require_executable, require_package, wait_until


class Postgres:
    def __enter__(self):
        require_package("psycopg")
        debian_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        self._programs = (debian_paths[-1] if debian_paths else Path(require_executable("initdb"))).parent
        self.port = find_free_port()
        # PostgreSQL does not run as root, and another user cannot enter pytest's directories.
        self._directory = tempfile.mkdtemp(prefix="lymph-dicom-postgres-")
        self._options = {"cwd": "/", "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.geteuid() == 0:
            shutil.chown(self._directory, "nobody")
            self._options["user"] = "nobody"
        initdb = [
            self._programs / "initdb",
            "--no-sync",
            "-E",
            "UTF8",
            "-A",
            "trust",
            "-U",
            "lymph",
            self._directory,
        ]
        subprocess.run(initdb, check=True, **self._options)
        self.start()
        return self

    def start(self):
        command = [
            self._programs / "postgres",
            "-D",
            self._directory,
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-k",
            "",
        ]
        self._process = subprocess.Popen(command, **self._options)
        ready = [self._programs / "pg_isready", "-h", "127.0.0.1", "-p", str(self.port), "-U", "lymph"]
        wait_until(lambda: subprocess.run(ready, **self._options).returncode == 0)

    def stop(self):
        """Stop as in a crash: connections are closed, and the next start recovers from the log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait(60)

    def create_database(self):
        """Create an empty database and return its URL."""
        import psycopg

        server, name = f"postgresql://lymph@127.0.0.1:{self.port}", f"test_{uuid4().hex}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._directory)


class Redis:
    def __init__(self):
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def __enter__(self):
        require_package("celery")
        self.start()
        return self

    def start(self):
        """Start without persistence, so that a restart loses every message."""
        command = [
            require_executable("redis-server"),
            "--bind",
            "127.0.0.1",
            "--port",
            str(self.port),
            "--save",
            "",
        ]
        self._process = subprocess.Popen(command, cwd="/", stdout=subprocess.DEVNULL)
        wait_until(self._is_listening)

    def _is_listening(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False

    @contextmanager
    def pause_server(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def stop(self):
        self._process.kill()
        self._process.wait(60)

    def __exit__(self, *_):
        self.stop()
