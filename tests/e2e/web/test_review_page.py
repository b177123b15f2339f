"""The review page in Chromium and Firefox, on synthetic slides."""

import json
import sqlite3
from contextlib import closing
from uuid import uuid4

import numpy as np
import pytest
import shapely
from sqlalchemy import update

from db.models import Delivery, Result
from lymph_dicom.service.auth.users import revoke_user
from lymph_dicom.web.viewer_installer import VIEWER
from tests.support.browser import detect_nuclei, find_changed_pixels
from tests.support.environment import find_free_port
from tests.support.review_page import (
    ARROW_LEFT,
    DELETE,
    ENTER,
    ESCAPE,
    add_synthetic_findings,
)
from tests.support.service import (
    SIDE_LENGTH_UM,
    list_received_datasets,
    make_damaged_copy,
    make_phantom_slide,
    make_roi_report,
)
from tests.support.validators import extract_pdf_text
from tests.support.web import fill_worklist, run_web_only


@pytest.fixture
def surname():
    """A name that no other test's patient has."""
    return f"N{uuid4().hex[:8]}"


def list_region_bounds_um(service, run):
    layers = service.create_client().get(f"/slides/{run.slide_id}/runs/{run.id}/layers").json()
    return np.array([shapely.Polygon(rings_um[0]).bounds for rings_um in layers["regions"]])


def upload_geojson(page, path, **boxes_px):
    features = [
        {"type": "Feature", "properties": {"name": name}, "geometry": shapely.box(*box_px).__geo_interface__}
        for name, box_px in boxes_px.items()
    ]
    path.write_text(json.dumps(features))
    page.driver.find_element("name", "file").send_keys(str(path))


# Leaks


def test_history_after_sign_out_shows_no_patient_search_or_token(service, page, surname):
    service.send_slide(make_phantom_slide(PatientName=f"{surname}^Rex"))
    page.sign_in("/sign-in")
    page.search_worklist(surname, 1)
    assert page.driver.current_url == f"{page.proxy.url}/"
    page.follow_link(surname)
    page.follow_link("Worklist")
    page.wait_for_count("tbody tr[id]", 1)
    page.sign_out()

    assert page.evaluate("sessionStorage.length") == 0
    while not page.driver.current_url.endswith("/sign-in"):
        with page.expect_navigation():
            page.evaluate("history.back()")
        assert surname not in page.driver.page_source + page.driver.current_url
        assert page.find_element("[name=token]").get_property("value") == ""


@pytest.mark.parametrize("cause", ["revocation", "sign-out in another tab"])
def test_session_end_clears_open_page(service, page, surname, cause):
    service.send_slide(make_phantom_slide(PatientName=f"{surname}^Rex"))
    page.sign_in()
    page.find_element("td", surname)
    if cause == "revocation":
        revoke_user(service.database, "Novak^Eva", "test")
        page.poll_now()
    else:
        first_tab = page.driver.current_window_handle
        page.open_tab()
        page.open_path("/")
        page.sign_out()
        page.driver.switch_to.window(first_tab)

    page.find_element("[role=alert]", "signed out")
    assert page.is_in_viewport("[role=alert]")
    assert surname not in page.driver.page_source


def test_restart_clears_open_page(browser, tmp_path):
    port = find_free_port()
    with run_web_only(tmp_path, http_port=port) as (server, database):
        fill_worklist(database, 60)
        browser.open_url(server.sign_in_url)
        browser.find_element("td", "Dog60")
        browser.evaluate("scrollTo(0, 2000)")
    with run_web_only(tmp_path, http_port=port):
        browser.find_element("[role=alert]", "signed out")  # at the page's own next poll
    assert browser.is_in_viewport("[role=alert]") and "Dog60" not in browser.driver.page_source


# Lost work


