"""The table of analyses. Generic code learns everything about an analysis from its AnalysisSpec."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, cast

from pydantic import ValidationError

from lymph_dicom.analyses.base import Analysis, AnalysisConfig, AnalysisParameters, TumourMap
from lymph_dicom.analyses.follicular_grade.parameters import FollicularParameters
from lymph_dicom.analyses.morphometry.parameters import MorphometryParameters
from lymph_dicom.analyses.nuclear_size.parameters import NuclearSizeParameters
from lymph_dicom.errors import SettingsError

TUMOUR_MAP_ANALYSIS = "skin-tumour"  # its class implements TumourMap


@dataclass(frozen=True)
class AnalysisSpec:
    """The registry entry of an analysis. Classes are import paths, so a run imports only its own."""

    name: str
    class_path: str
    parameter_model: type[AnalysisParameters] = AnalysisParameters
    trainer_path: str | None = None
    predictor_path: str | None = None  # the function that applies a saved model to a cohort
    training_module: str | None = None  # the module of the `train` extra that the trainer imports
    companion_stain: str | None = None  # the stain of the second slide that it accepts
    requires_model: bool = True  # false if it can run without a model that the user trained
    covers_all_tissue: bool = False  # without an ROI it analyzes all tissue, and not ten fields

    def parse_parameters(self, values: Mapping[str, Any]) -> AnalysisParameters:
        """Validate `values`. A non-empty value that this analysis would ignore raises SettingsError."""
        accepted_names = self.parameter_model.model_fields
        for name in (name for name, value in values.items() if value and name not in accepted_names):
            owners = [spec.name for spec in ANALYSES.values() if name in spec.parameter_model.model_fields]
            raise SettingsError(
                f"The analysis {self.name} has no parameter {name}"
                + (f"; only {' and '.join(owners)} takes it." if owners else "."),
                parameter=name,
            )
        try:
            return self.parameter_model.model_validate(
                {
                    name: value
                    for name, value in values.items()
                    if name in accepted_names and value is not None
                }
            )
        except ValidationError as error:
            detail = error.errors()[0]
            name = str(detail["loc"][0])
            cause = detail.get("ctx", {}).get("error", detail["msg"])
            raise SettingsError(f"Invalid {name}: {cause}.", parameter=name) from error

    def validate_companion(self) -> None:
        """Raise SettingsError unless this analysis accepts a second slide."""
        if not self.companion_stain:
            owners = [spec.name for spec in ANALYSES.values() if spec.companion_stain]
            raise SettingsError(
                f"The analysis {self.name} takes no companion slide; only {' and '.join(owners)} does.",
                parameter="companion",
            )


_SPECS = (
    AnalysisSpec(
        "nuclear-size",
        "lymph_dicom.analyses.nuclear_size.analysis:NuclearSize",
        NuclearSizeParameters,
        requires_model=False,
        covers_all_tissue=True,
    ),
    AnalysisSpec(
        "morphometry",
        "lymph_dicom.analyses.morphometry.analysis:Morphometry",
        MorphometryParameters,
        trainer_path="lymph_dicom.analyses.morphometry.training:MorphometryTrainer",
        predictor_path="lymph_dicom.analyses.morphometry.training:predict_cohort",
        training_module="xgboost",
        requires_model=False,
    ),
    AnalysisSpec(
        "round-cell",
        "lymph_dicom.analyses.round_cell.analysis:RoundCell",
        trainer_path="lymph_dicom.analyses.round_cell.training:RoundCellTrainer",
        predictor_path="lymph_dicom.analyses.round_cell.evaluation:predict_cohort",
        training_module="timm",
    ),
    AnalysisSpec(
        "mast-cell-grade",
        "lymph_dicom.analyses.round_cell.analysis:MastCellGrade",
        trainer_path="lymph_dicom.analyses.round_cell.training:MastCellTrainer",
        predictor_path="lymph_dicom.analyses.round_cell.evaluation:predict_cohort",
        training_module="timm",
    ),
    AnalysisSpec(
        TUMOUR_MAP_ANALYSIS,
        "lymph_dicom.analyses.skin_tumour.analysis:SkinTumour",
        trainer_path="lymph_dicom.analyses.skin_tumour.training:SkinTumourTrainer",
        predictor_path="lymph_dicom.analyses.skin_tumour.evaluation:predict_cohort",
        training_module="timm",
    ),
    AnalysisSpec(
        "follicular-grade",
        "lymph_dicom.analyses.follicular_grade.analysis:FollicularGrade",
        FollicularParameters,
        trainer_path="lymph_dicom.analyses.follicular_grade.training:FollicularTrainer",
        predictor_path="lymph_dicom.analyses.follicular_grade.training:predict_cohort",
        companion_stain="CD20",
        requires_model=False,
    ),
)
ANALYSES = {spec.name: spec for spec in _SPECS}


def get_analysis_spec(name: str) -> AnalysisSpec:
    """Return the registry entry of the analysis `name`, or raise SettingsError."""
    if name not in ANALYSES:
        raise SettingsError(
            f"There is no analysis '{name}'. Choose from {', '.join(ANALYSES)}.", parameter="analysis"
        )
    return ANALYSES[name]


def load_analysis(config: AnalysisConfig) -> Analysis:
    """Return the analysis for `config`, cached until its model or profile changes on disk."""
    paths = [Path(config.profile), *(sorted(config.model.rglob("*")) if config.model else [])]
    return _load_cached_analysis(config, tuple(path.stat().st_ctime_ns for path in paths if path.is_file()))


def load_tumour_map(model: Path) -> TumourMap:
    return cast(TumourMap, load_analysis(AnalysisConfig(TUMOUR_MAP_ANALYSIS, model)))


@lru_cache(maxsize=12)
def _load_cached_analysis(config: AnalysisConfig, _change_times_ns: tuple[int, ...]) -> Analysis:
    return resolve_name(get_analysis_spec(config.analysis).class_path)(config)
