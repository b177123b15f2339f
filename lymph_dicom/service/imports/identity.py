"""Finds the patient of a vendor slide in options, a manifest or its file name. It never guesses."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path, PurePosixPath

from lymph_dicom.config.name_pattern import compile_name_pattern
from lymph_dicom.errors import ManifestError
from lymph_dicom.utils.manifest import ManifestRow, read_manifest

LOCAL_MANIFEST_NAME = "manifest.csv"


@dataclass(frozen=True)
class SlideIdentity:
    patient_id: str = ""
    patient_name: str = ""
    accession: str = ""
    species: str = ""
    mpp: float | None = None

    def fill_from(self, other: "SlideIdentity") -> "SlideIdentity":
        """Return a copy whose empty fields are taken from `other`, unless that is another patient."""
        if self.patient_id and other.patient_id not in ("", self.patient_id):
            return self
        return SlideIdentity(
            *(own or fallback for own, fallback in zip(astuple(self), astuple(other), strict=True))
        )


class IdentityResolver:
    """Precedence: `options`, `manifest_path`, a manifest.csv in the slide's directory, then `name_pattern`.

    A row of `manifest_path` whose file is not beside the manifest is relative to `import_directory`.
    Each manifest is read once, so create a resolver for each scan.
    """

    def __init__(
        self,
        options: SlideIdentity = SlideIdentity(),
        manifest_path: Path | None = None,
        name_pattern: str | None = None,
        import_directory: Path | None = None,
    ) -> None:
        self._options = options
        self._import_directory = import_directory
        self._manifest_path = manifest_path
        self._pattern = compile_name_pattern(name_pattern) if name_pattern else None
        self._manifests: dict[Path, dict[str, list[ManifestRow]] | ManifestError] = {}

    def resolve_identity(
        self, slide_path: Path, sibling_paths: Sequence[Path], use_pattern: bool = True
    ) -> SlideIdentity:
        """Raises ManifestError if a manifest is unreadable or contradicts itself about `slide_path`."""
        local_paths = [path for path in sibling_paths if path.name.lower() == LOCAL_MANIFEST_NAME]
        identity = self._options
        for manifest_path in filter(None, (self._manifest_path, *local_paths)):
            identity = identity.fill_from(self._find_in_manifest(manifest_path, slide_path))
        if use_pattern and self._pattern and (match := self._pattern.fullmatch(slide_path.stem)):
            values = {name: (value or "").strip() for name, value in match.groupdict().items()}
            identity = identity.fill_from(SlideIdentity(**values, mpp=None))
        return identity

    def _find_in_manifest(self, manifest_path: Path, slide_path: Path) -> SlideIdentity:
        rows_by_name = self._load_manifest(manifest_path)
        import_directory = self._import_directory if manifest_path == self._manifest_path else None
        rows = [
            row
            for name in {slide_path.name, slide_path.stem}
            for row in rows_by_name.get(_normalize_name(name), ())
            if _is_directory_match(row, slide_path, import_directory)
        ]
        identities = {_parse_identity(row) for row in rows}
        if len(identities) > 1:
            lines = " and ".join(map(str, sorted(row.line for row in rows)))
            raise ManifestError(f"{manifest_path}, lines {lines}: the rows for this slide differ. Keep one.")
        return identities.pop() if identities else SlideIdentity()

    def _load_manifest(self, path: Path) -> dict[str, list[ManifestRow]]:
        if path not in self._manifests:
            try:
                rows_by_name = defaultdict(list)
                for row in read_manifest(path, ["slide"]):
                    rows_by_name[_normalize_name(_get_slide_cell(row).name)].append(row)
                self._manifests[path] = rows_by_name
            except ManifestError as error:
                self._manifests[path] = error
            except OSError as error:
                self._manifests[path] = ManifestError(f"Cannot read {path}: {error.strerror}.")
        if isinstance(manifest := self._manifests[path], ManifestError):
            raise ManifestError(str(manifest))
        return manifest


def _normalize_name(name: str) -> str:
    """Ignore letter case and Unicode composition, as SMB shares do."""
    return unicodedata.normalize("NFC", name).casefold()


def _get_slide_cell(row: ManifestRow) -> PurePosixPath:
    return PurePosixPath(row["slide"].replace("\\", "/"))


def _is_directory_match(row: ManifestRow, slide_path: Path, import_directory: Path | None) -> bool:
    """A row names a file in one directory only, since scanners reuse file names between directories."""
    relative_directory = _get_slide_cell(row).parent
    directory = row.manifest.parent / relative_directory
    if import_directory and not (directory / slide_path.name).exists():
        directory = import_directory / relative_directory
    return _normalize_name(str(directory.resolve())) == _normalize_name(str(slide_path.parent.resolve()))


def _parse_identity(row: ManifestRow) -> SlideIdentity:
    cells = {
        name.replace(" ", "").replace("_", "").replace("-", ""): value for name, value in row.cells.items()
    }
    return SlideIdentity(
        patient_id=cells.get("patientid", ""),
        patient_name=cells.get("patientname", ""),
        accession=cells.get("accession") or cells.get("accessionnumber", ""),
        species=cells.get("species", ""),
        mpp=row.mpp if cells.get("mpp") else None,
    )
