"""The settings of the service. `loader.load_settings` reads them from a file, variables and options."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, ValidationInfo, field_validator, model_validator

from lymph_dicom.config.destination import DEFAULT_OUTPUTS, Destination, Output
from lymph_dicom.config.http_settings import HttpSettings
from lymph_dicom.config.name_pattern import compile_name_pattern
from storescp.settings import ListenerSettings, SettingsModel

Seconds = Annotated[float, Field(ge=0, le=7 * 86400)]

URL_SCHEMES = {
    "database_url": ("postgresql", "postgresql+psycopg"),
    "broker_url": ("redis", "rediss", "amqp", "amqps"),
}
PACS_DESTINATION_NAME = "pacs"  # the destination that the `pacs` setting defines


class Route(SettingsModel):
    """Applies to a slide that meets all of its conditions. Unset values come from the top-level settings."""

    name: str = Field(default="", description="Identifies the route in messages.")
    called_ae: str | None = Field(
        default=None, description="Condition: a pattern for the called AE title of any image or ROI."
    )
    calling_ae: str | None = Field(
        default=None, description="Condition: a pattern for the calling AE title of any image or ROI."
    )
    attributes: dict[str, str] = Field(
        default_factory=dict,
        description="Condition: DICOM keywords with patterns, matched at any depth in any image. "
        '`""` matches an absent attribute.',
    )

    skip: bool = Field(default=False, description="Store and forward the slide, but do not analyze it.")
    analysis: str | None = Field(default=None, description="Overrides `analysis`.")
    model: Path | None = Field(default=None, description="Overrides the analysis's entry in `models`.")
    profile: str | None = Field(default=None, description="Overrides `profile`.")
    tumour_model: Path | None = Field(default=None, description="Overrides `tumour_model`.")
    roi_labels: tuple[str, ...] | None = Field(default=None, description="Overrides `roi_labels`.")
    destinations: tuple[str, ...] | None = Field(
        default=None, description="The names of the slide's destinations. If unset, all destinations."
    )
    wait_for_roi: bool | None = Field(default=None, description="Overrides `wait_for_roi`.")
    classify_without_roi: bool | None = Field(default=None, description="Overrides `classify_without_roi`.")

    @field_validator("attributes")
    @classmethod
    def _validate_keywords(cls, attributes: dict[str, str]) -> dict[str, str]:
        from pydicom.datadict import tag_for_keyword  # a slow import, which most commands do not need

        for keyword in attributes:
            if not keyword or tag_for_keyword(keyword) is None:
                raise ValueError(f"'{keyword}' is not a DICOM keyword. Write it as in 'StudyDescription'")
        return attributes


class Settings(ListenerSettings, HttpSettings):
    data_dir: Path = Field(
        default_factory=lambda: Path.home() / ".local/share/lymph-dicom",
        description="The directory for slides, results and the SQLite database. Only one `serve` may use it.",
    )
    database_url: SecretStr | None = Field(
        default=None, description="`postgresql://USER:PASSWORD@HOST/NAME`. If unset, SQLite is used."
    )
    broker_url: SecretStr | None = Field(
        default=None,
        description="A `redis://` or `amqp://` URL. If set, `worker` runs the analyses.",
    )

    analysis: str = Field(default="nuclear-size", description="The analysis for slides that match no route.")
    models: dict[str, Path] = Field(
        default_factory=dict,
        description="Model directories by analysis name. The default is the bundled model.",
    )
    profile: str = Field(default="default", description="`default`, `who`, or a file that `calibrate` wrote.")
    tumour_model: Path | None = Field(
        default=None,
        description="A skin-tumour model. Automatic fields are then selected within its tumour map.",
    )
    default_species: str = Field(default="dog", description="The species of a slide that states none.")
    roi_labels: tuple[str, ...] = Field(
        default=(), description="If set, only regions with these labels are used."
    )
    quiet_period: Seconds = Field(default=60, description="Seconds to wait for an ROI or a finer level.")
    wait_for_roi: bool = Field(default=False, description="Do not analyze a slide until it has an ROI.")
    classify_without_roi: bool = Field(
        default=False, description="Report the class of a slide that has no ROI."
    )
    routes: tuple[Route, ...] = Field(
        default=(), description="Routing rules. The first that matches applies."
    )

    watch_dir: Path | None = Field(
        default=None, description="A directory whose slides and DICOM files `serve` imports. It is only read."
    )
    watch_stable_period: Seconds = Field(
        default=10, description="Seconds for which a file in `watch_dir` must be unchanged before its import."
    )
    import_manifest: Path | None = Field(
        default=None, description="A CSV file with the identities of the slides to import."
    )
    import_pattern: str | None = Field(
        default=None, description="Takes identities from file names, as in `{accession}_{patient_id}_*`."
    )

    outputs: tuple[Output, ...] = Field(
        default=DEFAULT_OUTPUTS, description="The DICOM objects that a run writes."
    )
    laboratory: str = Field(
        default="", description="The header of the PDF report: the laboratory's name, then address lines."
    )
    pacs: Destination | None = Field(
        default=None, description="A destination named `pacs`: a table or an address."
    )
    destinations: dict[str, Destination] = Field(
        default_factory=dict, description="Destinations by name: each a table or an address."
    )
    retention_days: Annotated[float, Field(ge=0, le=36500)] | None = Field(
        default=None, description="Purge the images of archived slides after this many days. If unset, never."
    )

    workers: int = Field(
        default=1,
        ge=1,
        le=256,
        description="Concurrent runs, each in its own process. One run already uses every core.",
    )
    run_timeout: Seconds = Field(default=3600, gt=0, description="Seconds after which an attempt is stopped.")
    run_attempts: int = Field(
        default=3, ge=1, description="The number of crashes and timeouts that fail a run."
    )
    lease: Seconds = Field(
        default=60, ge=1, description="Seconds without a heartbeat from its worker before a run is requeued."
    )
    drain_timeout: Seconds = Field(
        default=60,
        description="Seconds that `serve` gives runs, then open transfers, to finish at shutdown. "
        "`worker` lets its runs finish.",
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="The lowest level that is logged."
    )

    @property
    def all_destinations(self) -> dict[str, Destination]:
        return {**self.destinations, PACS_DESTINATION_NAME: self.pacs} if self.pacs else self.destinations

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.pacs and PACS_DESTINATION_NAME in self.destinations:
            raise ValueError("'pacs' and 'destinations.pacs' are both set. Remove or rename one")
        for route in self.routes:
            if unknown_names := set(route.destinations or ()) - set(self.all_destinations):
                raise ValueError(
                    f"a route names the destination '{min(unknown_names)}'. Add it under [destinations]"
                )
        if self.broker_url and not self.database_url:
            raise ValueError("broker_url needs a PostgreSQL database_url, which every worker can reach")
        return self

    @field_validator("import_pattern")
    @classmethod
    def _validate_import_pattern(cls, pattern: str | None) -> str | None:
        if pattern:
            compile_name_pattern(pattern)
        return pattern

    @field_validator("database_url", "broker_url")
    @classmethod
    def _validate_url(cls, url: SecretStr | None, field: ValidationInfo) -> SecretStr | None:
        if url is None:
            return None
        schemes = URL_SCHEMES[str(field.field_name)]
        with suppress(ValueError):  # raised for a malformed port
            parts = urlsplit(url.get_secret_value())
            if parts.scheme in schemes and parts.port != 0:
                return url
        raise ValueError(f"write it as {schemes[0]}://USER:PASSWORD@HOST:PORT/NAME, or omit it")

    @field_validator("*", mode="before")
    @classmethod
    def _reject_boolean(cls, value: object, field: ValidationInfo) -> object:
        """Stop pydantic from reading `true` as the number 1."""
        if isinstance(value, bool) and cls.model_fields[str(field.field_name)].annotation is not bool:
            raise ValueError("it is not a boolean setting, so give it a value or omit it")
        return value