def test_analyze_after_colleague_signed_asks_before_withdrawing(service, page):
    image, run = service.analyze_slide()
    page.sign_in(f"/slides/{run.slide_id}")
    page.wait_for_viewer(1)
    page.draw_rectangle(20, 20, 70, 70)
    colleague = service.create_client(service.create_user_token("Berg^Jon"))
    assert colleague.post(f"/slides/{run.slide_id}/runs/{run.id}/verdict", data={"verdict": "small"}).ok
    service.wait_for_run(image, "done", 2)

    page.click_element("#analyze")
    page.find_element("dialog p", "Jon Berg")
    page.click_element("dialog button", "Cancel")
    page.find_element("#status", "Run 2 has replaced this result")
    assert len(service.list_runs(image)) == 2 and "1 drawn" in page.get_text("#draft")

    page.click_element("#analyze")
    page.click_element("dialog .primary")
    page.wait_for_run(3)


def test_unsent_shapes_survive_undo_navigation_and_outage(service, page):
    image = make_phantom_slide()
    slide = service.send_slide(image)
    page.sign_in(f"/slides/{slide.id}")
    page.wait_for_viewer()
    assert not page.is_unload_prevented()
    page.draw_rectangle(10, 10, 50, 50)
    page.select_tool("Polygon")
    page.click_points(*page.to_screen((60, 60), (110, 60), (110, 110), (75, 120)))
    page.click_element("#undo")  # removes the last vertex, not the rectangle
    assert "1 drawn, 1 unfinished" in page.get_text("#draft") and page.is_unload_prevented()

    page.follow_link("Worklist")
    page.open_path(f"/slides/{slide.id}")
    page.find_element("#draft", "1 drawn, 1 unfinished")
    with page.proxy.drop_requests():
        page.click_element("#analyze")  # closes the polygon
        page.find_element("#message", "Not saved")
        page.find_element("#connection", "out of date")
    page.poll_now()
    page.wait_for_count("#connection:empty", 1)
    assert "Not saved" in page.get_text("#message") and service.list_runs(image) == []

    page.click_element("#analyze")
    page.wait_for_run(1)
    page.wait_for_count("#message[hidden]", 1)
    bounds_um = list_region_bounds_um(service, service.wait_for_run(image, "done"))
    assert bounds_um == pytest.approx(np.array([(10, 10, 50, 50), (60, 60, 110, 110)]), abs=0.4)
    assert not page.is_unload_prevented()


def test_comment_survives_newer_run_and_outage(service, page):
    image, first_run = service.analyze_slide()
    page.sign_in(f"/slides/{first_run.slide_id}")
    page.find_element("[name=comment]").send_keys("Swollen in")
    service.send(make_roi_report(image, (4, 4, 60, 60)))
    second_run = service.wait_for_run(image, "done", 2)
    page.poll_now()
    page.find_element("#status", "Run 2 has replaced this result")
    assert page.get_text("#verdict h2").endswith("run 1") and page.count_elements("#review button") == 0
    page.press_keys(" fixation")  # the focus is still in the comment

    page.follow_link("Show it")
    page.click_element("summary", "Overrule")
    page.click_element("fieldset label", "Reactive")
    with page.proxy.drop_requests(b"/verdict"):
        page.click_element("#issue")
        page.find_element("#message", "Not saved")
    page.click_element("#issue")
    page.find_element("#verdict blockquote", "Swollen in fixation")
    verification = service.list_runs(image)[-1]
    assert (verification.reviewed_run_id, verification.verified_verdict) == (second_run.id, "reactive")


def test_tiles_after_outage_load_without_interaction(service, page):
    slide = service.send_slide(make_phantom_slide())
    with page.proxy.drop_requests(b"/tiles/"):
        page.sign_in(f"/slides/{slide.id}")
        page.wait_until(lambda: page.proxy.dropped_count > 3)
        page.wait_until("getComputedStyle(document.querySelector('#viewer'), '::after').opacity === '1'")
        assert detect_nuclei(page.take_screenshot("#viewer")).mean() < 0.02
    page.wait_for_viewer()
    page.wait_for_pixels("#viewer", lambda pixels: detect_nuclei(pixels).mean() > 0.1)


