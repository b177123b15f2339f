"""Makes a real worker process crash or stall when it opens a chosen slide, or find the disk full.

No file is known that crashes today's decoders, so a `sitecustomize` audit hook injects the error.
"""

from tests.support.environment import wait_until

HOOK = """
import ctypes, errno, os, sys, time

def inject_error(event, arguments):
    if event == "open" and "/results/" in str(arguments[0]) and os.path.exists(f"{DIRECTORY}/full"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if event == "open" and str(arguments[0]).endswith(".dcm") and "/instances/" in str(arguments[0]):
        descriptor = os.open(f"{arguments[0]}".encode(), os.O_RDONLY)  # a bytes path does not match this hook
        head = os.read(descriptor, 512)
        os.close(descriptor)
        for name in os.listdir(DIRECTORY):
            fault, _, uid = name.partition("-")
            if fault == "crash" and uid.encode() in head:
                ctypes.string_at(0)
            if fault == "stall" and uid.encode() in head:
                os.makedirs(f"{DIRECTORY}/stalled-{uid}/{os.getpid()}", exist_ok=True)
                while os.path.exists(f"{DIRECTORY}/{name}"):
                    time.sleep(0.02)

if "serve_calls" in " ".join(sys.orig_argv):
    sys.addaudithook(inject_error)
"""


class FaultInjector:
    def __init__(self, directory):
        self._directory = directory / "fault-injection"
        self._directory.mkdir()
        (self._directory / "sitecustomize.py").write_text(f"DIRECTORY = {str(self._directory)!r}\n{HOOK}")
        self.environment = {"PYTHONPATH": str(self._directory)}

    def crash_on(self, image):
        (self._directory / f"crash-{image.SOPInstanceUID}").touch()

    def stall_on(self, image):
        (self._directory / f"stall-{image.SOPInstanceUID}").touch()

    def wait_until_stalled(self, image):
        """Wait until a worker is stalled on `image`, and return its process ID."""
        pid_paths = wait_until(lambda: list(self._directory.glob(f"stalled-{image.SOPInstanceUID}/*")))
        return int(max(pid_paths, key=lambda path: path.stat().st_mtime_ns).name)

    def fill_disk(self):
        (self._directory / "full").touch()

    def free_disk(self):
        (self._directory / "full").unlink()

    def resume_run(self, image):
        (self._directory / f"stall-{image.SOPInstanceUID}").unlink()
