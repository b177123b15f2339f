"""Classifies the follicles' high-power fields by risk, and grades from entered centroblast counts."""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256

import numpy as np
import shapely
from pydantic import NonNegativeInt, PositiveInt

from lymph_dicom.analyses.base import AnalysisConfig, AnalysisInput
from lymph_dicom.analyses.common.patches import (
    build_rectangle_outlines,
    build_rectangle_polygons,
    read_centered_rectangle,
)
from lymph_dicom.analyses.common.regions import merge_region_shapes
from lymph_dicom.analyses.common.trained_model import (
    ModelSettings,
    TrainedModel,
    format_training_command,
    map_card_key,
)
from lymph_dicom.analyses.common.voting import EXCLUDED, build_categories, vote_by_region
from lymph_dicom.analyses.follicular_grade.classifier import (
    EXAMPLES_FILE_NAME,
    NeighborClassifier,
    compute_histograms,
)
from lymph_dicom.analyses.follicular_grade.detection import FIELD_UM, find_follicles, select_high_power_fields
from lymph_dicom.analyses.follicular_grade.grading import (
    GRADES,
    add_who_grade,
    classify_risk,
    get_field_classes,
)
from lymph_dicom.analyses.follicular_grade.parameters import FollicularParameters
from lymph_dicom.errors import ModelError, RegionError
from lymph_dicom.geometry.types import Outlines, Points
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
from lymph_dicom.roi.polygons import Area, extract_polygons
from lymph_dicom.roi.types import Region, RegionOrigin
from lymph_dicom.slides.base import SlideReader
from lymph_dicom.slides.info import SlideInfo
from lymph_dicom.slides.validation import MAX_MPP

TITLE = "Follicular lymphoma grading"
NO_MODEL_SHA256 = sha256().hexdigest()  # of no bytes
BLOCK_UM = 64 * 0.23
BLOCK_COLUMN_COUNT, BLOCK_ROW_COUNT = 33, 21  # 693 blocks per field
COUNTED_BLOCKS = Quantity("counted_blocks", "Counted blocks", "count")


class BlockSettings(ModelSettings):
    counted_class: str = map_card_key("counted")
    neighbor_count: PositiveInt = map_card_key("neighbours")
    max_block_count: NonNegativeInt = map_card_key("most_blocks")  # in a low-risk field

    @property
    def block_px(self) -> int:
        return round(BLOCK_UM / self.mpp)


class FollicularGrade:
    """Adds the WHO grade of entered counts, which needs no model, to the image's risk class."""

    selects_own_regions = True

    def __init__(self, config: AnalysisConfig) -> None:
        self.risk_analysis = RiskAnalysis(config) if config.model else None
        if self.risk_analysis:
            settings, self.method = self.risk_analysis.settings, self.risk_analysis.method
            self.mpp, self.max_mpp = settings.mpp, settings.max_mpp
        else:
            self.method = AnalysisMetadata(config.analysis, TITLE, (), "entered counts", NO_MODEL_SHA256)
            self.mpp = self.max_mpp = MAX_MPP  # no pixel is classified

    def run(self, inputs: AnalysisInput) -> AnalysisResult:
        assert isinstance(inputs.parameters, FollicularParameters)
        counts = inputs.parameters.centroblast_counts
        if self.risk_analysis:
            result = self.risk_analysis.classify_slide(inputs, follicles_required=not counts)
        elif counts:
            result = self._build_empty_result(inputs)
        else:
            raise ModelError(
                f"{self.method.analysis} requires centroblast counts, or a model trained on your own cases "
                f"with `{format_training_command(self.method.analysis)}`.",
                parameter="centroblast_counts",
            )
        return _add_grade(result, counts) if counts else result

    def _build_empty_result(self, inputs: AnalysisInput) -> AnalysisResult:
        reason = Reason(ReasonCode.NO_MODEL, "no model was given, so the image was not classified")
        finding, no_points = Finding(INDETERMINATE, "", {}, {}).to_indeterminate(reason), np.empty((0, 2))
        regions = inputs.regions or [_build_field_region(no_points, inputs.slide)]
        no_indices = np.empty(0, int)
        return AnalysisResult(
            slide=SlideInfo.from_reader(inputs.slide),
            method=self.method,
            finding=finding,
            regions=tuple((region, finding) for region in regions),
            objects=Detections(
                "tissue", (EXCLUDED,), Outlines.from_polygons([]), no_points, no_indices, no_indices
            ),
            notes=("This is not a diagnosis. The grade is from the entered counts; no image was analyzed.",),
        )


