"""A child process that calls functions for its parent, so that a crash in a decoder costs one attempt.

`ProcessPoolExecutor` cannot time out or kill a single task.
"""

import fcntl
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any

from lymph_dicom.errors import LymphDicomError, TransientError

NICENESS = 5  # receiving has priority; at a higher value, a busy host starves the analysis
POLL_INTERVAL_S = 0.25
# -P prevents a directory named `db` in the working directory from shadowing the package.
CHILD_COMMAND = [sys.executable, "-P", "-c", f"from {__name__} import serve_calls; serve_calls()"]


class WorkerLostError(TransientError):
    def __init__(self, cause: str, *, was_killed: bool = False) -> None:
        super().__init__(cause)
        self.was_killed = was_killed  # by another process, so its task may not be the cause


class WorkerProcess:
    def __init__(self) -> None:
        self._connection, child_connection = Pipe()
        with child_connection:
            self._process = subprocess.Popen(
                [*CHILD_COMMAND, str(child_connection.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[child_connection.fileno()],
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call_function(
        self,
        function_path: str,
        *arguments: object,
        timeout_s: float,
        on_poll: Callable[[], None] = lambda: None,
    ) -> Any:
        """Call "module:name" in the child, and `on_poll` here meanwhile. Re-raises its LymphDicomError."""
        deadline = time.monotonic() + timeout_s
        try:
            self._connection.send((function_path, arguments))
            while not self._connection.poll(POLL_INTERVAL_S):
                if time.monotonic() > deadline:
                    self.kill()
                    raise WorkerLostError(f"the worker exceeded run_timeout, {timeout_s:g} s")
                on_poll()
            value, error = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._process.wait()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise WorkerLostError(
                f"the worker died ({cause})", was_killed=status == -signal.SIGKILL
            ) from None
        if error:
            raise error
        return value

    def kill(self) -> None:
        """Kill the child, from any thread. Every task can be repeated."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self._connection.close()
        assert self._process.stdin
        self._process.stdin.close()


def serve_calls() -> None:
    """Run the child process until its parent closes the connection."""
    _exit_with_parent()
    os.nice(NICENESS)
    os.umask(0o077)
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.SIG_IGN)  # the parent receives them too, and lets the run finish
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would contain patient data
    connection = Connection(int(sys.argv[1]))
    while True:
        try:
            function_path, arguments = connection.recv()
        except EOFError:
            return
        response: tuple[Any, LymphDicomError | None]
        try:
            response = resolve_name(function_path)(*arguments), None
        except LymphDicomError as error:
            response = None, error
        connection.send(response)


def _exit_with_parent() -> None:
    """Have the kernel send a fatal SIGIO when the parent's end of stdin closes, even if a decoder hangs."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)
