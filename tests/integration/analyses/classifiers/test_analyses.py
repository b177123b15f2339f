"""Each trained analysis on a slide that its model has not seen."""

import json
import shutil

import cv2
import numpy as np
import pytest
import shapely
from PIL import Image

import lymph_dicom
from lymph_dicom.analyses.morphometry.field_features import FEATURES
from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.demo.slide_writer import write_slide
from lymph_dicom.errors import ModelError, RegionError, SlideError
from lymph_dicom.reasons import ReasonCode
from tests.support import environment, tissue_examples
from tests.support.tissue_examples import (
    MOSAIC_MPP,
    MPP,
    TILE_PX,
    TILE_UM,
    make_cell_sheet,
    write_annotations,
)
from tests.support.validators import list_dciodvfy_errors, run_dsrdump

PATCH_ANALYSES = ["round-cell", "mast-cell-grade"]


def save_image(directory, pixels, name="slide.bmp"):
    Image.fromarray(pixels).save(directory / name)
    return directory / name


def run_analysis(kind, model, image, mpp=MPP, **options):
    return lymph_dicom.analyze(image, analysis=kind, model=model, mpp=mpp, **options)


@pytest.mark.parametrize("kind", [*PATCH_ANALYSES, "skin-tumour", "follicular-grade"])
def test_analysis_without_model_raises_with_training_command(tmp_path, kind):
    with pytest.raises(ModelError, match=f"lymph-dicom train {kind} MANIFEST --out DIR"):
        run_analysis(kind, None, save_image(tmp_path, make_cell_sheet("small cell")))


def test_morphometry_without_model_measures_phantom_features(tmp_path):
    phantom = draw_phantom(512, 0.25, 7)

    summary = run_analysis("morphometry", None, save_image(tmp_path, phantom.pixels), 0.25).to_dict()

    assert summary["verdict"] == "indeterminate"
    assert all(np.isfinite(summary[feature.key]) for feature in FEATURES)
    assert summary["area_mean_um2"] == pytest.approx(np.mean(np.pi / 4 * phantom.diameters_um**2), rel=0.15)
    assert summary["perimeter_mean_um"] == pytest.approx(np.pi * phantom.diameters_um.mean(), rel=0.1)
    assert summary["axis_ratio_mean"] == pytest.approx(1.065**2, abs=0.05)


@pytest.mark.parametrize("label", tissue_examples.DIAMETERS_UM)
@pytest.mark.parametrize("kind", ["morphometry", *PATCH_ANALYSES])
def test_analysis_on_finer_new_slide_returns_its_class(trained, tmp_path, kind, label):
    image = save_image(tmp_path, draw_phantom(460, 0.25, tissue_examples.DIAMETERS_UM[label], seed=99).pixels)

    assert run_analysis(kind, trained(kind).model, image, 0.25).finding.verdict == label


@pytest.mark.parametrize("kind", ["morphometry", "round-cell"])
def test_analysis_for_other_species_is_indeterminate(trained, tmp_path, kind):
    result = run_analysis(
        kind, trained(kind).model, save_image(tmp_path, make_cell_sheet("small cell")), species="cat"
    )

    assert {finding.verdict for finding in (result.finding, *dict(result.regions).values())} == {
        "indeterminate"
    }
    assert result.finding.reason_code == ReasonCode.UNSUPPORTED_SPECIES


def test_analysis_rejects_coarse_slide_wrong_model_and_corrupt_model(trained, tmp_path):
    model, image = trained("round-cell").model, save_image(tmp_path, make_cell_sheet("small cell"))
    corrupt_model = shutil.copytree(trained("follicular-grade").model, tmp_path / "damaged")
    (corrupt_model / "blocks.npz").write_bytes(b"")

    with pytest.raises(SlideError, match=r"0\.7.*0\.6"):
        run_analysis("round-cell", model, image, 0.7)
    with pytest.raises(ModelError, match="round-cell"):
        run_analysis("mast-cell-grade", model, image)
    with pytest.raises(ModelError, match=r"blocks\.npz"):
        run_analysis("follicular-grade", corrupt_model, image)


def test_round_cell_reports_minority_region_and_excludes_blurred_region(trained, tmp_path):
    small, large = make_cell_sheet("small cell"), make_cell_sheet("large cell")
    image = save_image(tmp_path, np.hstack([small, small, large, cv2.GaussianBlur(large, (0, 0), 3)]))
    rois = write_annotations(
        tmp_path / "roi.json", A=(0, 0, 448, 224), B=(448, 0, 672, 224), C=(672, 0, 896, 224)
    )

    result = run_analysis("round-cell", trained("round-cell").model, image, rois=[rois])

    assert [finding.verdict for _, finding in result.regions] == ["small cell", "large cell", "indeterminate"]
    assert (
        result.finding.headline == "Small cell (8 of 12 patches); regions disagree, and some are large cell"
    )


