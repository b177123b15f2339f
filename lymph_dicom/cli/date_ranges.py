"""Parses --since and --until. Values are in the local time zone unless they include an offset."""

import re
import warnings
from datetime import datetime, time, timedelta

from dateutil import parser
from dateutil.relativedelta import relativedelta

from lymph_dicom.errors import LymphDicomError

DAY_OFFSETS = {"today": 0, "yesterday": 1}
DURATION_UNITS = ("minutes", "hours", "days", "weeks")
DATETIME_FIELDS = ("year", "month", "day", "hour", "minute", "second")
# The two defaults differ in every field, so parsing with both reveals the fields that the text omits.
FIRST_DEFAULT, SECOND_DEFAULT = datetime(2000, 1, 1, 0, 0, 0), datetime(2004, 3, 2, 1, 1, 1)  # noqa: DTZ001


def parse_date_range(since: str | None, until: str | None) -> tuple[datetime | None, datetime | None]:
    """Return the start of `since` and the end of `until`; the same date for both selects that whole day."""
    start = None if since is None else _parse_interval(since)[0]
    end = None if until is None else _parse_interval(until)[1]
    if start and end and start >= end:
        raise LymphDicomError(f"--since {since} is after --until {until}. Swap them.")
    return start, end


def _parse_interval(value: str) -> tuple[datetime, datetime]:
    text, now = value.strip(), datetime.now().astimezone()
    try:
        if text.lower() in DAY_OFFSETS:
            start = datetime.combine(now.date() - timedelta(days=DAY_OFFSETS[text.lower()]), time())
            return start.astimezone(), (start + timedelta(days=1)).astimezone()
        if text.lower() == "now":
            return now, now
        # "3m" is rejected, because it could mean minutes or months.
        if (duration := re.fullmatch(r"(\d+) *([a-z]+)(?: ago)?", text.lower())) and duration[2] != "m":
            for unit in (unit for unit in DURATION_UNITS if unit.startswith(duration[2])):
                timestamp = now - timedelta(**{unit: int(duration[1])})
                return timestamp, timestamp
        start, length = _parse_calendar_interval(text)
        return start.astimezone(), (start + length).astimezone()
    except (ValueError, OverflowError, parser.UnknownTimezoneWarning):
        raise LymphDicomError(
            f"'{value}' is not a date with a four-digit year. "
            "Write it as 2027-01-31, '2027-01-31 14:00', today, yesterday or 7d."
        ) from None


def _parse_calendar_interval(text: str) -> tuple[datetime, relativedelta]:
    """Return the start of `text` and the length of its last field, such as one day."""
    # dateutil reads "UTC+1" with the POSIX sign convention, as one hour behind UTC.
    text = re.sub(r"(?i)(?:UTC|GMT)(?=[+-]\d)", "", text)
    with warnings.catch_warnings(action="error", category=parser.UnknownTimezoneWarning):
        start, alternative = (
            parser.parse(text, default=default) for default in (FIRST_DEFAULT, SECOND_DEFAULT)
        )
    fields = tuple(name for name in DATETIME_FIELDS if getattr(start, name) == getattr(alternative, name))
    if not fields or fields != DATETIME_FIELDS[: len(fields)] or f"{start.year:04}" not in text:
        raise ValueError(text)
    is_year_first = re.search(rf"(?<![\d./-]){start.year}[./-]?\d", text)
    if not is_year_first and (day_first := parser.parse(text, default=FIRST_DEFAULT, dayfirst=True)) != start:
        raise LymphDicomError(
            f"'{text}' could be {day_first.day} {day_first:%B} or {start.day} {start:%B}. "
            f"Write {day_first:%Y-%m-%d} or {start:%Y-%m-%d}."
        )
    return start, relativedelta(**{f"{fields[-1]}s": 1})  # type: ignore[arg-type]
