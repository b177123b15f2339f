"""Drives Chromium and Firefox with Selenium, and provides the pinned npm packages.

Both browsers keep their back/forward cache, and can resolve no host name.
"""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingTCPServer
from threading import Event, Thread
from urllib.parse import urlsplit

import cv2
import numpy as np
from PIL import Image

from lymph_dicom.web.viewer_installer import NpmPackage
from tests.support.environment import require_executable, require_package, wait_until

OHIF = NpmPackage(
    "@ohif/app",
    "3.13.2",
    "sha512-WZdxmpmG7rqFgW9ZJLcbgr3XCtLi1KDNPoMaeY5PPe6j4G4fjEjjkycZM6C6Zk2F87BKxFfpq+jd5xXZB9E8EA==",
)
DICOMWEB_CLIENT = NpmPackage(
    "dicomweb-client",
    "0.11.3",
    "sha512-7t1Rc/01fyFnKlQeNPW9Pvxvmsx8R/BgB2n7BxTuWirRFwlTC5upEeLeS3vO72P+n6/SQZ3+5ij0bgaWDHQG/A==",
)
CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lymph-dicom-tests")
BROWSER_TIMEOUT_S = 120
CHROMIUM_FLAGS = [
    "--headless",
    "--no-sandbox",
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
FIREFOX_PREFERENCES = {
    "webgl.force-enabled": True,
    "network.proxy.type": 0,
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "browser.sessionhistory.max_total_viewers": 8,
}
REPORT_CSP_VIOLATIONS = """() => addEventListener("securitypolicyviolation", (event) => {
    throw new Error(`Content Security Policy: ${event.violatedDirective} ${event.blockedURI}`);
})"""


def get_tarball(package):
    path = CACHE_DIRECTORY / f"{package.name.replace('/', '-')}-{package.version}.tgz"
    if not path.exists():
        require_executable("npm")
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as temporary_directory:
            package.download_tarball(Path(temporary_directory)).rename(path)
    return path


def unpack_package(package):
    """Return the directory of `package`, without OHIF's app-config.js, which names a public server."""
    directory = get_tarball(package).with_suffix("")
    if not directory.exists():
        with (
            tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as temporary_directory,
            package.open_tarball(get_tarball(package)) as archive,
        ):
            for member in archive:  # Debian 12's Python has no extraction filters
                if member.isfile() and not member.name.endswith((".map", "app-config.js")):
                    (path := Path(temporary_directory, member.name)).parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(archive.extractfile(member).read())
            shutil.move(Path(temporary_directory, "package"), directory)
    return directory


@contextmanager
def _run_server(server):
    with server:
        Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


@contextmanager
def serve_static_site(port, directory, extra_files):
    """Serve `directory` and the texts in `extra_files`. A path without a suffix gives index.html."""

    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            name = urlsplit(path).path.lstrip("/")
            if name in extra_files:
                return str(Path(extra_directory, name))
            return super().translate_path(path if Path(name).suffix else "/index.html")

        def log_message(self, *_):
            pass

    with tempfile.TemporaryDirectory() as extra_directory:
        for name, text in extra_files.items():
            Path(extra_directory, name).write_text(text)
        with _run_server(
            ThreadingHTTPServer(("127.0.0.1", port), partial(Handler, directory=directory))
        ) as url:
            yield url


class FaultInjectingProxy:
    """A TCP proxy that drops or delays the requests that contain a byte string."""

    def __init__(self, target_url):
        self._target = "127.0.0.1", urlsplit(target_url).port
        self._drop_pattern = self._delay_pattern = None
        self._resumed = Event()
        self.dropped_count = 0

    @contextmanager
    def serve(self):
        class Handler(BaseRequestHandler):
            def handle(handler):
                with socket.create_connection(self._target) as upstream:
                    Thread(target=self._forward_bytes, args=[upstream, handler.request], daemon=True).start()
                    self._forward_bytes(handler.request, upstream, is_request=True)

        server = ThreadingTCPServer(("127.0.0.1", 0), Handler)
        server.daemon_threads = True
        with _run_server(server) as self.url:
            yield self

    @contextmanager
    def drop_requests(self, pattern=b""):
        self._drop_pattern, self.dropped_count = pattern, 0
        try:
            yield
        finally:
            self._drop_pattern = None

    @contextmanager
    def delay_requests(self, pattern):
        """Hold matching requests until the block exits."""
        self._resumed.clear()
        self._delay_pattern = pattern
        try:
            yield
        finally:
            self._delay_pattern = None
            self._resumed.set()

    def _forward_bytes(self, source, destination, is_request=False):
        destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while chunk := source.recv(1 << 20):
                drop_pattern, delay_pattern = self._drop_pattern, self._delay_pattern
                request_line = chunk.partition(b"\r\n")[0]
                if is_request and drop_pattern is not None and drop_pattern in request_line:
                    self.dropped_count += 1
                    break
                if is_request and delay_pattern and delay_pattern in request_line:
                    self._resumed.wait()
                destination.sendall(chunk)
        with suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)


