"""The commands attempt no connection to another host. They run in a network namespace with only loopback."""

import os
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lymph_dicom.demo.phantom import draw_phantom
from tests.support import tissue_examples
from tests.support.environment import require_executable, require_package, run_cli
from tests.support.golden_service import extract_data_directory
from tests.support.orthanc import enter_loopback_namespace
from tests.support.vendor_slides import write_svs


def count_unroutable_packets():
    """Return the kernel's count of IPv4 and IPv6 packets, DNS queries included, that had no route."""
    names, values = (line.split() for line in Path("/proc/thread-self/net/snmp").read_text().splitlines()[:2])
    ipv6_path = Path("/proc/thread-self/net/snmp6")
    ipv6_counters = dict(map(str.split, ipv6_path.read_text().splitlines())) if ipv6_path.exists() else {}
    return int(values[names.index("OutNoRoutes")]) + int(ipv6_counters.get("Ip6OutNoRoutes", 0))


@contextmanager
def assert_no_outbound_traffic(directory):
    """Yield a function that runs a command line. Telemetry queued in the home directory also fails."""
    (home := directory / "home").mkdir()
    # Libraries disable their telemetry under CI, and a proxy on loopback would hide a request.
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }

    def run_command(command_line):
        run_cli(*command_line.split(), cwd=directory, env=environment)
        assert count_unroutable_packets() == 0, command_line

    with enter_loopback_namespace():
        yield run_command
    assert [path for path in home.rglob("*") if path.is_file() and "matplotlib" not in path.parts] == []


def test_count_unroutable_packets_detects_failed_connection():
    with enter_loopback_namespace(), socket.create_server(("127.0.0.1", 0)) as listener:
        subprocess.run([require_executable("ip"), "address", "flush", "dev", "lo"], check=True)
        with pytest.raises(OSError, match="unreachable"):
            socket.create_connection(listener.getsockname())
        assert count_unroutable_packets() > 0


def test_analysis_commands_stay_on_this_host(tmp_path):
    pixels = draw_phantom(512, 0.25, 7.5).pixels
    (tmp_path / "slides").mkdir()
    Image.fromarray(pixels).save(tmp_path / "field.png")
    write_svs(tmp_path / "slides/slide.svs", [pixels])
    with assert_no_outbound_traffic(tmp_path) as run_command:
        run_command("demo --out demo")  # runs the service, a worker process and a PACS
        run_command("convert slides/slide.svs --out dicom --patient-id P-1")
        run_command("analyze dicom --out outputs")
        run_command("batch slides --out batch")
        run_command("segment field.png --mpp 0.25 --out labels")


def test_administration_commands_stay_on_this_host(tmp_path):
    extract_data_directory(tmp_path / "data")
    command_lines = (
        *(
            "db upgrade",
            "status",
            "doctor --files",
            "cases",
            "show GOLDEN-A1",
            "audit verify",
            "users add Reader",
        ),
        *("export geojson --out geojson", "db backup backup", "db recover", "resend --failed"),
        *("correct --slide 2 --patient-name Fixed --reason Typo", "delete --slide 1 --reason Request"),
    )
    with assert_no_outbound_traffic(tmp_path) as run_command:
        for command_line in command_lines:
            run_command(f"{command_line} --data-dir data")


def test_training_commands_stay_on_this_host(tmp_path):
    require_package("torch")
    rows = []
    for case in range(2):
        phantom = draw_phantom(256, 0.25, 6 + case)
        Image.fromarray(phantom.pixels).save(tmp_path / f"{case}.png")
        Image.fromarray(phantom.labels.astype(np.uint16)).save(tmp_path / f"{case}-mask.png")
        rows.append({"image": f"{case}.png", "labels": f"{case}-mask.png", "mpp": 0.25, "case": case})
    tissue_examples.write_manifest(tmp_path / "nuclei.csv", rows)
    with assert_no_outbound_traffic(tmp_path) as run_command:
        run_command("train nuclei nuclei.csv --out model --fine-tune --steps 1")
        run_command("evaluate nuclei nuclei.csv --model model")
