"""The nuclear-size analysis: the size class of each region and of the slide, hot spots and mitoses."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import shapely

from lymph_dicom.analyses.base import AnalysisConfig, AnalysisInput
from lymph_dicom.analyses.nuclear_size.classification import CLASSES
from lymph_dicom.analyses.nuclear_size.exclusion import Exclusions
from lymph_dicom.analyses.nuclear_size.mitotic_count import count_mitoses
from lymph_dicom.analyses.nuclear_size.nucleus_table import DIAMETER, NucleusTable
from lymph_dicom.analyses.nuclear_size.parameters import NuclearSizeParameters
from lymph_dicom.analyses.nuclear_size.profile import SizeThresholds, VoteRule, load_profile
from lymph_dicom.analyses.nuclear_size.refinement import refine_samples
from lymph_dicom.analyses.nuclear_size.sampling import SamplingPlan
from lymph_dicom.analyses.nuclear_size.scan import SlideScan
from lymph_dicom.analyses.nuclear_size.size_map import compute_size_map, find_hot_spots
from lymph_dicom.analyses.nuclear_size.summary import (
    add_excluded_fraction,
    add_hot_spots,
    add_region_disagreement,
)
from lymph_dicom.reasons import Reason, ReasonCode
from lymph_dicom.result import AnalysisMetadata, AnalysisResult, Histogram
from lymph_dicom.segmentation import mitoses
from lymph_dicom.segmentation.base import MAX_SEGMENTATION_MPP
from lymph_dicom.segmentation.mitoses import MitosisClassifier
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.slides.info import SlideInfo
from lymph_dicom.tissue.lymphoid import LymphoidClassifier

RULE_NOTES = {
    VoteRule.COUNT: "It counts all nuclei, not only neoplastic ones.",
    VoteRule.AREA: "It is the class whose nuclei, neoplastic or not, cover the most area.",
}


class NuclearSize:
    max_mpp = MAX_SEGMENTATION_MPP
    selects_own_regions = False

    def __init__(self, config: AnalysisConfig) -> None:
        self.profile = load_profile(config.profile)
        self.segmenter = self.profile.select_segmenter(config.model)
        self.lymphoid_classifier = LymphoidClassifier.from_directory()
        self.mitosis_classifier = MitosisClassifier.from_directory()
        self.mpp = self.segmenter.mpp
        self.method = AnalysisMetadata(
            analysis="nuclear-size",
            title="Nuclear size class",
            classes=CLASSES,
            model_name=self.segmenter.name,
            model_sha256=self.segmenter.sha256,
            profile=self.profile.identity,
        )

    def run(self, analysis_input: AnalysisInput) -> AnalysisResult:
        species = analysis_input.species
        notes = [f"This is a nuclear size class, not a diagnosis. {RULE_NOTES[self.profile.vote]}"]
        # A species that the profile lacks gets no class, but its nuclei are still measured and counted.
        thresholds, species_reason = self.profile.species.get(species.casefold()), None
        if thresholds is None:
            fallback_species, thresholds = next(iter(self.profile.species.items()))
            species_reason = Reason(
                ReasonCode.UNSUPPORTED_SPECIES, f"the profile has no cut-offs for the species '{species}'"
            )
            notes.append(
                f"Counts and shares use the cut-offs for {fallback_species}. Calibrate to add this species."
            )
        elif not thresholds.fitted:
            notes.append("The cut-offs have not been fitted to this laboratory's cases.")

        parameters = NuclearSizeParameters.model_validate(dict(analysis_input.parameters))
        scan = self._create_scan(analysis_input.slide, parameters, notes)
        method = replace(self.method, parameters=self._format_parameters(species, thresholds, scan))
        plan = SamplingPlan.from_regions(analysis_input.regions)
        nuclei = scan.scan_area(plan.voting_um, analysis_input.progress)
        exclusions = Exclusions.from_scan(scan, plan)
        table = NucleusTable(
            nuclei,
            len(nuclei),
            analysis_input.regions,
            plan,
            exclusions,
            thresholds,
            self.profile.vote,
            species_reason,
        )
        if plan.is_sampled and not table.slide_reason:
            table = refine_samples(table, scan, analysis_input.progress)
        return _build_result(table, scan, method, notes)

    def _create_scan(
        self, slide: SlideReader, parameters: NuclearSizeParameters, notes: list[str]
    ) -> SlideScan:
        """Select the classifiers that apply to `slide`, and append to `notes` why any does not."""
        scan = SlideScan(slide, self.segmenter, self.lymphoid_classifier, self.mitosis_classifier)
        if parameters.lymphoid:
            scan.lymphoid_classifier = None
            notes.append("A pathologist stated that the tissue is lymphoid, so this was not checked.")
        elif parameters.tissue_model:
            scan.lymphoid_classifier = LymphoidClassifier.from_directory(parameters.tissue_model)
        slide_mpp = max(slide.levels[0].mpp_x, slide.levels[0].mpp_y)
        if slide_mpp > mitoses.MAX_SLIDE_MPP or self.mpp != mitoses.MODEL_MPP:
            scan.mitosis_classifier = None
            notes.append(
                f"No mitotic count: it is validated only at {mitoses.MAX_SLIDE_MPP:g} µm/px or finer, "
                f"and this slide was analyzed at {max(slide_mpp, self.mpp):.2g} µm/px."
            )
        elif parameters.mitosis_model:
            scan.mitosis_classifier = MitosisClassifier.from_directory(parameters.mitosis_model)
        return scan

    def _format_parameters(self, species: str, thresholds: SizeThresholds, scan: SlideScan) -> dict[str, str]:
        classifier = scan.lymphoid_classifier
        parameters = {
            "species": species,
            "reference_um": f"{thresholds.reference_um:.2f}",
            "cut_offs_um": ", ".join(f"{cut_off:.2f}" for cut_off in thresholds.cut_offs_um),
            "vote": self.profile.vote.value,
            "tissue": f"checked by {classifier.name}@{classifier.sha256:.12}"
            if classifier
            else "stated lymphoid",
        }
        if record := thresholds.calibration:
            parameters["calibration"] = (
                f"{record.case_count} cases, {record.date}; held-out accuracy {record.accuracy:.0%}, "
                f"lower bound {record.accuracy_lower_bound:.0%}"
            )
        return parameters


def _build_result(
    table: NucleusTable, scan: SlideScan, method: AnalysisMetadata, notes: Sequence[str]
) -> AnalysisResult:
    size_map = compute_size_map(table)
    hot_spots = find_hot_spots(table, size_map)
    table = table.filter_refined(shapely.union_all([hot_spot.shape_um for hot_spot in hot_spots]))
    region_findings = table.summarize_regions()
    finding = add_hot_spots(add_region_disagreement(table.slide_finding, region_findings), hot_spots)
    voting_um = table.plan.voting_um
    return AnalysisResult(
        slide=SlideInfo.from_reader(scan.slide),
        method=method,
        finding=add_excluded_fraction(
            finding, (voting_um & table.exclusions.excluded_um).area / voting_um.area
        ),
        regions=tuple(zip(table.regions, region_findings, strict=True)),
        objects=table.build_detections(),
        notes=(*notes, *table.plan.list_notes(), *_list_check_notes(table, scan)),
        histogram=Histogram(DIAMETER, table.thresholds.cut_offs_um),
        size_map=size_map,
        hot_spots=hot_spots,
        mitoses=count_mitoses(table, scan),
        excluded_areas=table.exclusions.areas,
    )


def _list_check_notes(table: NucleusTable, scan: SlideScan) -> Iterator[str]:
    if table.slide_reason:
        if scan.mitosis_classifier:
            yield f"No mitotic count: {table.slide_reason.text}."
        return
    yield from table.exclusions.list_notes(table.plan.voting_um)
    if labels := [
        region.label for region, reason in zip(table.regions, table.region_reasons, strict=True) if reason
    ]:
        yield f"Left out of the slide's vote for failing a quality check: {', '.join(dict.fromkeys(labels))}."