def test_uploaded_necrosis_is_subtracted_from_earlier_region(service, page, tmp_path):
    image, run = service.analyze_slide(box_um=(4, 4, 104, 104))
    page.sign_in(f"/slides/{run.slide_id}")
    upload_geojson(page, tmp_path / "necrosis.geojson", Necrosis=(16, 16, 216, 216))
    page.click_element("#analyze")
    page.wait_for_run(2)
    page.find_element(".notes li", "Necrosis")
    assert service.wait_for_run(image, "done", 2).regions[0].area_um2 == pytest.approx(7500, abs=1)


# Sign-out


def test_draw_analyze_hide_class_and_confirm(service, pacs, page):
    image = make_phantom_slide(orientation=(1, 0, 0, 0, -1, 0), origin_mm=(12.0, 30.0))
    slide = service.send_slide(image, make_phantom_slide(mpp=0.25, flavor="LABEL", like=image))
    page.sign_in(f"/slides/{slide.id}")
    page.wait_for_viewer()
    bare = page.wait_for_pixels("#viewer", lambda pixels: detect_nuclei(pixels).mean() > 0.1)
    time_origin, bounds = page.evaluate("performance.timeOrigin"), page.get_bounds("#viewer")

    def to_screen(x_um, y_um):
        """Independent of the page's own transform: the whole slide fills the viewer's height."""
        scale = bounds["height"] / SIDE_LENGTH_UM
        return bounds["x"] + bounds["width"] / 2 + (x_um - SIDE_LENGTH_UM / 2) * scale, bounds[
            "y"
        ] + y_um * scale

    page.select_tool("Rectangle")
    page.click_points(to_screen(22, 6), to_screen(124, 104))
    page.click_element("#analyze")
    page.find_element(".headline", "Large (provisional)")
    run = service.wait_for_run(image, "done")
    assert list_region_bounds_um(service, run)[0] == pytest.approx((22, 6, 124, 104), abs=0.4)

    page.find_element("#viewer .number", "1")
    overlaid = page.wait_for_pixels("#viewer", lambda pixels: find_changed_pixels(bare, pixels).mean() > 0.06)
    page.click_element(".share", "Large")
    hidden = page.wait_for_pixels(
        "#viewer", lambda pixels: find_changed_pixels(overlaid, pixels).mean() > 0.04
    )
    assert detect_nuclei(bare)[find_changed_pixels(overlaid, hidden)].mean() > 0.85
    assert 0 < find_changed_pixels(bare, hidden).sum() < find_changed_pixels(bare, overlaid).sum() / 2

    page.click_element("#confirm")
    page.find_element(".verified", "Confirmed by Eva Novak")
    assert page.evaluate("performance.timeOrigin") == time_origin and "^" not in page.get_text("body")
    assert page.count_elements(".share :not(:checked)[value=large]") == 1  # still hidden in the new run
    page.wait_for_pixels("#viewer", lambda pixels: find_changed_pixels(hidden, pixels).mean() < 0.005)
    page.click_element("#all-classes")
    page.wait_for_count(".share :checked", 0)
    service.wait_until_idle()
    flags = sorted(report.VerificationFlag for report in list_received_datasets(pacs, image, "sr"))
    assert flags == ["UNVERIFIED", "UNVERIFIED", "VERIFIED"]  # the ROI, the result and its confirmation


