import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import shapely
from PIL import Image

from lymph_dicom.errors import ManifestError
from lymph_dicom.training.manifest import split_by_case
from lymph_dicom.training.segmentation.dataset import COLUMNS, read_labeled_image
from lymph_dicom.utils.manifest import read_manifest

BOXES = [(10, 10, 30, 30), (50, 60, 70, 90)]
LABELS = np.zeros((200, 200), np.uint16)
LABELS[10:30, 10:30], LABELS[60:90, 50:70] = 1, 2


def read_labels(directory, labels_name):
    Image.new("RGB", (200, 200), "pink").save(directory / "field.png")
    (directory / "cases.csv").write_text(f"image,labels,mpp,case\nfield.png,{labels_name},0.25,a")
    return read_labeled_image(*read_manifest(directory / "cases.csv", COLUMNS))


def test_read_labeled_image_renumbers_labels(tmp_path):
    Image.fromarray(LABELS * 3000).save(tmp_path / "labels.png")
    assert (read_labels(tmp_path, "labels.png").labels == LABELS).all()


def test_read_labeled_image_from_geojson_skips_enclosing_region(tmp_path):
    shapes = [shapely.geometry.mapping(shapely.box(*box)) for box in [*BOXES, (0, 0, 200, 200)]]
    (tmp_path / "cells.geojson").write_text(
        json.dumps([{"type": "Feature", "geometry": shape} for shape in shapes])
    )
    assert (read_labels(tmp_path, "cells.geojson").labels == LABELS).all()


def test_read_labeled_image_from_sliderunner_selects_named_image(tmp_path, data):
    with closing(sqlite3.connect(data / "roi/sliderunner/demo.sqlite")) as sample:
        schema = [sql for (sql,) in sample.execute("select sql from sqlite_master where name glob '[A-Z]*'")]
    with closing(sqlite3.connect(tmp_path / "cells.sqlite")) as database, database:
        database.executescript(";".join(schema))
        database.execute("insert into Slides (uid, filename) values (1, 'field.png')")
        for uid, box in enumerate(BOXES, start=1):
            database.execute("insert into Annotations (uid, slide, type) values (?, 1, 3)", [uid])
            database.executemany(
                "insert into Annotations_coordinates (coordinateX, coordinateY, slide, annoId, orderIdx) "
                "values (?, ?, 1, ?, ?)",
                [(*point, uid, order) for order, point in enumerate(shapely.box(*box).exterior.coords)],
            )
    assert (read_labels(tmp_path, "cells.sqlite").labels == LABELS).all()


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (LABELS[:100], "the image's size"),
        (np.uint8(LABELS > 0) * 255, "binary mask"),
        (np.uint8(np.indices((200, 200))[0] % 20 < 9), "binary mask"),
    ],
)
def test_read_labeled_image_with_invalid_labels_raises_manifest_error(tmp_path, labels, cause):
    Image.fromarray(labels).save(tmp_path / "labels.png")
    with pytest.raises(ManifestError, match=f"line 2.*{cause}"):
        read_labels(tmp_path, "labels.png")


def test_read_manifest_accepts_spreadsheet_export(tmp_path):
    saved = "\ufeffOur cases;;;\r\n\r\nImage;Labels;MPP;Case\r\n a.png ;b.png;0,25;Dog 1\r\n;;;\r\n"
    (tmp_path / "cases.csv").write_text(saved, newline="")
    (row,) = read_manifest(tmp_path / "cases.csv", COLUMNS)
    assert (row["image"], row.mpp, row.case, row.line) == ("a.png", 0.25, "dog 1", 4)


@pytest.mark.parametrize("seed", range(3))
def test_split_by_case_separates_cases(data, seed):
    rows = read_manifest(data / "nuclei/train.csv", COLUMNS)
    training, validation = split_by_case(rows, 0.15, seed)
    assert len(training) + len(validation) == len(rows)
    assert not {row.case for row in training} & {row.case for row in validation}
    assert {row.source for row in validation} == {"consep", "nuinsseg", "tnbc"}
