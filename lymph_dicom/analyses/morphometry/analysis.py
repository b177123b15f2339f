"""Measures the 28 features of each field, and classifies the slide if there is a model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from lymph_dicom.analyses.base import AnalysisConfig, AnalysisInput
from lymph_dicom.analyses.common.regions import (
    Indices,
    find_objects_by_region,
    merge_region_shapes,
)
from lymph_dicom.analyses.common.trained_model import ModelSettings, TrainedModel, format_training_command
from lymph_dicom.analyses.common.voting import (
    BORDERLINE_MARGIN,
    EXCLUDED,
    build_categories,
    build_class_percentages,
    format_headline,
    vote_by_region,
)
from lymph_dicom.analyses.morphometry.classifier import (
    MARKER_TREES_FILE_NAME,
    TREES_FILE_NAME,
    Pooling,
    TreeClassifier,
    append_markers,
    predict_pooled,
)
from lymph_dicom.analyses.morphometry.field_features import (
    FEATURES,
    MIN_FIELD_NUCLEUS_COUNT,
    PAPER_MPP,
    Features,
    MeasuredNuclei,
)
from lymph_dicom.analyses.morphometry.nucleus_features import ATTRIBUTES
from lymph_dicom.analyses.morphometry.parameters import MorphometryParameters
from lymph_dicom.reasons import Reason, ReasonCode
from lymph_dicom.result import (
    INDETERMINATE,
    AnalysisMetadata,
    AnalysisResult,
    Detections,
    Finding,
    Histogram,
    Quantity,
)
from lymph_dicom.roi.types import Region
from lymph_dicom.segmentation.base import MAX_SEGMENTATION_MPP, load_segmenter
from lymph_dicom.slides.info import SlideInfo
from lymph_dicom.tissue.tile_quality import CELL_UM

TITLE = "Nuclear morphometry"
# A model contains a copy of its segmenter, since each segmenter outlines nuclei differently.
SEGMENTER_DIRECTORY_NAME = "segmenter"
MEASURED = "measured"
LEADING_PROBABILITY = Quantity("leading_probability_percent", "Leading probability", "%")
FIELD_COUNT = Quantity("fields", "Fields averaged", "count")
AREA = ATTRIBUTES[3]
TOO_FEW_NUCLEI = Reason(
    ReasonCode.TOO_FEW_OBJECTS, f"too few nuclei (a field needs {MIN_FIELD_NUCLEUS_COUNT})"
)
NO_CLASSIFIER = Reason(ReasonCode.NO_MODEL, "the features were measured, but no classifier is trained")


class TreeSettings(ModelSettings):
    markers: tuple[str, ...] = ()  # if any, a second classifier takes them as inputs
    pooling: Pooling = "features"  # the default is for cards of release 0.1.0, which lack the key


class Morphometry:
    selects_own_regions = False

    def __init__(self, config: AnalysisConfig) -> None:
        self.model = TrainedModel(config, TreeSettings) if config.model else None
        self.segmenter = load_segmenter(self.model.path / SEGMENTER_DIRECTORY_NAME if self.model else None)
        self.mpp = self.segmenter.mpp
        if not self.model:
            self.max_mpp = MAX_SEGMENTATION_MPP
            self.method = AnalysisMetadata(
                config.analysis, TITLE, (), self.segmenter.name, self.segmenter.sha256
            )
            return
        settings, directory = self.model.settings, self.model.directory
        self.max_mpp = settings.max_mpp
        self.method = self.model.build_metadata(TITLE, settings.classes, {})
        self.classifier = self.marker_classifier = TreeClassifier(directory.get_file(TREES_FILE_NAME))
        if settings.markers:
            self.marker_classifier = TreeClassifier(directory.get_file(MARKER_TREES_FILE_NAME))

    def run(self, inputs: AnalysisInput) -> AnalysisResult:
        assert isinstance(inputs.parameters, MorphometryParameters)
        slide, regions = inputs.slide, inputs.regions
        mpp = self.model.settings.mpp if self.model else PAPER_MPP
        measured = MeasuredNuclei.from_slide(
            slide, merge_region_shapes(regions), self.segmenter, mpp, inputs.progress
        )
        nuclei = measured.nuclei
        markers, marker_notes = self._select_markers(inputs.parameters.markers)

        def build_finding(indices: Indices, scope: Sequence[Region]) -> Finding:
            counts = {MEASURED: int((measured.exclusions[indices] == "").sum())}
            return self._classify_fields(
                measured.compute_field_features(merge_region_shapes(scope), indices), counts, markers
            )

        model_issue = self.model.check_applicability(inputs.species) if self.model else None
        vote = vote_by_region(
            slide, regions, nuclei.centroid_um, (CELL_UM, CELL_UM), build_finding, model_issue
        )
        exclusions = np.where(vote.voting_mask, measured.exclusions, vote.exclusions)
        nucleus_counts = map(len, find_objects_by_region(regions, nuclei.centroid_um))
        marker_states = {name: "positive" if positive else "negative" for name, positive in markers.items()}
        training_hint = f"For a class, run: {format_training_command(self.method.analysis)}"
        return AnalysisResult(
            slide=SlideInfo.from_reader(slide),
            method=replace(self.method, parameters={**self.method.parameters, **marker_states}),
            finding=_add_excluded_count(vote.slide_finding, len(nuclei)),
            regions=tuple(
                (region, _add_excluded_count(finding, count))
                for (region, finding), count in zip(vote.region_findings, nucleus_counts, strict=True)
            ),
            objects=Detections(
                kind="nucleus",
                categories=(*build_categories([MEASURED]), EXCLUDED),
                outlines=nuclei.outlines,
                centroid_um=nuclei.centroid_um,
                category=(exclusions != "").astype(int),
                region=vote.region_indices,
                measurements=dict(zip(ATTRIBUTES, measured.attributes.T, strict=True)),
                exclusion=exclusions,
            ),
            notes=(
                "The features count all round nuclei, not only lymphocytes'.",
                *(self.model.notes if self.model else [training_hint]),
                *marker_notes,
                *vote.notes,
            ),
            histogram=Histogram(AREA, ()),
        )

    def _select_markers(self, markers: Mapping[str, bool]) -> tuple[dict[str, bool], list[str]]:
        """Return all of the model's markers or none of them, and a note on any unused `markers`."""
        names = self.model.settings.markers if self.model else ()
        selected = {name: markers[name] for name in names} if set(names) <= set(markers) else {}
        if unused := [name for name in markers if name not in selected]:
            expected = " and ".join(names) + " together" * (len(names) > 1) if names else "no markers"
            return selected, [f"{' and '.join(unused)} played no part, since the model takes {expected}."]
        return selected, []

    def _classify_fields(
        self, fields: Features, counts: dict[str, int], markers: Mapping[str, bool]
    ) -> Finding:
        finding = Finding(INDETERMINATE, "", counts, {})
        if not len(fields):
            return finding.to_indeterminate(TOO_FEW_NUCLEI)
        measurements = {
            **dict(zip(FEATURES, fields.mean(axis=0).tolist(), strict=True)),
            FIELD_COUNT: len(fields),
        }
        finding = replace(finding, measurements=measurements)
        if not self.model:
            return finding.to_indeterminate(NO_CLASSIFIER)

        classes = self.model.settings.classes
        classifier = self.marker_classifier if markers else self.classifier
        probabilities = predict_pooled(
            classifier.predict_probabilities,
            append_markers(fields, markers, list(markers)),
            self.model.settings.pooling,
        )
        second, first = np.sort(probabilities)[-2:]
        verdict, borderline = classes[probabilities.argmax()], bool(first - second < BORDERLINE_MARGIN)
        percentages = build_class_percentages(classes, probabilities, "probability", "Probability of")
        return replace(
            finding,
            verdict=verdict,
            headline=format_headline(verdict, f"probability {first:.0%}", borderline),
            measurements={LEADING_PROBABILITY: 100 * float(first), **percentages, **measurements},
            borderline=borderline,
        )


def _add_excluded_count(finding: Finding, nucleus_count: int) -> Finding:
    return replace(
        finding, counts={**finding.counts, EXCLUDED.name: nucleus_count - finding.counts[MEASURED]}
    )
