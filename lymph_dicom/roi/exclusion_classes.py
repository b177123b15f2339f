"""The classes of annotation that are subtracted from the regions instead of being measured."""

import re

# The first two alternatives also end compounds, as in "Tumornekrose" and "CrushArtifact".
_TERM = (
    r"(?!non)\w*n[eé][ck]ro(?:s[ie]s?n?|tic)|\w*art[eéi]fa[ck]t[es]?|fold(?:s|ed)?"
    r"|ignored?|excluded?|exclusions?"
)
_CLASS = (
    r"(?:(?:tumou?r|tissue|crush|coagulative|central):? )?"
    rf"(?:{_TERM})(?: (?:area|region|zone|tissue)s?)?|necrotic tumou?r"
)
EXCLUSION_CLASS = re.compile(rf"(?:{_CLASS})(?:(?: ?[/&+,] ?| and | or )(?:{_CLASS}))*")
EXCLUSION_TERM = re.compile(rf"\b(?:{_TERM})\b")


def is_exclusion_class(label: str) -> bool:
    """Return whether all of `label` names an exclusion class, as "Necrosis 2" and "Ignore*" do.

    A label that only contains such a word, such as "Lymphoma - exclude DLBCL", describes a region.
    """
    return bool(EXCLUSION_CLASS.fullmatch(_normalize_label(label)))


def has_exclusion_term(label: str) -> bool:
    return bool(EXCLUSION_TERM.search(_normalize_label(label)))


def _normalize_label(label: str) -> str:
    """Remove letter case, numbering and word separators. Punctuation between phrases is kept."""
    text = re.sub(r"[\d_*#.]|(?<=\w)-(?=\w)", " ", label.casefold())
    return " ".join(text.split()).strip(" -()")
