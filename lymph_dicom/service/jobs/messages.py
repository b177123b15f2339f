"""The messages between the service and a worker process. It imports no analysis library."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lymph_dicom.analyses.base import AnalysisConfig
from lymph_dicom.errors import TransientError
from lymph_dicom.outputs.types import OutputType
from lymph_dicom.result import AnalysisMetadata, RunInfo
from lymph_dicom.roi.types import Region
from lymph_dicom.service.jobs.options import RunOptions

RESULT_FILE_NAME = "result.npz"


class UnexpectedRunError(TransientError):
    """An unexpected exception in the worker, which counts as a failed attempt."""


class StorageUnavailableError(TransientError):
    """The outputs cannot be written at present, which does not count as a failed attempt."""


@dataclass(frozen=True)
class LoadedAnalysisInfo:
    fine_mpp: float  # a finer level adds nothing to the analysis
    model_sha256: str
    profile: str


@dataclass(frozen=True)
class RunRequest:
    slide_name: str
    display_names: Mapping[str, str]  # by generated file name, which means nothing to a reader
    image_paths: Sequence[Path]
    roi_paths: Sequence[Path]
    companion_paths: Sequence[Path]
    analysis_config: AnalysisConfig
    options: RunOptions
    run_info: RunInfo
    outputs: Sequence[str]
    output_directory: Path  # exclusive to this attempt
    reviewed_directory: Path | None  # for a verification: the saved result to reissue, without an analysis
    laboratory: str = ""  # the header of the PDF report


@dataclass(frozen=True)
class OutputFile:
    output_type: OutputType
    path: Path
    sop_class_uid: str
    sop_instance_uid: str
    series_uid: str
    transfer_syntax_uid: str
    size_bytes: int


@dataclass(frozen=True)
class RunResponse:
    metadata: AnalysisMetadata
    headline: str
    summary: dict[str, Any]
    regions: Sequence[tuple[Region, str]]  # each with its verdict
    output_files: Sequence[OutputFile]  # the DICOM outputs
    rejected_rois: Mapping[Path, str]  # the invalid ROI documents that were left out, each with its error
