"""FastAPI dependencies and row lookups that the routes share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlencode

from fastapi import Depends, HTTPException, Path, Query, Request
from sqlalchemy.orm import Session

from db.models import Instance, Run, Slide
from db.queries import worklist
from db.states import SlideState
from lymph_dicom.service.app import Service
from lymph_dicom.service.auth.access_log import AccessLog
from lymph_dicom.service.auth.credentials import AuthenticatedUser, Authenticator
from lymph_dicom.service.ingest.inventory import select_current_images

if TYPE_CHECKING:
    from lymph_dicom.slides.dicom.reader import DicomReader

MAX_ROW_ID = 2**31 - 1


class AppContext:
    """The state that all requests share."""

    def __init__(self, service: Service, port: int) -> None:
        self.service = service
        self.settings = service.settings
        self.database = service.database
        self.data_root = service.database.data_directory.root
        self.authenticator = Authenticator(service.database)
        self.access_log = AccessLog(service.database)
        self.cookie_name = f"lymph_dicom_{port}"  # two services on one host must not share a cookie


async def _get_context(request: Request) -> Any:
    return request.app.state.context


async def _get_user(request: Request) -> Any:
    return request.state.user


CurrentContext = Annotated[AppContext, Depends(_get_context)]
CurrentUser = Annotated[AuthenticatedUser, Depends(_get_user)]
RowId = Annotated[int, Path(ge=1, le=MAX_ROW_ID)]


@dataclass
class ImageSelection:
    """The image instances that a page displays. Instances that arrive while it is open are excluded."""

    slide_id: RowId
    last_image: Annotated[int, Query(le=MAX_ROW_ID)]  # the highest instance ID to include
    mpp: Annotated[float | None, Query(gt=0, le=1000)] = None  # the run's scale override

    def to_query(self) -> str:
        return urlencode({"last_image": self.last_image} | ({"mpp": self.mpp} if self.mpp else {}))

    def open_slide(self, context: AppContext) -> "DicomReader":
        # Imported here so that a service that only receives never loads OpenCV.
        from lymph_dicom.web.tile_renderer import open_images

        with context.database.open_read_session() as session:
            slide = get_slide(session, self.slide_id)
            name = slide.container_id or f"Slide {slide.id}"
            images = list_displayed_images(context, session, slide, self.last_image)
        files = tuple((context.data_root / image.path, image.size_bytes) for image in images)
        if not files:
            raise HTTPException(404, "The slide's pixel data is not stored here. Send the slide again.")
        return open_images(files, self.mpp, name)


CurrentImages = Annotated[ImageSelection, Depends()]


def list_displayed_images(
    context: AppContext, session: Session, slide: Slide, last_image_id: int = MAX_ROW_ID
) -> list[Instance]:
    """Return the images of `slide` that were current when image `last_image_id` arrived."""
    images = [image for image in worklist.list_stored_images(session, slide.id) if image.id <= last_image_id]
    return select_current_images(slide, images, context.data_root)


def get_slide(session: Session, slide_id: int) -> Slide:
    if not (slide := session.get(Slide, slide_id)) or slide.state == SlideState.DELETED:
        raise HTTPException(404, f"There is no slide {slide_id}. Search for it in the worklist.")
    return slide


def get_finished_run(session: Session, slide_id: int, run_id: int) -> Run:
    """Return run `run_id`. Raises a 404 error unless it belongs to `slide_id` and has a result."""
    run = session.get(Run, run_id)
    if not run or run.slide_id != slide_id or not run.result:
        raise HTTPException(404, f"Slide {slide_id} has no such result. Open it again from the worklist.")
    return run
