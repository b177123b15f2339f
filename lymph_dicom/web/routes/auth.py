"""Exchanges a token for a browser session, and ends the session."""

import logging
import re
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse

from db import audit
from lymph_dicom.web.dependencies import CurrentContext
from lymph_dicom.web.middleware import SIGN_IN_PATH, is_cross_site
from lymph_dicom.web.responses import render_sign_in_form

router = APIRouter()
log = logging.getLogger(__name__)


@router.get(SIGN_IN_PATH)
def follow_sign_in_link(request: Request, context: CurrentContext, token: str = "") -> Response:
    # A cross-site link needs a click on the form, or it could sign a user in under another name unnoticed.
    if not token or is_cross_site(request):
        return render_sign_in_form(request, 200, token=token)
    return start_session(request, context, token)


@router.post(SIGN_IN_PATH)
def start_session(
    request: Request,
    context: CurrentContext,
    token: Annotated[str, Form()] = "",
    next_path: Annotated[str, Form()] = "/",
) -> Response:
    token = token.rpartition("token=")[2].strip()  # the user may paste the whole link
    next_path = next_path if re.fullmatch(r"/slides/[0-9]+", next_path) else "/"
    address = request.client.host if request.client else ""
    if not (user := context.authenticator.authenticate_token(token)):
        log.warning("Rejected a sign-in from %s: unknown token", address)
        message = "That token is unknown or revoked. Ask your administrator for a new one."
        return render_sign_in_form(request, 401, next_path=next_path, message=message)
    with context.database.begin_write_transaction() as session:
        audit.record_event(session, user.name, audit.AuditAction.SIGNED_IN, details={"address": address})
    response = RedirectResponse(next_path, 303)
    session_key, is_https = context.authenticator.start_session(token), request.url.scheme == "https"
    response.set_cookie(context.cookie_name, session_key, secure=is_https, httponly=True, samesite="lax")
    return response


@router.post("/sign-out")
def end_session(request: Request, context: CurrentContext) -> Response:
    context.authenticator.end_session(request.cookies.get(context.cookie_name, ""))
    response = RedirectResponse("/", 303)
    response.delete_cookie(context.cookie_name)
    return response
