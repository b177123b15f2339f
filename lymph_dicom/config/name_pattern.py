"""Patterns that extract a slide's identity from its file name."""

import re

PATTERN_FIELDS = ("patient_id", "patient_name", "accession", "species")


def compile_name_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a template such as `{accession}_{patient_id}_*`, or a regular expression with named groups.

    A field of a template matches none of the characters next to it, so a name splits in only one way.
    Raises ValueError for an invalid pattern.
    """
    try:
        expression = re.compile(pattern if "(?P<" in pattern else _translate_template(pattern), re.IGNORECASE)
    except re.error as error:
        raise ValueError(f"the pattern is invalid: {error.msg}") from None
    if not expression.groupindex or not set(expression.groupindex) <= set(PATTERN_FIELDS):
        raise ValueError(
            f"name fields from {', '.join(PATTERN_FIELDS)}, as in {{accession}}_{{patient_id}}_*"
        )
    return expression


def _translate_template(template: str) -> str:
    parts = re.split(r"\{(\w*)\}", template)
    expression = ""
    for index, part in enumerate(parts):
        if index % 2 == 0:
            expression += re.escape(part).replace(r"\*", ".*?")
            continue
        before, after = parts[index - 1], parts[index + 1]
        if (not before and index > 1) or "*" in before[-1:] + after[:1]:
            raise ValueError(f"put a separator between {{{part}}} and the field or * next to it")
        if before.count("*") and any("*" in later for later in parts[index + 1 :]):
            raise ValueError(f"{{{part}}} has a * on both sides, so its position is ambiguous")
        expression += f"(?P<{part}>[^/{re.escape(before[-1:] + after[:1])}]+)"
    return expression
