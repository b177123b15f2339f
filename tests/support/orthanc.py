"""A real Orthanc. It listens on every interface, so it runs where there is only loopback."""

import ctypes
import json
import os
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path

from pydicom import dcmread

from tests.support.environment import find_free_port, require_executable, skip_missing_requirement, wait_until

CLONE_NEWNET = 0x40000000
DICOMWEB_PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")


@contextmanager
def enter_loopback_namespace():
    """Move this thread, and the threads and processes that it starts, into a loopback-only network."""
    ip, libc = require_executable("ip"), ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open("rb") as original:
        # The first setns checks that the original namespace can be restored.
        if libc.setns(original.fileno(), CLONE_NEWNET) or libc.unshare(CLONE_NEWNET):
            skip_missing_requirement(
                f"a network namespace ({os.strerror(ctypes.get_errno())}): run as root or under unshare -rn"
            )
        try:
            subprocess.run([ip, "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(original.fileno(), CLONE_NEWNET) == 0


class Orthanc:
    """A context manager, for use inside `enter_loopback_namespace`. `options` extend its configuration."""

    def __init__(self, directory, **options):
        self.directory, self._options = directory, options
        self.port, self.http_port = find_free_port(), find_free_port()
        self.address = f"ORTHANC@127.0.0.1:{self.port}"
        self.url = f"http://127.0.0.1:{self.http_port}"
        self.dicomweb = f"{self.url}/dicom-web"

    def __enter__(self):
        addresses = json.loads(
            subprocess.check_output([require_executable("ip"), "-json", "address", "show", "up"])
        )
        assert {item["ifname"] for item in addresses if item} == {"lo"}, (
            "start Orthanc inside enter_loopback_namespace()"
        )
        if not DICOMWEB_PLUGIN.exists():
            skip_missing_requirement("Orthanc's DICOMweb plugin")
        self.directory.mkdir(parents=True, exist_ok=True)
        configuration = {
            "StorageDirectory": str(self.directory),
            "IndexDirectory": str(self.directory),
            "DicomAet": "ORTHANC",
            "DicomPort": self.port,
            "HttpPort": self.http_port,
            "AuthenticationEnabled": False,
            "Plugins": [str(DICOMWEB_PLUGIN)],
            **self._options,
        }
        (self.directory / "orthanc.json").write_text(json.dumps(configuration))
        with (self.directory / "orthanc.log").open("w") as log:
            command = [require_executable("Orthanc"), self.directory / "orthanc.json"]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            wait_until(self._has_started)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _has_started(self):
        assert self.process.poll() is None, (self.directory / "orthanc.log").read_text()
        with suppress(OSError):
            return self.call_api("system")

    def call_api(self, path, body=None, method=None):
        """Call the REST API. JSON is converted from and to Python values; other content stays bytes."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/{path}", data, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=120
        ) as response:
            content = response.read()
            return json.loads(content) if "json" in response.headers.get_content_type() else content

    def register_modality(self, ae_title, port):
        """Allow `ae_title` to query, retrieve and request storage commitment."""
        self.call_api(f"modalities/{ae_title.replace('_', '-')}", [ae_title, "127.0.0.1", port], "PUT")

    def store_datasets(self, *datasets):
        for dataset in datasets:
            dataset.save_as(file := BytesIO(), enforce_file_format=True)
            self.call_api("instances", file.getvalue())

    def read_datasets(self, study_uid):
        instance_ids = self.call_api(
            "tools/find", {"Level": "Instance", "Query": {"StudyInstanceUID": study_uid}}
        )
        return [dcmread(BytesIO(self.call_api(f"instances/{item}/file"))) for item in instance_ids]
