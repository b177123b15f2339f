"""The public Python API. The command line and the service's workers call these same functions."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lymph_dicom import pipeline
from lymph_dicom.analyses.base import AnalysisConfig, AnalysisInput, ProgressCallback, ignore_progress
from lymph_dicom.analyses.registry import ANALYSES, AnalysisSpec, get_analysis_spec, load_analysis
from lymph_dicom.errors import RegionError, SlideError
from lymph_dicom.result import AnalysisResult, RunInfo
from lymph_dicom.roi import reader as roi_reader
from lymph_dicom.roi.types import Region, RegionSelection
from lymph_dicom.slides import factory
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.slides.info import SlideInfo
from lymph_dicom.slides.validation import validate_resolution

PathLike = str | os.PathLike[str]
SlideSource = PathLike | Sequence[PathLike] | SlideReader
RoiSource = PathLike | Iterable[PathLike] | Iterable[Region] | RegionSelection


def analyze(
    slide: SlideSource,
    rois: RoiSource = (),
    *,
    analysis: str = "nuclear-size",
    model: PathLike | None = None,
    profile: PathLike = "default",
    mpp: float | None = None,
    species: str | None = None,
    default_species: str = "dog",
    roi_labels: str | Sequence[str] = (),
    parameters: Mapping[str, Any] | None = None,
    tumour_model: PathLike | None = None,
    companion: SlideSource | None = None,
    companion_mpp: float | None = None,
    classify_without_roi: bool = True,
    run: RunInfo | None = None,
    progress: ProgressCallback | None = None,
) -> AnalysisResult:
    """Analyze one slide, as `lymph-dicom analyze` does.

    Parameters
    ----------
    slide : path, list of paths or SlideReader
        A DICOM file or directory, a vendor slide, an image file, or an open reader, which stays open.
    rois : path, list of paths or list of Region, optional
        ROI files, oldest first, or regions. By default the regions are selected automatically.
    analysis : str
        A name from `list_analyses`.
    model : path, optional
        A model directory written by `lymph-dicom train`.
    profile : str or path
        The name of a built-in profile, or a file written by `lymph-dicom calibrate`.
    mpp : float, optional
        The pixel spacing in µm. Overrides the value in the file; required if the file has none.
    species : str, optional
        Overrides the species in the slide's header.
    default_species : str
        Applies if neither `species` nor the header gives one.
    roi_labels : str or list of str, optional
        Use only the regions of the ROI files that have one of these labels.
    parameters : dict, optional
        Inputs specific to `analysis`, such as `{"markers": {"CD8": True}}` for morphometry.
    tumour_model : path, optional
        A skin-tumour model. Automatic fields are then selected inside its tumour map.
    companion : path, list of paths or SlideReader, optional
        The immunostained slide of the same block, for an analysis that accepts one.
    companion_mpp : float, optional
        The pixel spacing of `companion` in µm.
    classify_without_roi : bool
        If false and there is no ROI, the result has measurements and the verdict "withheld".
    run : RunInfo, optional
        The run's number and key, from which output UIDs derive. By default a new run.
    progress : callable, optional
        Called with the completed and the total number of steps.

    Returns
    -------
    AnalysisResult
        An unclassifiable slide gives the verdict "indeterminate" with a reason, not an exception.

    Raises
    ------
    SlideError, RegionError, ModelError, SettingsError
        If the slide, an ROI, the model or profile, or another argument is invalid.
    """
    spec = get_analysis_spec(analysis)
    validated_parameters = spec.parse_parameters(parameters or {})
    if companion:
        spec.validate_companion()
    with ExitStack() as readers:
        reader = readers.enter_context(_open_source(slide, mpp))
        companion_reader = (
            readers.enter_context(_open_source(companion, companion_mpp)) if companion else None
        )
        loaded_analysis = load_analysis(
            AnalysisConfig(analysis, Path(model) if model else None, str(profile))
        )
        validate_resolution(reader, loaded_analysis.max_mpp)
        resolved_species, species_notes = pipeline.resolve_species(reader, species, default_species)
        user_selection = _resolve_rois(rois, reader, _to_list(roi_labels))
        selection = user_selection or pipeline.select_automatic_regions(
            reader.tolerate_corruption(),
            loaded_analysis,
            resolved_species,
            Path(tumour_model) if tumour_model else None,
        )
        return pipeline.execute_analysis(
            loaded_analysis,
            AnalysisInput(
                slide=reader,
                regions=selection.regions,
                species=resolved_species,
                progress=progress or ignore_progress,
                companion=companion_reader,
                parameters=validated_parameters,
            ),
            notes=(*selection.notes, *reader.notes, *species_notes),
            run=run or RunInfo(),
            withhold_class=not (
                classify_without_roi or user_selection or validated_parameters.confirms_disease
            ),
        )


def open_slide(path: PathLike | Sequence[PathLike], *, mpp: float | None = None) -> SlideReader:
    """Open a slide for reading.

    Parameters
    ----------
    path : path or list of paths
        A vendor slide, an image file, or a DICOM file, directory or list of instances.
        For one DICOM file, the other levels of its scan are found in the same directory.
    mpp : float, optional
        The pixel spacing in µm. Overrides the value in the file; required if the file has none.

    Returns
    -------
    SlideReader
        A context manager with `read_region`, `levels` and `size_um`.

    Raises
    ------
    SlideError
        If the slide cannot be read, or its pixel spacing is missing or implausible.
    """
    return factory.open_slide([Path(item) for item in _to_list(path)], mpp)


def read_regions(
    paths: PathLike | Sequence[PathLike], slide: SlideReader, *, labels: str | Sequence[str] = ()
) -> list[Region]:
    """Read ROI files of any supported format.

    Parameters
    ----------
    paths : path or list of paths
        ROI files, oldest first.
    slide : SlideReader
        The slide that they annotate.
    labels : str or list of str, optional
        Return only the regions that have one of these labels.

    Returns
    -------
    list of Region
        Each has a `label` and a Shapely polygon `shape_um`, clipped to the image.

    Raises
    ------
    RegionError
        If a file cannot be read, annotates another slide or contains no region.
    """
    return list(
        roi_reader.read_regions([Path(path) for path in _to_list(paths)], slide, _to_list(labels)).regions
    )


def segment_nuclei(image: ArrayLike, *, mpp: float, model: PathLike | None = None) -> NDArray[np.int32]:
    """Segment the nuclei in an H&E image.

    Parameters
    ----------
    image : array_like
        8-bit RGB pixels with shape (height, width, 3). It is not modified.
    mpp : float
        The pixel spacing in µm, at most 0.6.
    model : path, optional
        A model directory written by `lymph-dicom train nuclei`, or a StarDist directory.

    Returns
    -------
    numpy.ndarray
        A label image with shape (height, width): 0 for background, and 1, 2, ... for the nuclei.

    Raises
    ------
    SlideError, ModelError
        If `image` or `mpp`, or `model`, is invalid.
    """
    from lymph_dicom.segmentation.base import load_segmenter
    from lymph_dicom.segmentation.label_images import segment_image

    pixels = np.asarray(image)
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        raise SlideError(
            f"image must be uint8 with shape (height, width, 3), got {pixels.dtype} {pixels.shape}.",
            parameter="image",
        )
    return segment_image(pixels, mpp, load_segmenter(Path(model) if model else None))


def write_outputs(
    result: AnalysisResult,
    output_directory: PathLike,
    *,
    outputs: str | Collection[str] | None = None,
    slide: SlideReader | None = None,
    laboratory: str = "",
) -> list[Path]:
    """Write the output files of a result, replacing an earlier result in the directory.

    Parameters
    ----------
    result : AnalysisResult
        The result of `analyze` or `load_result`.
    output_directory : path
        Created if it does not exist. A file that lymph-dicom did not write is never replaced.
    outputs : str or list of str, optional
        Output names such as "sr" and "csv". By default all; DICOM outputs need a DICOM slide.
    slide : SlideReader, optional
        The analyzed slide. By default it is reopened if an output needs its pixels or header.
    laboratory : str, optional
        The header of the PDF report: the laboratory's name, then address lines.

    Returns
    -------
    list of pathlib.Path
        The files that were written.
    """
    from lymph_dicom.outputs import writer

    return writer.write_outputs(
        result,
        Path(output_directory),
        None if outputs is None else _to_list(outputs),
        slide=slide,
        laboratory=laboratory,
    )


def save_result(result: AnalysisResult, path: PathLike) -> None:
    """Save a complete result as a NumPy .npz file, which later releases can load.

    Parameters
    ----------
    result : AnalysisResult
        The result to save.
    path : path
        The file to write atomically.
    """
    from lymph_dicom.outputs import serialization

    serialization.save_result(result, Path(path))


def load_result(path: PathLike, slide: SlideReader | None = None) -> AnalysisResult:
    """Load a result that `save_result` or the service wrote. Nothing is unpickled.

    Parameters
    ----------
    path : path
        The .npz file.
    slide : SlideReader, optional
        The analyzed slide, if its files have moved or the result does not record them.

    Returns
    -------
    AnalysisResult

    Raises
    ------
    LymphDicomError
        If the file is corrupt or from a later release, or `slide` is not the analyzed slide.
    """
    from lymph_dicom.outputs import serialization

    return serialization.load_result(Path(path), SlideInfo.from_reader(slide) if slide else None)


def list_analyses() -> list[AnalysisSpec]:
    """List the available analyses.

    Returns
    -------
    list of AnalysisSpec
        Each has a `name`, a pydantic `parameter_model` and `requires_model`.
    """
    return list(ANALYSES.values())


def _to_list(items: Any) -> list[Any]:
    """Wrap a single string, path or region in a list; convert any other iterable to a list."""
    return [items] if isinstance(items, str | os.PathLike | Region) else list(items)


def _open_source(source: SlideSource, mpp: float | None) -> AbstractContextManager[SlideReader]:
    """Open `source`. A reader that the caller opened is not closed on exit."""
    if not isinstance(source, SlideReader):
        return open_slide(source, mpp=mpp)
    if mpp is not None and mpp != source.override_mpp:
        raise SlideError(f"mpp={mpp} cannot apply to an open reader. Pass it to open_slide.", parameter="mpp")
    return nullcontext(source)


def _resolve_rois(rois: RoiSource, slide: SlideReader, labels: Sequence[str]) -> RegionSelection | None:
    """Return the regions that `rois` specifies, or None if it is empty."""
    if isinstance(rois, RegionSelection):
        return rois
    items = _to_list(rois)
    if not items:
        return None
    if not any(isinstance(item, Region) for item in items):
        return roi_reader.read_regions([Path(item) for item in items], slide, labels)
    if labels or not all(isinstance(item, Region) for item in items):
        raise RegionError(
            "Region objects in rois cannot be combined with paths or roi_labels.", parameter="rois"
        )
    return RegionSelection(tuple(pipeline.clip_region(region, slide) for region in items))
