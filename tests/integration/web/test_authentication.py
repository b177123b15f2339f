import http.client
import json
import stat
from urllib.parse import urlsplit

import pytest

from tests.support.environment import run_cli
from tests.support.web import build_image_query, create_http_client

CROSS_SITE_HEADERS = [
    {"Sec-Fetch-Site": "cross-site"},
    {"Sec-Fetch-Site": "same-site"},
    {"Origin": "http://127.0.0.1:1"},
    {"Origin": "null"},
]


def create_signed_in_client(service, token):
    client = create_http_client(service.url)
    assert client.get("/sign-in", params={"token": token}).url == f"{service.url}/"
    return client


def send_request_from(address, service, path, headers=()):
    connection = http.client.HTTPConnection(urlsplit(service.url).netloc, source_address=(address, 0))
    connection.putrequest("GET", path)
    for header in headers:
        connection.putheader(*header)
    connection.endheaders()
    response = connection.getresponse()
    return response.status, response.read().decode()


def test_middleware_without_credential_rejects_all_but_health(service, case):
    image, run = case
    slide, study = f"/slides/{run.slide_id}", f"/dicomweb/studies/{image.StudyInstanceUID}"
    read_paths = ["/", slide, "/metrics", "/static/page.css", "/dicomweb/studies", study, f"{study}/metadata"]
    read_paths += ["/api/slides", f"/api{slide}", f"/api{slide}/runs/1", "/api/openapi.json"]
    read_paths += [f"{slide}/tiles/0/0?last_image=99999", f"{slide}/runs/{run.id}/files/report.pdf"]
    for anonymous_client in create_http_client(service.url), create_http_client(service.url, "guess"):
        assert {anonymous_client.get(path).status_code for path in [*read_paths, "/no-such-page"]} == {401}
        assert anonymous_client.post(f"{slide}/regions").status_code == 401
        assert anonymous_client.get("/health").json() == {"status": "ok"}
    assert {service.create_client().get(path).status_code for path in read_paths} == {200}


def test_metrics_token_authorizes_only_metrics(service, case):
    token = (service.data_dir / "metrics.token").read_text().strip()
    monitor = create_http_client(service.url, token)
    assert monitor.get("/metrics").status_code == 200
    assert {monitor.get(path).status_code for path in ("/", "/dicomweb/studies")} == {401}
    assert create_http_client(service.url).post("/sign-in", data={"token": token}).status_code == 401


def test_service_token_file_is_private_and_log_omits_token(service, case):
    create_signed_in_client(service, service.token).get("/", params={"search": "Bello"})
    assert stat.S_IMODE((service.data_dir / "web.token").stat().st_mode) == 0o600
    assert service.token not in service.log
    assert "Bello" not in service.log


def test_sign_in_sets_session_cookie_that_differs_from_token(service):
    client = create_signed_in_client(service, service.token)
    (cookie,) = client.cookies
    assert cookie.has_nonstandard_attr("HttpOnly") and cookie.value != service.token
    assert create_http_client(service.url, cookie.value).get("/").status_code == 401

    client.post("/sign-out")
    assert create_http_client(service.url).get("/", cookies={cookie.name: cookie.value}).status_code == 401


@pytest.mark.parametrize(
    ("next_path", "expected_path"), [("/slides/7", "/slides/7"), ("//127.0.0.1:1/", "/")]
)
def test_sign_in_redirects_only_to_local_pages(service, next_path, expected_path):
    form = {"token": f" {service.token}\n", "next_path": next_path}
    assert (
        create_http_client(service.url).post("/sign-in", data=form, allow_redirects=False).headers["Location"]
        == expected_path
    )


def test_users_commands_add_list_and_revoke_tokens(service):
    options = "--data-dir", service.data_dir
    first = run_cli("users", "add", "Temporary^User", "--organization", "Test lab", *options).stdout.strip()
    client = create_signed_in_client(service, first)
    assert "User Temporary" in client.get("/").text

    second = service.create_user_token("temporary^user")
    assert client.get("/").status_code == 401
    client = create_signed_in_client(service, second)

    run_cli("users", "revoke", "Temporary^User", *options)
    assert client.get("/").status_code == service.create_client(second).get("/").status_code == 401
    listing = run_cli("users", "list", "--json", *options).stdout
    (user,) = [user for user in json.loads(listing) if user["name"] == "Temporary^User"]
    assert user["revoked_at"] and user["organization"] == "Test lab"
    assert "Test lab" in run_cli("users", "list", *options).stdout
    assert "reserved" in run_cli("users", "add", "Service", *options, status=1).stderr


