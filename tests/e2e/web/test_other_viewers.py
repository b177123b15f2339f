"""Real OHIF and dicom-microscopy-viewer read the DICOMweb port. The tests check their screenshots."""

import re
from pathlib import Path

import cv2
import numpy as np
import pytest

from lymph_dicom.web.viewer_installer import VIEWER
from tests.support.browser import (
    DICOMWEB_CLIENT,
    OHIF,
    detect_nuclei,
    find_changed_pixels,
    open_ohif_series,
    serve_static_site,
    unpack_package,
)
from tests.support.service import SIDE_LENGTH_UM, make_phantom_slide

DOCS_PAGE = Path(__file__).parents[3] / "docs/review.md"
# Off centre and oblong, so that a turned or mirrored overlay cannot fit.
BOX_UM = (8, 12, 118, 92)
GREEN, YELLOW = (0, 255, 0), (255, 234, 0)  # OHIF's, for an SR and an ANN
EDGE_TOLERANCE_UM = 6  # of a nucleus, over the box's edge

pytestmark = pytest.mark.parametrize("browser_process", ["chromium"], indirect=True)

PLAIN_VIEWER = """<!doctype html>
<meta charset="utf-8">
<style>.ol-overviewmap { display: none }</style>
<div id="slide" style="width: 512px; height: 512px"></div>
<script src="/client.js"></script>
<script src="/dicomMicroscopyViewer.min.js"></script>
<script>
  window.PUBLIC_LIB_URL = "/";
  async function showSlide([url, token, studyInstanceUID]) {
    const headers = { Authorization: `Bearer ${token}` };
    const client = new DICOMwebClient.api.DICOMwebClient({ url, headers });
    const study = await client.retrieveStudyMetadata({ studyInstanceUID });
    const { metadata: types, viewer: viewers } = dicomMicroscopyViewer;
    const all = (modality, Type) =>
      study.filter((instance) => instance["00080060"].Value[0] === modality)
        .map((metadata) => new Type({ metadata }));
    const images = all("SM", types.VLWholeSlideMicroscopyImage);
    const viewer = new viewers.VolumeImageViewer({ client, metadata: images });
    viewer.render({ container: document.getElementById("slide") });
    window.showSeg = () => {
      viewer.addSegments(all("SEG", types.Segmentation));
      viewer.getAllSegments().forEach((segment) => viewer.showSegment(segment.uid));
    };
  }
</script>"""


def measure_bounds_um(mask):
    """Return the bounds of the set pixels of `mask`, which covers the slide."""
    left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
    return np.array([left, top, left + width, top + height]) * SIDE_LENGTH_UM / len(mask)


def match_color(pixels, color):
    return np.abs(pixels.astype(int) - color).max(axis=2) < 90


def crop_ohif_slide(pane):
    """Return the slide as it is stored. OHIF rotates the usual orientation by 180°."""
    red, green, blue = cv2.split(pane.astype(np.int16))
    left, top, width, height = cv2.boundingRect(((red > green + 40) & (blue > green + 20)).astype(np.uint8))
    return np.rot90(pane[top : top + height, left : left + width], 2)


