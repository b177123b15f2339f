"""Escaping and formatting of text from files and users."""

from unicodedata import east_asian_width


def escape_control_characters(text: str) -> str:
    """Replace the control characters in `text` with escape sequences, so that it cannot forge a log line."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def escape_spreadsheet_formula(value: object) -> object:
    """Prefix `value` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


def capitalize_first_letter(text: str) -> str:
    """Uppercase the first character of `text`. Unlike str.capitalize, keep the case of the rest."""
    return text[:1].upper() + text[1:]


def format_person_name(name: str) -> str:
    """Return the DICOM person name `name` in reading order: "Novak^Eva" becomes "Eva Novak".

    Ideographic and phonetic spellings follow after a slash, and keep the family name first.
    """
    spellings = []
    for group in name.split("="):
        family, first, middle, prefix, *suffixes = (part.strip() for part in [*group.split("^"), "", "", ""])
        is_east_asian = any(east_asian_width(character) in "WH" for character in family)
        words = [prefix, family, first, middle] if is_east_asian else [prefix, first, middle, family]
        spellings.append(", ".join(filter(None, [" ".join(filter(None, words)), *suffixes])))
    return " / ".join(filter(None, spellings))
