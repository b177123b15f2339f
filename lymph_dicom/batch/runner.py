"""Runs a batch on the public API, and writes its tables."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lymph_dicom import __version__, api
from lymph_dicom.analyses.base import AnalysisConfig, ProgressCallback, ignore_progress
from lymph_dicom.analyses.registry import get_analysis_spec, load_analysis, load_tumour_map
from lymph_dicom.batch.inputs import BatchItem, list_batch_items
from lymph_dicom.errors import LymphDicomError, SettingsError
from lymph_dicom.outputs.records import Record, flatten_regions, flatten_summary, write_records
from lymph_dicom.outputs.types import OutputType, parse_output_types
from lymph_dicom.slides.formats import list_slide_files
from lymph_dicom.utils.files import list_files

SLIDES_DIRECTORY = "slides"
FINGERPRINT_NAME = "inputs.sha256"
RESULTS_NAME, REGIONS_NAME = "results.csv", "regions.csv"
DEFAULT_MAX_WORKERS = 8  # Each concurrent slide holds its own tiles and nuclei in memory.


@dataclass(frozen=True)
class BatchResult:
    """The tables of a batch, as records that `pandas.DataFrame` accepts.

    Attributes
    ----------
    slides : list of dict
        The rows of results.csv. `error` is empty if the slide has a result.
    regions : list of dict
        The rows of regions.csv.
    reused_count : int
        The number of slides whose result of an earlier batch was still valid.
    """

    slides: list[Record]
    regions: list[Record]
    reused_count: int


@dataclass(frozen=True)
class _Outcome:
    summary: Mapping[str, Any] | None = None
    error: str = ""
    is_reused: bool = False


def analyze_batch(
    source: api.PathLike,
    output_directory: api.PathLike,
    *,
    analysis: str = "nuclear-size",
    model: api.PathLike | None = None,
    profile: api.PathLike = "default",
    mpp: float | None = None,
    species: str | None = None,
    default_species: str = "dog",
    roi_labels: str | Sequence[str] = (),
    parameters: Mapping[str, Any] | None = None,
    tumour_model: api.PathLike | None = None,
    outputs: Collection[str] = ("csv",),
    workers: int | None = None,
    progress: ProgressCallback | None = None,
) -> BatchResult:
    """Analyze every slide of a directory or manifest, as `lymph-dicom batch` does.

    An invalid slide gets an `error` and does not stop the others. A result in `output_directory` is
    reused if its files, options, model, profile and software version are unchanged.

    Parameters
    ----------
    source : path
        A directory, which is searched recursively, or a CSV manifest with the column `image` and
        optionally `roi`, `roi_label`, `mpp` and `species`. Its other columns are copied to the results.
    output_directory : path
        Receives results.csv, regions.csv and a directory per slide under slides/.
    analysis, model, profile, mpp, species, default_species, roi_labels, parameters, tumour_model
        As in `analyze`. A value in the manifest takes precedence.
    outputs : list of str
        The outputs of each slide, as in `write_outputs`. result.json is always written.
    workers : int, optional
        The number of slides to analyze concurrently. By default one per core, at most 8.
    progress : callable, optional
        Called with the completed and the total number of slides.

    Returns
    -------
    BatchResult

    Raises
    ------
    SlideError, ManifestError, ModelError, SettingsError
        If `source`, the model or profile, or another argument is invalid for the whole batch.
    """
    directory = Path(output_directory)
    _validate_output_directory(directory, Path(source))
    output_types = sorted({OutputType.JSON, *parse_output_types(outputs)})
    items = list_batch_items(Path(source), directory)
    # Loading here validates the models, and caches them before the threads need them.
    metadata = load_analysis(AnalysisConfig(analysis, Path(model) if model else None, str(profile))).method
    get_analysis_spec(analysis).parse_parameters(parameters or {})
    if tumour_model:
        load_tumour_map(Path(tumour_model))
    arguments = {
        "analysis": analysis,
        "model": model,
        "profile": profile,
        "mpp": mpp,
        "species": species,
        "default_species": default_species,
        "roi_labels": roi_labels,
        "parameters": parameters,
        "tumour_model": tumour_model,
    }
    other_models = [tumour_model, *(parameters or {}).values()]
    model_files = _read_file_stats(
        [Path(path) for path in other_models if isinstance(path, str | os.PathLike)]
    )
    method = __version__, metadata.model_sha256, metadata.profile, model_files, output_types

    def process_item(item: BatchItem, slide_directory: Path) -> _Outcome:
        return _process_item(item, slide_directory, arguments | dict(item.overrides), output_types, method)

    (directory / SLIDES_DIRECTORY).mkdir(parents=True, exist_ok=True)
    slide_directories = [directory / SLIDES_DIRECTORY / name for name in _iter_directory_names(items)]
    # Threads share one loaded model; inference, decoding and OpenCV release the GIL.
    pool = ThreadPoolExecutor(workers or min(len(os.sched_getaffinity(0)), DEFAULT_MAX_WORKERS))
    try:
        futures = [pool.submit(process_item, *task) for task in zip(items, slide_directories, strict=True)]
        for completed_count, _ in enumerate(as_completed(futures), start=1):
            (progress or ignore_progress)(completed_count, len(items))
    finally:
        pool.shutdown(cancel_futures=True)  # After an interrupt, only the slides in progress are completed.
    return _write_tables(directory, items, slide_directories, [future.result() for future in futures])


def _validate_output_directory(directory: Path, source: Path) -> None:
    is_earlier_batch = any((directory / SLIDES_DIRECTORY).glob(f"*/{FINGERPRINT_NAME}"))
    if directory.resolve() == source.resolve():
        raise SettingsError(f"The output directory must differ from {source}.", parameter="output_directory")
    for path in (directory / RESULTS_NAME, directory / REGIONS_NAME):
        if path.exists() and (path.samefile(source) or not is_earlier_batch):
            raise SettingsError(
                f"{path} would be overwritten. Move it, or choose another output directory.",
                parameter="output_directory",
            )


def _iter_directory_names(items: Sequence[BatchItem]) -> Iterator[str]:
    """Yield a unique name per item that does not change when other slides are added or removed."""
    occurrences = Counter[str]()
    for item in items:
        occurrences[item.name] += 1
        digest = hashlib.sha256(repr((item.name, occurrences[item.name])).encode()).hexdigest()
        yield re.sub(r"\W+", "-", Path(item.name).stem)[:48] + f"-{digest[:10]}"


def _process_item(
    item: BatchItem, directory: Path, arguments: Mapping[str, Any], outputs: Sequence[str], method: object
) -> _Outcome:
    """Reuse the result in `directory` if its fingerprint matches, or else analyze `item`."""
    fingerprint_path, summary_path = directory / FINGERPRINT_NAME, directory / "result.json"
    try:
        directory.mkdir(exist_ok=True)
        fingerprint_path.touch()
        if item.error:
            raise LymphDicomError(item.error)
        mpp = arguments["mpp"]
        with api.open_slide(item.slide_paths, mpp=mpp) as slide:
            slide_files = [file for path in slide.paths for file in list_slide_files(path)]
            inputs = repr((method, arguments, _read_file_stats([*slide_files, *item.roi_paths])))
            if fingerprint_path.read_text() == _compute_fingerprint(inputs, directory):
                return _Outcome(json.loads(summary_path.read_bytes()), is_reused=True)
            result = api.analyze(slide, item.roi_paths, **arguments)
            api.write_outputs(result, directory, outputs=outputs, slide=slide)
        fingerprint_path.write_text(_compute_fingerprint(inputs, directory))
        return _Outcome(json.loads(summary_path.read_bytes()))
    except (LymphDicomError, OSError) as error:
        return _Outcome(error=str(error))
    except Exception as error:  # A decoder's unexpected exception must not discard the other slides.
        return _Outcome(error=f"Unexpected {type(error).__name__}: {error}")


def _read_file_stats(paths: Sequence[Path]) -> list[tuple[str, int, int]]:
    """Return the name, size and modification time of `paths`, expanding directories."""
    files = [file for path in paths for file in list_files(path)]
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]


def _compute_fingerprint(inputs: str, directory: Path) -> str:
    """Hash `inputs` with the output files' metadata, so that a deleted or modified output is rewritten."""
    output_paths = sorted(path for path in directory.iterdir() if path.name != FINGERPRINT_NAME)
    return hashlib.sha256(repr((inputs, _read_file_stats(output_paths))).encode()).hexdigest()


