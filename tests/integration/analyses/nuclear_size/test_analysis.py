import csv
import json
from collections import Counter

import cv2
import numpy as np
import pytest
import shapely
from PIL import Image

from benchmarks.mosaics import tile_images
from lymph_dicom import analyze
from lymph_dicom.analyses.nuclear_size import sampling
from lymph_dicom.analyses.nuclear_size.nucleus_table import DIAMETER
from lymph_dicom.analyses.nuclear_size.summary import MEDIAN
from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.demo.slide_writer import write_slide
from lymph_dicom.reasons import ReasonCode
from lymph_dicom.roi.types import Region
from lymph_dicom.slides.image_reader import ImageReader, read_image
from tests.support.environment import run_cli


def save_slide(tmp_path, pixels, mpp=0.25, **options):
    write_slide(tmp_path / "slide.dcm", pixels, mpp, **options)
    return tmp_path / "slide.dcm"


def save_roi(tmp_path, *boxes_px):
    features = [
        {"type": "Feature", "geometry": shapely.geometry.mapping(shapely.box(*box)), "properties": {}}
        for box in boxes_px
    ]
    (tmp_path / "roi.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return [tmp_path / "roi.geojson"]


@pytest.mark.parametrize("mpp", [0.17, 0.25, 0.5])
@pytest.mark.parametrize(("diameter_um", "verdict"), [(4.3, "small"), (5.6, "intermediate"), (8, "large")])
def test_analyze_measures_phantom_diameters(tmp_path, mpp, diameter_um, verdict):
    phantom = draw_phantom(round(200 / mpp), mpp, diameter_um, seed=1)
    result = analyze(save_slide(tmp_path, phantom.pixels, mpp))
    assert result.finding.verdict == verdict
    assert result.finding.measurements[MEDIAN] == pytest.approx(np.median(phantom.diameters_um), rel=0.07)
    assert len(result.objects.category) == pytest.approx(len(phantom.diameters_um), rel=0.03)


def test_nucleus_in_two_regions_counts_once_for_slide(tmp_path):
    slide = save_slide(tmp_path, draw_phantom(512, 0.25, 4.3).pixels)
    whole = analyze(slide).finding.counts
    result = analyze(slide, rois=save_roi(tmp_path, (0, 0, 300, 512), (0, 0, 512, 512)))
    (_, part), (_, everything) = result.regions
    assert result.finding.counts == everything.counts == whole
    assert sum(part.counts.values()) == np.sum(result.objects.centroid_um[:, 0] < 75)


def test_headline_names_large_region_that_loses_pooled_vote(tmp_path):
    pixels = np.hstack([draw_phantom(512, 0.25, diameter_um).pixels for diameter_um in (4.3, 4.3, 8)])
    result = analyze(
        save_slide(tmp_path, pixels), rois=save_roi(tmp_path, (0, 0, 1024, 512), (1024, 0, 1536, 512))
    )
    assert result.finding.verdict == "small"
    assert "regions disagree, largest class: large" in result.finding.headline


def test_blurred_region_is_indeterminate_and_does_not_vote(tmp_path):
    blurred = cv2.GaussianBlur(draw_phantom(512, 0.25, 4.3).pixels, (0, 0), 4)
    slide = save_slide(tmp_path, np.hstack([blurred, draw_phantom(512, 0.25, 8).pixels]))
    result = analyze(slide, rois=save_roi(tmp_path, (0, 0, 500, 512), (512, 0, 1024, 512)))
    (_, failed), (_, intact) = result.regions
    assert failed.verdict == "indeterminate"
    assert failed.reason_code == ReasonCode.BLURRED
    assert (result.finding.verdict, result.finding.counts["small"]) == ("large", intact.counts["small"])


@pytest.mark.parametrize(
    ("header_species", "verdict", "reference_um"),
    [(None, "large", "4.14"), ("Felis catus", "large", "4.17"), ("Homo sapiens", "indeterminate", "4.14")],
)
def test_species_selects_reference_diameter(tmp_path, header_species, verdict, reference_um):
    result = analyze(
        save_slide(tmp_path, draw_phantom(512, 0.25, 8).pixels, PatientSpeciesDescription=header_species)
    )
    assert (result.finding.verdict, result.method.parameters["reference_um"]) == (verdict, reference_um)
    assert result.finding.measurements[MEDIAN] == pytest.approx(8, rel=0.05)
    assert any("No species is stated" in note for note in result.notes) is (header_species is None)


def test_analyze_finds_same_nuclei_on_huge_slide(tmp_path):
    pixels = draw_phantom(1024, 0.25, 5.6).pixels
    small = analyze(save_slide(tmp_path, pixels), rois=save_roi(tmp_path, (256, 256, 768, 768)))
    huge = save_slide(tmp_path, pixels, matrix_size=(100_000, 100_000), offset_px=(81_920, 81_920))
    large = analyze(huge, rois=save_roi(tmp_path, (82_176, 82_176, 82_688, 82_688)))
    assert np.sort(large.objects.measurements[DIAMETER]) == pytest.approx(
        np.sort(small.objects.measurements[DIAMETER]), rel=0.01
    )


def test_reactive_lymph_nodes_have_mostly_small_nuclei(data):
    with (data / "labelled/lymph-node.csv").open() as manifest:
        reactive = [row for row in csv.DictReader(manifest) if "reactive" in row["label"].lower()]
    counts = Counter()
    for row in reactive[::10]:
        counts.update(analyze(data / "labelled" / row["image"], mpp=float(row["mpp"])).finding.counts)
    assert counts["small"] > counts["intermediate"] + counts["large"]
    assert counts["large"] > 0.02 * counts["small"]  # germinal centres hold centroblasts


def test_analyze_command_prints_only_json_or_one_error_line(tmp_path):
    Image.fromarray(draw_phantom(512, 0.25, 8).pixels).save(image := tmp_path / "field.png")
    printed = json.loads(run_cli("analyze", image, "--mpp", 0.25, "--json", "--out", tmp_path).stdout)
    assert printed["verdict"] == printed["regions"][0]["verdict"] == "large"
    assert list(printed["counts"]) == ["small", "intermediate", "large", "excluded"]
    assert len((tmp_path / "nuclei.csv").read_text().splitlines()) == 1 + sum(printed["counts"].values())

    rejected = run_cli("analyze", image, "--json", status=1)
    assert (rejected.stdout, rejected.stderr.count("\n")) == ("", 1)
    assert "--mpp" in rejected.stderr
    run_cli("analyze", image, "--mpp", "fine", status=2)


@pytest.mark.parametrize(("blur_px", "verdict"), [(0.1, "withheld"), (6, "indeterminate")])
def test_withholding_class_still_reports_failed_quality_check(tmp_path, blur_px, verdict):
    pixels = cv2.GaussianBlur(draw_phantom(512, 0.25, 8).pixels, (0, 0), blur_px)
    finding = analyze(save_slide(tmp_path, pixels), classify_without_roi=False).finding
    assert finding.verdict == verdict
    assert "large" not in finding.headline.lower()


def test_half_blurred_region_is_classified_by_its_sharp_half():
    pixels = draw_phantom(1024, 0.25, 4.3).pixels
    pixels[:, 512:] = cv2.GaussianBlur(pixels, (0, 0), 6)[:, 512:]
    result = analyze(ImageReader(pixels, 0.25))
    (excluded,) = result.excluded_areas
    assert (result.verdict, excluded.reason.code) == ("small", ReasonCode.BLURRED)
    assert f"{excluded.shape_um.area / 256**2:.0%}" in result.finding.headline
    assert excluded.shape_um.covers(shapely.box(136, 0, 256, 256))
    assert result.measurements["area_mm2"] == pytest.approx((256**2 - excluded.shape_um.area) / 1e6)


def test_blurred_tissue_in_many_small_regions_is_indeterminate():
    slide = ImageReader(cv2.GaussianBlur(draw_phantom(1024, 0.25, 4.3).pixels, (0, 0), 6), 0.25)
    regions = [
        Region(shapely.box(x, y, x + 15, y + 15), "") for x in range(4, 240, 19) for y in range(4, 240, 19)
    ]
    result = analyze(slide, regions)
    assert (len(regions), result.finding.reason_code) == (169, ReasonCode.BLURRED)


def test_background_is_indeterminate_with_empty_size_map():
    result = analyze(ImageReader(np.full((600, 600, 3), 244, np.uint8), 0.25))
    assert (result.finding.reason_code, result.mitoses) == (ReasonCode.NO_TISSUE, None)
    assert np.isnan(result.size_map.diameter_um).all()


@pytest.fixture(scope="module")
def slide_with_focus():
    """A strip of small nuclei with 0.1 mm² of large ones at its right end."""
    small, large = (draw_phantom(640, 0.5, diameter_um).pixels for diameter_um in (4.3, 8))
    return ImageReader(np.hstack([small, small, small, large]), 0.5)


def test_focus_inside_one_region_is_hot_spot_in_headline(slide_with_focus):
    result = analyze(slide_with_focus)
    (hot_spot,) = result.hot_spots
    assert (result.verdict, hot_spot.verdict) == ("small", "large")
    assert hot_spot.center_um == pytest.approx((1120, 160), abs=32)
    assert "large" in result.finding.headline
    assert result.mitoses is None  # 0.5 µm/px is not validated


def test_withheld_result_has_no_hot_spot_or_count_vote(slide_with_focus):
    result = analyze(slide_with_focus, classify_without_roi=False)
    assert (result.verdict, result.hot_spots, result.finding.count_vote) == ("withheld", (), "")


def test_slide_without_roi_is_sampled_over_all_fragments(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_COMPLETE_MM2", 0.1)
    pixels = np.full((3072, 3072, 3), 244, np.uint8)
    pixels[:512, :1024] = pixels[2048:2560, 1024:2048] = np.tile(
        draw_phantom(512, 0.5, 4.3).pixels, (1, 2, 1)
    )
    result = analyze(ImageReader(pixels, 0.5))
    ((region, _),) = result.regions
    assert region.shape_um.equals(shapely.box(0, 0, 512, 256) | shapely.box(512, 1024, 1024, 1280))
    assert (result.verdict, result.size_map.sampled, result.has_automatic_regions) == ("small", True, True)
    assert result.measurements["area_mm2"] == pytest.approx(4 * 0.064**2)
    assert np.isfinite(result.size_map.diameter_um).sum() == 4 * 16


@pytest.mark.parametrize(("image", "verdict"), [("dlbcl.jpg", "large"), ("burkitt.jpg", "intermediate")])
def test_default_rule_is_plausible_on_aggressive_lymphoma(data, image, verdict):
    assert (
        analyze(data / "lymphoma/human" / image, mpp=0.504, parameters={"lymphoid": True}).verdict == verdict
    )


def test_other_tissue_is_measured_and_gets_class_only_if_stated_lymphoid(data):
    image = data / "nuclei/consep/images/test_1.jpg"
    checked = analyze(image, mpp=0.275)
    assert (checked.finding.reason_code, checked.mitoses) == (ReasonCode.NOT_LYMPHOID, None)
    overridden = json.loads(run_cli("analyze", image, "--mpp", 0.275, "--lymphoid", "--json").stdout)
    assert overridden["verdict"] in checked.method.classes
    assert overridden["parameters"]["tissue"] == "stated lymphoid" != checked.method.parameters["tissue"]
    assert sum(checked.counts.values()) == sum(overridden["counts"].values()) > 2 * checked.counts["excluded"]


def test_mitosis_detection_real_crops_finds_centers(data):
    with (data / "lymphoma/midog.csv").open() as manifest:
        rows = [row for row in csv.DictReader(manifest) if row["label"] == "canine lymphoma"][::100][:25]
    slide = ImageReader(tile_images([read_image(data / "lymphoma" / row["image"]) for row in rows]), 0.25)
    mitoses = analyze(slide, parameters={"lymphoid": True}).mitoses
    is_centered = np.hypot(*(mitoses.positions_um % 32 - 16).T) < 7.5
    assert is_centered.sum() >= max(12, 0.6 * mitoses.count)
    assert (mitoses.area_mm2, mitoses.most_active_um) == (pytest.approx(0.16**2, rel=0.25), None)
