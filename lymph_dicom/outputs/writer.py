"""The table of output writers, and the function that writes a result into a directory."""

import json
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO, cast
from zlib import crc32

from pydicom import Dataset

from lymph_dicom import PRODUCT_NAME
from lymph_dicom.errors import LymphDicomError
from lymph_dicom.outputs.csv import write_object_csv, write_region_csv
from lymph_dicom.outputs.dicom.ann import build_ann
from lymph_dicom.outputs.dicom.encapsulated_pdf import build_encapsulated_pdf
from lymph_dicom.outputs.dicom.parametric_map import build_parametric_map
from lymph_dicom.outputs.dicom.seg import build_seg
from lymph_dicom.outputs.dicom.sr import build_sr
from lymph_dicom.outputs.geojson import write_geojson
from lymph_dicom.outputs.report.panels import Panels, draw_panels
from lymph_dicom.outputs.report.png import SOFTWARE_CHUNK, render_png
from lymph_dicom.outputs.summary import build_summary
from lymph_dicom.outputs.types import OutputType, parse_output_types
from lymph_dicom.result import AnalysisResult
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.slides.dicom.reader import DicomReader
from lymph_dicom.utils.files import open_atomic_writer

FILE_STEMS = {"nucleus": "nuclei", "tissue": "tissue"}  # by kind of object
DICOM_SIGNATURE = b"\x08\0\x90\x10LO\x0c\0" + PRODUCT_NAME.encode()  # the ManufacturerModelName element
READ_CHUNK_SIZE = 2**23


@dataclass
class WriteContext:
    """The inputs of one `write_outputs` call, and the intermediate values that its writers share."""

    result: AnalysisResult
    open_reader: Callable[[], SlideReader]
    laboratory: str
    checksums: dict[str, str] = field(default_factory=dict)  # of the files written so far, by name

    @cached_property
    def slide(self) -> SlideReader:
        return self.open_reader()

    @cached_property
    def panels(self) -> Panels:
        return draw_panels(self.result, self.slide)

    @cached_property
    def pdf(self) -> bytes:
        from lymph_dicom.outputs.report.pdf import render_pdf  # ReportLab is slow to import

        return render_pdf(self.result, self.slide, self.panels, self.laboratory)

    @property
    def dicom_slide(self) -> DicomReader:
        return cast(DicomReader, self.slide)


@dataclass(frozen=True)
class Writer:
    """How one output type is named, recognized and written."""

    file_name: str  # "{stem}" stands for the value in FILE_STEMS
    # Identifies a file of this product that no result.json records: release 0.1.0 kept no record,
    # and the JSON output is optional.
    signature: bytes
    write: Callable[[WriteContext, BinaryIO], object]
    has_content: Callable[[AnalysisResult], bool] = lambda result: True


def _write_dataset(
    build: Callable[[AnalysisResult, DicomReader], Dataset], context: WriteContext, file: BinaryIO
) -> None:
    build(context.result, context.dicom_slide).save_as(file)


def _write_encapsulated_pdf(context: WriteContext, file: BinaryIO) -> None:
    build_encapsulated_pdf(context.result, context.dicom_slide, context.pdf).save_as(file)


def _write_json(context: WriteContext, file: BinaryIO) -> None:
    summary = build_summary(context.result) | {"files": context.checksums}
    file.write(json.dumps(summary, indent=2).encode() + b"\n")


