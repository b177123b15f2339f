"""Installs the pinned release of dicom-microscopy-viewer from npm. The package ships none of its code."""

import base64
import hashlib
import shutil
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from lymph_dicom.errors import LymphDicomError


@dataclass(frozen=True)
class NpmPackage:
    name: str
    version: str
    integrity: str  # the output of `npm view NAME@VERSION dist.integrity`

    def download_tarball(self, directory: Path) -> Path:
        """Download with `npm pack`, which uses the user's registry settings and runs no package script."""
        specifier = f"{self.name}@{self.version}"
        if not (npm := shutil.which("npm")):
            raise LymphDicomError(
                f"npm is not installed. Install Node.js, or run `npm pack {specifier}` on another machine "
                "and pass that file with --from."
            )
        process = subprocess.run(
            [npm, "pack", "--ignore-scripts", specifier], cwd=directory, capture_output=True, text=True
        )
        if process.returncode:
            cause = next((line for line in process.stderr.splitlines() if "error" in line.lower()), "")
            raise LymphDicomError(f"npm could not fetch {specifier} ({cause}). Check its registry and proxy.")
        return directory / process.stdout.split()[-1]

    def open_tarball(self, tarball: Path) -> tarfile.TarFile:
        """Open `tarball` after verifying it against `integrity`."""
        with tarball.open("rb") as file:
            digest = base64.b64encode(hashlib.file_digest(file, "sha512").digest()).decode()
        if f"sha512-{digest}" != self.integrity:
            raise LymphDicomError(
                f"{tarball.name} is not {self.name} {self.version}: its checksum differs. Download it again."
            )
        return tarfile.open(tarball)


VIEWER = NpmPackage(
    "dicom-microscopy-viewer",
    "0.48.24",
    "sha512-016o/23eNqXMxgX5EjnDmFz1ROSMQmU7vmRlTVPUgshl6NaBrZzEyWkzq4BNaFFPfrE274AWdR5crW51cWh+9g==",
)
VIEWER_SCRIPT = "dicomMicroscopyViewer.bundle.min.js"
# The script of the smaller build requests the worker of the dynamic-import build.
INSTALLED_PATTERNS = (
    "package/LICENSE",
    f"dist/{VIEWER_SCRIPT}",
    "dist/*.LICENSE.txt",
    "dynamic-import/*.worker.min.js",
    "dynamic-import/*.wasm",
)


def is_viewer_installed(viewer_dir: Path) -> bool:
    return (viewer_dir / VIEWER.version / VIEWER_SCRIPT).is_file()


def install_viewer_library(viewer_dir: Path, tarball: Path | None = None) -> Path:
    """Unpack `tarball`, or a download, and atomically rename it to the directory that is returned."""
    viewer_dir.mkdir(parents=True, exist_ok=True)
    release_directory = viewer_dir / VIEWER.version
    with TemporaryDirectory(dir=viewer_dir) as temporary_directory:
        staging_directory = Path(temporary_directory, "staging")
        staging_directory.mkdir()
        with VIEWER.open_tarball(tarball or VIEWER.download_tarball(Path(temporary_directory))) as archive:
            for member in archive:
                path = PurePosixPath(member.name)
                if any(map(path.match, INSTALLED_PATTERNS)) and (content := archive.extractfile(member)):
                    (staging_directory / path.name).write_bytes(content.read())
        shutil.rmtree(release_directory, ignore_errors=True)
        staging_directory.rename(release_directory)
    return release_directory
