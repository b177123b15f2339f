"""The checks of `doctor`. A failed check does not stop the others, and none creates a file."""

import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from sqlalchemy.exc import DBAPIError

from db.liveness import is_service_running
from lymph_dicom.analyses.base import AnalysisConfig
from lymph_dicom.analyses.registry import load_analysis
from lymph_dicom.config.destination import Destination
from lymph_dicom.config.logging import format_database_error
from lymph_dicom.config.settings import Settings
from lymph_dicom.errors import LymphDicomError, require_extra
from lymph_dicom.net.client import check_destination
from lymph_dicom.net.errors import PeerError
from lymph_dicom.service.admin.backup import find_revision
from lymph_dicom.service.admin.recovery import audit_files
from lymph_dicom.service.database import connect_database, open_database
from lymph_dicom.service.routing import list_analysis_configs

Outcome = Literal["ok", "warning", "failed"]
Diagnosis = tuple[Outcome, str]


class CheckResult(NamedTuple):
    """The outcome of one named check."""

    name: str
    outcome: Outcome
    message: str


def run_checks(settings: Settings, include_files: bool) -> Iterator[CheckResult]:
    """Check everything that `settings` requires; with `include_files`, also each stored DICOM file."""
    checks: list[tuple[str, Callable[[], Diagnosis]]] = [
        ("data folder", partial(_check_data_directory, settings.data_dir)),
        ("database", partial(_check_database, settings)),
        ("disk", partial(_check_disk, settings)),
        *([("files", partial(_check_files, settings))] if include_files else []),
        *([("broker", partial(_check_broker, settings))] if settings.broker_url else []),
    ]
    for config in list_analysis_configs(settings):
        checks.append((f"model for {config.analysis}", partial(_check_model, config)))
    with ThreadPoolExecutor() as pool:  # Unresponsive destinations time out concurrently.
        futures = [
            pool.submit(
                _run_check, f"destination {name}", partial(_check_peer, destination, settings.ae_title)
            )
            for name, destination in settings.all_destinations.items()
        ]
        yield from (_run_check(*check) for check in checks)
        yield from (future.result() for future in futures)
    if not futures:
        yield CheckResult(
            "destinations", "warning", "None is configured. Pass the service's --config or --pacs."
        )


def _run_check(name: str, check: Callable[[], Diagnosis]) -> CheckResult:
    try:
        return CheckResult(name, *check())
    except (LymphDicomError, PeerError, OSError) as error:
        return CheckResult(name, "failed", str(error))
    except DBAPIError as error:
        return CheckResult(name, "failed", f"The database does not respond: {format_database_error(error)}")


def _find_existing_ancestor(path: Path) -> Path:
    return next(directory for directory in (path, *path.parents) if directory.exists())


def _check_data_directory(root: Path) -> Diagnosis:
    ancestor = _find_existing_ancestor(root)
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK | os.X_OK)):
        return "failed", f"{ancestor} is not writable by this user. Run as the service's user."
    if ancestor != root:
        return "warning", f"{root} does not exist. Check data_dir; `serve` would create it."
    if root.stat().st_mode & 0o007:
        return "warning", f"{root} is accessible to all users. Run chmod 700 on it."
    return "ok", str(root)


def _check_database(settings: Settings) -> Diagnosis:
    with closing(connect_database(settings)) as database:
        if not (revision := find_revision(database)):
            return "warning", "The database does not exist. Check data_dir; `serve` would create it."
    with closing(open_database(settings)) as database:
        engine_name = "SQLite" if database.is_sqlite else "PostgreSQL"
        service_state = "running" if is_service_running(database) else "not running"
    return "ok", f"{engine_name}, schema {revision}; the service is {service_state}"


def _check_disk(settings: Settings) -> Diagnosis:
    free_gb = shutil.disk_usage(_find_existing_ancestor(settings.data_dir)).free / 1e9
    if free_gb < settings.min_free_gb:
        return "failed", (
            f"{free_gb:.1f} GB is free, below min_free_gb={settings.min_free_gb:g}, so slides are rejected. "
            "Free some disk space."
        )
    return "ok", f"{free_gb:,.1f} GB free"


def _check_files(settings: Settings) -> Diagnosis:
    with closing(open_database(settings)) as database:
        files = audit_files(database)
    errors = [
        f"{len(paths):,} {description}, such as {paths[0]}. {next_step}"
        for paths, description, next_step in (
            (files.missing_files, "missing or changed in size", "Restore them from a backup."),
            (files.unrecorded_files, "not in the database", "Run `db recover`."),
            (files.unrecorded_results, "result directories of no run", "`db recover --dry-run` lists them."),
        )
        if paths
    ]
    if not errors:
        return "ok", "The DICOM files match the database"
    return "failed" if files.missing_files or files.unrecorded_files else "warning", " ".join(errors)


def _check_broker(settings: Settings) -> Diagnosis:
    require_extra("cluster", "celery")
    from kombu import Connection

    assert settings.broker_url
    with Connection(settings.broker_url.get_secret_value(), connect_timeout=10) as connection:
        try:
            connection.ensure_connection(max_retries=0, reraise_as_library_errors=False)
        except (*connection.connection_errors, *connection.channel_errors) as error:
            return "failed", f"The broker does not respond ({error}). Check broker_url and the server."
    return "ok", "The broker responds"


def _check_model(config: AnalysisConfig) -> Diagnosis:
    metadata = load_analysis(config).method
    profile_suffix = f", profile {metadata.profile}" if metadata.profile else ""
    return "ok", f"{metadata.model_name} ({metadata.model_sha256[:12]}){profile_suffix}"


def _check_peer(destination: Destination, ae_title: str) -> Diagnosis:
    check_destination(destination, ae_title)
    return "ok", f"{destination.address} responds"