# JSON comes last because it records the other files.
WRITERS = {
    OutputType.SEG: Writer("seg.dcm", DICOM_SIGNATURE, partial(_write_dataset, build_seg)),
    OutputType.SR: Writer("sr.dcm", DICOM_SIGNATURE, partial(_write_dataset, build_sr)),
    OutputType.ANN: Writer(
        "ann.dcm",
        DICOM_SIGNATURE,
        partial(_write_dataset, build_ann),
        has_content=lambda result: len(result.objects.outlines) > 0,  # the standard allows no empty ANN
    ),
    OutputType.PDF: Writer("pdf.dcm", DICOM_SIGNATURE, _write_encapsulated_pdf),
    OutputType.MAP: Writer(
        "map.dcm",
        DICOM_SIGNATURE,
        partial(_write_dataset, build_parametric_map),
        has_content=lambda result: result.size_map is not None,
    ),
    OutputType.GEOJSON: Writer(
        "{stem}.geojson",
        b'{"type":"FeatureCollection","notes":',
        lambda context, file: write_geojson(context.result, file),
    ),
    OutputType.CSV: Writer(
        "{stem}.csv",
        b"id,region,region_origin,class,",
        lambda context, file: write_object_csv(context.result, file),
    ),
    OutputType.REGIONS: Writer(
        "regions.csv",
        b"region_number,region,origin,verdict,",
        lambda context, file: write_region_csv(context.result, file),
    ),
    OutputType.PICTURE: Writer(
        "picture.png",
        SOFTWARE_CHUNK,
        lambda context, file: file.write(render_png(context.result, context.panels)),
    ),
    OutputType.REPORT: Writer(
        "report.pdf", f"/Author ({PRODUCT_NAME})".encode(), lambda context, file: file.write(context.pdf)
    ),
    OutputType.JSON: Writer("result.json", b'"fields_chosen_automatically"', _write_json),
}
OUTPUT_TYPES_BY_FILE_NAME = {
    writer.file_name.format(stem=stem): output_type
    for output_type, writer in WRITERS.items()
    for stem in FILE_STEMS.values()
}


def get_output_type(path: Path) -> OutputType:
    """Return the type of a file that `write_outputs` wrote to `path`."""
    return OUTPUT_TYPES_BY_FILE_NAME[path.name]


def write_outputs(
    result: AnalysisResult,
    output_directory: Path,
    outputs: Iterable[str] | None = None,
    *,
    slide: SlideReader | None = None,
    laboratory: str = "",
) -> list[Path]:
    """Write `outputs` (default: all) into `output_directory`, and return the paths written.

    The files of an earlier result are replaced or deleted, so that a directory never mixes two slides.
    Any other file is left unchanged. DICOM outputs are skipped if the slide is not DICOM. Without
    `slide`, the result's slide is reopened if an output needs its pixels or headers. `laboratory` is
    the header of the PDF: the laboratory's name, optionally followed by address lines.
    """
    requested_types = parse_output_types(outputs)
    writers = {
        output_directory / writer.file_name.format(stem=FILE_STEMS[result.objects.kind]): writer
        for output_type, writer in WRITERS.items()
        if output_type in requested_types
        and writer.has_content(result)
        and (result.slide.instance_uids or not output_type.is_dicom)
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    earlier_paths = _find_earlier_outputs(output_directory)
    for path in writers:
        if path.exists() and path not in earlier_paths:
            raise LymphDicomError(
                f"{path} is not an unmodified output of {PRODUCT_NAME} and would be overwritten. "
                "Move the file, or choose another output directory.",
                parameter="output_directory",
            )
    with ExitStack() as stack:  # no file is renamed until all are written
        context = WriteContext(result, lambda: slide or stack.enter_context(result.slide.open()), laboratory)
        for path, writer in writers.items():
            file = stack.enter_context(open_atomic_writer(path))
            writer.write(context, file)
            context.checksums[path.name] = _compute_checksum(file)
    for path in earlier_paths - writers.keys():
        path.unlink(missing_ok=True)
    return list(writers)


def _find_earlier_outputs(directory: Path) -> set[Path]:
    """Return the files in `directory` that an earlier result consists of."""
    checksums = _read_recorded_checksums(directory / WRITERS[OutputType.JSON].file_name)
    paths = set()
    for file_name, output_type in OUTPUT_TYPES_BY_FILE_NAME.items():
        if (path := directory / file_name).is_file():
            with path.open("rb") as file:
                if file_name in checksums:
                    is_output = _compute_checksum(file) == checksums[file_name]
                else:
                    is_output = WRITERS[output_type].signature in file.read(READ_CHUNK_SIZE)
            if is_output:
                paths.add(path)
    return paths


def _read_recorded_checksums(summary_path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(summary_path.read_bytes())["files"])
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def _compute_checksum(file: BinaryIO) -> str:
    file.seek(0)
    checksum = 0
    while chunk := file.read(READ_CHUNK_SIZE):
        checksum = crc32(chunk, checksum)
    return f"crc32:{checksum:08x}"
