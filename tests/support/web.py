"""Starts the HTTP port, in a `serve` process or in this one, and creates clients for it."""

import re
from contextlib import closing, contextmanager

import requests
from sqlalchemy import insert, update

from db.models import Case, Instance, Result, Run, Slide
from lymph_dicom.config.settings import Settings
from lymph_dicom.service.app import Service
from lymph_dicom.service.auth.users import add_user
from lymph_dicom.service.database import open_database
from lymph_dicom.web.server import run_web_server
from tests.support.environment import wait_until
from tests.support.network import SLIDE, make_small_slide
from tests.support.service import ServiceProcess, make_phantom_slide, make_roi_report


class WebServiceProcess(ServiceProcess):
    def start(self):
        super().start()
        self.url = wait_until(lambda: re.search(r"review page is at (\S+),", self.log))[1]
        self.token = (self.data_dir / "web.token").read_text().strip()
        return self

    def create_client(self, token=None):
        return create_http_client(self.url, token or self.token)

    def create_user_token(self, name, organization="Test lab"):
        return add_user(self.database, name, organization, "test")

    def send_slide(self, *images):
        """Send `images` and return the row of their slide."""
        self.send(*images)
        return wait_until(lambda: self.find_slide(images[0]))

    def analyze_slide(self, image=None, *other_images, **roi):
        """Send a slide and an ROI. Return the image and its finished run."""
        image = image or make_phantom_slide()
        self.send(image, *other_images, make_roi_report(image, **roi))
        return image, self.wait_for_run(image, "done")


@contextmanager
def run_web_only(data_dir, **settings):
    """Run only the HTTP server, in this process. Yield its address and database."""
    settings = Settings(data_dir=data_dir, **settings)
    database = open_database(settings, upgrade=True)
    with closing(database), run_web_server(Service(settings, database, node=None)) as address:
        yield address, database


def create_http_client(url, token=None):
    class Client(requests.Session):
        def request(self, method, address, **options):
            address = url + address if address.startswith("/") else address
            assert address.startswith(f"{url}/"), "a test must request only its own server"
            return super().request(method, address, **options)

    session = Client()
    session.trust_env = False
    session.headers.update({"Authorization": f"Bearer {token}"} if token else {})
    return session


def build_image_query(slide):
    """Return the query parameters that select all images of `slide`."""
    return {"last_image": max(instance.id for instance in slide.instances if instance.kind == "image")}


def fill_worklist(database, slide_count):
    """Insert slide n for patient P-n. All share one file. Of every ten, one failed and one is verified."""
    make_small_slide().save_as(database.data_directory.root / "slide.dcm", enforce_file_format=True)
    numbers = range(1, slide_count + 1)
    uid = "2.25.{}".format
    method = {"analysis": "nuclear-size", "profile": "default"}
    rows = {
        Case: [
            {
                "id": n,
                "study_uid": uid(n),
                "patient_id": f"P-{n}",
                "patient_name": f"Öztürk^Dog{n}",
                "accession": f"A_{n}",
            }
            for n in numbers
        ],
        Slide: [{"id": n, "case_id": n, "container_id": f"Glass {n}", "state": "ready"} for n in numbers],
        Instance: [
            {
                "slide_id": n,
                "study_uid": uid(n),
                "series_uid": uid(n),
                "sop_instance_uid": uid(n),
                "kind": "image",
            }
            | {
                "sop_class_uid": SLIDE,
                "transfer_syntax_uid": "",
                "path": "slide.dcm",
                "size_bytes": 0,
                "state": "catalogued",
            }
            for n in numbers
        ],
        Run: [
            {"id": n, "key": str(n), "slide_id": n, "number": 1, "trigger": "roi", "requested_by": "service"}
            | {"state": "failed" if n % 10 == 3 else "done", "verified_by": "Reader" if n % 10 == 7 else None}
            | method
            for n in numbers
        ],
        Result: [
            {
                "run_id": n,
                "verdict": "small" if n % 2 else "large",
                "headline": f"Headline {n}",
                "summary": {},
            }
            | {"provisional": True, "classes": [], "profile": "default"}
            | dict.fromkeys(["model_name", "model_sha256", "software_version", "output_directory"], "")
            for n in numbers
            if n % 10 != 3
        ],
    }
    with database.begin_write_transaction() as session:
        for table, values in rows.items():
            session.execute(insert(table), values)
        session.execute(update(Slide).values(current_run_id=Slide.id))