class RiskAnalysis:
    def __init__(self, config: AnalysisConfig) -> None:
        self.model = TrainedModel(config, BlockSettings)
        settings = self.settings = self.model.settings
        self.classifier = NeighborClassifier.from_file(self.model.directory.get_file(EXAMPLES_FILE_NAME))
        self._classes = get_field_classes(settings.counted_class)
        parameters = {
            "counted_class": settings.counted_class,
            "neighbours": str(settings.neighbor_count),
            "most_blocks": f"{settings.max_block_count} of {BLOCK_COLUMN_COUNT * BLOCK_ROW_COUNT}",
        }
        self.method = self.model.build_metadata(TITLE, self._classes, parameters)

    def classify_slide(self, inputs: AnalysisInput, follicles_required: bool) -> AnalysisResult:
        slide, max_block_count = inputs.slide, self.settings.max_block_count
        follicles_um, follicle_note = _locate_follicles(inputs, follicles_required)
        centers_um = select_high_power_fields(follicles_um)
        block_counts = np.zeros(len(centers_um), int)
        for index, center_um in enumerate(centers_um):
            block_counts[index] = self._count_blocks(slide, center_um)
            inputs.progress(index + 1, len(centers_um))

        regions = inputs.regions or [_build_field_region(centers_um, slide)]
        vote = vote_by_region(
            slide,
            regions,
            centers_um,
            FIELD_UM,
            lambda indices, _: classify_risk(self._classes, block_counts[indices], max_block_count),
            self.model.check_applicability(inputs.species),
        )
        outlines = build_rectangle_outlines(centers_um, *FIELD_UM)
        return AnalysisResult(
            slide=SlideInfo.from_reader(slide),
            method=self.method,
            finding=vote.slide_finding,
            regions=vote.region_findings,
            objects=Detections(
                kind="tissue",
                categories=(*build_categories(self._classes), EXCLUDED),
                outlines=replace(
                    outlines, points_um=outlines.points_um.clip(0, np.array(slide.size_um, np.float32))
                ),
                centroid_um=centers_um,
                category=np.where(vote.voting_mask, block_counts > max_block_count, len(self._classes)),
                region=vote.region_indices,
                measurements={COUNTED_BLOCKS: block_counts.astype(float)},
                exclusion=vote.exclusions,
            ),
            notes=(
                follicle_note,
                "Blocks are not cells: a WHO grade comes only from counts that a pathologist enters.",
                *self.model.notes,
                *vote.notes,
            ),
            histogram=Histogram(COUNTED_BLOCKS, (max_block_count + 0.5,)),
        )

    def _count_blocks(self, slide: SlideReader, center_um: Points) -> int:
        """Count the blocks of `counted_class` in the field at `center_um`."""
        settings, block_px = self.settings, self.settings.block_px
        pixels = read_centered_rectangle(
            slide, center_um, BLOCK_COLUMN_COUNT * block_px, BLOCK_ROW_COUNT * block_px, BLOCK_UM / block_px
        )
        histograms = compute_histograms(pixels, block_px)
        probabilities = self.classifier.predict_probabilities(histograms, settings.neighbor_count)
        return int((probabilities.argmax(axis=1) == settings.classes.index(settings.counted_class)).sum())


def _locate_follicles(inputs: AnalysisInput, required: bool) -> tuple[Area, str]:
    """Return the follicles' area, and a note that names its source."""
    roi_area_um = extract_polygons(merge_region_shapes(inputs.regions))
    if inputs.companion:
        follicles_um, agreement = find_follicles(inputs.slide, inputs.companion)
        note = (
            f"The follicles{' within the ROIs' * bool(inputs.regions)} were found on the CD20 slide "
            f"{inputs.companion.name}, which aligns with this one over {agreement:.0%} of the tissue."
        )
        return extract_polygons(follicles_um & roi_area_um) if inputs.regions else follicles_um, note
    if inputs.regions:
        return roi_area_um, "With no CD20 slide, the drawn ROIs were taken for the follicles."
    if required:
        raise RegionError(
            f"follicular-grade cannot locate the follicles of {inputs.slide.name}. "
            "Draw them as ROIs, or give the block's CD20 slide.",
            parameter="companion",
        )
    return roi_area_um, "With no CD20 slide and no ROI, no field was classified."


def _build_field_region(centers_um: Points, slide: SlideReader) -> Region:
    image_um = shapely.box(0, 0, *slide.size_um)
    if not len(centers_um):
        return Region(image_um, "Whole slide", RegionOrigin.WHOLE_IMAGE)
    # The extra 0.01 µm keeps rounding from leaving gaps between adjacent fields.
    fields_um = shapely.union_all(build_rectangle_polygons(centers_um, *np.add(FIELD_UM, 0.01))).simplify(
        0.01
    )
    return Region(extract_polygons(fields_um & image_um), "Fields in follicles", RegionOrigin.AUTOMATIC)


def _add_grade(result: AnalysisResult, counts: Sequence[int]) -> AnalysisResult:
    parameters = {**result.method.parameters, "centroblast_counts": ", ".join(map(str, counts))}
    method = replace(result.method, classes=(*GRADES, *result.method.classes), parameters=parameters)
    return replace(result, method=method, finding=add_who_grade(result.finding, counts))
