"""The query commands, on both databases, among 120 synthetic records."""

import os
import re
import stat
from pathlib import Path

import pytest
from sqlalchemy import text

from db import audit
from db.models import Case, Delivery, Instance, Slide
from tests.support.admin import AdminCli, fill_database
from tests.support.environment import run_cli

MANUAL = Path(__file__).parents[4] / "docs/admin.md"
UNTRUSTED_TEXT = '=HYPERLINK("x")\n\x1b[2J[bold]%_\''


@pytest.fixture(scope="module")
def admin(tmp_path_factory, create_database_settings):
    admin = AdminCli(data_dir=tmp_path_factory.mktemp("queries"), **create_database_settings())
    with admin.open_database(create=True) as database:
        fill_database(database, 120)
        with database.begin_write_transaction() as session:
            session.get_one(Case, 119).patient_id = UNTRUSTED_TEXT
            session.get_one(Case, 118).accession = "12"
            session.get_one(Slide, 117).state = "merged"
            stuck = session.get_one(Delivery, 1)
            stuck.state, stuck.message = "failed", "It refuses SEG."
            roi = session.get_one(Instance, 7)
            roi.state, roi.message = "unmatched", "Its slide has not arrived."
            roi.issue_code = "roi-slide-missing"
            audit.record_event(
                session,
                UNTRUSTED_TEXT,
                "viewed",
                slide=session.get_one(Slide, 119),
                details={"via": UNTRUSTED_TEXT},
            )
    return admin


def list_slide_ids(admin, *options):
    return [row["slide"] for row in admin.run_json("cases", *options)]


def test_cases_paginates_table_but_not_json_or_csv(admin):
    first, last = admin("cases").stdout, admin("cases", "--page", 3).stdout
    assert (first.count("Glass"), "--page 2" in first) == (50, True)
    assert (last.count("Glass"), "--page" in last) == (19, False)
    assert list_slide_ids(admin) == [n for n in range(120, 0, -1) if n != 117]
    assert [int(row["slide"]) for row in admin.run_csv("cases", "--csv")] == list_slide_ids(admin)
    assert list_slide_ids(admin, "--limit", 2, "--page", 2) == [118, 116]
    assert "--page 2" in admin("cases", "--csv", "--limit", 2).output


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["a-7"], [7]),
        (["--patient", " p-7 "], [7]),
        (["--patient", "ÖZTÜRK^dog7"], [7]),
        (["--accession", "A-10?"], list(range(109, 99, -1))),
        (["--accession", "A_7"], []),
        (["--patient", UNTRUSTED_TEXT], [119]),
        (["--label", "glass 9"], [9]),
        (["--run", 5], [5]),
        (["--slide", 3, "--slide", 4], [4, 3]),
        (["--failed", "--until", "2026-01-25"], [20, 10]),
        (
            ["--state", "To-Review", "--since", "2026-01-09 00:00Z", "--until", "11 Jan 2026 23:59 UTC"],
            [11, 9],
        ),
        (["--verdict", "LARGE", "--model", "model-b", "--until", "2026-01"], [24, 18, 12, 6]),
        (["--model", "bbbbbbbb", "--profile", "default", "--analysis", "nuclear-size", "--limit", 1], [114]),
        (["--model", "b"], []),
    ],
)
def test_cases_filter_selects_expected_slides(admin, options, expected):
    assert list_slide_ids(admin, *options) == expected


def test_slide_selection_empty_or_ambiguous_is_rejected(admin):
    assert "--accession or --slide" in admin.run_failing("show", "12")
    assert "empty" in admin.run_failing("reprocess", "--accession", "", status=2)
    assert "--all" in admin.run_failing("reprocess", "--profile", "who", status=2)
    assert "No slide matches" in admin.run_failing("show", "A-999")
    assert "to-review" in admin.run_failing("cases", "--state", "done", status=2)


def test_show_lists_runs_files_and_deliveries_and_is_audited(admin):
    (slide,) = admin.run_json("show", "--slide", 1)
    assert [(run["run"], run["verdict"], run["model"]) for run in slide["runs"]] == [(1, "small", "model-a")]
    assert [row["kind"] for row in slide["instances"]] == ["image", "roi"]
    assert [(row["object"], row["state"]) for row in slide["deliveries"]][:2] == [
        ("seg", "failed"),
        ("sr", "delivered"),
    ]
    assert "out of focus" in admin("show", "P-10").stdout
    assert [row["slide_id"] for row in admin.run_json("audit", "--actor", "ada", "--action", "viewed")] == [
        10,
        1,
    ]


