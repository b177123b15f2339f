"""Finds the ROI files that are saved beside a slide, such as a.geojson or a.ndpi.ndpa for a.ndpi."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

ROI_FILE_NAME = re.compile(r"(.+?)\.(?:geojson(?:\.gz|\.zip)?|json|xml|ndpa|annotations)", re.IGNORECASE)
GENERIC_SUFFIXES = (".json", ".xml")  # scanners also use these for metadata
PREFIX_BYTES = 1 << 16
XML_ROOT_TAG = re.compile(rb"(?:\s*<\?.*?\?>|\s*<!--.*?-->)*+\s*<([\w:.-]+)[\s/>]", re.DOTALL)
JSON_SHAPE_KEY = re.compile(
    rb'"(?:features|geometry|geometries|annotations?|shapes)"\s*:|"coordinates"\s*:\s*\[\s*\[', re.IGNORECASE
)


def match_roi_files(slide_paths: Iterable[Path], sibling_paths: Iterable[Path]) -> dict[Path, list[Path]]:
    """Return, for each of `slide_paths`, the ROI files among `sibling_paths`."""
    roi_paths_by_base = defaultdict(list)
    for path in sibling_paths:
        if match := ROI_FILE_NAME.fullmatch(path.name):
            roi_paths_by_base[path.parent, match[1]].append(path)
    return {
        path: sorted(
            roi_path
            for name in {path.stem, path.name}
            for roi_path in roi_paths_by_base[path.parent, name]
            if not is_metadata_file(roi_path)
        )
        for path in slide_paths
    }


def is_metadata_file(path: Path) -> bool:
    """Return whether `path` is a generic XML or JSON file whose beginning shows no annotations.

    An unreadable or truncated file is not metadata: it must be reported, since it may be an ROI.
    """
    if path.suffix.lower() not in GENERIC_SUFFIXES:
        return False
    try:
        with path.open("rb") as file:
            prefix = file.read(PREFIX_BYTES)
        # This removes byte order marks and the zeros of UTF-16. Only ASCII names are compared.
        text = prefix.translate(None, bytes([0, *range(128, 256)])).lstrip()
        if match := XML_ROOT_TAG.match(text):
            return b"annotation" not in match[1].lower()
        if not text.startswith((b"{", b"[")) or JSON_SHAPE_KEY.search(text):
            return False
        return len(prefix) == PREFIX_BYTES or bool(json.loads(text))
    except (OSError, ValueError, RecursionError):
        return False
