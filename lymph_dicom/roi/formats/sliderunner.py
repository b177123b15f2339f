"""A SlideRunner database: the annotations of many slides, in pixels of the finest level."""

import sqlite3
from contextlib import closing
from itertools import groupby
from pathlib import Path, PureWindowsPath

from lymph_dicom.roi import limits
from lymph_dicom.roi.errors import RoiMismatchError
from lymph_dicom.roi.shapes import (
    AnnotationSet,
    Shape,
    SkipReason,
    build_ellipse_in_box,
    build_rectangle,
    normalize_labels,
    parse_points,
)

RECTANGLE, POLYGON, CIRCLE = 2, 3, 5  # the other annotation types are points
OUTLINE_BUILDERS = {RECTANGLE: build_rectangle, POLYGON: lambda points: points, CIRCLE: build_ellipse_in_box}

VERTEX_QUERY = """
    SELECT Annotations.uid, type, Classes.name, coordinateX, coordinateY
    FROM Annotations
    JOIN Annotations_coordinates ON annoId = Annotations.uid
    LEFT JOIN Classes ON Classes.uid = agreedClass
    WHERE Annotations.slide = ? AND {condition}
    ORDER BY Annotations.uid, orderIdx
    LIMIT ?
"""


def read_sliderunner(path: Path, slide_name: str) -> AnnotationSet:
    """Read the annotations of the slide named `slide_name` that are not marked as deleted."""
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
        columns = [name for (name,) in database.execute("SELECT name FROM pragma_table_info('Annotations')")]
        condition = "NOT coalesce(Annotations.deleted, 0)" if "deleted" in columns else "1"
        parameters = _find_slide_id(database, slide_name), limits.MAX_VERTICES + 1
        rows = database.execute(VERTEX_QUERY.format(condition=condition), parameters).fetchall()
    limits.validate_count(len(rows), limits.MAX_VERTICES, "or more vertices")
    annotations = AnnotationSet()
    for (_, shape_type, label), vertices in groupby(rows, key=lambda row: row[:3]):
        if shape_type in OUTLINE_BUILDERS:
            outline = OUTLINE_BUILDERS[shape_type](parse_points([vertex[3:] for vertex in vertices]))
            annotations.shapes.append(Shape([[outline]], normalize_labels(label)))
        else:
            annotations.skipped[SkipReason.POINT] += 1
    return annotations


def _find_slide_id(database: sqlite3.Connection, slide_name: str) -> int:
    """Match by file name, or else without the extension, because the slide may have been converted."""
    rows = database.execute("SELECT uid, filename FROM Slides")
    paths = {uid: PureWindowsPath(file_name or "") for uid, file_name in rows}
    target = PureWindowsPath(slide_name.casefold())
    matches = [uid for uid, path in paths.items() if path.name.casefold() == target.name] or [
        uid for uid, path in paths.items() if path.stem.casefold() in (target.name, target.stem)
    ]
    if len(matches) != 1:
        examples = ", ".join(path.name for path in list(paths.values())[:3])
        raise RoiMismatchError(
            f"Of the database's {len(paths)} slides (such as {examples}), {len(matches) or 'none'} are named "
            f"{slide_name!r}. Rename the slide so that it matches exactly one."
        )
    return matches[0]