def test_size_map_hot_spot_and_confirmed_mitoses(service, page):
    image, run = service.analyze_slide()
    add_synthetic_findings(service, run)
    page.sign_in(f"/slides/{run.slide_id}")
    page.wait_for_viewer(1)
    without_map = page.wait_for_pixels("#viewer", lambda pixels: pixels.std() > 20)
    page.click_element("#size-map")
    page.wait_for_pixels("#viewer", lambda pixels: find_changed_pixels(without_map, pixels).mean() > 0.4)

    width_px = page.get_bounds(".hot-spot")["width"]
    page.click_element("button", "Hot spot 1")
    page.wait_until(lambda: page.get_bounds(".hot-spot")["width"] > 1.3 * width_px)
    page.wait_until(lambda: page.is_in_viewport(".hot-spot"))

    page.click_element("#candidate-0")
    page.wait_until("[...document.querySelectorAll('.candidate img')].every((image) => image.naturalWidth)")
    page.press_keys("a", "a")
    page.click_element("#confirm")
    page.find_element("#message", "1 undecided")
    page.click_element("#candidate-2")
    page.press_keys("a", ARROW_LEFT, "r")
    page.find_element("#mitosis-tally", "2 accepted, 1 rejected, 0 undecided")
    page.click_element("#confirm")
    page.find_element("#mitoses", "2 confirmed")

    verification = service.wait_for_run(image, "done", 2)
    assert verification.verified_mitosis_indices == [0, 2]
    report = service.create_client().get(f"/slides/{run.slide_id}/runs/{verification.id}/files/report.pdf")
    assert "confirmed: 2 of 3" in " ".join(" ".join(extract_pdf_text(report.content)).split())


def test_first_verdict_on_withheld_slide_with_rejected_roi(service, page):
    image = make_phantom_slide()
    slide = service.send_slide(image)
    assert service.create_client().post(f"/slides/{slide.id}/reprocess").ok
    assert service.wait_for_run(image, "done").result.verdict == "withheld"
    service.send(make_roi_report(image, PatientID="another patient"))
    service.wait_until_idle()
    page.sign_in(f"/slides/{slide.id}")
    page.find_element("[data-code=roi-identity-mismatch]")
    assert "nobody has marked" not in page.driver.page_source

    page.click_element("summary", "Give a verdict")
    page.click_element("fieldset label", "Not lymphoma")
    page.click_element("#issue")
    page.find_element(".verified", "Classified by Eva Novak")
    text = page.evaluate("['verdict', 'details'].map((id) => document.getElementById(id).textContent).join()")
    assert "Not lymphoma" in text and "withheld" not in text.lower()


def test_declined_tissue_is_analyzed_after_lymphoid_statement(service, page):
    image, run = service.analyze_slide()
    with service.database.begin_write_transaction() as session:
        result = session.get_one(Result, run.id)
        result.summary = result.summary | {"reason_code": "not_lymphoid"}
    page.sign_in(f"/slides/{run.slide_id}")
    page.click_element("button", "The tissue is lymphoid")
    page.wait_for_run(2)
    page.find_element(".notes li", "lymphoid")
    assert service.list_runs(image)[-1].requested_by == "Novak^Eva"


def test_queue_keys_follow_filter_and_case_flags_differing_verdicts(service, page, surname):
    large = make_phantom_slide(PatientName=f"{surname}^Rex", ContainerIdentifier="A1")
    identity = {keyword: large[keyword].value for keyword in ("PatientName", "PatientID", "AccessionNumber")}
    _, first_run = service.analyze_slide(large)
    service.send_slide(make_phantom_slide())  # lies between them, and does not match the search
    _, second_run = service.analyze_slide(
        make_phantom_slide(diameter_um=4.5, ContainerIdentifier="A2", **identity)
    )
    page.sign_in()
    page.search_worklist(surname, 2)
    assert page.get_text("#slide-count") == "2 slides" and page.count_elements("td .warning") == 2

    page.follow_link(surname)
    page.find_element("#queue-position", "1 of 2")
    page.find_element("#case .warning", "differ")
    assert page.count_elements("#case li") == 2
    for key, run, position in ("n", first_run, "2 of 2"), ("p", second_run, "1 of 2"):
        with page.expect_navigation():
            page.press_keys(key)
        page.find_element("#queue-position", position)
        assert page.driver.current_url.endswith(f"/slides/{run.slide_id}")
    page.follow_link("Worklist")
    page.wait_for_count("tbody tr[id]", 2)
    assert page.find_element("[name=search]").get_property("value") == surname


# Causes and next steps


