"""Resolves the slides that a command refers to."""

from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy.orm import Session

from db.queries.search import SlideFilter, list_slide_ids
from lymph_dicom.errors import LymphDicomError, NotFoundError


def resolve_slide_name(session: Session, name: str | None, slide_filter: SlideFilter) -> SlideFilter:
    """Restrict `slide_filter` by `name`: an accession number, patient, slide label or slide number.

    Raises LymphDicomError if two interpretations of `name` select different slides.
    """
    if name is None:
        return slide_filter
    if slide_filter.accession or slide_filter.patient or slide_filter.label or slide_filter.slide_ids:
        raise LymphDicomError(f"Select the slides by '{name}' or by an option, not by both.")
    filters_by_option = {
        "--accession": replace(slide_filter, accession=name),
        "--patient": replace(slide_filter, patient=name),
        "--label": replace(slide_filter, label=name),
    }
    if name.isdecimal() and len(name) < 10:
        filters_by_option["--slide"] = replace(slide_filter, slide_ids=[int(name)])
    matches = {
        option: slide_ids
        for option, candidate in filters_by_option.items()
        if (slide_ids := tuple(list_slide_ids(session, candidate)))
    }
    if len(set(matches.values())) > 1:
        raise LymphDicomError(f"'{name}' is ambiguous. Pass it with {' or '.join(matches)}.")
    return filters_by_option[next(iter(matches), "--accession")]


def require_slide_ids(session: Session, slide_filter: SlideFilter) -> Sequence[int]:
    """Return the slides that match `slide_filter`, oldest first. Raises NotFoundError if there are none."""
    if not (slide_ids := list_slide_ids(session, slide_filter)):
        raise NotFoundError("No slide matches. `lymph-dicom cases` lists the slides, and * matches any text.")
    if missing_ids := set(slide_filter.slide_ids) - set(slide_ids):
        raise NotFoundError(f"Slide {min(missing_ids)} does not match. `lymph-dicom cases` lists the slides.")
    return slide_ids[::-1]
