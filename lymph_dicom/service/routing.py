"""Resolves the route of a slide: its analysis, and the destinations of its results."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from pydicom.filereader import read_partial
from pydicom.multival import MultiValue

from db.models import Instance
from db.states import InstanceType
from lymph_dicom.analyses.base import AnalysisConfig
from lymph_dicom.analyses.registry import TUMOUR_MAP_ANALYSIS
from lymph_dicom.config.settings import Route, Settings
from lymph_dicom.slides.dicom.header import translate_read_errors
from lymph_dicom.utils.dicom import match_wildcards

PER_FRAME_FUNCTIONAL_GROUPS_TAG = 0x52009230  # its sequence can take many megabytes


@dataclass(frozen=True)
class ResolvedRoute:
    """A route, with the service's settings in place of its unset fields."""

    name: str  # "" if no route matches
    skip: bool
    analysis_config: AnalysisConfig
    tumour_model: Path | None
    roi_labels: tuple[str, ...]
    destinations: tuple[str, ...]
    wait_for_roi: bool
    classify_without_roi: bool

    @property
    def analysis_configs(self) -> list[AnalysisConfig]:
        """Every analysis that a run on this route loads."""
        tumour_configs = [AnalysisConfig(TUMOUR_MAP_ANALYSIS, self.tumour_model)] if self.tumour_model else []
        return [self.analysis_config, *tumour_configs]


def resolve_route(instances: Sequence[Instance], settings: Settings) -> ResolvedRoute:
    """Return the first route that matches `instances`, the images and ROIs of one slide."""
    for number, route in enumerate(settings.routes, start=1):
        if _is_matching_route(route, instances, settings.data_dir):
            return _apply_defaults(route, route.name or str(number), settings)
    return _apply_defaults(Route(), "", settings)


def list_analysis_configs(settings: Settings) -> list[AnalysisConfig]:
    """Return each distinct analysis, model and profile that `settings` can select."""
    configs = [get_analysis_config(analysis, settings) for analysis in settings.models]
    for route in (Route(), *settings.routes):
        configs += _apply_defaults(route, "", settings).analysis_configs
    return list(dict.fromkeys(configs))


def get_analysis_config(analysis: str, settings: Settings) -> AnalysisConfig:
    return AnalysisConfig(analysis, settings.models.get(analysis), settings.profile)


def _apply_defaults(route: Route, name: str, settings: Settings) -> ResolvedRoute:
    route_values = route.model_dump(exclude_none=True)
    config = get_analysis_config(route.analysis or settings.analysis, settings)
    return ResolvedRoute(
        name=name,
        skip=route.skip,
        analysis_config=AnalysisConfig(
            config.analysis, route.model or config.model, route.profile or config.profile
        ),
        tumour_model=route.tumour_model or settings.tumour_model,
        roi_labels=route_values.get("roi_labels", settings.roi_labels),
        destinations=route_values.get("destinations", tuple(settings.all_destinations)),
        wait_for_roi=route_values.get("wait_for_roi", settings.wait_for_roi),
        classify_without_roi=route_values.get("classify_without_roi", settings.classify_without_roi),
    )


def _is_matching_route(route: Route, instances: Sequence[Instance], data_root: Path) -> bool:
    has_matching_titles = any(
        _is_match(route.called_ae or "*", instance.called_ae)
        and _is_match(route.calling_ae or "*", instance.calling_ae)
        for instance in instances
        if not instance.is_from_review_page
    )
    image_paths = [
        data_root / instance.path
        for instance in instances
        if instance.kind != InstanceType.ROI and not instance.purged_at
    ]
    return has_matching_titles and all(
        any(_is_match(pattern, value) for path in image_paths for value in _read_values(path, keyword))
        for keyword, pattern in route.attributes.items()
    )


def _is_match(pattern: str, value: str) -> bool:
    return match_wildcards(pattern.strip(), value.strip())


@lru_cache(maxsize=4096)
def _read_values(path: Path, keyword: str) -> tuple[str, ...]:
    """Return the values of `keyword` at any depth, since stains and species are nested; ("",) if absent."""
    with translate_read_errors(path), path.open("rb") as file:
        header = read_partial(file, stop_when=lambda tag, *_: tag >= PER_FRAME_FUNCTIONAL_GROUPS_TAG)
        values = [
            value
            for element in header.iterall()
            if element.keyword == keyword
            for value in (element.value if isinstance(element.value, MultiValue) else [element.value])
        ]
    return tuple("" if value is None else str(value) for value in values) or ("",)
