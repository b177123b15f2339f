"""Nuclear size classification of lymphoma on whole-slide images.

The names in `__all__` are the public API; every other module is internal. They are imported on first
use, so that `import lymph_dicom` and the command line start immediately.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from lymph_dicom.errors import (
    LymphDicomError,
    ManifestError,
    ModelError,
    NotFoundError,
    RegionError,
    SettingsError,
    SlideError,
    TransientError,
)

if TYPE_CHECKING:
    from lymph_dicom.api import (
        AnalysisResult,
        SlideReader,
        analyze,
        list_analyses,
        load_result,
        open_slide,
        read_regions,
        save_result,
        segment_nuclei,
        write_outputs,
    )
    from lymph_dicom.batch.runner import BatchResult, analyze_batch
    from lymph_dicom.slides.conversion.converter import convert_slide

__version__ = "0.2.0"

# Written into every DICOM result, so that the service recognizes one that a PACS sends back.
PRODUCT_NAME = "lymph-dicom"

__all__ = [
    "AnalysisResult",
    "BatchResult",
    "LymphDicomError",
    "ManifestError",
    "ModelError",
    "NotFoundError",
    "RegionError",
    "SettingsError",
    "SlideError",
    "SlideReader",
    "TransientError",
    "analyze",
    "analyze_batch",
    "convert_slide",
    "list_analyses",
    "load_result",
    "open_slide",
    "read_regions",
    "save_result",
    "segment_nuclei",
    "write_outputs",
]

# The public names that `api` does not define.
_MODULES = {
    "BatchResult": "batch.runner",
    "analyze_batch": "batch.runner",
    "convert_slide": "slides.conversion.converter",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"lymph_dicom.{_MODULES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
