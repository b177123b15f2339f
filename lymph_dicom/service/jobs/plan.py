"""The inputs of a run, before and after they are stored in its row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from db.models import Run
from lymph_dicom.analyses.base import AnalysisConfig
from lymph_dicom.config.settings import Settings
from lymph_dicom.service.ingest.companions import Companion
from lymph_dicom.service.ingest.inventory import SlideInventory
from lymph_dicom.service.jobs.options import RunOptions
from lymph_dicom.service.routing import ResolvedRoute


@dataclass(frozen=True)
class RunPlan:
    analysis_config: AnalysisConfig
    options: RunOptions
    image_ids: Sequence[int]
    finest_mpp: float | None
    roi_paths: Sequence[str]
    known_roi_ids: Sequence[int]
    companion_slide_id: int | None
    companion_image_ids: Sequence[int]
    requested_outputs: Sequence[str]
    destinations: Mapping[str, Sequence[str]]

    @classmethod
    def from_run(cls, run: Run) -> Self:
        return cls(
            analysis_config=get_run_config(run),
            options=RunOptions.model_validate(run.options),
            image_ids=run.image_ids,
            finest_mpp=run.finest_mpp,
            roi_paths=run.roi_paths,
            known_roi_ids=run.known_roi_ids,
            companion_slide_id=run.companion_slide_id,
            companion_image_ids=run.companion_image_ids,
            requested_outputs=run.requested_outputs,
            destinations=run.destinations,
        )

    def to_run(self) -> Run:
        config = self.analysis_config
        return Run(
            analysis=config.analysis,
            model_path=config.model and str(config.model),
            profile=config.profile,
            options=self.options.to_stored(),
            image_ids=list(self.image_ids),
            finest_mpp=self.finest_mpp,
            roi_paths=list(self.roi_paths),
            known_roi_ids=list(self.known_roi_ids),
            companion_slide_id=self.companion_slide_id,
            companion_image_ids=list(self.companion_image_ids),
            requested_outputs=list(self.requested_outputs),
            destinations={name: list(outputs) for name, outputs in self.destinations.items()},
        )


def get_run_config(run: Run) -> AnalysisConfig:
    return AnalysisConfig(run.analysis, Path(run.model_path) if run.model_path else None, run.profile)


def plan_run(
    settings: Settings,
    route: ResolvedRoute,
    inventory: SlideInventory,
    companion: Companion,
    previous_run: Run | None,
) -> RunPlan:
    """Plan a run on `inventory` as `route` specifies, with the values that a user gave `previous_run`."""
    # Regions from the review page were drawn for this analysis, so they count whatever their labels.
    roi_labels = (*route.roi_labels, *sorted(inventory.review_page_labels)) if route.roi_labels else ()
    return RunPlan(
        analysis_config=route.analysis_config,
        options=RunOptions(
            roi_labels=roi_labels,
            default_species=settings.default_species,
            classify_without_roi=route.classify_without_roi,
            tumour_model=route.tumour_model,
            **_get_inherited_options(previous_run, route.analysis_config.analysis, inventory.finest_mpp),
        ),
        image_ids=inventory.image_ids,
        finest_mpp=inventory.finest_mpp,
        roi_paths=[roi.path for roi in inventory.rois],
        known_roi_ids=inventory.known_roi_ids,
        companion_slide_id=companion.slide_id,
        companion_image_ids=companion.image_ids,
        requested_outputs=settings.outputs,
        destinations={name: settings.all_destinations[name].outputs for name in route.destinations},
    )


def _get_inherited_options(
    previous_run: Run | None, analysis: str, finest_mpp: float | None
) -> dict[str, Any]:
    """Inherit the species; `mpp` until the finest level changes; parameters until the analysis changes."""
    if not previous_run:
        return {}
    options = RunOptions.model_validate(previous_run.options)
    return {
        "species": options.species,
        "mpp": options.mpp if finest_mpp == previous_run.finest_mpp else None,
        **(options.parameters if analysis == previous_run.analysis else {}),
    }
