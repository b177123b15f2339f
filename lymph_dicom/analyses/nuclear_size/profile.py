"""Profiles: the segmenter, the vote rule, and the boundaries of the size classes for each species."""

import datetime
from enum import StrEnum
from hashlib import sha256
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from lymph_dicom.errors import ModelError
from lymph_dicom.inference.model_card import BUNDLED_MODELS_DIRECTORY, find_bundled_model
from lymph_dicom.segmentation.base import Segmenter, load_segmenter

REFERENCE_LIMITS_UM = (2.5, 8.0)
FORMAT_1_SEGMENTER_DIRECTORY = BUNDLED_MODELS_DIRECTORY / "nuclei-unet"

CutOffs = tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat]

# The field names of these models are the keys of a profile file, and part of its identity.
_FORMAT_2_KEYS: dict[str, Any] = {"vote": True, "species": {"__all__": {"calibration"}}}


class VoteRule(StrEnum):
    COUNT = "count"  # the class with the most nuclei, as in Haghofer et al. 2023
    AREA = "area"  # the class whose nuclei cover the most area


class CalibrationRecord(BaseModel):
    """The evidence for fitted cut-offs."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    case_count: PositiveInt
    accuracy: float = Field(ge=0, le=1)  # cross-validated by case
    accuracy_lower_bound: float = Field(ge=0, le=1)
    date: datetime.date
    source_digests: tuple[str, ...] = ()  # of the fitted images and cases, so that validation can omit them


class SizeThresholds(BaseModel):
    """The size classes of one species."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # The nuclear diameter of the small non-neoplastic lymphocyte.
    reference_um: float = Field(ge=REFERENCE_LIMITS_UM[0], le=REFERENCE_LIMITS_UM[1])
    cut_offs: CutOffs  # multiples of the reference: the minimum of each class, then the maximum of large
    fitted: bool = False  # to pathologists' labels; otherwise the verdict is provisional
    calibration: CalibrationRecord | None = None

    @field_validator("cut_offs")
    @classmethod
    def _validate_increasing(cls, cut_offs: CutOffs) -> CutOffs:
        if any(lower >= upper for lower, upper in pairwise(cut_offs)):
            raise ValueError("each cut-off must be larger than the one before")
        return cut_offs

    @property
    def cut_offs_um(self) -> tuple[float, ...]:
        return tuple(self.reference_um * multiple for multiple in self.cut_offs)


class Profile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())

    format: Literal[1, 2] = 1
    name: str = Field(min_length=1, max_length=48)
    model_sha256: str | None = None  # of the segmenter that it was calibrated with
    vote: VoteRule = VoteRule.COUNT
    species: dict[str, SizeThresholds] = Field(min_length=1)

    @field_validator("species")
    @classmethod
    def _normalize_species(cls, thresholds: dict[str, SizeThresholds]) -> dict[str, SizeThresholds]:
        normalized = {name.casefold(): value for name, value in thresholds.items()}
        if len(normalized) < len(thresholds):
            raise ValueError("one species is named twice")
        return normalized

    @model_validator(mode="after")
    def _validate_format(self) -> Self:
        has_calibration = any(thresholds.calibration for thresholds in self.species.values())
        if self.format == 1 and (self.vote != VoteRule.COUNT or has_calibration):
            raise ValueError('vote and calibration need "format": 2')
        return self

    @property
    def identity(self) -> str:
        """The name, with a digest unless it is built in, since two files can share a name."""
        if self == BUILT_IN_PROFILES.get(self.name):
            return self.name
        return f"{self.name}@{sha256(self._to_json().encode()).hexdigest()[:8]}"

    def write_file(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self._to_json(indent=2) + "\n", "utf-8")

    def select_segmenter(self, model: Path | None) -> Segmenter:
        """Load `model`, or by default the bundled segmenter that this profile was made for.

        Segmenters outline nuclei differently, so calibrated cut-offs are valid for only one.
        """
        if not model and self.model_sha256:
            model = find_bundled_model(self.model_sha256)
        elif not model and self.format == 1:
            model = FORMAT_1_SEGMENTER_DIRECTORY
        segmenter = load_segmenter(model)
        if self.model_sha256 not in (None, segmenter.sha256):
            raise ModelError(
                f"The profile {self.name} was calibrated with another model ({self.model_sha256:.12}, "
                f"not {segmenter.sha256:.12}). Use that model, or run calibrate again with this one.",
                parameter="model",
            )
        return segmenter

    def _to_json(self, indent: int | None = None) -> str:
        return self.model_dump_json(indent=indent, exclude=_FORMAT_2_KEYS if self.format == 1 else None)


def _build_profile(name: str, vote: VoteRule, cut_offs: CutOffs) -> Profile:
    references_um = {"dog": 4.14, "cat": 4.17}  # Haghofer et al. 2023
    species = {name: SizeThresholds(reference_um=um, cut_offs=cut_offs) for name, um in references_um.items()}
    return Profile(format=2, name=name, vote=vote, species=species)


BUILT_IN_PROFILES = {
    "default": _build_profile("default", VoteRule.AREA, (0.8, 1.22, 1.5, 3.0)),
    "count": _build_profile("count", VoteRule.COUNT, (0.8, 1.22, 1.5, 3.0)),
    "who": _build_profile("who", VoteRule.AREA, (0.8, 1.5, 2.0, 3.0)),
}


def load_profile(name_or_path: str) -> Profile:
    """Return the built-in profile of that name, or read the profile file at that path."""
    if name_or_path.lower() in BUILT_IN_PROFILES:
        return BUILT_IN_PROFILES[name_or_path.lower()]
    path = Path(name_or_path)
    if not path.is_file():
        raise ModelError(
            f"There is no profile {path}. Give {', '.join(BUILT_IN_PROFILES)}, or a file from calibrate.",
            parameter="profile",
        )
    try:
        return Profile.model_validate_json(path.read_text("utf-8-sig", errors="replace"))
    except ValidationError as error:
        detail = error.errors()[0]
        location = ".".join(map(str, detail["loc"])) or "the file"
        raise ModelError(
            f"The profile {path} is invalid ({location}: {detail['msg']}). Fix it, or run calibrate again."
        ) from error