def test_status_reports_failures_and_undelivered_objects(admin):
    status = admin.run_json("status")
    assert (status["serving"], status["slides"], status["failures"]["count"]) == (False, 119, 12)
    assert [row["slide"] for row in status["failures"]["latest"]] == [120, 110, 100, 90, 80]
    assert [(row["destination"], row["state"], row["count"]) for row in status["undelivered"]] == [
        ("pacs", "failed", 1)
    ]
    issues = status["issues"]
    assert (issues["count"], len(admin.run_json("status", "--limit", 3)["issues"]["latest"])) == (13, 3)
    output = admin("status").stdout
    assert all(issue["next_step"] in output for issue in [*issues["latest"], *status["undelivered"]])
    assert all(cause in output for cause in ("out of focus", "It refuses SEG.", "Its slide has not arrived."))
    assert AdminCli(**admin.settings, min_free_gb=1e9).run_json("status")["disk"]["nearly_full"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--patient", "p-7", "--action", "deliv*"], [(7, "delivered")] * 4),
        (["--accession", "A-20", "--actor", "scanner"], [(20, "received")] * 2),
        (
            ["--action", "failed", "--since", "2026-01-15", "--until", "2026-02-01"],
            [(30, "failed"), (20, "failed")],
        ),
        (
            ["--verdict", "small", "--model", "model-b", "--action", "analysed", "--until", "2026-01-05"],
            [(3, "analysed")],
        ),
        (["--model", "bbbbbbbb", "--slide", 6, "--limit", 1], [(6, "delivered")]),
        (["--run", 30, "--limit", 1], [(30, "failed")]),
        (["--patient", "öztürk^dog20", "--actor", "scanner"], [(20, "received")] * 2),
        (["--actor", "nobody"], []),
    ],
)
def test_audit_filter_selects_expected_events(admin, options, expected):
    events = [(row["patient_id"], row["action"]) for row in admin.run_json("audit", *options)]
    assert events == [(f"P-{n}", action) for n, action in expected]


def test_listings_escape_untrusted_text(admin):
    for command in (["cases"], ["show"], ["audit"], ["export", "results"]):
        output = admin(*command, "--slide", 119).stdout
        assert "\x1b" not in output
        assert r"\n\x1b[2J[bold]" in output
    for command in (["cases"], ["audit"], ["export", "results"]):
        rows = admin.run_csv(*command, "--slide", 119, "--csv")
        assert any(row["patient_id"].startswith("'=HYPERLINK") for row in rows)
        assert not any(cell.startswith("=") for row in rows for cell in row.values())
    assert admin.run_json("cases", "--slide", 119)[0]["patient_id"] == UNTRUSTED_TEXT


def test_export_results_writes_all_columns_to_new_private_file(admin, tmp_path):
    rows = admin.run_csv("export", "results", "--since", "2026-01-08", "--until", "2026-01-10")
    assert [(row["slide"], row["count_large"], row["count_small"]) for row in rows] == [
        ("8", "8", ""),
        ("9", "", "9"),
    ]

    output_path = tmp_path / "results.csv"
    assert "Skipped 12 slides" in admin("export", "results", "--out", output_path).output
    assert len(output_path.read_text("utf-8-sig").splitlines()) == 1 + 107
    assert stat.S_IMODE(output_path.stat().st_mode) == 0o600
    assert "new file" in admin.run_failing("export", "results", "--out", output_path)
    assert "are missing" in admin.run_failing("export", "nuclei", "--out", tmp_path / "nuclei.csv")
    assert list(tmp_path.iterdir()) == [output_path]


def test_manual_sql_runs_and_lists_every_table(admin):
    manual = MANUAL.read_text()
    queries = re.findall(r"```sql\n(.*?)```", manual, re.DOTALL)
    with admin.open_database() as database, database.open_read_session() as session:
        results = [session.execute(text(query)).all() for query in queries]
    assert len(results) >= 3
    assert all(results)
    assert [name for name in Slide.metadata.tables if f"| `{name}` |" not in manual] == []


@pytest.mark.parametrize(
    "command",
    [
        "status",
        "cases",
        "show A-1",
        "audit",
        "audit verify",
        "export results",
        "reprocess --all",
        "db backup b",
    ],
)
def test_command_with_wrong_data_directory_fails_and_creates_nothing(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    assert "--data-dir" in AdminCli().run_failing(*command.split(), "--data-dir", tmp_path / "typo")
    assert "--data-dir" in AdminCli().run_failing(*command.split(), "--data-dir", tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_cases_uses_local_time_zone(tmp_path):
    with AdminCli(data_dir=tmp_path).open_database(create=True) as database:
        fill_database(database, 3)
    environment = os.environ | {"TZ": "NZDT-13"}
    output = run_cli(
        "cases", "--data-dir", tmp_path, "--since", "3 Jan 2026", "--until", "20260103", env=environment
    )
    assert re.findall(r"(\S+ \S+) +(A-\d)", output.stdout) == [("2026-01-03 01:00", "A-2")]


def test_long_table_has_one_escaped_line_per_row(admin):
    lines = admin("audit", "--limit", 5000).stdout.splitlines()
    assert len(lines) == 1 + len(admin.run_json("audit"))
    assert not any("\x1b" in line for line in lines)
