"""The review page's requests, without a browser."""

import json
from io import BytesIO

import numpy as np
import pytest
import shapely
from openslide import OpenSlide
from PIL import Image
from pydicom import dcmread

from lymph_dicom import analyze
from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.demo.slide_writer import build_slide_dataset
from tests.support.service import list_received_datasets, make_phantom_slide, make_roi_report
from tests.support.slide_encodings import ENCODINGS
from tests.support.slides import make_tissue, measure_difference
from tests.support.validators import extract_pdf_text
from tests.support.web import build_image_query

TRIANGLE_UM = [(10, 10), (110, 10), (10, 90), (10, 10)]
MARKUP = "<img src=x onerror=alert(1)>"


def post_regions(service, image, rings_um=(), token=None, file=None, **form):
    slide = service.find_slide(image)
    return service.create_client(token).post(
        f"/slides/{slide.id}/regions",
        params=build_image_query(slide),
        data={"drawn_um": json.dumps(list(rings_um)), **form},
        files={"file": file} if file else None,
    )


def post_verdict(service, run, verdict, token, **form):
    path = f"/slides/{run.slide_id}/runs/{run.id}/verdict"
    return service.create_client(token).post(path, data={"verdict": verdict, **form})


def test_submit_regions_drawn_is_analyzed_and_delivered_under_author(service, pacs):
    image = make_phantom_slide(orientation=(0, 1, 0, -1, 0, 0), origin_mm=(-3.0, 40.0))
    service.send_slide(image)
    assert (
        post_regions(service, image, [TRIANGLE_UM], service.create_user_token("Drawing^Author")).status_code
        == 202
    )

    run = service.wait_for_run(image, "done")
    assert run.requested_by == "Drawing^Author"
    ((ring_um,),) = (
        service.create_client().get(f"/slides/{run.slide_id}/runs/{run.id}/layers").json()["regions"]
    )
    assert shapely.Polygon(ring_um).hausdorff_distance(shapely.Polygon(TRIANGLE_UM)) < 0.01
    service.wait_until_idle()
    (roi,) = [
        report for report in list_received_datasets(pacs, image, "sr") if "Drawing^Author" in str(report)
    ]
    assert roi.SeriesDescription == "Regions of interest"


def test_submit_regions_upload_adds_or_replaces(service):
    image, _ = service.analyze_slide(box_um=(4, 4, 44, 44))

    def upload_and_measure_areas_um2(number, box_px, **form):
        file = "../../from qupath.geojson", shapely.to_geojson(shapely.box(*box_px))
        assert post_regions(service, image, file=file, **form).ok
        return [round(region.area_um2) for region in service.wait_for_run(image, "done", number).regions]

    assert upload_and_measure_areas_um2(2, (200, 200, 400, 400)) == [1600, 2500]
    assert upload_and_measure_areas_um2(3, (0, 0, 240, 240), replace="on") == [3600]


def test_submit_regions_invalid_is_rejected_with_cause(service, case):
    image, _ = case
    make_roi_report(make_phantom_slide()).save_as(encoded := BytesIO(), enforce_file_format=True)
    error_responses = {
        "nothing to analyze": post_regions(service, image),
        "outside": post_regions(service, image, [[(x + 500, y) for x, y in TRIANGLE_UM]]),
        "not a list of outlines": post_regions(service, image, [[(float("nan"), 1)]]),
        "holds no region": post_regions(service, image, [[]]),
        "notes.txt": post_regions(service, image, file=("notes.txt", "Dear colleague")),
        "another patient": post_regions(service, image, file=("roi.dcm", encoded.getvalue())),
    }
    for cause, response in error_responses.items():
        assert response.status_code == 400 and cause in response.json()["detail"]
    assert len(service.list_runs(image)) == 1


def test_verdict_overruling_issues_verified_report(service, pacs):
    image, run = service.analyze_slide()
    assert post_verdict(service, run, "small", service.token).status_code == 403
    token = service.create_user_token("Overruling^Reader")
    assert post_verdict(service, run, "enormous", token).status_code == 400
    assert post_verdict(service, run, "small", token, comment=MARKUP).status_code == 202

    verified = service.wait_for_run(image, "done", 2)
    service.wait_until_idle()
    (observer,) = list_received_datasets(pacs, image, "sr")[-1].VerifyingObserverSequence
    assert (observer.VerifyingObserverName, observer.VerifyingOrganization) == (
        "Overruling^Reader",
        "Test lab",
    )
    report = (
        service.create_client().get(f"/slides/{run.slide_id}/runs/{verified.id}/files/report.pdf").content
    )
    assert "Overruled by Reader Overruling" in extract_pdf_text(report)[0]
    assert [
        event.patient_id for event in service.list_events(action="verified", actor="Overruling^Reader")
    ] == [image.PatientID]
    page = service.create_client().get(f"/slides/{run.slide_id}").text
    assert "Overruled by" in page and "Computed: Large" in page
    assert "&lt;img src=x" in page and MARKUP not in page


