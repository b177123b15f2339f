"""The functions that run in a worker process. They read and write files, and never use the database."""

import errno
import logging
import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from pydicom import dcmread

from lymph_dicom import api
from lymph_dicom.analyses.base import AnalysisConfig
from lymph_dicom.analyses.registry import load_analysis
from lymph_dicom.config.logging import configure_logging
from lymph_dicom.errors import LymphDicomError, RegionError
from lymph_dicom.outputs.text import ReviewAction, get_review_action
from lymph_dicom.outputs.types import OutputType
from lymph_dicom.outputs.writer import get_output_type
from lymph_dicom.result import AnalysisResult
from lymph_dicom.roi.errors import NoRegionSelectedError
from lymph_dicom.roi.reader import read_regions
from lymph_dicom.roi.types import RegionSelection
from lymph_dicom.service.jobs.messages import (
    RESULT_FILE_NAME,
    LoadedAnalysisInfo,
    OutputFile,
    RunRequest,
    RunResponse,
    StorageUnavailableError,
    UnexpectedRunError,
)
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.slides.factory import open_slide
from lymph_dicom.slides.resampling import LEVEL_TOLERANCE
from lymph_dicom.utils.text import format_person_name

REVIEW_PAGE_OUTPUTS = (
    OutputType.PICTURE,
    OutputType.REPORT,
    OutputType.CSV,
    OutputType.REGIONS,
    OutputType.GEOJSON,
)
STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)

log = logging.getLogger(__name__)


def describe_analyses(configs: Sequence[AnalysisConfig]) -> dict[AnalysisConfig, LoadedAnalysisInfo]:
    analyses = {config: load_analysis(config) for config in configs}
    return {
        config: LoadedAnalysisInfo(
            analysis.mpp * LEVEL_TOLERANCE, analysis.method.model_sha256, analysis.method.profile
        )
        for config, analysis in analyses.items()
    }


def load_models(configs: Sequence[AnalysisConfig], log_level: str) -> None:
    configure_logging(log_level)
    for config in configs:
        with suppress(LymphDicomError):  # each run that needs it fails with the same error
            load_analysis(config)


def execute_run(request: RunRequest) -> RunResponse:
    """Compute the result of `request`, and write and fsync its output files."""
    rejected_rois: dict[Path, str] = {}
    try:
        with open_slide(request.image_paths, request.options.mpp, include_sibling_files=False) as slide:
            slide.name = request.slide_name
            if request.reviewed_directory:
                saved_result = api.load_result(request.reviewed_directory / RESULT_FILE_NAME, slide)
                result = replace(saved_result, run=request.run_info)
            else:
                result = _analyze_slide(request, slide, rejected_rois)
            outputs = [*request.outputs, *REVIEW_PAGE_OUTPUTS]
            paths = api.write_outputs(
                result, request.output_directory, outputs=outputs, slide=slide, laboratory=request.laboratory
            )
        api.save_result(result, request.output_directory / RESULT_FILE_NAME)
        return RunResponse(
            metadata=result.method,
            headline=_format_headline(result),
            summary=result.to_dict(),
            regions=[(region, finding.verdict) for region, finding in result.regions],
            output_files=[_describe_output(path) for path in paths if get_output_type(path).is_dicom],
            rejected_rois=rejected_rois,
        )
    except LymphDicomError as error:
        error.args = (_replace_file_names(str(error), request),)
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in STORAGE_ERRNOS:
            raise StorageUnavailableError(str(error.strerror)) from None
        log.exception("A run failed unexpectedly")
        raise UnexpectedRunError(f"the worker raised an unexpected {type(error).__name__}") from None


def _analyze_slide(request: RunRequest, slide: SlideReader, rejected_rois: dict[Path, str]) -> AnalysisResult:
    config, options = request.analysis_config, request.options
    with ExitStack() as stack:
        companion = None
        if request.companion_paths:
            companion = stack.enter_context(open_slide(request.companion_paths, include_sibling_files=False))
        result = api.analyze(
            slide,
            _read_valid_regions(request, slide, rejected_rois) if request.roi_paths else (),
            analysis=config.analysis,
            model=config.model,
            profile=config.profile,
            species=options.species,
            default_species=options.default_species,
            roi_labels=options.roi_labels,
            parameters=options.parameters,
            tumour_model=options.tumour_model,
            companion=companion,
            classify_without_roi=options.classify_without_roi,
            run=request.run_info,
        )
    return replace(result, notes=tuple(_replace_file_names(note, request) for note in result.notes))


def _read_valid_regions(
    request: RunRequest, slide: SlideReader, rejected_rois: dict[Path, str]
) -> RegionSelection:
    """Read the ROIs, leaving out those that are invalid by themselves and adding them to `rejected_rois`.

    Separate ROI documents add up, so one invalid document would otherwise fail every later run.
    """
    paths, labels = request.roi_paths, request.options.roi_labels
    try:
        return read_regions(paths, slide, labels)
    except RegionError:
        for path in paths if len(paths) > 1 else ():
            try:
                with suppress(NoRegionSelectedError):  # it may be valid together with the others
                    read_regions([path], slide, labels)
            except RegionError as error:
                rejected_rois[path] = _replace_file_names(str(error), request)
        if len(rejected_rois) in (0, len(paths)):
            raise
    selection = read_regions([path for path in paths if path not in rejected_rois], slide, labels)
    notes = (f"An invalid ROI was not used. {message}" for message in rejected_rois.values())
    return replace(selection, notes=(*notes, *selection.notes))


def _format_headline(result: AnalysisResult) -> str:
    if not (verification := result.run.verification):
        return result.finding.headline
    action = get_review_action(result.verdict, verification.verdict)
    phrase = f"overruling {result.verdict}," if action == ReviewAction.OVERRULED else action
    return f"{verification.verdict}, {phrase} by {format_person_name(verification.observer)}"


def _replace_file_names(text: str, request: RunRequest) -> str:
    """Replace generated file names in `text` for display. A full path stays, so the file can be found."""
    return re.sub(r"(?<![/\w])\w+\.dcm", lambda match: request.display_names.get(match[0], match[0]), text)


def _describe_output(path: Path) -> OutputFile:
    header = dcmread(path, specific_tags=["SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID"])
    return OutputFile(
        output_type=get_output_type(path),
        path=path,
        sop_class_uid=str(header.SOPClassUID),
        sop_instance_uid=str(header.SOPInstanceUID),
        series_uid=str(header.SeriesInstanceUID),
        transfer_syntax_uid=str(header.file_meta.TransferSyntaxUID),
        size_bytes=path.stat().st_size,
    )