@pytest.mark.parametrize("kind", ["morphometry", "round-cell"])
def test_analysis_on_background_is_indeterminate(trained, tmp_path, kind):
    result = run_analysis(
        kind, trained(kind).model, save_image(tmp_path, np.full((300, 300, 3), 244, np.uint8))
    )

    assert (result.finding.verdict, len(result.objects.outlines)) == ("indeterminate", 0)


def test_morphometry_uses_markers_only_when_complete(trained, tmp_path):
    model, image = trained("morphometry").model, save_image(tmp_path, make_cell_sheet("small cell"))

    without, one, both = (
        run_analysis("morphometry", model, image, parameters={"markers": markers}).to_dict()
        for markers in ({}, {"CD56": False}, {"CD56": False, "CD8": True})
    )

    assert one["small_cell_probability_percent"] == without["small_cell_probability_percent"]
    assert "CD56 played no part, since the model takes CD8 and CD56 together." in one["notes"]
    assert both["small_cell_probability_percent"] != without["small_cell_probability_percent"]
    assert (both["parameters"]["CD8"], both["parameters"]["CD56"]) == ("positive", "negative")


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    return save_image(tmp_path_factory.mktemp("node"), tissue_examples.make_lymph_node(rich=[0]))


def test_follicular_grade_with_cd20_classifies_each_follicle(trained, node, tmp_path):
    cd20 = save_image(tmp_path, tissue_examples.make_cd20_section())

    result = run_analysis(
        "follicular-grade", trained("follicular-grade").model, node, companion=[cd20], companion_mpp=4
    )

    centers_um = np.array([center for center, _ in tissue_examples.FOLLICLES])
    distances_um = np.linalg.norm(result.objects.centroid_um[:, None] - centers_um, axis=2)
    assert set(distances_um.argmin(axis=1)) == {0, 1, 2}
    assert distances_um.min(axis=1).max() < 300
    assert result.objects.category.tolist() == (distances_um.argmin(axis=1) == 0).tolist()
    assert result.finding.verdict == "low risk"
    assert not any("grade" in name for name in result.method.classes)


def test_follicular_grade_with_rois_and_counts_returns_who_grade(trained, node, tmp_path):
    roi = write_annotations(tmp_path / "roi.json", Follicle=(740, 960, 1740, 1600))
    model = trained("follicular-grade").model
    command = [
        "analyze",
        node,
        "--mpp",
        MPP,
        "--analysis",
        "follicular-grade",
        "--model",
        model,
        "--roi",
        roi,
    ]

    summary = json.loads(
        environment.run_cli(*command, "--centroblasts", "3,5,2,8,4,6,3,7,5,4", "--json").stdout
    )

    assert (summary["verdict"], summary["mean_centroblasts"]) == ("grade 1", 4.7)
    assert "the image disagrees: high risk (1 of 1 fields" in summary["headline"]
    with pytest.raises(RegionError) as error:
        run_analysis("follicular-grade", model, node)
    assert error.value.parameter == "companion"
    assert (
        run_analysis(
            "follicular-grade", model, node, parameters={"centroblast_counts": [20] * 10}
        ).finding.verdict
        == "grade 3"
    )


def test_chance_level_model_is_indeterminate(node, tmp_path):
    block = save_image(tmp_path, make_cell_sheet("small cell")[:32, :32])
    rows = []
    for case in range(16):  # the images differ in one pixel, so the labels cannot be learned
        pixels = np.array(Image.open(block))
        pixels[0, 0, 0] ^= case
        image = save_image(tmp_path, pixels, f"{case}.png")
        rows.append({"image": image, "label": ["centroblast", "other"][case % 2], "mpp": MPP, "case": case})
    manifest, model = tissue_examples.write_manifest(tmp_path / "alike.csv", rows), tmp_path / "model"
    roi = write_annotations(tmp_path / "roi.json", Follicle=(740, 960, 1740, 1600))

    training = environment.run_cli("train", "follicular-grade", manifest, "--neighbours", 3, "--out", model)

    assert "no better than chance" in training.stdout
    finding = run_analysis("follicular-grade", model, node, rois=[roi]).finding
    assert finding.verdict == "indeterminate"
    assert finding.reason_code == ReasonCode.UNVALIDATED_MODEL


