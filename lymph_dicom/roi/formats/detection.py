"""Detection of an ROI file's format from its content, and dispatch to that format's parser."""

import gzip
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from defusedxml import DefusedXmlException, ElementTree

from lymph_dicom.errors import RegionError
from lymph_dicom.roi import limits
from lymph_dicom.roi.errors import RoiFormatError
from lymph_dicom.roi.formats.asap import read_asap
from lymph_dicom.roi.formats.geojson import read_geojson
from lymph_dicom.roi.formats.imagescope import read_imagescope
from lymph_dicom.roi.formats.ndpa import read_ndpa
from lymph_dicom.roi.formats.sliderunner import read_sliderunner
from lymph_dicom.roi.shapes import AnnotationSet

XML_PARSERS = {"Annotations": read_imagescope, "ASAP_Annotations": read_asap, "annotations": read_ndpa}
XML_VERTEX_TAGS = (b"<Vertex ", b"<V ", b"<Coordinate ", b"<point>")
LEADING_BYTES = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"  # byte order marks, UTF-16 zeros and white space
# What libraries raise on a corrupt file, and the parsers on a file with an unexpected structure.
PARSE_ERRORS = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, EOFError),
    *(ElementTree.ParseError, sqlite3.Error, BadZipFile, zlib.error),
)


@contextmanager
def translate_read_errors(path: Path, *extra_errors: type[Exception]) -> Iterator[None]:
    """Convert any failure to read `path`, including `extra_errors`, to a RegionError that names it."""
    try:
        yield
    except RegionError as error:
        raise type(error)(f"{path.name}: {error}") from error
    except DefusedXmlException as error:
        raise RoiFormatError(
            f"{path.name} declares XML entities, which are never expanded. Save it again from the viewer."
        ) from error
    except OSError as error:
        raise RoiFormatError(f"{path} cannot be read ({error.strerror or error}). Check the file.") from error
    except (*PARSE_ERRORS, *extra_errors) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)[:200]
        raise RoiFormatError(f"{path.name} is damaged ({cause}). Save it again from the viewer.") from error


def is_dicom(path: Path) -> bool:
    with translate_read_errors(path):
        return _read_prefix(path)[128:] == b"DICM"


def read_annotation_file(path: Path, slide_name: str, *, keep_detections: bool = True) -> AnnotationSet:
    """Parse any format except DICOM. `slide_name` selects the slide in a SlideRunner database.

    Without `keep_detections`, cell detections are only counted, which saves their memory.
    """
    with translate_read_errors(path):
        if _read_prefix(path).startswith(b"SQLite format 3"):
            return read_sliderunner(path, slide_name)
        content = _read_decompressed(path)
        match content.lstrip(LEADING_BYTES)[:1]:
            case b"{" | b"[":
                return read_geojson(content, keep_detections)
            case b"<":
                # Counted before parsing, because the tree takes ten times the file's size.
                vertex_count = sum(map(content.count, XML_VERTEX_TAGS))
                limits.validate_count(vertex_count, limits.MAX_VERTICES, "vertices")
                if (root := ElementTree.fromstring(content)).tag in XML_PARSERS:
                    return XML_PARSERS[root.tag](root)
            case b"":
                raise RoiFormatError("The file is empty. Save the regions again.")
        raise RoiFormatError(
            "This is not an ROI file. Use a DICOM SR or ANN, QuPath GeoJSON, ImageScope, HALO or ASAP XML, "
            "NDPA or a SlideRunner database."
        )


def _read_prefix(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(132)


def _read_decompressed(path: Path) -> bytes:
    """Read `path`, unpacking the ZIP and gzip containers that QuPath exports."""
    limits.validate_file_size(path.stat().st_size)
    max_bytes = limits.MAX_FILE_MB * 1_000_000 + 1
    if (prefix := _read_prefix(path)).startswith(b"PK\3\4"):
        with ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
            if len(names) != 1:
                raise RoiFormatError(f"The archive holds {len(names)} files. Unpack it and use the ROI file.")
            with archive.open(names[0]) as member:
                content = member.read(max_bytes)
    elif prefix.startswith(b"\x1f\x8b"):
        with gzip.open(path) as stream:
            content = stream.read(max_bytes)
    else:
        content = path.read_bytes()
    limits.validate_file_size(len(content))
    return content
