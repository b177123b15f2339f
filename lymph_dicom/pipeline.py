"""The steps of `api.analyze` that are the same for every analysis."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import shapely

from lymph_dicom.analyses.base import Analysis, AnalysisInput
from lymph_dicom.analyses.registry import get_analysis_spec, load_tumour_map
from lymph_dicom.errors import RegionError, SlideError
from lymph_dicom.reasons import Reason, ReasonCode
from lymph_dicom.result import INDETERMINATE, WITHHELD, AnalysisResult, Finding, RunInfo
from lymph_dicom.roi.field_sampling import select_fields, select_tissue
from lymph_dicom.roi.polygons import extract_polygons
from lymph_dicom.roi.types import Region, RegionOrigin, RegionSelection
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.slides.errors import CorruptSlideError
from lymph_dicom.slides.species import normalize_species

MAX_CORRUPT_FRACTION = 0.05  # of automatically selected regions; a user's region must be intact


def resolve_species(slide: SlideReader, override: str | None, default: str) -> tuple[str, list[str]]:
    """Return the species and notes for the result. Precedence: `override`, the header, `default`."""
    if override:
        species = normalize_species(override)
        if slide.species in (None, species):
            return species, []
        return species, [f"The species was given as {species}, although the slide states {slide.species}."]
    if slide.species:
        return slide.species, []
    species = normalize_species(default)
    return species, [f"No species is stated, so the default, {species}, applies."]


def select_automatic_regions(
    slide: SlideReader, analysis: Analysis, species: str, tumour_model: Path | None
) -> RegionSelection:
    """Select the regions of a run that has no ROI."""
    if analysis.selects_own_regions:
        return RegionSelection(())
    if tumour_model:
        return load_tumour_map(tumour_model).select_tumour_fields(slide, species)
    covers_all_tissue = get_analysis_spec(analysis.method.analysis).covers_all_tissue
    return select_tissue(slide) if covers_all_tissue else select_fields(slide)


def clip_region(region: Region, slide: SlideReader) -> Region:
    """Make a caller's `region` valid and clip it to the image."""
    shape_um = extract_polygons(shapely.make_valid(region.shape_um) & shapely.box(0, 0, *slide.size_um))
    if shape_um.is_empty:
        raise RegionError(f"The region '{region.label}' has no area inside {slide.name}.", parameter="rois")
    return region if shape_um.equals(region.shape_um) else replace(region, shape_um=shape_um)


def execute_analysis(
    analysis: Analysis,
    analysis_input: AnalysisInput,
    *,
    notes: Sequence[str],
    run: RunInfo,
    withhold_class: bool,
) -> AnalysisResult:
    """Run `analysis`, prepend `notes`, and with `withhold_class` remove every verdict."""
    if analysis_input.companion:
        _validate_same_patient(analysis_input.slide, analysis_input.companion)
    slide = analysis_input.slide
    if analysis_input.regions:  # otherwise the analysis needs the whole slide
        user_regions = [region for region in analysis_input.regions if region.origin is RegionOrigin.DRAWN]
        slide = slide.tolerate_corruption(outside=[region.shape_um for region in user_regions])
    result = analysis.run(replace(analysis_input, slide=slide))
    if slide.skipped_tiles_um:
        _validate_corrupt_fraction(slide, analysis_input.regions)
        notes = (*notes, f"Corrupt tiles were read as background ({len(slide.skipped_tiles_um):,}).")
    if withhold_class:
        regions = tuple((region, _withhold_class(finding)) for region, finding in result.regions)
        result = replace(result, finding=_withhold_class(result.finding), regions=regions, hot_spots=())
    return replace(result, notes=(*notes, *result.notes), run=run)


def _validate_corrupt_fraction(slide: SlideReader, regions: Sequence[Region]) -> None:
    """Raise CorruptSlideError if the skipped tiles cover too much of the automatically selected `regions`."""
    shape_um = shapely.union_all([region.shape_um for region in regions])
    fraction = (shape_um & shapely.union_all(list(slide.skipped_tiles_um))).area / shape_um.area
    if fraction > MAX_CORRUPT_FRACTION:
        raise CorruptSlideError(
            f"{slide.name} is damaged: {fraction:.0%} of the selected area cannot be decoded, over the limit "
            f"of {MAX_CORRUPT_FRACTION:.0%}. Copy the slide again, or draw an ROI on its intact part."
        )


def _validate_same_patient(slide: SlideReader, companion: SlideReader) -> None:
    if len({slide.patient_id, companion.patient_id} - {""}) > 1:
        raise SlideError(
            f"{companion.name} is of patient {companion.patient_id}, and {slide.name} of "
            f"{slide.patient_id}. Give a companion slide of the same block.",
            parameter="companion",
        )


def _withhold_class(finding: Finding) -> Finding:
    """Remove the class from `finding`. A reason that reveals no class, such as blur, is still reported."""
    if finding.verdict == INDETERMINATE and finding.reason_code and not finding.reason_code.reveals_class:
        return finding.to_indeterminate(Reason(finding.reason_code, finding.reason))
    reason = Reason(ReasonCode.NO_ROI, "nobody has marked a region on this slide")
    return replace(
        finding.to_indeterminate(reason), verdict=WITHHELD, headline=f"Class withheld: {reason.text}"
    )
