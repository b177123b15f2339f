"""Text search that ignores letter case, accents and apostrophes, on SQLite and PostgreSQL.

The stored text is not normalized. Instead, each character of the search becomes a regular expression
that matches all its variants, in the syntax that Python and PostgreSQL share.
"""

import re
import unicodedata
from collections import defaultdict
from functools import cache

from sqlalchemy import ColumnElement, SQLColumnExpression

APOSTROPHES = "'`\u00b4\u02b9\u02bb\u02bc\u2018\u2019\u2032"
IGNORED_CHARACTERS = f"[\u0300-\u036f{APOSTROPHES}]"  # combining accents too
ACCENTED_RANGES = (range(0x500), range(0x1E00, 0x2000))  # Latin, Greek and Cyrillic
# Unicode has no decomposition for these letters.
BASE_LETTERS = str.maketrans("\u00f8\u0142\u0111\u0127\u0131\u03c2", "oldhi\u03c3")
LIGATURES = {"ss": "\u00df", "ae": "\u00e6", "oe": "\u0153"}


def match_search_words(column: SQLColumnExpression[str], search: str) -> list[ColumnElement[bool]]:
    """Return one condition for each word of `search`, which may occur anywhere in `column`.

    `?` matches one character. `*` separates words like a space, so that no expression can backtrack.
    """
    words = dict.fromkeys(re.sub(r"[,^*]", " ", _fold_text(search)).split())
    return [column.regexp_match(_build_word_pattern(word)) for word in words]


def _fold_text(text: str) -> str:
    stripped_text = re.sub(IGNORED_CHARACTERS, "", unicodedata.normalize("NFD", text.lower()))
    folded_text = unicodedata.normalize("NFC", stripped_text).translate(BASE_LETTERS)
    return folded_text.translate({ord(ligature): letters for letters, ligature in LIGATURES.items()})


@cache
def _group_variants() -> dict[str, str]:
    """Return, for each folded text, the letters that fold to it."""
    variants: dict[str, str] = defaultdict(str)
    for code_points in ACCENTED_RANGES:
        for letter in filter(str.isalpha, map(chr, code_points)):
            variants[_fold_text(letter)] += letter
    return dict(variants)


def _build_word_pattern(word: str) -> str:
    tokens = re.findall("|".join([*LIGATURES, "."]), word)
    return f"{IGNORED_CHARACTERS}*".join(map(_build_token_pattern, tokens))


def _build_token_pattern(token: str) -> str:
    if token in LIGATURES:
        letters = f"{IGNORED_CHARACTERS}*".join(map(_build_token_pattern, token))
        return f"(?:{letters}|[{_group_variants()[token]}])"
    if token == "?":
        return f"[^{IGNORED_CHARACTERS[1:]}"
    if token.isalpha():
        return f"[{_group_variants().get(token, token + token.upper()[0])}]"
    return f"\\U{ord(token):08x}"
