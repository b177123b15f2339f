"""Query building blocks that behave identically on SQLite and PostgreSQL."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, SQLColumnExpression
from sqlalchemy.orm import Session

IN_LIST_BATCH_SIZE = 500

Value = TypeVar("Value")


def split_into_batches(values: Sequence[Value]) -> Iterator[Sequence[Value]]:
    """Yield slices of `values` that are short enough for an SQL IN list."""
    return (values[start : start + IN_LIST_BATCH_SIZE] for start in range(0, len(values), IN_LIST_BATCH_SIZE))


def match_wildcards(session: Session, column: SQLColumnExpression[Any], pattern: str) -> ColumnElement[bool]:
    """Match all of `column` against `pattern`, ignoring case. As in DICOM, the wildcards are * and ?."""
    if session.get_bind().dialect.name == "sqlite":
        # SQLite's LIKE folds the case of ASCII letters only.
        return column.bool_op("GLOB")("".join(map(_to_glob_class, pattern)))
    return column.ilike(re.sub(r"[\\%_]", r"\\\g<0>", pattern).replace("*", "%").replace("?", "_"))


def _to_glob_class(character: str) -> str:
    cases = sorted({case for case in (character, character.lower(), character.upper()) if len(case) == 1})
    return f"[{''.join(cases)}]" if len(cases) > 1 or character == "[" else character
