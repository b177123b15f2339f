"""Classifies each patch that is dense with nuclei, and takes the majority."""

import numpy as np
from pydantic import Field, PositiveFloat

from lymph_dicom.analyses.base import AnalysisConfig, AnalysisInput, ProgressCallback
from lymph_dicom.analyses.common.patches import build_rectangle_outlines
from lymph_dicom.analyses.common.regions import merge_region_shapes
from lymph_dicom.analyses.common.trained_model import ModelSettings, NetworkSpec, TrainedModel, map_card_key
from lymph_dicom.analyses.common.voting import (
    CONFIDENCE,
    EXCLUDED,
    PatchPredictions,
    build_categories,
    classify_patches,
    count_votes,
    vote_by_region,
)
from lymph_dicom.analyses.round_cell.patch_extraction import find_dense_patches, read_normalized_patches
from lymph_dicom.geometry.types import Points
from lymph_dicom.result import AnalysisResult, Detections
from lymph_dicom.roi.polygons import Area
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.slides.info import SlideInfo
from lymph_dicom.tissue.stain_normalization import StainVectors


class PatchSettings(ModelSettings):
    patch_um: PositiveFloat
    min_nuclear_cover: float = map_card_key("least_cover", ge=0, le=1)
    reference: StainVectors
    members: tuple[NetworkSpec, ...] = Field(min_length=1)

    @property
    def read_mpp(self) -> float:
        """The resolution at which patches are read: no finer than the networks' inputs."""
        return max(self.mpp, self.patch_um / max(member.input_px for member in self.members))


class RoundCell:
    selects_own_regions = False
    title = "Round cell tumour type"

    def __init__(self, config: AnalysisConfig) -> None:
        self.model = TrainedModel(config, PatchSettings)
        settings = self.settings = self.model.settings
        self.mpp, self.max_mpp = settings.mpp, settings.max_mpp
        self._networks = [self.model.load_network(member) for member in settings.members]
        parameters = {
            "networks": ", ".join(member.encoder for member in settings.members),
            "patch_um": f"{settings.patch_um:.1f}",
            "least_nuclear_cover": f"{settings.min_nuclear_cover:.0%}",
        }
        self.method = self.model.build_metadata(self.title, settings.classes, parameters)

    def predict_patches(
        self, slide: SlideReader, area_um: Area, progress: ProgressCallback = lambda *_: None
    ) -> tuple[Points, PatchPredictions]:
        """Return the centers and the predictions of the dense patches in `area_um`."""
        settings = self.settings
        groups = find_dense_patches(slide, area_um, settings.patch_um, settings.min_nuclear_cover)
        no_patches: np.ndarray = np.empty((0, len(settings.classes)))
        member_batches = [[no_patches] for _ in settings.members]
        for completed_count, group in enumerate(groups, start=1):
            patches = read_normalized_patches(
                slide, group, settings.patch_um, settings.read_mpp, settings.reference
            )
            for batches, member, network in zip(
                member_batches, settings.members, self._networks, strict=True
            ):
                batches.append(classify_patches(network, patches, member.input_px))
            progress(completed_count, len(groups))
        predictions = PatchPredictions.from_ensemble(list(map(np.concatenate, member_batches)))
        return np.concatenate([np.empty((0, 2)), *groups]), predictions

    def run(self, inputs: AnalysisInput) -> AnalysisResult:
        slide, regions, settings = inputs.slide, inputs.regions, self.settings
        centers_um, predictions = self.predict_patches(slide, merge_region_shapes(regions), inputs.progress)
        empty_reason = (
            f"no patch of {settings.patch_um:.0f} µm with {settings.min_nuclear_cover:.0%} nuclear cover "
            "fits in it"
        )
        vote = vote_by_region(
            slide,
            regions,
            centers_um,
            (settings.patch_um, settings.patch_um),
            lambda indices, _: count_votes(settings.classes, predictions[indices], empty_reason),
            self.model.check_applicability(inputs.species),
        )
        return AnalysisResult(
            slide=SlideInfo.from_reader(slide),
            method=self.method,
            finding=vote.slide_finding,
            regions=vote.region_findings,
            objects=Detections(
                kind="tissue",
                categories=(*build_categories(settings.classes), EXCLUDED),
                outlines=build_rectangle_outlines(centers_um, settings.patch_um, settings.patch_um),
                centroid_um=centers_um,
                category=np.where(vote.voting_mask, predictions.class_indices, len(settings.classes)),
                region=vote.region_indices,
                measurements={CONFIDENCE: predictions.confidence_percent},
                exclusion=vote.exclusions,
            ),
            notes=(*self.model.notes, *vote.notes),
        )


class MastCellGrade(RoundCell):
    title = "Mast cell tumour grade"
