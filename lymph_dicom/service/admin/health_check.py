"""Requests /health from the service on this host, for a container's or a supervisor's health check."""

import ssl
from http.client import HTTPConnection, HTTPException, HTTPSConnection

from lymph_dicom.config.http_settings import DEFAULT_HTTP_PORT, HttpSettings
from lymph_dicom.errors import TransientError

TIMEOUT_S = 10
LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def check_health(settings: HttpSettings) -> None:
    """Raise TransientError unless the HTTP server that `settings` configures reports that it is healthy."""
    host = LOOPBACK_BY_WILDCARD.get(settings.http_host, settings.http_host)
    port = settings.http_port or DEFAULT_HTTP_PORT
    connection = HTTPConnection(host, port, timeout=TIMEOUT_S)
    if settings.http_tls:
        # The context presents the service's certificate, in case http_tls.ca requires one of clients.
        context = settings.http_tls.create_client_context()
        # That certificate names the public host, not this address, and the request carries no secret.
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = HTTPSConnection(host, port, timeout=TIMEOUT_S, context=context)
    try:
        connection.request("GET", "/health")
        response = connection.getresponse()
        body = response.read(1000).decode(errors="replace")
    except (OSError, HTTPException) as error:
        raise TransientError(
            f"No response from {host}:{port}: {error}. Check that the service runs."
        ) from error
    finally:
        connection.close()
    if response.status != 200:
        raise TransientError(f"{host}:{port} reports status {response.status}: {body}")
