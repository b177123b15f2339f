"""`calibrate` reads what `export labels` writes, and measures the nuclei that the pathologist saw."""

import csv
import json

import numpy as np
import pytest

from lymph_dicom.analyses.base import AnalysisConfig
from lymph_dicom.analyses.nuclear_size.classification import TOO_LARGE, TOO_SMALL
from lymph_dicom.service.jobs.verification import verify_verdict
from lymph_dicom.training.calibration.samples import measure_samples
from tests.support.admin import AdminCli
from tests.support.service import ServiceProcess, make_phantom_slide, make_roi_report

# A ring of tissue with a hole, in pixels.
POLYGON_WITH_HOLE = [
    [[20, 40], [500, 40], [500, 490], [20, 490], [20, 40]],
    [[99, 99], [200, 99], [200, 200], [99, 99]],
]


def test_export_labels_verified_runs_give_manifest_of_analyzed_regions(tmp_path):
    (roi := tmp_path / "roi.geojson").write_text(
        json.dumps({"type": "Polygon", "coordinates": POLYGON_WITH_HOLE})
    )
    with ServiceProcess(tmp_path) as service:
        admin = AdminCli(data_dir=service.data_dir)
        assert "No slide has a usable label" in admin.run_failing(
            "export", "labels", "--out", tmp_path / "labels"
        )
        rotated = {"orientation": (1, 0, 0, 0, -1, 0), "origin_mm": (12.0, 30.0)}
        images = [
            make_phantom_slide(PatientID="SAME", **rotated),
            make_phantom_slide(PatientID="SAME", diameter_um=4.2),
            *(make_phantom_slide() for _ in range(3)),
        ]
        for image in images:
            service.send(image, make_roi_report(image, (8, 12, 118, 92)))
        service.wait_until_idle()
        admin("reprocess", images[1].AccessionNumber, "--roi", roi, "--mpp", 0.27, "--species", "cat")
        for image, verdict in zip(images, ["intermediate", "small", "indeterminate", "large"], strict=False):
            verify_verdict(service.database, service.list_runs(image)[-1].id, "Reader", verdict)
        service.wait_until_idle()
        admin("reprocess", "--slide", 4)
        # Neither of these was seen by the pathologist.
        service.send(make_roi_report(images[0], (4, 4, 60, 124)), make_phantom_slide(0.2, like=images[0]))
        service.wait_until_idle()

        export = admin.run_json("export", "labels", "--out", tmp_path / "labels")
        exported_nuclei = [admin.run_csv("export", "nuclei", "--slide", slide_id) for slide_id in (1, 2)]

    assert list(export["left_out"]) == ["3", "4"]
    manifest = (tmp_path / "labels").rename(tmp_path / "moved") / "labels.csv"
    rows = list(csv.DictReader(manifest.read_text("utf-8-sig").splitlines()))
    assert [(row["label"], row["case"], row["mpp"], row["species"]) for row in rows] == [
        ("intermediate", "case-1", "", "dog"),
        ("small", "case-1", "0.27", "cat"),
    ]
    samples = measure_samples(manifest, AnalysisConfig(), "human", lambda *_: None)
    for sample, nuclei in zip(samples, exported_nuclei, strict=True):
        measured = [row for row in nuclei if row["exclusion"] in ("", TOO_SMALL, TOO_LARGE)]
        assert len(measured) > 30
        assert np.sort(sample.diameters_um) == pytest.approx(
            sorted(float(row["diameter_um"]) for row in measured), abs=1e-3
        )
    assert "new or empty" in admin.run_failing("export", "labels", "--out", manifest.parent)

    admin("export", "labels", "--out", tmp_path / "copies", "--copy")
    assert [path.is_symlink() for path in (tmp_path / "copies").glob("slide-*/*")] == [False, False]