def test_slide_without_pixel_size_is_analyzed_with_entered_scale(service, page, surname):
    image = make_phantom_slide(PatientName=f"{surname}^Rex")
    del image.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence
    del image.ImagedVolumeWidth, image.ImagedVolumeHeight
    slide = service.send_slide(image)
    service.wait_until_idle()
    page.set_viewport(390, 700)
    page.sign_in(f"/slides/{slide.id}")
    assert page.is_in_viewport("[name=mpp]")
    assert "--mpp" not in page.get_text("body") and "Mark the tissue" not in page.get_text("body")
    page.find_element("[name=mpp]").send_keys("0.25", ENTER)
    page.wait_for_run(1)
    page.wait_for_viewer(1)


def test_undelivered_result_is_flagged_and_sent_again(service, page, surname):
    _, run = service.analyze_slide(
        make_phantom_slide(SpecificCharacterSet="ISO_IR 192", PatientName=f"{surname}^Zo\u00eb O\u2019Neil")
    )
    service.wait_until_idle()
    with service.database.begin_write_transaction() as session:
        session.execute(update(Delivery).filter_by(run_id=run.id).values(state="failed", message="Rejected."))
    page.sign_in("/?state=to-review")
    page.search_worklist(f"{surname} zoe o'neil", 1)
    page.find_element("td .warning", "Not delivered to pacs")
    page.follow_link(surname)
    page.click_element("button", "Send again")
    page.wait_for_count("#status .notice", 0)
    page.find_element("#history dd", "delivered")


def test_slide_without_complete_level_gives_cause_and_no_tools(service, page):
    slide = service.send_slide(make_phantom_slide(flavor="LABEL"))
    service.wait_until_idle()
    page.sign_in(f"/slides/{slide.id}")
    page.find_element("[data-code=level-incomplete]")
    assert "Mark the tissue" not in page.get_text("body") and page.count_elements("#toolbar") == 0


def test_sliderunner_upload_matches_slide_label(service, page, tmp_path):
    image = make_phantom_slide(ContainerIdentifier="H26-17")
    with closing(sqlite3.connect(path := tmp_path / "annotations.sqlite")) as database:
        database.executescript("""
            CREATE TABLE Slides (uid, filename);
            CREATE TABLE Classes (uid, name);
            CREATE TABLE Annotations (uid, slide, type, agreedClass);
            CREATE TABLE Annotations_coordinates (annoId, orderIdx, coordinateX, coordinateY);
            INSERT INTO Slides VALUES (1, 'other.svs'), (2, 'H26-17.svs');
            INSERT INTO Classes VALUES (1, 'Tumour');
            INSERT INTO Annotations VALUES (1, 2, 2, 1);
            INSERT INTO Annotations_coordinates VALUES (1, 1, 40, 40), (1, 2, 440, 440);
        """)
    page.sign_in(f"/slides/{service.send_slide(image).id}")
    page.driver.find_element("name", "file").send_keys(str(path))
    page.click_element("#analyze")
    page.wait_for_run(1)
    assert round(service.wait_for_run(image, "done").regions[0].area_um2) == 10_000


def test_narrow_windows_show_cause_and_rejection(service, page, surname, tmp_path):
    image = make_phantom_slide(PatientName=f"{surname}^Rex")
    service.send(make_damaged_copy(image), make_roi_report(image))
    slide = service.send_slide(make_phantom_slide())
    service.wait_until_idle()
    page.set_viewport(768, 700)
    page.sign_in()
    page.search_worklist(surname, 1)
    assert page.is_in_viewport("td .warning") and page.get_bounds("td .warning")["width"] > 500
    assert page.get_text("td .warning") == "Part of the slide’s image data is damaged."

    page.set_viewport(390, 700)
    page.open_path(f"/slides/{slide.id}")
    (tmp_path / "letter.txt").write_text("Dear colleague")
    page.driver.find_element("name", "file").send_keys(str(tmp_path / "letter.txt"))
    page.click_element("#analyze")
    page.find_element("#message", "letter.txt")
    assert page.is_in_viewport("#message")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_upload_without_viewer_library_shows_picture(service, page, tmp_path):
    slide = service.send_slide(make_phantom_slide())
    library_directory = service.settings["viewer_dir"] / VIEWER.version
    moved_directory = library_directory.rename(library_directory.with_name("moved"))
    try:
        page.sign_in(f"/slides/{slide.id}")
        upload_geojson(page, tmp_path / "tumour.geojson", Tumour=(10, 10, 500, 500))
        page.click_element("#analyze")
        page.find_element(".headline", "Large (provisional)")
        page.wait_for_pixels("#picture img", lambda pixels: detect_nuclei(pixels).any())
    finally:
        moved_directory.rename(library_directory)


