"""CSV manifests of images, as people save them: any common separator, letter case, title or empty row."""

import csv
import math
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lymph_dicom.errors import ManifestError

SEPARATORS = ",;\t"
PLAUSIBLE_MPP = (0.05, 20.0)


@dataclass(frozen=True, eq=False)
class ManifestRow:
    manifest: Path
    line: int
    cells: dict[str, str]  # by column name in lower case

    def __getitem__(self, column: str) -> str:
        return self.cells[column]

    def build_error(self, reason: str) -> ManifestError:
        return ManifestError(f"{self.manifest}, line {self.line}: {reason}")

    def resolve_path(self, column: str) -> Path:
        """Resolve the path in `column` relative to the manifest's directory. It must exist."""
        path = self.manifest.parent / self[column].replace("\\", "/")
        if not path.exists():
            raise self.build_error(f"{path} does not exist. Give paths relative to the manifest's directory.")
        return path

    @property
    def mpp(self) -> float:
        try:
            mpp = float(self["mpp"].replace(",", "."))
        except ValueError:
            mpp = math.nan
        if not PLAUSIBLE_MPP[0] <= mpp <= PLAUSIBLE_MPP[1]:
            raise self.build_error(f"mpp is '{self['mpp']}'. Give micrometers per pixel, such as 0.25.")
        return mpp

    @property
    def case(self) -> str:
        """The normalized case name, so that one case cannot be on both sides of a split."""
        return " ".join(unicodedata.normalize("NFKC", self["case"]).casefold().split())

    @property
    def source(self) -> str:
        """The data set: the `source` column, or else the first directory of the image's path."""
        return self.cells.get("source") or "".join(Path(self["image"].replace("\\", "/")).parent.parts[:1])


def read_manifest(path: Path, columns: Sequence[str]) -> list[ManifestRow]:
    """Read the rows of `path`. Each needs a value in all `columns`; other columns may be empty."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
        header_line, separator, header = _find_header(path, lines, columns)
        records = list(_read_records(path, lines, header_line, separator))
    except (UnicodeDecodeError, csv.Error) as error:
        raise ManifestError(f"{path} is not a CSV file in UTF-8: save it as one.") from error
    rows = []
    for line, record in records:
        cells = [cell.strip() for cell in record]
        if not any(cells):
            continue
        row = ManifestRow(path, line, dict(zip(header, cells, strict=False)))
        if any(cells[len(header) :]):
            raise row.build_error(
                f"the row has more cells than the header. Quote any value that holds '{separator}'."
            )
        if empty_columns := [column for column in columns if not row.cells.get(column)]:
            raise row.build_error(f"'{empty_columns[0]}' is empty. Fill it in, or remove the row.")
        rows.append(row)
    if not rows:
        raise ManifestError(f"{path} has no rows under its header: add one for each image.")
    return rows


def _find_header(path: Path, lines: Sequence[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """Return the line number, separator and names of the header. A title may precede it."""
    for number, line in enumerate(lines, start=1):
        for separator in SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = [cell.strip().lower() for cell in cells]
            if set(columns) <= set(names):
                if duplicates := [name for name in names if name and names.count(name) > 1]:
                    raise ManifestError(f"{path} has two columns named '{duplicates[0]}': remove one.")
                return number, separator, names
    raise ManifestError(f"{path} has no header with the columns {', '.join(columns)}: add one.")


def _read_records(
    path: Path, lines: Sequence[str], header_line: int, separator: str
) -> Iterator[tuple[int, list[str]]]:
    """Yield each record after line `header_line` with its line number. A quoted cell may span lines."""
    reader = csv.reader(
        [f"{line}\n" for line in [*lines[header_line:], ""]], delimiter=separator, skipinitialspace=True
    )
    line = header_line + 1
    for record in reader:
        # Only an unclosed quote consumes the appended empty line, and with it every row before.
        if record and header_line + reader.line_num > len(lines):
            raise ManifestError(f"{path}, line {line}: a quotation mark is never closed. Remove or close it.")
        yield line, record
        line = header_line + reader.line_num + 1
