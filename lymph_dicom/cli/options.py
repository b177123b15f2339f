"""Options and option groups that several commands share."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lymph_dicom.errors import LymphDicomError

if TYPE_CHECKING:
    from db.database import Database
    from db.queries.search import SlideFilter
    from lymph_dicom.config.settings import Settings

MAX_ROW_ID = 2**31 - 1


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expose the fields of each dataclass parameter of `command` to Typer, and pass it the dataclass."""
    parameters = inspect.signature(command).parameters
    group_fields = {
        name: inspect.signature(parameter.annotation).parameters  # type: ignore[arg-type]
        for name, parameter in parameters.items()
        if is_dataclass(parameter.annotation)
    }
    options = [
        option.replace(kind=option.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        for option in (group_fields[name].values() if name in group_fields else [parameter])
    ]

    @wraps(command)
    def run_command(**values: Any) -> None:
        groups = {
            name: parameters[name].annotation(**{field: values.pop(field) for field in fields})
            for name, fields in group_fields.items()
        }
        command(**groups, **values)

    run_command.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
    run_command.__annotations__ = {option.name: option.annotation for option in options}
    return run_command


def _reject_blank(text: str | None) -> str | None:
    """Strip `text`. A blank value is an error, so that an unset shell variable cannot select every slide."""
    if text is not None and not text.strip():
        raise typer.BadParameter("the value is empty.")
    return text and text.strip()


def make_text_option(flag: str, help_text: str, metavar: str = "TEXT") -> Any:
    """Declare the option `flag`, whose value must not be blank."""
    return typer.Option(flag, help=help_text, metavar=metavar, callback=_reject_blank)


def make_id_option(flag: str, help_text: str) -> Any:
    """Declare the option `flag`, whose value is a positive integer that fits a database ID."""
    return typer.Option(flag, help=help_text, metavar="N", min=1, max=MAX_ROW_ID)


ConfigOption = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="A TOML settings file.")]
DataDirOption = Annotated[
    Path | None,
    typer.Option(
        "--data-dir", metavar="DIR", help="The data directory [default: ~/.local/share/lymph-dicom]."
    ),
]
PacsOption = Annotated[
    str | None, make_text_option("--pacs", "The value passed to `serve`.", "AET@HOST:PORT")
]
NameArgument = Annotated[
    str | None,
    typer.Argument(help="An accession number, patient, slide label or slide number.", callback=_reject_blank),
]
AccessionOption = Annotated[
    str | None,
    make_text_option("--accession", "An accession number; * matches any text and ? one character."),
]
PatientOption = Annotated[
    str | None, make_text_option("--patient", "A patient ID, or a name as Family^Given.")
]
RunOption = Annotated[int | None, make_id_option("--run", "A run ID from `show` (not the run number).")]
SinceOption = Annotated[
    str | None, make_text_option("--since", "From this date or time: 2027-01-31, today, 7d.", "WHEN")
]
UntilOption = Annotated[
    str | None, make_text_option("--until", "Up to the end of this date or time.", "WHEN")
]
VerdictOption = Annotated[str | None, make_text_option("--verdict", "With this verdict, such as large.")]
MODEL_FILTER_HELP = "With this model: its name, or at least the first 8 digits of its checksum."
ModelOption = Annotated[str | None, make_text_option("--model", MODEL_FILTER_HELP)]
FailedFlag = Annotated[bool, typer.Option("--failed", help="Short for --state failed.")]
DryRunFlag = Annotated[bool, typer.Option("--dry-run", help="Print what would be done, and change nothing.")]
WaitFlag = Annotated[
    bool, typer.Option("--wait/--no-wait", help="Wait for the outcome, or only queue the work.")
]


@dataclass(frozen=True)
class DatabaseOptions:
    """Options that locate the service's settings and database."""

    config_path: ConfigOption = None
    data_directory: DataDirOption = None

    def load_settings(self, **overrides: object) -> "Settings":
        """Load the settings, and make the files that this process creates private: they hold patient data."""
        from lymph_dicom.config.loader import load_settings

        os.umask(0o077)
        return load_settings(self.config_path, data_dir=self.data_directory, **overrides)

    @contextmanager
    def open_database(self, **overrides: object) -> Iterator[tuple["Database", "Settings"]]:
        """Open the existing database, with `overrides` applied to the settings."""
        from lymph_dicom.service.database import open_database

        settings = self.load_settings(**overrides)
        with translate_database_errors(), closing(open_database(settings)) as database:
            yield database, settings


@contextmanager
def translate_database_errors() -> Iterator[None]:
    """Convert driver exceptions to LymphDicomError, which the entry point prints as one line."""
    from sqlalchemy.exc import DBAPIError

    from lymph_dicom.config.logging import format_database_error

    try:
        yield
    except DBAPIError as error:
        cause = format_database_error(error)
        raise LymphDicomError(f"Database error: {cause}. Run `lymph-dicom doctor`.") from error


@dataclass(frozen=True)
class SlideNameOptions:
    """Options that select slides by identifier."""

    name: NameArgument = None
    accession: AccessionOption = None
    patient: PatientOption = None
    label: Annotated[str | None, make_text_option("--label", "The slide label (container identifier).")] = (
        None
    )
    slide_ids: Annotated[list[int] | None, make_id_option("--slide", "A slide number; repeatable.")] = None
    run_id: RunOption = None

    def build_filter(self, database: "Database", **conditions: Any) -> "SlideFilter":
        """Combine these options with `conditions`, which are further SlideFilter fields."""
        from db.queries.search import SlideFilter
        from lymph_dicom.service.admin.slide_lookup import resolve_slide_name

        slide_filter = SlideFilter(
            self.slide_ids or (), self.run_id, self.accession, self.patient, self.label, **conditions
        )
        with database.open_read_session() as session:
            return resolve_slide_name(session, self.name, slide_filter)


@dataclass(frozen=True)
class SlideFilterOptions(SlideNameOptions):
    """Options that also select slides by arrival time, status and verdict."""

    since: SinceOption = None
    until: UntilOption = None
    state: Annotated[
        str | None, make_text_option("--state", "A state that `cases` shows, such as to-review or verified.")
    ] = None
    verdict: VerdictOption = None

    def build_filter(self, database: "Database", failed: bool = False, **conditions: Any) -> "SlideFilter":
        from db.queries.worklist import WorklistStatus
        from lymph_dicom.cli.date_ranges import parse_date_range

        default_status = WorklistStatus.FAILED if failed else None
        status = self.state.lower().replace("-", " ") if self.state else default_status
        if status not in (None, *WorklistStatus) or (failed and status != WorklistStatus.FAILED):
            choices = ", ".join(choice.replace(" ", "-") for choice in WorklistStatus)
            raise typer.BadParameter(f"pass --failed, or --state with one of {choices}.")
        since, before = parse_date_range(self.since, self.until)
        return super().build_filter(
            database, since=since, before=before, status=status, verdict=self.verdict, **conditions
        )


@dataclass(frozen=True)
class AnalysisFilterOptions:
    """Options that select slides by the method of their current run."""

    analysis: Annotated[str | None, make_text_option("--analysis", "With this analysis.")] = None
    model: ModelOption = None
    profile: Annotated[str | None, make_text_option("--profile", "With this profile.")] = None