@contextmanager
def _run_x_server():
    """Yield the name of a virtual display. Headless Firefox has no WebGL, which the viewer needs."""
    command = [
        require_executable("Xvfb"),
        "-displayfd",
        "1",
        "-nolisten",
        "tcp",
        "-screen",
        "0",
        "1600x1100x24",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield f":{process.stdout.readline().strip()}"
        finally:
            process.terminate()


@contextmanager
def launch_browser(name):
    """Yield a Browser for `name`, "chromium" or "firefox". Selenium downloads nothing."""
    require_package("selenium")
    from selenium import webdriver

    with ExitStack() as stack:
        if name == "chromium":
            driver_type, options = webdriver.Chrome, webdriver.ChromeOptions()
            options.binary_location = str(require_executable("chromium"))
            options.arguments.extend(CHROMIUM_FLAGS)
            service = webdriver.ChromeService(str(require_executable("chromedriver")))
        else:
            driver_type, options = webdriver.Firefox, webdriver.FirefoxOptions()
            options.binary_location = str(require_executable("firefox-esr"))
            options.preferences.update(FIREFOX_PREFERENCES)
            variables = os.environ | {"DISPLAY": stack.enter_context(_run_x_server())}
            service = webdriver.FirefoxService(str(require_executable("geckodriver")), env=variables)
        options.page_load_strategy, options.enable_bidi = "none", True
        options.set_capability("unhandledPromptBehavior", {"default": "accept"})
        driver = stack.enter_context(driver_type(options=options, service=service))
        driver.set_window_size(1500, 1050)
        yield Browser(driver)


class Browser:
    """Elements are given as CSS selectors, and each method waits for its element."""

    def __init__(self, driver):
        self.driver = driver
        self.script_errors = []  # uncaught exceptions and violations of the content security policy
        driver.script.add_javascript_error_handler(lambda entry: self.script_errors.append(entry.text))
        driver.script.add_preload_script(REPORT_CSP_VIOLATIONS)

    def open_tab(self, width=1280, height=800):
        """Switch to a new tab, and return its handle."""
        self.driver.switch_to.new_window("tab")
        self.set_viewport(width, height)
        return self.driver.current_window_handle

    def close_extra_tabs(self, retained_handle):
        for handle in set(self.driver.window_handles) - {retained_handle}:
            self.driver.browsing_context.close(context=handle)
        self.driver.switch_to.window(retained_handle)

    def set_viewport(self, width, height):
        viewport = {"width": width, "height": height}
        self.driver.browsing_context.set_viewport(
            context=self.driver.current_window_handle, viewport=viewport
        )

    def evaluate(self, expression, *arguments):
        return self.driver.execute_script(f"return {expression}", *arguments)

    def wait_until(self, condition):
        """Return the first true value of `condition`, a callable or a JavaScript expression."""
        from selenium.common import WebDriverException

        last_error = None

        def check_condition():
            nonlocal last_error
            try:
                return self.evaluate(condition) if isinstance(condition, str) else condition()
            except WebDriverException as error:  # the element is absent, or the page is being replaced
                last_error = error.msg
            except (AttributeError, TypeError) as error:  # Firefox gives None for a script during navigation
                last_error = repr(error)

        try:
            return wait_until(check_condition, BROWSER_TIMEOUT_S)
        except Exception as error:
            error.add_note(f"{condition=}, {last_error=}, {self.script_errors=}")
            error.add_note(" ".join(self.evaluate("document.body.innerText").split())[:600])
            raise

    @contextmanager
    def expect_navigation(self):
        """Wait, after the block, until another document has loaded."""
        previous_origin = self.evaluate("performance.timeOrigin")
        yield
        self.wait_until(f"performance.timeOrigin !== {previous_origin} && document.readyState === 'complete'")

    def open_url(self, url):
        with self.expect_navigation():
            self.driver.get(url)

    def find_element(self, selector, text=""):
        """Return the first visible element that matches `selector` and contains `text`."""
        expression = """[...document.querySelectorAll(arguments[0])]
            .find((element) => element.checkVisibility() && element.textContent.includes(arguments[1]))"""
        return self.wait_until(partial(self.evaluate, expression, selector, text))

    def count_elements(self, selector):
        return self.evaluate("document.querySelectorAll(arguments[0]).length", selector)

    def wait_for_count(self, selector, expected_count):
        self.wait_until(f"document.querySelectorAll({selector!r}).length === {expected_count}")

    def click_element(self, selector, text=""):
        def try_click():
            element = self.find_element(selector, text)
            return element.is_enabled() and element.click() is None

        self.wait_until(try_click)

    def press_keys(self, *keys):
        """Type into the focused element."""
        self.create_actions().send_keys(*keys).perform()

    def create_actions(self):
        from selenium.webdriver import ActionChains

        return ActionChains(self.driver, duration=0)

    def click_points(self, *points_px):
        actions = self.create_actions()
        for point_px in points_px:
            actions.w3c_actions.pointer_action.move_to_location(*map(round, point_px)).click()
        actions.perform()

    def drag_through(self, *points_px):
        actions = self.create_actions()
        pointer = actions.w3c_actions.pointer_action
        pointer.move_to_location(*map(round, points_px[0])).pointer_down()
        for point_px in points_px[1:]:
            pointer.move_to_location(*map(round, point_px))
        pointer.pointer_up()
        actions.perform()

    def get_bounds(self, selector):
        return self.evaluate("arguments[0].getBoundingClientRect().toJSON()", self.find_element(selector))

    def is_in_viewport(self, selector):
        bounds, (width, height) = self.get_bounds(selector), self.evaluate("[innerWidth, innerHeight]")
        return min(bounds["left"], bounds["top"], width - bounds["right"], height - bounds["bottom"]) >= 0

    def list_requested_hosts(self):
        return set(
            self.evaluate("performance.getEntriesByType('resource').map((r) => new URL(r.name).hostname)")
        )

    def take_screenshot(self, selector):
        return np.asarray(Image.open(BytesIO(self.find_element(selector).screenshot_as_png)).convert("RGB"))

    def wait_for_pixels(self, selector, condition):
        """Return the first screenshot that satisfies `condition` and equals the one before it."""
        pixels = None

        def is_stable():
            nonlocal pixels
            previous_pixels, pixels = pixels, self.take_screenshot(selector)
            return np.array_equal(previous_pixels, pixels) and condition(pixels)

        self.wait_until(is_stable)
        return pixels


def open_ohif_series(browser, pattern):
    """Double-click the entry of OHIF's series list whose text matches the regular expression `pattern`."""
    # Until the slide is drawn, the list still changes its order and OHIF drops the series that is opened.
    browser.wait_for_pixels("[data-cy=viewport-pane]", lambda pixels: detect_nuclei(pixels).mean() > 0.03)
    thumbnail = browser.wait_until(f"""[...document.querySelectorAll("[data-cy^=study-browser-thumbnail]")]
        .find((element) => /{pattern}/.test(element.textContent))""")
    browser.create_actions().double_click(thumbnail).perform()


def detect_nuclei(screenshot):
    """Return the mask of pixels in a screenshot of a synthetic slide that have the color of hematoxylin."""
    red, _, blue = cv2.split(cv2.GaussianBlur(screenshot, (0, 0), 1))
    return (red < 150) & (blue > red + 20.0)


def find_changed_pixels(before, after):
    return cv2.absdiff(before, after).max(axis=2) > 25
