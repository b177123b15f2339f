import html
import re
from contextlib import ExitStack

import pytest

from db.models import Case, Instance, Result, Slide
from db.types import get_utc_now
from lymph_dicom.outputs.summary import build_summary
from tests.support.results import make_tissue_result, open_blank_slide
from tests.support.servers import Postgres
from tests.support.web import create_http_client, fill_worklist, run_web_only

SLIDE_COUNT = 120
ACCENTED_NAMES = {
    1: "O\u2019Brien^Se\u00e1n",
    2: "Nova\u0301k^\u0141ucja",
    3: "Wei\u00df^S\u00f8ren",
    4: "\u0401\u043b\u043a\u0430^\u5c71\u7530",
}


@pytest.fixture(scope="module", params=["SQLite", "PostgreSQL"])
def client(request, tmp_path_factory):
    with ExitStack() as stack:
        url = stack.enter_context(Postgres()).create_database() if request.param == "PostgreSQL" else None
        server, database = stack.enter_context(
            run_web_only(tmp_path_factory.mktemp("data"), http_port=0, database_url=url)
        )
        fill_worklist(database, SLIDE_COUNT)
        with database.begin_write_transaction() as session:
            for case_id, name in ACCENTED_NAMES.items():
                session.get_one(Case, case_id).patient_name = name
        yield create_http_client(server.url, server.token)


def list_slide_ids(client, address="/", **filters):
    """Return the slide IDs of all pages."""
    page = client.get(address, params=filters).text
    older = re.search(r'href="([^"]+)"[^>]*>Older', page)
    numbers = [int(number) for number in re.findall(r'href="/slides/(\d+)"', page)]
    return numbers + (list_slide_ids(client, html.unescape(older[1])) if older else [])


def test_worklist_lists_each_slide_once_newest_first(client):
    assert list_slide_ids(client) == list(range(SLIDE_COUNT, 0, -1))


def test_worklist_filters_apply_across_pages(client):
    assert list_slide_ids(client, state="failed") == list(range(113, 0, -10))
    assert list_slide_ids(client, state="verified") == list(range(117, 0, -10))
    assert list_slide_ids(client, state="to review", verdict="large") == list(range(SLIDE_COUNT, 0, -2))
    assert list_slide_ids(client, state="To-Review") == list_slide_ids(client, state="to review")
    assert client.get("/?state=unknown").status_code == 400
    assert re.findall(r'<option value="(large|small)"', client.get("/").text) == ["large", "small"]


@pytest.mark.parametrize(
    ("search", "expected"),
    [
        ("p-47", [47]),
        ("dog47 ÖZTÜRK", [47]),
        ("öztürk, Dog47", [47]),
        ("a_47", [47]),
        ("glass 47", [47]),
        ("Dog4?  A_47", [47]),
        ("ozturk dog47", [47]),
        ("o'brien sean", [1]),
        ("obrien", [1]),
        ("nov\u00e1k lucja", [2]),
        ("weiss soren", [3]),
        ("\u0435\u043b\u043a\u0430 \u5c71\u7530", [4]),
        ("P_47", []),
        ("%", []),
        ("[A-Z]", []),
        ("' OR 1=1 --", []),
        ("\\", []),
        ("\0", []),
    ],
)
def test_worklist_search_matches_patient_accession_and_label(client, search, expected):
    assert list_slide_ids(client, search=search) == expected


@pytest.mark.parametrize(
    ("slide_id", "expected"), [(113, [12, 1, None, 103]), (53, [12, 7, 63, 43]), (5, [12, None, 13, 3])]
)
def test_queue_gives_count_position_and_neighbors(client, slide_id, expected):
    queue = client.post(f"/slides/{slide_id}/queue", data={"state": "failed", "search": "glass"}).json()
    assert [queue[key] for key in ("count", "position", "previous_id", "next_id")] == expected


def test_api_pages_and_filters_slides(client):
    first_page = client.get("/api/slides").json()
    last_page = client.get("/api/slides", params={"before": first_page["next_before"]}).json()
    assert [slide["id"] for slide in first_page["slides"] + last_page["slides"]] == list_slide_ids(client)
    assert last_page["next_before"] is None
    (slide,) = client.get("/api/slides", params={"accession": "A_8", "state": "to-review"}).json()["slides"]
    assert (slide["patient_id"], slide["current_run"]["verdict"]) == ("P-8", "large")
    assert client.get("/api/slides/8").json()["runs"] == [slide["current_run"]]
    statuses = [client.get(f"/api/slides{path}").status_code for path in ("/999", "/8/runs/2", "?limit=0")]
    assert statuses == [404, 404, 400]


def test_openapi_document_describes_api_and_bearer_scheme(client):
    document = client.get("/api/openapi.json").json()
    run_path = "/api/slides/{slide_id}/runs/{run_number}"
    assert set(document["paths"]) == {"/api/slides", "/api/slides/{slide_id}", run_path}
    assert document["components"]["securitySchemes"]["HTTPBearer"]["scheme"] == "bearer"
    schema = document["components"]["schemas"]["RunDetails"]
    assert set(client.get("/api/slides/8/runs/1").json()) == set(schema["required"])


def test_metrics_and_qido_work_on_each_database(client):
    assert f"lymph_dicom_slides_failed {SLIDE_COUNT / 10}" in client.get("/metrics").text
    studies = client.get("/dicomweb/studies?PatientName=ÖZ*dog4?&ModalitiesInStudy=SM&offset=8").json()
    assert [study["00081190"]["Value"][0].rpartition("/")[2] for study in studies] == ["2.25.41", "2.25.40"]


def test_slide_page_of_purged_slide_shows_any_analysis(tmp_path):
    with open_blank_slide(tmp_path / "slide.dcm") as slide:
        stored = build_summary(make_tissue_result(slide))
    with run_web_only(tmp_path / "data", http_port=0) as (server, database):
        fill_worklist(database, 1)
        with database.begin_write_transaction() as session:
            session.get(Result, 1).summary = stored
            session.get(Slide, 1).purged_at = session.get(Instance, 1).purged_at = get_utc_now()
        client = create_http_client(server.url, server.token)
        page = client.get("/slides/1").text
        assert client.get("/slides/1/tiles/0/0?last_image=1").status_code == 404
        assert client.get("/dicomweb/studies").json() == []
    expected_texts = [
        "Skin tumour",
        "Squamous cell carcinoma",
        "Dermis",
        "Irregularity, moment 14<dd>2.00",
        "no longer stored here",
    ]
    assert [text for text in expected_texts if text not in page] == []
