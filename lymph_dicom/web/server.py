"""Runs the HTTP server on a thread of the service process."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from threading import Thread

import uvicorn

from lymph_dicom.config.http_settings import DEFAULT_HTTP_PORT, HttpSettings
from lymph_dicom.errors import SettingsError
from lymph_dicom.service.app import Service
from lymph_dicom.service.auth.credentials import TOKEN_FILE
from lymph_dicom.web.app import create_app
from lymph_dicom.web.dependencies import AppContext
from lymph_dicom.web.middleware import SIGN_IN_PATH

SHUTDOWN_TIMEOUT_S = 3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WebAddress:
    url: str
    token: str = field(repr=False)

    @property
    def sign_in_url(self) -> str:
        """Contains the service token, so print it only to a terminal."""
        return self.build_sign_in_url(self.token)

    def build_sign_in_url(self, token: str) -> str:
        return f"{self.url}{SIGN_IN_PATH}?token={token}"


@contextmanager
def run_web_server(service: Service) -> Iterator[WebAddress]:
    """Serve HTTP for `service` until the block exits."""
    settings = service.settings
    with _open_listener(settings) as listener:
        port = listener.getsockname()[1]
        context = AppContext(service, port)
        config = uvicorn.Config(
            create_app(context),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,  # URLs can contain tokens and patient names
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_S,
        )
        config.load()
        config.ssl = settings.http_tls.create_server_context() if settings.http_tls else None
        server = uvicorn.Server(config)
        thread = Thread(target=server.run, args=[[listener]], name="http", daemon=True)
        thread.start()
        address = WebAddress(_build_base_url(settings, port), context.authenticator.service_token)
        token_path = context.data_root / TOKEN_FILE
        log.info("The review page is at %s, and its token is in %s", address.url, token_path)
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join(2 * SHUTDOWN_TIMEOUT_S)


def _open_listener(settings: HttpSettings) -> socket.socket:
    """Bind `http_port`. Only if it is unset, try DEFAULT_HTTP_PORT and then any free port."""
    host, port = settings.http_host, settings.http_port
    if port is None:
        with suppress(OSError):
            return _bind_socket(host, DEFAULT_HTTP_PORT)
    try:
        return _bind_socket(host, port or 0)
    except OSError as error:
        raise SettingsError(
            f"Cannot serve the review page on {host}:{port or DEFAULT_HTTP_PORT}: {error.strerror or error}. "
            "Choose another --http-host or --http-port."
        ) from error


def _bind_socket(host: str, port: int) -> socket.socket:
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    # Connections inherit this option. Without it, a small response waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _build_base_url(settings: HttpSettings, port: int) -> str:
    host = socket.gethostname() if settings.http_host in ("0.0.0.0", "::") else settings.http_host
    return f"{'https' if settings.http_tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