@pytest.mark.parametrize("headers", CROSS_SITE_HEADERS, ids=str)
def test_middleware_rejects_cross_site_session_requests(service, case, headers):
    image, run = case
    client = create_signed_in_client(service, service.create_user_token("Cross^Site"))
    slide = f"/slides/{run.slide_id}"
    responses = [
        client.post(f"{slide}/runs/{run.id}/verdict", data={"verdict": "small"}, headers=headers),
        client.post(f"{slide}/regions", params=build_image_query(service.find_slide(image)), headers=headers),
        client.post("/sign-in", data={"token": service.token}, headers=headers),
        client.get("/dicomweb/studies", headers=headers),
    ]
    assert {response.status_code for response in responses} == {403}
    assert len(service.list_runs(image)) == 1


def test_cross_site_link_opens_slide_without_signing_in(service, case):
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    page = create_signed_in_client(service, service.token).get(f"/slides/{case[1].slide_id}", headers=link)
    assert page.ok and "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]
    assert not create_http_client(service.url).get(f"/sign-in?token={service.token}", headers=link).cookies


def test_cors_allows_only_configured_origin(service):
    def is_allowed(origin):
        preflight_headers = {
            "Access-Control-Request-Method": "GET",
            "Access-Control-Request-Headers": "authorization",
        }
        response = create_http_client(service.url).options(
            "/dicomweb/studies", headers={"Origin": origin, **preflight_headers}
        )
        return response.headers.get("Access-Control-Allow-Origin") == origin

    assert is_allowed(service.settings["http_origins"][0])
    assert not is_allowed("http://127.0.0.1:1")


def test_user_header_is_trusted_only_from_proxy(service, case):
    page, user = f"/slides/{case[1].slide_id}", ("X-User", "Zoë Proxied".encode())
    assert send_request_from("127.0.0.1", service, page, [user, ("X-Forwarded-For", "127.0.0.2")])[0] == 401
    assert send_request_from("127.0.0.2", service, page)[0] == 401
    assert send_request_from("127.0.0.2", service, page, [("X-User", "Added by the browser"), user])[0] == 400

    status, html = send_request_from("127.0.0.2", service, page, [user])
    assert status == 200 and "Issue as Zoë Proxied" in html
    assert len(service.list_events(action="viewed", actor="Zoë Proxied")) == 1


def test_access_log_records_each_page_view_and_deduplicates_tiles(service, case):
    image, run = case
    reader, viewer = (
        service.create_client(service.create_user_token(name)) for name in ("Page^Reader", "Ohif^Reader")
    )
    for _ in range(2):
        reader.get(f"/slides/{run.slide_id}")
        reader.get(f"/slides/{run.slide_id}", headers={"X-Refresh": "1"})
        reader.get(f"/slides/{run.slide_id}/tiles/0/0", params=build_image_query(service.find_slide(image)))
        viewer.get(f"/dicomweb/studies/{image.StudyInstanceUID}/metadata")

    def list_view_events(actor):
        return [
            (event.patient_id, event.details["via"])
            for event in service.list_events(action="viewed", actor=actor)
        ]

    assert list_view_events("Page^Reader") == [(image.PatientID, "review page")] * 2
    assert list_view_events("Ohif^Reader") == [(image.PatientID, "DICOMweb")]


def test_middleware_rejects_oversized_body_before_reading(service):
    connection = http.client.HTTPConnection(urlsplit(service.url).netloc)
    headers = {"Authorization": f"Bearer {service.token}", "Content-Length": str(10**10)}
    connection.request("POST", "/slides/1/regions", headers=headers)
    assert connection.getresponse().status == 413


def test_access_log_records_searches_without_their_text(service, case):
    image, run = case
    client = service.create_client(service.create_user_token("Searching^Reader"))
    for _ in range(2):  # an open page repeats its search
        client.post("/", data={"search": "Bello"})
    client.get("/dicomweb/studies", params={"PatientName": "*Bello"})
    client.get("/api/slides", params={"patient_id": image.PatientID})
    client.get("/", params={"search": "nobody"})

    events = service.list_events(action="searched", actor="Searching^Reader")
    assert [event.details for event in events] == [
        {"via": "review page", "keys": ["search"], "slide_ids": [run.slide_id]},
        {"via": "DICOMweb", "keys": ["PatientName"], "slide_ids": [run.slide_id]},
        {"via": "API", "keys": ["patient_id"], "slide_ids": [run.slide_id]},
        {"via": "review page", "keys": ["search"], "slide_ids": []},
    ]
    assert [event.patient_id for event in events] == [image.PatientID] * 3 + [None]
