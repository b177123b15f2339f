"""Authenticates every request, rejects cross-site and oversized ones, and adds security headers."""

from ipaddress import ip_address
from urllib.parse import urlsplit

from fastapi import HTTPException, Request
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lymph_dicom.config.http_settings import HttpSettings
from lymph_dicom.errors import LymphDicomError
from lymph_dicom.roi.limits import MAX_FILE_MB
from lymph_dicom.service.auth.credentials import AuthenticatedUser
from lymph_dicom.service.auth.users import normalize_user_name
from lymph_dicom.web.dependencies import AppContext
from lymph_dicom.web.responses import HANDLED_ERRORS, build_error_response

HEALTH_PATH, METRICS_PATH, SIGN_IN_PATH = "/health", "/metrics", "/sign-in"
MAX_BODY_BYTES = MAX_FILE_MB * 1_000_000
MAX_SIGN_IN_BYTES = 8192
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class AuthenticationMiddleware:
    def __init__(self, app: ASGIApp, context: AppContext) -> None:
        self._app, self._context = app, context

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        request, handler = Request(scope), self._app
        try:
            if scope["path"] != HEALTH_PATH:
                request.state.user = await run_in_threadpool(self._authenticate_request, request)
        except HANDLED_ERRORS as error:
            handler = build_error_response(request, error)
        await handler(scope, receive, send_with_headers)

    def _authenticate_request(self, request: Request) -> AuthenticatedUser | None:
        """Return the user, or None for the sign-in form and the metrics token. Raises HTTPException."""
        settings, authenticator = self._context.settings, self._context.authenticator
        request.state.is_proxied = is_proxied = _check_proxy_address(request, settings)
        if is_proxied:
            request.scope["scheme"] = request.headers.get("X-Forwarded-Proto", "https")
        token = _get_bearer_token(request)
        if not token and is_cross_site(request) and not _is_link_navigation(request):
            raise HTTPException(403, "Cross-site requests are rejected. Open the review page directly.")
        if request.scope["path"] == SIGN_IN_PATH:
            _validate_body_size(request, MAX_SIGN_IN_BYTES)
            return None
        if request.scope["path"] == METRICS_PATH and authenticator.is_metrics_token(token):
            return None
        user = _get_proxy_user(request, settings) if is_proxied else None
        if not user and token:
            user = authenticator.authenticate_token(token)
        elif not user:
            user = authenticator.authenticate_session(request.cookies.get(self._context.cookie_name, ""))
        if not user:
            raise HTTPException(401, "Sign in, or send a token as 'Authorization: Bearer TOKEN'.")
        _validate_body_size(request, MAX_BODY_BYTES)
        return user


def is_cross_site(request: Request) -> bool:
    """Another port of this host counts as another site. Clients other than browsers send neither header."""
    if fetch_site := request.headers.get("Sec-Fetch-Site"):
        return fetch_site not in ("same-origin", "none")
    origin = request.headers.get("Origin")
    return origin is not None and urlsplit(origin).netloc != request.headers.get("Host")


def _is_link_navigation(request: Request) -> bool:
    """These are allowed across sites, so that a laboratory information system can link to a slide."""
    return request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"


def _get_bearer_token(request: Request) -> str:
    """Basic credentials are ignored, because a browser attaches them to cross-site requests too."""
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    return value.strip() if scheme.lower() == "bearer" else ""


def _check_proxy_address(request: Request, settings: HttpSettings) -> bool:
    """Return whether `request` came from the proxy. Rejects unencrypted requests from other remote hosts."""
    if not (settings.http_proxy and request.client):
        return False
    address = ip_address(request.client.host)
    if any(address in network for network in settings.http_proxy.addresses):
        return True
    if not (settings.http_tls or address.is_loopback):
        raise HTTPException(403, "This port accepts requests only from the proxy. Use the proxy's HTTPS URL.")
    return False


def _get_proxy_user(request: Request, settings: HttpSettings) -> AuthenticatedUser | None:
    proxy = settings.http_proxy
    if not (proxy and proxy.user_header and (names := request.headers.getlist(proxy.user_header))):
        return None
    if len(names) > 1:
        raise LymphDicomError(
            f"The header {proxy.user_header} occurs {len(names)} times. Configure the proxy to replace it."
        )
    name = names[0].encode("latin-1").decode(errors="replace")
    return AuthenticatedUser(normalize_user_name(name), proxy.organization)


def _validate_body_size(request: Request, max_bytes: int) -> None:
    if "Transfer-Encoding" in request.headers:
        raise HTTPException(411, "The request needs a Content-Length header.")
    if int(request.headers.get("Content-Length", 0)) > max_bytes:
        raise HTTPException(413, f"The request body exceeds {max_bytes:,} bytes. Send a smaller file.")
