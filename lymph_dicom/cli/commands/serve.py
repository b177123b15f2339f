"""Commands that run the service."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from lymph_dicom.cli.options import ConfigOption, DataDirOption
from lymph_dicom.errors import SettingsError, require_extra

PRIVATE_UMASK = 0o077

commands = typer.Typer()

WorkersOption = Annotated[
    int | None, typer.Option("--workers", metavar="N", help="Number of concurrent runs [default: 1].")
]


@commands.command()
def serve(
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    host: Annotated[
        str | None, typer.Option("--host", metavar="H", help="Address to listen on [default: 127.0.0.1].")
    ] = None,
    port: Annotated[
        int | None, typer.Option("--port", metavar="N", help="DICOM port [default: 11112].")
    ] = None,
    ae_title: Annotated[
        str | None,
        typer.Option("--ae-title", metavar="AET", help="The service's AE title [default: LYMPH_DICOM]."),
    ] = None,
    pacs: Annotated[
        str | None, typer.Option("--pacs", metavar="AET@HOST:PORT", help="Destination of the results.")
    ] = None,
    quiet_period: Annotated[
        float | None,
        typer.Option(
            "--quiet-period", metavar="S", help="Seconds to wait for an ROI or a finer level [default: 60]."
        ),
    ] = None,
    watch_directory: Annotated[
        Path | None, typer.Option("--watch-dir", metavar="DIR", help="Import the slides that appear here.")
    ] = None,
    workers: WorkersOption = None,
    http_host: Annotated[
        str | None,
        typer.Option("--http-host", metavar="H", help="Address of the review page [default: 127.0.0.1]."),
    ] = None,
    http_port: Annotated[
        int | None,
        typer.Option(
            "--http-port", metavar="N", help="Port of the review page [default: 8112, or a free one]."
        ),
    ] = None,
) -> None:
    """Receive slides and ROIs, analyze them, and deliver the results."""
    from lymph_dicom.config.loader import load_settings
    from lymph_dicom.config.logging import configure_logging
    from lymph_dicom.service.app import run_service
    from lymph_dicom.service.imports.watcher import run_watcher
    from lymph_dicom.web.server import run_web_server

    settings = load_settings(
        config,
        data_dir=data_dir,
        host=host,
        port=port,
        ae_title=ae_title,
        pacs=pacs,
        quiet_period=quiet_period,
        watch_dir=watch_directory,
        workers=workers,
        http_host=http_host,
        http_port=http_port,
    )
    os.umask(PRIVATE_UMASK)
    configure_logging(settings.log_level)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        run_service(settings) as service,
        run_watcher(service.node.instance_store, settings),
        run_web_server(service) as web_address,
    ):
        if sys.stdout.isatty():  # otherwise the token would be written to a log
            print(f"Sign in to the review page: {web_address.sign_in_url}", flush=True)
        wait_until_stopped()


@commands.command()
def worker(
    config: ConfigOption = None, data_dir: DataDirOption = None, workers: WorkersOption = None
) -> None:
    """Analyze runs for a service that has a PostgreSQL database and a broker."""
    from lymph_dicom.config.loader import load_settings
    from lymph_dicom.config.logging import configure_logging
    from lymph_dicom.service.database import open_database

    settings = load_settings(config, data_dir=data_dir, workers=workers)
    if not settings.broker_url:
        raise SettingsError(
            "A worker needs the service's database_url and broker_url. Without them, run only `serve`."
        )
    require_extra("cluster", "celery")
    from lymph_dicom.service.jobs.celery_backend import run_celery_worker

    os.umask(PRIVATE_UMASK)
    configure_logging(settings.log_level)
    run_celery_worker(open_database(settings), settings)


def wait_until_stopped() -> None:
    """Block until SIGTERM or SIGINT. A second signal then ends the process at once, which loses nothing."""
    stop_signals = (signal.SIGINT, signal.SIGTERM)
    for stop_signal in stop_signals:
        signal.signal(stop_signal, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        while True:
            time.sleep(1)  # a signal delivered to another thread does not interrupt the sleep
    for stop_signal in stop_signals:
        signal.signal(stop_signal, signal.SIG_DFL)
