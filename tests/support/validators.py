"""Third-party validators for the written DICOM and PDF files. No error is filtered out."""

import re
import subprocess
from pathlib import Path

from tests.support.environment import require_executable, skip_missing_requirement

PIXELMED = Path("/usr/share/java/pixelmed.jar")
PIXELMED_INFO_PATTERN = r"Found .*|Warning: .*|Root Template Validation Complete|IOD validation complete"
# Java's default limits refuse the validator's own stylesheets.
JAVA_OPTIONS = [f"-Djdk.xml.xpath{limit}Limit=0" for limit in ("ExprOp", "ExprGrp", "TotalOp")]


def list_dciodvfy_errors(path):
    lines = _run_command(require_executable("dciodvfy"), "-new", path)
    assert any(re.fullmatch(r"[A-Za-z0-9]+", line) for line in lines), f"dciodvfy named no IOD: {lines}"
    return [line for line in lines if line.startswith(("Error", "Abort"))]


def list_pixelmed_errors(path):
    """Takes several seconds. The validator exits with 0 whatever it finds."""
    if not PIXELMED.exists():
        skip_missing_requirement("the Debian package pixelmed-apps")
    java = [
        require_executable("java"),
        *JAVA_OPTIONS,
        "-XX:TieredStopAtLevel=1",
        "-XX:+UseSerialGC",
        "-cp",
        PIXELMED,
    ]
    lines = _run_command(*java, "com.pixelmed.validate.DicomSRValidator", path)
    assert "Root Template Validation Complete" in lines, lines
    # An illegal relationship is reported without the word "Error".
    return [line for line in lines if line.strip() and not re.fullmatch(PIXELMED_INFO_PATTERN, line)]


def run_dsrdump(path):
    """The report as dcmtk prints it, which it must do with no error."""
    process = subprocess.run(
        [require_executable("dsrdump"), "+Pl", "+Pc", path], capture_output=True, text=True
    )
    assert process.returncode == 0 and not re.search(r"^[EF]: ", process.stderr, re.MULTILINE), process.stderr
    return process.stdout


def extract_pdf_text(pdf):
    """The text of each page of a PDF, given as bytes, with its lines run together."""
    process = subprocess.run(
        [require_executable("pdftotext"), "-raw", "-", "-"], input=pdf, capture_output=True, check=True
    )
    return [" ".join(page.split()) for page in process.stdout.decode().split("\f")[:-1]]


def _run_command(*command):
    process = subprocess.run(command, capture_output=True, text=True, errors="replace")
    return (process.stdout + process.stderr).splitlines()
