"""The steps of an import that parse vendor files. They run in a worker process, since a decoder can crash."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from pydicom import Dataset

from lymph_dicom.config.logging import configure_logging
from lymph_dicom.errors import LymphDicomError, TransientError
from lymph_dicom.roi.transforms import require_dicom_slide
from lymph_dicom.roi.writer import build_roi_report_from_files
from lymph_dicom.service.imports.identity import SlideIdentity
from lymph_dicom.slides.conversion.converter import convert_slide
from lymph_dicom.slides.factory import open_slide


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Return every error to the parent. A traceback or a warning would put file content in the log."""
    configure_logging("error")
    try:
        yield
    except LymphDicomError:
        raise
    except OSError as error:
        raise TransientError(f"A file cannot be read or written: {error.strerror}.") from None
    except Exception as error:
        raise LymphDicomError(f"The file cannot be read ({type(error).__name__}).") from None


def convert_slide_file(path: Path, output_directory: Path, identity: SlideIdentity) -> list[Path]:
    with _translate_errors():
        return convert_slide(path, output_directory, **asdict(identity))


def convert_roi_files(
    roi_paths: Sequence[Path], image_paths: Sequence[Path], include_sibling_files: bool
) -> Dataset:
    """Return an SR with the shapes of `roi_paths`, which were drawn on the DICOM slide `image_paths`."""
    with _translate_errors(), open_slide(image_paths, include_sibling_files=include_sibling_files) as slide:
        return build_roi_report_from_files(require_dicom_slide(slide), roi_paths)