# Handling


def test_single_region_is_removed_before_and_after_analysis(service, page):
    image = make_phantom_slide()
    page.sign_in(f"/slides/{service.send_slide(image).id}")
    page.wait_for_viewer()
    hints = set()
    for tool in ("Move", "Polygon", "Rectangle", "Freehand"):
        page.select_tool(tool)
        hints.add(page.get_text("#hint"))
    assert len(hints - {""}) == 4
    page.drag_through(*page.to_screen((70, 70), (120, 70), (120, 120), (70, 120)))
    page.draw_rectangle(70, 10, 120, 60)
    page.draw_rectangle(10, 10, 60, 60)
    page.select_tool("Polygon")
    page.click_points(*page.to_screen((10, 66), (60, 66)))
    page.press_keys(ESCAPE)
    page.select_tool("Move")
    page.click_points(*page.to_screen((90, 30)))
    page.press_keys(DELETE)
    page.click_element("#analyze")
    page.wait_for_viewer(2)

    page.click_element("[data-region='0'] summary")
    page.click_element("#remove")
    page.click_element("#analyze")
    page.wait_for_run(2)
    first_run, second_run = service.list_runs(image)
    expected_bounds_um = np.array([(70, 70, 120, 120), (10, 10, 60, 60)])
    assert list_region_bounds_um(service, first_run) == pytest.approx(expected_bounds_um, abs=0.4)
    assert list_region_bounds_um(service, second_run) == pytest.approx(expected_bounds_um[1:], abs=0.4)
    assert page.get_text("[data-region] summary").split()[:3] == ["1", "Region", "1"]


def test_live_update_keeps_focus_selection_and_hovered_row(service, page, surname):
    image = make_phantom_slide(PatientName=f"{surname}^Old", ContainerIdentifier="Selected label")
    row = f"#slide-{service.send_slide(image).id}"
    page.sign_in()
    page.search_worklist(surname, 1)
    page.evaluate("arguments[0].focus()", link := page.find_element(f"{row} a"))
    page.evaluate(
        "getSelection().selectAllChildren(arguments[0])", page.find_element(f"{row} bdi", "Selected")
    )
    page.create_actions().move_to_element(link).perform()
    top = page.get_bounds(row)["top"]

    service.send(make_roi_report(image))
    service.send_slide(make_phantom_slide(PatientName=f"{surname}^New"))
    service.wait_for_run(image, "done")
    page.poll_now()
    page.find_element(f"{row} .status", "To review")
    page.find_element("#apply-update")
    assert page.get_bounds(row)["top"] == top and page.count_elements("tbody tr") == 1

    page.create_actions().move_to_element(page.find_element("h1")).perform()
    page.wait_for_count("tbody tr", 2)
    assert page.evaluate("[document.activeElement, getSelection().toString()]") == [link, "Selected label"]


def test_barcode_searches_work_in_succession_and_before_script_loads(service, page):
    images = [make_phantom_slide() for _ in range(3)]
    slide_ids = [service.send_slide(image).id for image in images]
    page.sign_in("/sign-in")
    with page.proxy.delay_requests(b"worklist.js"):
        page.driver.get(f"{page.proxy.url}/?state=waiting")
        page.wait_until("location.search && document.querySelector('footer')")
        page.find_element("[name=search]").send_keys(images[0].AccessionNumber)
    page.wait_for_count("tbody tr", 1)
    page.press_keys(ENTER)
    for image, slide_id in zip(images[1:], slide_ids[1:], strict=True):
        page.press_keys(image.AccessionNumber, ENTER)
        page.find_element(f"#slide-{slide_id}:only-child")