@pytest.mark.parametrize(
    ("geometry", "quarter_turns"),  # that bring the screen back to the image as it is stored
    [({}, 2), ({"orientation": (1, 0, 0, 0, -1, 0), "origin_mm": (12.0, 30.0)}, 1)],
    ids=["as usual", "rotated"],
)
def test_microscopy_viewer_draws_seg_on_nuclei(service, browser, viewer_port, geometry, quarter_turns):
    image, _ = service.analyze_slide(make_phantom_slide(**geometry), box_um=BOX_UM)
    client = (unpack_package(DICOMWEB_CLIENT) / "build/dicomweb-client.js").read_text()
    library = unpack_package(VIEWER) / "dist/dynamic-import"
    with serve_static_site(viewer_port, library, {"plain.html": PLAIN_VIEWER, "client.js": client}) as origin:
        browser.open_url(f"{origin}/plain.html")
        browser.evaluate(
            "showSlide(arguments[0])", [f"{service.url}/dicomweb", service.token, image.StudyInstanceUID]
        )
        slide = "#slide"
        bare = browser.wait_for_pixels(slide, lambda pixels: detect_nuclei(pixels).mean() > 0.15)
        browser.evaluate("showSeg()")
        nuclei = detect_nuclei(bare)
        # The box is 54% of the slide.
        covered = find_changed_pixels(
            bare,
            browser.wait_for_pixels(
                slide, lambda pixels: find_changed_pixels(bare, pixels).sum() > 0.45 * nuclei.sum()
            ),
        )

    assert nuclei[covered].mean() > 0.85
    assert measure_bounds_um(np.rot90(covered, quarter_turns)) == pytest.approx(BOX_UM, abs=EDGE_TOLERANCE_UM)


def test_ohif_with_documented_config_shows_sr_ann_and_pdf(service, browser, viewer_port):
    image, run = service.analyze_slide(make_phantom_slide(), box_um=BOX_UM)
    config = re.search(r"```js\n(.*?)```", DOCS_PAGE.read_text(), re.DOTALL)[1]
    files = {"app-config.js": config.replace("http://127.0.0.1:8112", service.url)}
    with serve_static_site(viewer_port, unpack_package(OHIF) / "dist", files) as origin:
        browser.open_url(
            f"{origin}/microscopy?StudyInstanceUIDs={image.StudyInstanceUID}&token={service.token}"
        )
        browser.click_element("button", "Confirm and hide")
        browser.click_element("[data-cy=seriesList-btn]")
        # The overview map covers a corner of the slide.
        browser.evaluate("document.styleSheets[0].insertRule('.ol-overviewmap { display: none }')")
        pane = "[data-cy=viewport-pane]"

        def wait_for_color(color, min_pixel_count):
            return crop_ohif_slide(
                browser.wait_for_pixels(
                    pane,
                    lambda pixels: (
                        match_color(pixels, color).sum() > min_pixel_count
                        and detect_nuclei(pixels).mean() > 0.03
                    ),
                )
            )

        open_ohif_series(browser, "^SR.*run 1")
        browser.find_element("[data-cy=measurements-panel]", "LargeProvisional")
        with_regions = wait_for_color(GREEN, 1000)
        lines = match_color(with_regions, GREEN)
        for axis, edges_um in enumerate([BOX_UM[0::2], BOX_UM[1::2]]):
            lines_um = np.flatnonzero(lines.mean(axis) > 0.3) * SIDE_LENGTH_UM / len(lines)
            assert all(np.abs(lines_um - edge_um).min() < 1 for edge_um in edges_um)

        open_ohif_series(browser, "^ANN.*run 1")
        outlines = match_color(wait_for_color(YELLOW, 4000), YELLOW)
        rims = cv2.morphologyEx(
            detect_nuclei(with_regions).astype(np.uint8), cv2.MORPH_GRADIENT, np.ones((7, 7))
        )
        assert rims[outlines].mean() > 0.9
        assert measure_bounds_um(outlines) == pytest.approx(BOX_UM, abs=EDGE_TOLERANCE_UM)

        open_ohif_series(browser, "^DOC.*run 1")
        url = browser.find_element("object[data]").get_attribute("data")
        read_bytes = "fetch(arguments[0]).then((response) => response.bytes()).then((bytes) => [...bytes])"
        displayed_pdf = bytes(browser.evaluate(read_bytes, url))
        browser.wait_for_pixels(pane, lambda pixels: (pixels == 255).all(axis=2).mean() > 0.3)  # the PDF page

    report = service.create_client().get(f"/slides/{run.slide_id}/runs/{run.id}/files/report.pdf").content
    assert displayed_pdf.rstrip(b"\0") == report
