"""`batch` and `analyze_batch` on synthetic slides."""

import csv
import json

import pytest
from PIL import Image

import lymph_dicom
from lymph_dicom.demo.phantom import draw_phantom
from tests.support.admin import AdminCli
from tests.support.service import make_phantom_slide, make_roi_report

cli = AdminCli()


def write_image(path, diameter_um):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(draw_phantom(256, 0.5, diameter_um).pixels).save(path)


def write_roi(path, side_length_px):
    ring = [[0, 0], [side_length_px, 0], [side_length_px, side_length_px], [0, side_length_px], [0, 0]]
    path.write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))


def read_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


@pytest.fixture
def study(tmp_path):
    write_image(tmp_path / "study/large.png", 7.5)
    write_roi(tmp_path / "study/large.geojson", 240)
    write_image(tmp_path / "study/nested/small.png", 4.2)
    return tmp_path / "study"


def test_batch_directory_gives_row_per_slide_and_continues_after_errors(study):
    image, other_image = make_phantom_slide(), make_phantom_slide()
    datasets = {
        "base.dcm": image,
        "coarse.dcm": make_phantom_slide(1.0, like=image),
        "roi.dcm": make_roi_report(image),
        "stray-roi.dcm": make_roi_report(other_image),
    }
    for name, dataset in datasets.items():
        dataset.save_as(study / name, enforce_file_format=True)
    (study / "=corrupt.svs").write_bytes(b"not a slide")
    (study / "notes.txt").write_text("not an input")
    output_directory = study / "out"

    cli("batch", study, "--out", output_directory, "--mpp", 0.5, "--outputs", "csv,picture", status=1)

    rows = {row["image"]: row for row in read_rows(output_directory / "results.csv")}
    assert {name: (row["roi"], bool(row["error"])) for name, row in rows.items()} == {
        "'=corrupt.svs": ("", True),
        "base.dcm": ("roi.dcm", False),
        "large.png": ("large.geojson", False),
        "nested/small.png": ("", False),
        "stray-roi.dcm": ("", True),
    }
    assert (rows["large.png"]["verdict"], rows["nested/small.png"]["verdict"]) == ("large", "small")
    regions = read_rows(output_directory / "regions.csv")
    assert [float(row["area_mm2"]) for row in regions if row["image"] == "large.png"] == [
        pytest.approx(0.0144)
    ]
    report = cli.run_json(
        "batch", study, "--out", study / "out", "--mpp", 0.5, "--outputs", "csv,picture", status=1
    )
    assert (len(report["slides"]), report["reused"]) == (5, 3)


def test_analyze_batch_row_equals_single_analysis(study, tmp_path):
    row = lymph_dicom.analyze_batch(study, tmp_path / "out", mpp=0.5).slides[0]
    expected = lymph_dicom.analyze(study / "large.png", study / "large.geojson", mpp=0.5).to_dict()
    assert (row["median_diameter_um"], row["count_large"]) == (
        expected["median_diameter_um"],
        expected["counts"]["large"],
    )


def test_analyze_batch_second_run_repeats_only_changed_slides(study, tmp_path):
    def run_batch(**options):
        return lymph_dicom.analyze_batch(study, tmp_path / "out", mpp=0.5, **options)

    first = run_batch()
    second = run_batch()
    assert (first.reused_count, second.reused_count, second.slides) == (0, 2, first.slides)
    write_roi(study / "large.geojson", 200)
    edited = run_batch()
    assert (edited.reused_count, edited.slides[0]["area_mm2"]) == (1, pytest.approx(0.01))
    (tmp_path / "out" / first.slides[1]["directory"] / "nuclei.csv").unlink()
    assert run_batch().reused_count == 1
    assert run_batch(profile="who").reused_count == 0


def test_analyze_batch_manifest_overrides_options_and_copies_other_columns(study, tmp_path):
    (manifest := study / "slides.csv").write_text(
        "Study list\nImage;ROI;MPP;Species;Case;Verdict\n"
        "large.png;large.geojson;0,5;Cat;c1;large\n\nlarge.png;;0,28;;c2;\nabsent.png;;;;c3;\n"
    )
    slides = lymph_dicom.analyze_batch(manifest, tmp_path / "out").slides
    assert [(row["case"], row["verdict"], row.get("species")) for row in slides] == [
        ("c1", "large", "cat"),
        ("c2", "small", "dog"),
        ("c3", None, None),
    ]
    assert (slides[0]["manifest_verdict"], "absent.png" in slides[2]["error"]) == ("large", True)


def test_analyze_batch_keeps_foreign_results_file(study, tmp_path):
    (tmp_path / "results.csv").write_text("the user's own table")
    with pytest.raises(lymph_dicom.SettingsError) as error:
        lymph_dicom.analyze_batch(study, tmp_path, mpp=0.5)
    assert error.value.parameter == "output_directory"
    assert (tmp_path / "results.csv").read_text() == "the user's own table"


def test_analyze_batch_invalid_profile_fails_before_writing(study, tmp_path):
    with pytest.raises(lymph_dicom.LymphDicomError, match="absent"):
        lymph_dicom.analyze_batch(study, tmp_path / "out", profile="absent")
    assert not (tmp_path / "out").exists()


def test_analyze_directory_of_images_or_manifest_points_to_batch(study):
    (study / "slides.csv").write_text("image\nlarge.png\n")
    for source in (study, study / "slides.csv"):
        assert "lymph-dicom batch" in cli.run_failing("analyze", source)
