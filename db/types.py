"""Column types that behave alike on SQLite and PostgreSQL."""

from datetime import UTC, datetime
from enum import StrEnum

from sqlalchemy import DateTime, Dialect, Text, TypeDecorator


def get_utc_now() -> datetime:
    return datetime.now(UTC)


def sanitize_text(text: str) -> str:
    """Replace NUL, which PostgreSQL rejects, and lone surrogates, which both databases reject."""
    return text.replace("\0", "\N{REPLACEMENT CHARACTER}").encode(errors="replace").decode()


class SanitizedText(TypeDecorator[str]):
    """A text column that accepts any string from a sender or a user."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return None if value is None else sanitize_text(str(value))


class EnumText(TypeDecorator[StrEnum]):
    """A text column that accepts only the values of `enum_type`, and loads them as its members."""

    impl = Text
    cache_ok = True

    def __init__(self, enum_type: type[StrEnum]) -> None:
        super().__init__()
        self.enum_type = enum_type

    def process_bind_param(self, value: StrEnum | None, dialect: Dialect) -> str | None:
        return None if value is None else self.enum_type(value).value

    def process_result_value(self, value: str | None, dialect: Dialect) -> StrEnum | None:
        return None if value is None else self.enum_type(value)


class UtcDateTime(TypeDecorator[datetime]):
    """A timestamp that is stored as naive UTC and loaded as an aware datetime."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)
