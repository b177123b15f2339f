"""Renders templates, and converts exceptions to HTML or JSON responses."""

import logging
from collections.abc import Mapping
from datetime import datetime
from http import HTTPStatus

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from sqlalchemy.exc import DBAPIError
from starlette.exceptions import HTTPException

from lymph_dicom.config.logging import format_database_error
from lymph_dicom.errors import LymphDicomError, NotFoundError
from lymph_dicom.service.review import ConfirmationRequiredError, NamedUserRequiredError
from lymph_dicom.slides.errors import CorruptSlideError
from lymph_dicom.utils.text import capitalize_first_letter, format_person_name
from lymph_dicom.web.notices import build_display_notice
from lymph_dicom.web.view_models import format_headline

HANDLED_ERRORS = (HTTPException, RequestValidationError, LymphDicomError, DBAPIError)

log = logging.getLogger(__name__)


def _format_local_time(timestamp: datetime) -> str:
    return f"{timestamp.astimezone():%Y-%m-%d %H:%M}"


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "capitalize_first": capitalize_first_letter,
    "format_time": _format_local_time,
    "format_name": format_person_name,
    "format_headline": format_headline,
}


def render_page(request: Request, template: str, status_code: int = 200, **variables: object) -> Response:
    user = getattr(request.state, "user", None)
    return HTMLResponse(_templates.get_template(template).render(user=user, **variables), status_code)


def render_sign_in_form(
    request: Request, status_code: int, *, token: str = "", next_path: str = "/", message: str = ""
) -> Response:
    return render_page(
        request, "sign-in.html", status_code, token=token, next_path=next_path, message=message
    )


def build_error_response(request: Request, error: Exception) -> Response:
    """Return an HTML page for `error` if `request` accepts one, and JSON otherwise."""
    status_code, message = _describe_error(error)
    is_unauthorized = status_code == HTTPStatus.UNAUTHORIZED
    headers: Mapping[str, str] = getattr(error, "headers", None) or {}
    if "text/html" not in request.headers.get("Accept", ""):
        body: dict[str, object] = {"detail": message}
        if isinstance(error, ConfirmationRequiredError):
            body["verified_run_id"] = error.verified_run_id
        response: Response = JSONResponse(body, status_code)
    elif is_unauthorized:
        message = "You are signed out." if "signed_out" in request.query_params else ""
        response = render_sign_in_form(request, status_code, next_path=request.url.path, message=message)
    else:
        response = render_page(request, "error.html", status_code, message=message)
    response.headers.update({"WWW-Authenticate": "Bearer"} if is_unauthorized else headers)
    return response


def _describe_error(error: Exception) -> tuple[int, str]:
    """Return the HTTP status code and the message for `error`."""
    match error:
        case HTTPException():
            return error.status_code, error.detail
        case RequestValidationError():
            first_error = error.errors()[0]
            return 400, f"The parameter '{first_error['loc'][-1]}' is invalid: {first_error['msg']}."
        case NamedUserRequiredError():
            return 403, str(error)
        case NotFoundError():
            return 404, str(error)
        case ConfirmationRequiredError():
            return 409, str(error)
        case CorruptSlideError():
            return 400, build_display_notice(error).cause
        case DBAPIError():
            log.warning("A request failed with a database error: %s", format_database_error(error))
            return 503, "The database does not respond. Try again shortly."
    return 400, str(error)
