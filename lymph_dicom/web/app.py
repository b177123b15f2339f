"""Builds the ASGI application from the routers and the authentication middleware."""

from pathlib import Path

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.staticfiles import StaticFiles

from lymph_dicom import PRODUCT_NAME, __version__
from lymph_dicom.web.dependencies import AppContext
from lymph_dicom.web.dicomweb import qido, wado
from lymph_dicom.web.middleware import AuthenticationMiddleware
from lymph_dicom.web.responses import HANDLED_ERRORS, build_error_response
from lymph_dicom.web.routes import api, auth, monitoring, review, slides, tiles


def create_app(context: AppContext) -> FastAPI:
    app = FastAPI(
        title=PRODUCT_NAME,
        version=__version__,
        openapi_url="/api/openapi.json",
        docs_url=None,
        redoc_url=None,
    )
    for error_type in HANDLED_ERRORS:
        app.add_exception_handler(error_type, build_error_response)
    app.state.context = context
    for module in (tiles, slides, review, auth, monitoring):
        app.include_router(module.router, include_in_schema=False)
    for module in (wado, qido):
        app.include_router(module.router, prefix="/dicomweb", include_in_schema=False)
    app.include_router(api.router)
    app.mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    app.add_middleware(AuthenticationMiddleware, context=context)
    app.add_middleware(CORSMiddleware, allow_origins=context.settings.http_origins, allow_headers=["*"])
    return app
