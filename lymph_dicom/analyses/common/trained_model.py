"""The card of a model that a laboratory trained, and the slides to which that model applies."""

from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from lymph_dicom.analyses.base import AnalysisConfig
from lymph_dicom.errors import ModelError
from lymph_dicom.inference.model_card import open_model, write_model_card
from lymph_dicom.inference.runtime import Network, load_network
from lymph_dicom.reasons import Reason, ReasonCode
from lymph_dicom.result import AnalysisMetadata

MPP_TOLERANCE = 1.2  # "40x" ranges from 0.22 to 0.27 µm/px
CHANCE_AUC = 0.5


class CardSection(BaseModel):
    """Part of card.json. A field's name is its key, unless `map_card_key` gives another."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, populate_by_name=True)


def map_card_key(key: str, **constraints: Any) -> Any:
    """Return a pydantic field that is stored under `key`."""
    return Field(validation_alias=key, serialization_alias=key, **constraints)


class NetworkSpec(CardSection):
    name: str  # the stem of its weight files
    architecture: str
    encoder: str
    outputs: PositiveInt
    input_px: PositiveInt


class ModelSettings(CardSection):
    """The settings that all trained analyses share; each subclasses this."""

    classes: tuple[str, ...] = Field(min_length=2)
    mpp: PositiveFloat  # of the training images; finer slides are resampled to it

    @property
    def max_mpp(self) -> float:
        return MPP_TOLERANCE * self.mpp


class ValidationScores(CardSection):
    case_count: PositiveInt = map_card_key("cases")
    unit: str
    auc: float
    auc_95_interval: tuple[float, float]
    accuracy: float

    def check_performance(self) -> Reason | None:
        """Return the reason to give no class if the AUC's interval includes chance."""
        low, high = self.auc_95_interval
        if low > CHANCE_AUC:
            return None
        text = f"the model did no better than chance on held-out cases (AUC {low:.2f} to {high:.2f})"
        return Reason(ReasonCode.UNVALIDATED_MODEL, text)


SettingsT = TypeVar("SettingsT", bound=ModelSettings, covariant=True)


def format_training_command(analysis_name: str) -> str:
    return f"lymph-dicom train {analysis_name} MANIFEST --out DIR"


def write_trained_model_card(
    directory: Path, analysis_name: str, species: str, settings: ModelSettings, scores: ValidationScores
) -> None:
    details = {
        "species": species,
        "settings": settings.model_dump(by_alias=True),
        "validation": scores.model_dump(by_alias=True),
    }
    write_model_card(directory, analysis_name, directory.resolve().name, details)


class TrainedModel(Generic[SettingsT]):
    """The model directory `config.model`, with its card's settings parsed as `settings_type`."""

    def __init__(self, config: AnalysisConfig, settings_type: type[SettingsT]) -> None:
        if not config.model:
            raise ModelError(
                f"{config.analysis} requires a model trained on your own cases; none is bundled. "
                f"Run `{format_training_command(config.analysis)}` and use DIR as the model.",
                parameter="model",
            )
        self.analysis_name = config.analysis
        self.directory = open_model(config.model, config.analysis)
        self.path, self.name, self.sha256 = self.directory.path, self.directory.name, self.directory.sha256
        details = self.directory.details
        try:
            self.species = str(details["species"])
            self.settings = settings_type.model_validate(details["settings"])
            self.scores = ValidationScores.model_validate(details["validation"])
        except (ValidationError, KeyError, TypeError) as error:
            raise ModelError(
                f"The card of the model {self.path} is invalid. Copy the model again."
            ) from error

    def load_network(self, spec: NetworkSpec) -> Network:
        return load_network(self.directory, spec.name, spec.model_dump())

    def build_metadata(
        self, title: str, classes: tuple[str, ...], parameters: dict[str, str]
    ) -> AnalysisMetadata:
        parameters = {"species": self.species, "mpp": f"{self.settings.mpp:.3g}"} | parameters
        return AnalysisMetadata(
            self.analysis_name, title, classes, self.name, self.sha256, parameters=parameters
        )

    def check_applicability(self, species: str) -> Reason | None:
        """Return the reason that the model may not classify a slide of `species`, if any."""
        return self.check_species(species) or self.scores.check_performance()

    def check_species(self, species: str) -> Reason | None:
        if species.casefold() == self.species.casefold():
            return None
        text = f"the model was trained for the species '{self.species}', not '{species}'"
        return Reason(ReasonCode.UNSUPPORTED_SPECIES, text)

    @property
    def notes(self) -> list[str]:
        scores = self.scores
        return [
            f"This is not a diagnosis: the model knows only {', '.join(self.settings.classes)}, "
            "and puts any tissue in one of those classes.",
            f"It was trained for the species {self.species}. On {scores.case_count:,} held-out cases its AUC "
            f"was {scores.auc:.2f} and its accuracy {scores.accuracy:.0%}, by {scores.unit}.",
        ]