def test_verdict_on_superseded_run_is_rejected(service, case):
    image, first_run = service.analyze_slide()
    service.send(make_roi_report(image, (4, 4, 60, 60)))
    newer = service.wait_for_run(image, "done", 2)
    token = service.create_user_token("Late^Reader")

    assert "superseded" in post_verdict(service, first_run, "large", token).json()["detail"]
    newer.slide_id = case[1].slide_id
    assert post_verdict(service, newer, "large", token).status_code == 404
    assert [run.verified_by for run in service.list_runs(image)] == [None, None]


def test_submit_regions_on_verified_slide_needs_named_user_and_acknowledgment(service):
    image, run = service.analyze_slide()
    token = service.create_user_token("Second^Thoughts")
    assert post_verdict(service, run, "small", token).status_code == 202
    verification = service.wait_for_run(image, "done", 2)

    assert post_regions(service, image, [TRIANGLE_UM]).status_code == 403
    for form in {}, {"replace_verified_run_id": run.id}:
        response = post_regions(service, image, [TRIANGLE_UM], token, **form)
        assert (response.status_code, response.json()["verified_run_id"]) == (409, verification.id)
    assert service.create_client(token).post(f"/slides/{run.slide_id}/reprocess").status_code == 409
    assert len(service.list_runs(image)) == 2
    assert post_regions(service, image, [TRIANGLE_UM], token, replace_verified_run_id=verification.id).ok
    assert service.wait_for_run(image, "done", 3).requested_by == "Second^Thoughts"


def test_submit_regions_upload_gives_same_result_as_analyze(service, tmp_path):
    image = make_phantom_slide()
    roi = make_roi_report(image, (4, 4, 84, 84))
    service.send(image, roi)
    service.wait_for_run(image, "done")
    shapes = {
        "Necrosis": shapely.box(0, 0, 160, 160),
        "Edge": shapely.box(350, 350, 700, 700),
        "Mark": shapely.Point(9, 9),
    }
    features = [
        {"type": "Feature", "properties": {"name": name}, "geometry": shape.__geo_interface__}
        for name, shape in shapes.items()
    ]
    (tmp_path / "upload.geojson").write_text(json.dumps(features))
    for name, dataset in ("slide.dcm", image), ("roi.dcm", roi):
        dataset.save_as(tmp_path / name, enforce_file_format=True)
    expected = analyze(tmp_path / "slide.dcm", [tmp_path / "roi.dcm", tmp_path / "upload.geojson"]).to_dict()

    assert post_regions(service, image, file=("upload.geojson", json.dumps(features))).ok
    run = service.wait_for_run(image, "done", 2)
    actual = service.create_client().get(f"/api/slides/{run.slide_id}/runs/2").json()["result"]
    assert (actual["counts"], actual["notes"]) == (expected["counts"], expected["notes"])
    assert all(label in " ".join(actual["notes"]) for label in ("Necrosis", "Edge", "points"))


def test_submit_regions_removal_renumbers_and_rejects_stale_run(service):
    image = make_phantom_slide()
    service.send_slide(image)
    for number, left_um in enumerate((0, 44, 88), 1):
        assert post_regions(
            service, image, [shapely.box(left_um, 0, left_um + 30 + number, 100).exterior.coords[:]]
        ).ok
        run = service.wait_for_run(image, "done", number)
    assert [region.label for region in run.regions] == ["Region 1", "Region 2", "Region 3"]

    assert post_regions(service, image, run_id=run.id, removed_region_numbers=[1, 2, 3]).status_code == 400
    assert post_regions(service, image, run_id=run.id, removed_region_numbers=[2]).ok
    regions = service.wait_for_run(image, "done", 4).regions
    assert [(region.label, round(region.area_um2)) for region in regions] == [
        ("Region 1", 3100),
        ("Region 2", 3300),
    ]
    assert post_regions(service, image, run_id=run.id, removed_region_numbers=[1]).status_code == 400


def test_verdict_with_unknown_mitosis_indices_is_rejected(service, case):
    token = service.create_user_token("Novak^Eva")
    for indices in ("[99999]", "[-1]", "first"):
        assert post_verdict(service, case[1], "large", token, confirmed_mitoses=indices).status_code == 400
    assert len(service.list_runs(case[0])) == 1


