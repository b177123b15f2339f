"""Parsing of --since and --until."""

from datetime import UTC, date, datetime, timedelta

import pytest

from lymph_dicom.cli.date_ranges import parse_date_range
from lymph_dicom.errors import LymphDicomError


def make_local_time(*fields):
    return datetime(*fields).astimezone()


@pytest.mark.parametrize(
    "text",
    [
        "2027-02-03",
        "2027-2-3",
        " 2027/02/03 ",
        "2027.02.03",
        "20270203",
        "3 Feb 2027",
        "february 3rd, 2027",
        "03-FEB-2027",
        "Wed 3 Feb 2027",
    ],
)
def test_parse_date_range_date_spans_whole_day(text):
    assert parse_date_range(text, text) == (make_local_time(2027, 2, 3), make_local_time(2027, 2, 4))


@pytest.mark.parametrize(
    ("text", "start", "end"),
    [
        ("31/01/2027", make_local_time(2027, 1, 31), make_local_time(2027, 2, 1)),
        ("1/31/2027", make_local_time(2027, 1, 31), make_local_time(2027, 2, 1)),
        ("31.1.2027", make_local_time(2027, 1, 31), make_local_time(2027, 2, 1)),
        ("3/3/2027", make_local_time(2027, 3, 3), make_local_time(2027, 3, 4)),
        ("2027", make_local_time(2027, 1, 1), make_local_time(2028, 1, 1)),
        ("2027-12", make_local_time(2027, 12, 1), make_local_time(2028, 1, 1)),
        ("Feb 2028", make_local_time(2028, 2, 1), make_local_time(2028, 3, 1)),
        ("2027-02-03 14:05", make_local_time(2027, 2, 3, 14, 5), make_local_time(2027, 2, 3, 14, 6)),
        ("3 Feb 2027 2pm", make_local_time(2027, 2, 3, 14), make_local_time(2027, 2, 3, 15)),
        (
            "2027-02-03T14:05+01:00",
            datetime(2027, 2, 3, 13, 5, tzinfo=UTC),
            datetime(2027, 2, 3, 13, 6, tzinfo=UTC),
        ),
        (
            "2027-02-03 14:05 UTC+1",
            datetime(2027, 2, 3, 13, 5, tzinfo=UTC),
            datetime(2027, 2, 3, 13, 6, tzinfo=UTC),
        ),
    ],
)
def test_parse_date_range_length_follows_last_field(text, start, end):
    assert parse_date_range(text, text) == (start, end)


def test_parse_date_range_relative_times_count_back_from_now():
    start, end = parse_date_range("Yesterday", "today")
    assert (end.date() - start.date(), start.hour) == (timedelta(days=2), 0)
    assert start.date() < date.today()  # noqa: DTZ011
    for text, hours in [("7d", 168), ("2 weeks ago", 336), ("1 hour", 1), ("30min", 0.5)]:
        elapsed = datetime.now(UTC) - parse_date_range(text, None)[0]
        assert elapsed.total_seconds() / 3600 == pytest.approx(hours, abs=0.05)


@pytest.mark.parametrize("text", ["01/02/2027", "1.2.2027", "01-02-2027 10:00"])
def test_parse_date_range_ambiguous_date_error_lists_both_dates(text):
    with pytest.raises(LymphDicomError, match="Write 2027-02-01 or 2027-01-02"):
        parse_date_range(text, None)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "01/02/27",
        "27-01-31",
        "270131",
        "3 Feb",
        "14:00",
        "7",
        "3m",
        "monday",
        "2027-02-30",
        "2027-13-01",
        "2027-02-03 10:00 XYZ",
        "9" * 30,
        "9999999999d",
    ],
)
def test_parse_date_range_invalid_text_raises(text):
    with pytest.raises(LymphDicomError, match="Write it as 2027-01-31"):
        parse_date_range(text, None)


def test_parse_date_range_reversed_bounds_raise():
    with pytest.raises(LymphDicomError, match="Swap them"):
        parse_date_range("2027-02-03", "2027-02-02")