def _write_tables(
    directory: Path,
    items: Sequence[BatchItem],
    slide_directories: Sequence[Path],
    outcomes: Sequence[_Outcome],
) -> BatchResult:
    slides, regions = [], []
    for item, slide_directory, outcome in zip(items, slide_directories, outcomes, strict=True):
        record: Record = {"image": item.name, "verdict": None, "error": outcome.error}
        if summary := outcome.summary:
            record |= {key: summary[key] for key in ("verdict", "reason", "provisional")}
            record |= flatten_summary(summary)
            record |= {"roi": "; ".join(path.name for path in item.roi_paths)}
            record |= {"analysis": summary["analysis"], "model": summary["model"]["name"]}
            record |= {"model_sha256": summary["model"]["sha256"], "profile": summary["profile"]}
            record |= {
                "version": summary["version"],
                "directory": f"{SLIDES_DIRECTORY}/{slide_directory.name}",
            }
            regions += [{"image": item.name, **region} for region in flatten_regions(summary)]
        slides.append(record)
    result_columns = {column for record in slides for column in record}
    for item, record in zip(items, slides, strict=True):
        for column, value in item.extra_cells.items():
            record[f"manifest_{column}" if column in result_columns else column] = value
    write_records(directory / RESULTS_NAME, slides)
    write_records(directory / REGIONS_NAME, regions)
    return BatchResult(slides, regions, sum(outcome.is_reused for outcome in outcomes))
