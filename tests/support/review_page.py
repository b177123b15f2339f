"""The review page as a user operates it in a browser."""

from dataclasses import replace

import numpy as np
import shapely

from db.models import Result
from lymph_dicom.outputs.serialization import load_result, save_result
from lymph_dicom.result import HotSpot, Mitoses, SizeMap

SYNTHETIC_MITOSES_UM = [(30.0, 30.0), (60.0, 40.0), (90.0, 100.0)]
SYNTHETIC_HOT_SPOT_UM = (64, 16, 112, 48)
ENTER, ESCAPE, DELETE, ARROW_LEFT = "\ue007", "\ue00c", "\ue017", "\ue012"  # WebDriver's key codes


class ReviewPage:
    """Adds the actions of the review page to a Browser, whose methods it also offers."""

    def __init__(self, browser, service, proxy):
        self._browser, self._service, self.proxy = browser, service, proxy

    def __getattr__(self, name):
        return getattr(self._browser, name)

    def open_path(self, path):
        self.open_url(self.proxy.url + path)

    def sign_in(self, path="/", name="Novak^Eva"):
        self.open_path(path)
        self.submit_token(self._service.create_user_token(name))

    def submit_token(self, token):
        self.evaluate("arguments[0].value = arguments[1]", self.find_element("[name=token]"), token)
        with self.expect_navigation():
            self.click_element("button", "Sign in")

    def sign_out(self):
        self.click_element("#sign-out button")
        self.find_element("[name=token]")

    def follow_link(self, text):
        with self.expect_navigation():
            self.click_element("a[href]", text)

    def search_worklist(self, text, expected_row_count):
        self.find_element("[name=search]").send_keys(text, ENTER)
        self.wait_for_count("tbody tr[id]", expected_row_count)

    def poll_now(self):
        """Trigger the page's poll, as returning to its tab does, instead of waiting for the timer."""
        self.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    def wait_for_viewer(self, region_count=0):
        self.wait_until("document.querySelector('main').dataset.tool")
        self.wait_for_count(".regions path", region_count)
        self.wait_until("document.querySelector('#viewer').ariaBusy === 'false'")

    def to_screen(self, *points_um):
        """Return the viewport pixel of each of `points_um`, from the transform of the vector layers."""
        script = """const [points, done] = arguments;
            requestAnimationFrame(() => requestAnimationFrame(() => {
                const matrix = document.querySelector(".layers > g").getScreenCTM();
                const pixels = points.map((point) => new DOMPoint(...point).matrixTransform(matrix));
                done(pixels.map(({x, y}) => [x, y]));
            }));"""
        return self.driver.execute_async_script(script, points_um)

    def select_tool(self, name):
        self.click_element(".tools label", name)

    def draw_rectangle(self, left, top, right, bottom):
        self.select_tool("Rectangle")
        self.drag_through(*self.to_screen((left, top), (right, top), (right, bottom)))

    def get_text(self, selector):
        return self.evaluate("document.querySelector(arguments[0]).innerText", selector)

    def wait_for_run(self, number):
        self.wait_until(lambda: self.get_text("#verdict h2").endswith(f"run {number}"))

    def is_unload_prevented(self):
        return not self.evaluate("dispatchEvent(new Event('beforeunload', {cancelable: true}))")


def add_synthetic_findings(service, run):
    """Give the saved result of `run` a size map, a hot spot and mitotic candidates at known positions."""
    path = service.data_dir / run.result.output_directory / "result.npz"
    result = load_result(path)
    categories = np.zeros((8, 8), np.int8)
    categories[1:3, 4:7] = result.method.classes.index("large")
    result = replace(
        result,
        size_map=SizeMap((0.0, 0.0), 16.0, 5.0 + 2 * categories.astype(np.float32), categories),
        hot_spots=(HotSpot(shapely.box(*SYNTHETIC_HOT_SPOT_UM), replace(result.finding, verdict="large")),),
        mitoses=Mitoses(
            np.array(SYNTHETIC_MITOSES_UM), np.array([0.9, 0.8, 0.7]), 0.0144, "synthetic", "0" * 64
        ),
    )
    save_result(result, path)
    with service.database.begin_write_transaction() as session:
        session.get_one(Result, run.id).summary = result.to_dict()
