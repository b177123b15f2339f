"""Serves what the viewer draws: its library, tiles of the slide and of a run's objects, and layers."""

import gzip
from typing import TYPE_CHECKING, Annotated, Any

import shapely
from fastapi import APIRouter, HTTPException, Path, Response
from fastapi.responses import FileResponse

from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.service.jobs.messages import RESULT_FILE_NAME
from lymph_dicom.web.dependencies import (
    AppContext,
    CurrentContext,
    CurrentImages,
    CurrentUser,
    RowId,
    get_finished_run,
)
from lymph_dicom.web.viewer_installer import VIEWER

if TYPE_CHECKING:
    from lymph_dicom.slides.dicom.reader import DicomReader
    from lymph_dicom.web.tile_renderer import ResultRenderer

VIEWER_FILE_HEADERS = {
    "Cache-Control": "private, max-age=31536000, immutable",
    # This applies only to the viewer's worker, whose decoders are WebAssembly with generated bindings.
    "Content-Security-Policy": "default-src 'self' 'unsafe-eval'",
}

router = APIRouter()

Index = Annotated[int, Path(ge=0)]


@router.get(f"/viewer/{VIEWER.version}/{{name}}")
def get_viewer_file(context: CurrentContext, name: str) -> Response:
    """The file is looked up at each request, so installing the viewer needs no restart."""
    directory = context.settings.viewer_dir / VIEWER.version
    if not (path := next((path for path in directory.glob("*") if path.name == name), None)):
        raise HTTPException(404, "The viewer library has no such file. Run `lymph-dicom install-viewer`.")
    return FileResponse(path, headers=VIEWER_FILE_HEADERS)


@router.get("/slides/{slide_id}/pyramid")
def describe_pyramid(context: CurrentContext, images: CurrentImages) -> dict[str, Any]:
    from lymph_dicom.web.tile_renderer import TILE_PX, compute_level_mpps

    slide = images.open_slide(context)
    return {"size_um": slide.size_um, "mpps": compute_level_mpps(slide), "tile_px": TILE_PX}


@router.get("/slides/{slide_id}/tiles/{level}/{index}")
def get_slide_tile(
    context: CurrentContext, user: CurrentUser, images: CurrentImages, level: Index, index: Index
) -> Response:
    from lymph_dicom.web.tile_renderer import render_slide_tile

    slide = images.open_slide(context)
    context.access_log.record_view(user.name, images.slide_id, "review page")
    return Response(render_slide_tile(slide, *_locate_tile(slide, level, index)), media_type="image/jpeg")


@router.get("/slides/{slide_id}/runs/{run_id}/tiles/{level}/{index}")
def get_class_tile(
    context: CurrentContext, images: CurrentImages, run_id: RowId, level: Index, index: Index
) -> Response:
    tile = _locate_tile(images.open_slide(context), level, index)
    pixels = _open_result(context, images.slide_id, run_id).render_tile(*tile)
    return Response(gzip.compress(pixels, 1), 200, {"Content-Encoding": "gzip"}, "application/octet-stream")


@router.get("/slides/{slide_id}/runs/{run_id}/layers")
def describe_layers(context: CurrentContext, slide_id: RowId, run_id: RowId) -> dict[str, Any]:
    """Return the vector layers and the size map of a run. Each area is a list of rings, in µm."""
    renderer = _open_result(context, slide_id, run_id)
    result = renderer.result
    return {
        "regions": [_list_rings(region.shape_um) for region, _ in result.regions],
        "hot_spots": [_list_rings(hot_spot.shape_um) for hot_spot in result.hot_spots],
        "excluded_areas": [_list_rings(area.shape_um) for area in result.excluded_areas],
        "size_map": renderer.render_size_map(),
    }


@router.get("/slides/{slide_id}/runs/{run_id}/mitoses/{index}")
def get_mitosis_crop(
    context: CurrentContext, user: CurrentUser, images: CurrentImages, run_id: RowId, index: Index
) -> Response:
    from lymph_dicom.web.tile_renderer import render_crop

    mitoses = _open_result(context, images.slide_id, run_id).result.mitoses
    if not mitoses or index >= mitoses.count:
        raise HTTPException(404, f"This run has no mitotic candidate {index}.")
    context.access_log.record_view(user.name, images.slide_id, "review page")
    crop = render_crop(images.open_slide(context), mitoses.positions_um[index].tolist())
    return Response(crop, media_type="image/jpeg")


def _open_result(context: AppContext, slide_id: int, run_id: int) -> "ResultRenderer":
    from lymph_dicom.web.tile_renderer import open_result

    with context.database.open_read_session() as session:
        run = get_finished_run(session, slide_id, run_id)
        result = (run.reviewed_run or run).result  # a verification has the same objects, which may be cached
    assert result
    if not (path := context.data_root / result.output_directory / RESULT_FILE_NAME).is_file():
        raise HTTPException(404, f"The saved result of run {run.number} is missing. Analyze the slide again.")
    return open_result(path)


def _list_rings(shape_um: shapely.Geometry) -> list[list[list[float]]]:
    return [shapely.get_coordinates(ring).tolist() for ring in shapely.get_rings(shapely.get_parts(shape_um))]


def _locate_tile(slide: "DicomReader", level: int, index: int) -> tuple[PixelBox, float]:
    from lymph_dicom.web.tile_renderer import find_tile

    if not (tile := find_tile(slide, level, index)):
        raise HTTPException(404, f"The slide has no tile {index} at level {level}.")
    return tile
