"""Maps the slide's tissue classes, classifies the tumour patches, and ranks the diagnoses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np
import shapely
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat

from lymph_dicom.analyses.base import AnalysisConfig, AnalysisInput, ProgressCallback
from lymph_dicom.analyses.common.patches import (
    build_rectangle_outlines,
    build_rectangle_polygons,
    read_square,
)
from lymph_dicom.analyses.common.regions import (
    Indices,
    find_first_regions,
    find_objects_by_region,
    merge_region_shapes,
)
from lymph_dicom.analyses.common.trained_model import ModelSettings, NetworkSpec, TrainedModel
from lymph_dicom.analyses.common.voting import (
    EXCLUDED,
    PatchPredictions,
    build_categories,
    classify_patches,
    count_votes,
    vote_by_region,
)
from lymph_dicom.analyses.skin_tumour.tissue_map import TissueMap, map_tissue
from lymph_dicom.errors import ModelError
from lymph_dicom.geometry.types import Outlines, Points
from lymph_dicom.inference.runtime import Network
from lymph_dicom.result import AnalysisResult, Category, Detections, Finding, Quantity
from lymph_dicom.roi.field_sampling import select_fields
from lymph_dicom.roi.polygons import Area, extract_polygons, to_keyhole_rings
from lymph_dicom.roi.types import Region, RegionOrigin, RegionSelection
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.slides.info import SlideInfo
from lymph_dicom.utils.text import capitalize_first_letter

NON_NEOPLASTIC = "non-neoplastic"  # the classifier's last class, after the diagnoses
DIFFERENTIAL_COUNT = 2
# Pale, so that the classified patches stand out from the map.
TISSUE_COLORS = ((187, 204, 238), (204, 238, 255), (238, 238, 187), (204, 221, 170), (255, 204, 204))


class SkinSettings(ModelSettings):
    tissues: tuple[str, ...] = Field(min_length=3)  # background first, tumour last
    map_mpp: PositiveFloat
    map: NetworkSpec
    patch_um: PositiveFloat
    classifier: NetworkSpec

    @property
    def tumour_label(self) -> int:
        return len(self.tissues) - 1


@dataclass(frozen=True)
class SkinNetworks:
    """The two inference steps, on either the CPU runtime or PyTorch."""

    settings: SkinSettings
    segmenter: Network
    classifier: Network

    def map_tissue(
        self, slide: SlideReader, within_um: Area, progress: ProgressCallback = lambda *_: None
    ) -> TissueMap:
        settings = self.settings
        return map_tissue(slide, within_um, self.segmenter, settings.map_mpp, settings.map.input_px, progress)

    def predict_patches(
        self, slide: SlideReader, tissue_map: TissueMap, progress: ProgressCallback = lambda *_: None
    ) -> tuple[Points, PatchPredictions]:
        settings = self.settings
        centers_um = tissue_map.find_pure_patches(settings.tumour_label, settings.patch_um)
        probabilities = np.empty((len(centers_um), len(settings.classes) + 1))
        for index, center_um in enumerate(centers_um):
            patch = read_square(slide, center_um, settings.patch_um, settings.mpp)
            probabilities[index] = classify_patches(self.classifier, [patch], settings.classifier.input_px)[0]
            progress(index + 1, len(centers_um))
        return centers_um, PatchPredictions.from_ensemble([probabilities])


def select_neoplastic(predictions: PatchPredictions) -> PatchPredictions:
    """Drop the non-neoplastic patches, and renormalize the probabilities without that class."""
    selected = predictions[predictions.class_indices < predictions.probabilities.shape[1] - 1]
    probabilities = selected.probabilities[:, :-1]
    return PatchPredictions(selected.class_indices, probabilities / probabilities.sum(axis=1, keepdims=True))


class SkinTumour:
    selects_own_regions = True

    def __init__(self, config: AnalysisConfig) -> None:
        self.model = TrainedModel(config, SkinSettings)
        settings = self.settings = self.model.settings
        self.mpp, self.max_mpp = settings.mpp, settings.max_mpp
        self.networks = SkinNetworks(
            settings, *map(self.model.load_network, (settings.map, settings.classifier))
        )
        parameters = {
            "networks": f"{settings.map.encoder} Unet, {settings.classifier.encoder}",
            "map_mpp": f"{settings.map_mpp:g}",
            "patch_um": f"{settings.patch_um:.1f}",
        }
        self.method = self.model.build_metadata("Skin tumour type", settings.classes, parameters)

    def select_tumour_fields(self, slide: SlideReader, species: str) -> RegionSelection:
        if reason := self.model.check_species(species):
            raise ModelError(
                f"The tumour map cannot select fields: {reason.text}. Draw an ROI instead.",
                parameter="tumour_model",
            )
        tissue_map = self.networks.map_tissue(slide, shapely.box(0, 0, *slide.size_um))
        fields = select_fields(slide, tissue_map.extract_area(self.settings.tumour_label))
        note = (
            f"The fields lie in the tumour that the model {self.model.name} ({self.model.sha256:.12}) mapped."
        )
        return RegionSelection(fields.regions, (*fields.notes, note))

    def run(self, inputs: AnalysisInput) -> AnalysisResult:
        slide, settings = inputs.slide, self.settings
        regions = inputs.regions or [
            Region(shapely.box(0, 0, *slide.size_um), "Whole slide", RegionOrigin.WHOLE_IMAGE)
        ]
        tissue_map = self.networks.map_tissue(slide, merge_region_shapes(regions), inputs.progress)
        centers_um, predictions = self.networks.predict_patches(slide, tissue_map, inputs.progress)
        areas_um = {
            name: tissue_map.extract_area(label) for label, name in enumerate(settings.tissues) if label
        }

        # Quality is checked in the classified patches only: the rest of a slide is mostly background.
        patches_um = shapely.union_all(
            build_rectangle_polygons(centers_um, settings.patch_um, settings.patch_um)
        )
        checked_regions = [
            replace(region, shape_um=extract_polygons(region.shape_um & patches_um) or region.shape_um)
            for region in regions
        ]
        model_issue = self.model.check_applicability(inputs.species)
        vote = vote_by_region(
            slide,
            regions,
            centers_um,
            (settings.patch_um, settings.patch_um),
            lambda indices, _: self._count_votes(predictions, indices),
            model_issue,
            checked_regions,
        )
        patch_categories = np.where(vote.voting_mask, predictions.class_indices, len(settings.classes) + 1)
        return AnalysisResult(
            slide=SlideInfo.from_reader(slide),
            method=self.method,
            finding=_add_tissue_areas(vote.slide_finding, areas_um, tissue_map.within_um),
            regions=tuple(
                (region, _add_tissue_areas(finding, areas_um, region.shape_um))
                for region, finding in vote.region_findings
            ),
            objects=self._build_detections(areas_um, centers_um, patch_categories, vote.exclusions, regions),
            notes=(*self.model.notes, *vote.notes),
        )

    def _count_votes(self, predictions: PatchPredictions, indices: Indices) -> Finding:
        neoplastic = select_neoplastic(predictions[indices])
        empty_reason = (
            "every patch of mapped tumour was classified as non-neoplastic"
            if len(indices)
            else f"no patch of {self.settings.patch_um:.0f} µm lies wholly in mapped tumour"
        )
        finding = count_votes(self.settings.classes, neoplastic, empty_reason, DIFFERENTIAL_COUNT)
        return replace(finding, counts={**finding.counts, NON_NEOPLASTIC: len(indices) - len(neoplastic)})

    def _build_detections(
        self,
        areas_um: dict[str, Area],
        centers_um: Points,
        category_indices: Indices,
        patch_exclusions: NDArray[np.str_],
        regions: Sequence[Region],
    ) -> Detections:
        """List the map's polygons and then the patches, so that the patches are drawn on top."""
        classes, patch_um = self.settings.classes, self.settings.patch_um
        patch_categories = [
            *build_categories(classes),
            Category(NON_NEOPLASTIC, (90, 90, 90), True),
            EXCLUDED,
        ]
        tissue_categories = [
            Category(name, color, True) for name, color in zip(areas_um, cycle(TISSUE_COLORS))
        ]
        polygons = [
            (index, polygon)
            for index, area_um in enumerate(areas_um.values(), start=len(patch_categories))
            for polygon in shapely.get_parts(area_um)
            if polygon.area
        ]
        rings = [ring[:-1] for _, polygon in polygons for ring in to_keyhole_rings(polygon)]
        interior_um = shapely.get_coordinates([polygon.point_on_surface() for _, polygon in polygons])
        positions_um = np.concatenate([interior_um, centers_um])
        category = np.array([*(index for index, _ in polygons), *category_indices], int)
        patch_exclusions = np.where(category_indices == len(classes), NON_NEOPLASTIC, patch_exclusions)
        patch_outlines = build_rectangle_outlines(centers_um, patch_um, patch_um)
        return Detections(
            kind="tissue",
            categories=(*patch_categories, *tissue_categories),
            outlines=Outlines.from_parts([Outlines.from_polygons(rings), patch_outlines]),
            centroid_um=positions_um,
            category=category,
            region=find_first_regions(find_objects_by_region(regions, positions_um), len(positions_um)),
            exclusion=np.array([*["tissue map"] * len(polygons), *patch_exclusions], str),
        )


def _add_tissue_areas(finding: Finding, areas_um: dict[str, Area], within_um: Area) -> Finding:
    measurements = dict(finding.measurements)
    for name, area_um in areas_um.items():
        quantity = Quantity(f"{name.replace(' ', '_')}_mm2", f"{capitalize_first_letter(name)}, area", "mm2")
        measurements[quantity] = (area_um & within_um).area / 1e6
    return replace(finding, measurements=measurements)
