import subprocess
from contextlib import ExitStack

import pytest

from lymph_dicom.demo.mock_pacs import MockPacs
from tests.support.environment import require_executable
from tests.support.network import run_node


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_node(stack, tmp_path):
    """A function that starts a DicomNode, without analysis, from keyword settings."""
    return lambda **settings: stack.enter_context(run_node(tmp_path / "data", **settings))


@pytest.fixture
def node(start_node):
    return start_node()


@pytest.fixture
def pacs(stack, tmp_path):
    return stack.enter_context(MockPacs(tmp_path / "pacs"))


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """A directory of NAME.pem and NAME.key: `ca` signed `service` and `peer`; `untrusted` is self-signed."""
    directory = tmp_path_factory.mktemp("certificates")
    signed = "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    authority = "-addext keyUsage=keyCertSign,digitalSignature"
    for name, extensions in {
        "ca": authority,
        "untrusted": authority,
        "service": signed,
        "peer": signed,
    }.items():
        options = f"req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -out {name}.pem -keyout {name}.key"
        subprocess.run(
            [require_executable("openssl"), *options.split(), *extensions.split()],
            cwd=directory,
            check=True,
            capture_output=True,
        )
    return directory