def test_follicular_grade_rejects_cd20_of_other_patient(trained, tmp_path):
    write_slide(tmp_path / "he.dcm", make_cell_sheet("small cell"), MPP, PatientID="A")
    write_slide(tmp_path / "cd20.dcm", tissue_examples.make_cd20_section(), 4, PatientID="B")
    model = trained("follicular-grade").model

    with pytest.raises(SlideError, match="patient B"):
        run_analysis("follicular-grade", model, tmp_path / "he.dcm", companion=[tmp_path / "cd20.dcm"])


@pytest.fixture(scope="module")
def mosaic(tmp_path_factory, data):
    return save_image(tmp_path_factory.mktemp("mosaic"), tissue_examples.make_mosaic(data, "reactive", 9))


TUMOUR_UM = shapely.box(*np.multiply((1, 2, 5, 6), TILE_UM))


def test_skin_tumour_votes_only_in_mapped_tumour(trained, mosaic):
    result = run_analysis("skin-tumour", trained("skin-tumour").model, mosaic, MOSAIC_MPP)

    objects, summary = result.objects, result.to_dict()
    names = np.array([category.name for category in objects.categories])[objects.category]
    shapes = np.array([shapely.make_valid(shapely.Polygon(outline)) for outline in objects.outlines])
    mapped = shapely.union_all(shapes[names == "tumour"])
    patches = shapes[~np.isin(names, ["tumour", "dermis"])]
    assert (mapped & TUMOUR_UM).area / (mapped | TUMOUR_UM).area > 0.7
    assert summary["tumour_mm2"] == pytest.approx(mapped.area / 1e6, rel=1e-3)
    assert len(patches) == sum(summary["counts"].values()) >= 2
    assert shapely.covers(mapped.buffer(4), patches).all()
    assert list(summary["counts"]) == ["follicular-lymphoma", "reactive", "non-neoplastic"]


def test_skin_tumour_is_confined_to_roi(trained, mosaic, tmp_path):
    roi = write_annotations(tmp_path / "roi.json", Margin=(0, 0, 6 * TILE_PX, 2 * TILE_PX))

    finding = run_analysis(
        "skin-tumour", trained("skin-tumour").model, mosaic, MOSAIC_MPP, rois=[roi]
    ).finding

    assert (finding.verdict, sum(finding.counts.values())) == ("indeterminate", 0)


def test_tumour_model_selects_fields_for_other_analysis(trained, data, tmp_path):
    pixels = tissue_examples.make_mosaic(data, "reactive", 9)
    # Moves the tumour onto the grid of fields.
    image = save_image(tmp_path, np.pad(pixels, ((0, 0), (224, 0), (0, 0)), constant_values=245))
    options = {"tumour_model": trained("skin-tumour").model}

    result = run_analysis("morphometry", None, image, MOSAIC_MPP, **options)

    assert [region.shape_um.bounds for region, _ in result.regions] == [(256, 256, 512, 512)]
    assert any("tumour that the model" in note for note in result.notes)
    with pytest.raises(ModelError, match="species 'dog', not 'cat'"):
        run_analysis("morphometry", None, image, MOSAIC_MPP, species="cat", **options)


@pytest.mark.parametrize(("count", "grade"), [(5, "grade 1"), (6, "grade 2"), (16, "grade 3")])
def test_follicular_grade_without_model_grades_entered_counts(tmp_path, count, grade):
    write_slide(tmp_path / "slide.dcm", make_cell_sheet("small cell"), MPP)
    parameters = {"centroblast_counts": [count] * 10}

    result = run_analysis("follicular-grade", None, tmp_path / "slide.dcm", parameters=parameters)

    assert (result.verdict, result.measurements["mean_centroblasts"]) == (grade, count)
    paths = lymph_dicom.write_outputs(result, tmp_path / "results")
    (sr_path,) = (path for path in paths if path.name == "sr.dcm")
    assert list_dciodvfy_errors(sr_path) == []
    assert result.finding.headline in run_dsrdump(sr_path)


@pytest.mark.parametrize("kind", ["morphometry", "round-cell"])
def test_analysis_partly_blurred_region_excludes_blurred_part(trained, tmp_path, kind):
    small, blurred = make_cell_sheet("small cell"), cv2.GaussianBlur(make_cell_sheet("large cell"), (0, 0), 3)
    image = save_image(tmp_path, np.hstack([small, small, small, blurred]))

    result = run_analysis(kind, trained(kind).model, image)

    x_um, failed = result.objects.centroid_um[:, 0], result.objects.exclusion == "failed tile"
    assert result.verdict == "small cell"
    assert failed[x_um > 350].all() and failed.any()
    assert not failed[x_um < 280].any()
    assert sum(count for name, count in result.counts.items() if name != "excluded") == np.sum(
        result.objects.exclusion == ""
    )