def test_lymphoid_statement_needs_named_user_and_is_recorded(service):
    image, run = service.analyze_slide()
    path, form = f"/slides/{run.slide_id}/reprocess", {"lymphoid": "true"}
    assert service.create_client().post(path, data=form).status_code == 403
    assert service.create_client(service.create_user_token("Novak^Eva")).post(path, data=form).ok
    assert service.wait_for_run(image, "done", 2).requested_by == "Novak^Eva"
    result = service.create_client().get(f"/api/slides/{run.slide_id}/runs/2").json()["result"]
    assert result["parameters"]["tissue"] == "stated lymphoid"


def test_pages_escape_dicom_text(service):
    image = make_phantom_slide(PatientName="<img src>^Name", PatientID=MARKUP, ContainerIdentifier=MARKUP)
    _, run = service.analyze_slide(image, label=MARKUP)
    for path in "/", f"/?search={MARKUP}", f"/slides/{run.slide_id}":
        page = service.create_client().get(path).text
        assert "&lt;img src=x" in page and "<img src=x" not in page and "<img src>" not in page


def test_slide_page_without_viewer_shows_picture_and_measurements(service, case):
    _, run = case
    page = service.create_client().get(f"/slides/{run.slide_id}").text
    assert "install-viewer" in page and "Large (provisional)" in page and "Median diameter" in page
    files = f"/slides/{run.slide_id}/runs/{run.id}/files"
    assert f"{files}/picture.png" in page
    assert Image.open(BytesIO(service.create_client().get(f"{files}/picture.png").content)).format == "PNG"
    assert "diameter_um" in service.create_client().get(f"{files}/table.csv").text
    assert service.create_client().get(f"{files}/seg.dcm").status_code == 404


@pytest.mark.parametrize(
    "encoding",
    [
        "says RGB, holds YCbCr",
        "says YBR, holds RGB",
        "cropped JPEG edges",
        "sparse concatenation",
        "a frame of reference a level",
        "only what is needed",
    ],
)
def test_slide_tile_with_unusual_encoding_has_true_colors(service, encoding):
    images = ENCODINGS[encoding](make_tissue(), 0.25)
    images = images if isinstance(images, list) else [images]
    service.send(*images)
    service.wait_until_idle(deliveries=False)
    slide = service.find_slide(images[0])
    tile = service.create_client().get(f"/slides/{slide.id}/tiles/0/0", params=build_image_query(slide))
    pixels = np.asarray(Image.open(BytesIO(tile.content)))
    assert pixels.shape == (512, 512, 3)
    assert measure_difference(pixels[:300, :420], make_tissue()) < 5


def test_slide_tile_of_mislabeled_real_slide_matches_openslide(service, data):
    files = sorted((data / "slides/dicom/wsi2dcm-cmu1-pyramid").iterdir())
    service.send(*files)
    service.wait_until_idle(deliveries=False)
    slide = service.find_slide(dcmread(files[0], stop_before_pixels=True))
    tile_path = f"/slides/{slide.id}/tiles/0/12"  # a row has 5 tiles
    tile = service.create_client().get(tile_path, params=build_image_query(slide))
    with OpenSlide(data / "slides/vendor/cmu-1-small-region.svs") as original:
        expected = np.asarray(original.read_region((1024, 1024), 0, (512, 512)).convert("RGB"))
    assert measure_difference(np.asarray(Image.open(BytesIO(tile.content))), expected) < 12


def test_class_tiles_with_anisotropic_pixels_align_at_every_level(service):
    phantom = draw_phantom(512, 0.25, 7.5)
    resized_pixels = np.asarray(Image.fromarray(phantom.pixels).resize((640, 512)))
    image = build_slide_dataset(resized_pixels, (0.2, 0.25), matrix_size=(4000, 3000), offset_px=(1280, 1024))
    _, run = service.analyze_slide(image, box_um=(256, 256, 384, 384))
    view, slide = build_image_query(service.find_slide(image)), f"/slides/{run.slide_id}"
    mpps = service.create_client().get(f"{slide}/pyramid", params=view).json()["mpps"]
    assert mpps == [0.2, 0.4, 0.8, 1.6]

    for level, index, corner_um in [(1, 5, 204.8), (2, 0, 0), (3, 0, 0)]:
        tile = (
            service.create_client().get(f"{slide}/runs/{run.id}/tiles/{level}/{index}", params=view).content
        )
        rows, columns = np.nonzero(np.frombuffer(tile, np.uint8).reshape(512, 512))
        indices_px = (((np.array([rows, columns]) + 0.5) * mpps[level] + corner_um - 256) / 0.25).astype(int)
        labels_under_mask = phantom.labels[tuple(indices_px.clip(0, 511))]
        assert (labels_under_mask > 0).mean() > 0.85
        assert len(np.unique(labels_under_mask)) > 0.9 * len(phantom.diameters_um)
