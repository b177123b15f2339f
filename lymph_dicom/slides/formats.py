"""The file names of vendor formats, and the files that make up one slide."""

import re
from pathlib import Path

FORMAT_HINT = (
    "Specify a DICOM slide, a vendor file (such as SVS, NDPI or MRXS), or a color PNG, JPEG or TIFF."
)
EXPORT_HINT = "Export the slide from the scanner's software as DICOM, SVS or pyramidal (OME-)TIFF."

# No library that is installed reads these, except some CZI files. A VSI file is a TIFF of a preview.
UNSUPPORTED_FORMATS = {
    ".czi": "Zeiss CZI",
    ".i2syntax": "Philips iSyntax",
    ".isyntax": "Philips iSyntax",
    ".kfb": "KFBio",
    ".lif": "Leica LIF",
    ".mdsx": "Motic",
    ".nd2": "Nikon ND2",
    ".sdpc": "Sqray SDPC",
    ".tmap": "UNIC TMAP",
    ".vsi": "Olympus VSI",
}
SLIDE_SUFFIXES = frozenset(
    {".avs", ".bif", ".btf", ".mrxs", ".ndpi", ".qptiff", ".scn", ".svs", ".svslide", ".tif", ".tiff"}
    | {".vms", ".vmu"}
    | UNSUPPORTED_FORMATS.keys()
)  # fmt: skip

_FILE_ENTRY = re.compile(r"^\w*(?:File|Image)(?:\(.*\))?=(.+?)\s*$", re.MULTILINE)


def list_slide_files(path: Path) -> list[Path]:
    """Return `path` and its existing companion files: an MRXS directory, or those that a VMS file names."""
    companions: list[Path] = []
    if path.suffix.lower() == ".mrxs":
        # Viewers write their settings into this directory, so other files are not part of the slide.
        companions = [
            file for file in path.with_suffix("").glob("*") if file.suffix.lower() in (".dat", ".ini")
        ]
    elif path.suffix.lower() in (".vms", ".vmu"):
        names = _FILE_ENTRY.findall(path.read_text(errors="replace"))
        companions = [path.parent / Path(name).name for name in names]
    return [path, *sorted({file for file in companions if file.is_file()})]
