"""Repair, labels, subtraction, clipping and limits, whatever the format. Pixels are 1 µm."""

import gzip
import json

import numpy as np
import pytest
import shapely

from lymph_dicom.roi import limits
from lymph_dicom.roi.errors import NoRegionSelectedError, RoiLimitError
from lymph_dicom.roi.reader import read_regions
from tests.support.roi import (
    BlankSlide,
    get_read_error,
    list_areas,
    make_asap_xml,
    make_feature,
    make_square,
    save_roi,
)

SLIDE = BlankSlide(1000, 800, 1)
TUMOUR = make_feature(make_square(0, 0, 100), name="Follicle", classification={"names": ["Tumor", "Dense"]})
STROMA = make_feature(make_square(200, 0, 50), classification={"name": "Stroma"})


@pytest.fixture
def read(tmp_path):
    return lambda content, *labels: read_regions([save_roi(tmp_path / "roi", content)], SLIDE, labels)


@pytest.fixture
def read_error(tmp_path):
    return lambda error_type, content, *labels, slide=SLIDE: get_read_error(
        error_type, [save_roi(tmp_path / "roi", content)], slide, labels
    )


@pytest.mark.parametrize(
    ("rings", "area"),
    [
        ([[[0, 0], [100, 100], [100, 0], [0, 100]]], 5_000),
        ([make_square(0, 0, 100) + make_square(0, 0, 60)], 10_000),
        ([[[0, 0], [100, 0], [100, 100], [300, 300], [100, 100], [0, 100]]], 10_000),
        ([make_square(0, 0, 100), make_square(10, 10, 20), make_square(20, 20, 20)], 9_300),
        ([make_square(0, 0, 100), make_square(90, 0, 50)], 9_500),
    ],
    ids=["figure of eight", "loop that laps itself", "spike", "overlapping holes", "hole over the edge"],
)
def test_repair_freehand_outline_keeps_enclosed_area(read, rings, area):
    (region,) = read(make_feature(*rings)).regions
    assert region.shape_um.is_valid and region.shape_um.area == area


def test_selection_combines_files_and_drops_duplicates(tmp_path):
    paths = [
        save_roi(tmp_path / "a", [TUMOUR, STROMA]),
        save_roi(tmp_path / "b", make_asap_xml(make_square(0, 0, 100))),
    ]
    paths.append(save_roi(tmp_path / "c", make_asap_xml(make_square(50, 0, 100))))
    labels = [region.label for region in read_regions(paths, SLIDE).regions]
    assert labels == ["Follicle", "Stroma", "Annotation 0"]


@pytest.mark.parametrize("label", ["follicle", " TUMOR ", "Tumor: Dense", "dense"])
def test_selection_matches_name_or_class_ignoring_case(read, label):
    selection = read([TUMOUR, STROMA], label)
    assert list_areas(selection) == [10_000]
    assert "'Stroma'" in selection.notes[0]


def test_label_is_normalized_to_dicom_text(read):
    label = (
        read(make_feature(make_square(0, 0, 10), name="Two\r\nlines\0\ud800 " + "x" * 99)).regions[0].label
    )
    assert label == "Two lines " + "x" * 54


def test_selection_unknown_label_lists_available_labels(read_error):
    message = read_error(NoRegionSelectedError, [TUMOUR, STROMA], "Lymphoma")
    assert "'Lymphoma'" in message and "'Stroma'" in message


@pytest.mark.parametrize(
    "label",
    [
        *("Necrosis", "necrotic_2", "Tumor: Necrosis", "Nekrose", "ARTIFACT", "artefacts", "Ignore*", "Fold"),
        *("Quetschartefakt", "Tumour necrosis", "Necrotic area 3", "Necrosis/artefact", "Tissue-fold"),
    ],
)
def test_exclusion_class_is_subtracted_across_files(tmp_path, label):
    paths = [
        save_roi(tmp_path / "a", make_feature(make_square(50, 0, 100), name=label)),
        save_roi(tmp_path / "b", TUMOUR),
    ]
    for labels in ([], ["Tumor"]):
        selection = read_regions(paths, SLIDE, labels)
        assert list_areas(selection) == [5_000]
        assert selection.notes == (f"Subtracted from the regions: {label!r}.",)


@pytest.mark.parametrize(
    "label",
    [
        *("non-necrotic", "Tumour without necrosis", "artefact-free", "Tumour excluding fat", "Scaffold"),
        *("Nonnecrotic", "Tumour with necrosis", "Tumor, nekrosefrei", "Exclusively large cells"),
        *("Tumour excluding necrosis", "Do not ignore"),
        *("Large cells, focal necrosis", "Tumor (necrosis excluded)", "Lymphoma - exclude DLBCL"),
        *("Tumor, necrosis", "Tumor - necrosis", "Lymphoma: exclude DLBCL", "Necrotizing lymphadenitis"),
    ],
)
def test_label_that_mentions_exclusion_is_region(read, label):
    assert list_areas(read(make_feature(make_square(0, 0, 10), name=label))) == [100]


def test_region_that_mentions_exclusion_term_is_named_in_note(read):
    selection = read([TUMOUR, make_feature(make_square(500, 0, 10), name="Necrosis with blood")])

    assert list_areas(selection) == [10_000, 100]
    assert len(selection.notes) == 1 and "'Necrosis with blood'" in selection.notes[0]


def test_class_decides_over_name(read):
    named = make_feature(make_square(0, 0, 100), name="Necrosis", classification={"name": "Tumor"})
    classified = make_feature(make_square(0, 0, 50), name="Large cells", classification={"name": "Ignore*"})

    assert list_areas(read([named, classified])) == [7_500]


@pytest.mark.parametrize(
    "properties",
    [
        {"label": "Necrosis"},
        {"name": "Area 1", "Class": "Necrosis"},
        {"class_name": "Necrosis"},
        {"className": "Necrosis", "label": "7"},
        {"name": "Necrosis", "group": "default", "type": "annotation"},
        {"label": {"value": "Necrosis"}},
        {"tags": ["checked", "Necrosis"]},
        {"classification": "Necrosis"},
        {"classification": {"names": ["Stroma", "Necrosis"]}},
    ],
    ids=str,
)
def test_class_is_read_under_usual_property_names(read, properties):
    assert list_areas(read([TUMOUR, make_feature(make_square(0, 0, 50), **properties)])) == [7_500]


def test_selection_unmeasured_shapes_are_listed_in_notes(read):
    distant = [make_feature(make_square(300 + 20 * n, 300, 10), name=f"Necrosis {n}") for n in range(12)]
    duplicate = make_feature(make_square(0, 0, 100), name="Copy", classification="Tumor")
    notes = " ".join(read([TUMOUR, STROMA, duplicate, *distant], "Tumor").notes)

    for label in ("Stroma", "Copy", *(f"Necrosis {n}" for n in range(12))):
        assert repr(label) in notes


def test_unlabeled_region_is_named_by_its_final_position(read):
    first, second = make_feature(make_square(0, 0, 10)), make_feature(make_square(20, 0, 10))

    assert [region.label for region in read([first, first, second]).regions] == ["Region 1", "Region 2"]


@pytest.mark.parametrize("axis_count", [1, 2], ids=["radial", "self-intersecting"])
def test_jittered_outline_is_smoothed_without_area_bias(read, axis_count):
    angles = np.linspace(0, 2 * np.pi, 50_000, endpoint=False)
    jitter = np.random.default_rng(0).uniform(-2, 2, (len(angles), axis_count))
    ring = 400 + (200 + jitter) * np.column_stack([np.cos(angles), np.sin(angles)])
    (region,) = read(make_feature(ring.tolist())).regions

    assert shapely.get_num_coordinates(region.shape_um) < 2_500
    assert region.shape_um.area == pytest.approx(np.pi * 200**2, rel=1e-3)


def test_smoothing_keeps_corners_of_long_edges(read):
    dense_edge = np.column_stack([np.linspace(100, 300, 20_000), np.full(20_000, 100)])
    (region,) = read(make_feature([*dense_edge.tolist(), [300, 400], [100, 400]])).regions

    assert region.shape_um.equals(shapely.box(100, 100, 300, 400))


@pytest.mark.parametrize("feature_count", [1, 1000], ids=["one outline", "many outlines"])
def test_oversize_geojson_is_rejected_before_it_is_fully_parsed(read_error, monkeypatch, feature_count):
    monkeypatch.setattr(limits, "MAX_VERTICES", 1000)
    features = [make_feature([[0, 0]] * (20_000 // feature_count))] * feature_count

    assert read_error(RoiLimitError, json.dumps(features)[:-100] + "syntax error")


def test_exclusion_alone_is_rejected_unless_requested(read, read_error):
    necrosis = make_feature(make_square(0, 0, 120), name="Necrosis")
    assert "'Necrosis'" in read_error(NoRegionSelectedError, necrosis)
    assert "'Follicle'" in read_error(NoRegionSelectedError, [TUMOUR, necrosis])
    assert "nothing remains after subtraction: 'Follicle'" in read([TUMOUR, STROMA, necrosis]).notes[1]
    assert list_areas(read([TUMOUR, necrosis], "necrosis")) == [14_400]


def test_region_over_edge_is_clipped_with_note(read):
    selection = read(make_feature(make_square(950, -20, 100)))
    assert selection.regions[0].shape_um.bounds == (950, 0, 1000, 80)
    assert selection.notes == ("Clipped to the image's edge: 'Region 1'.",)
    assert read(make_feature(make_square(-0.5, -0.5, 100))).notes == ()


def test_region_outside_image_rejects_file(read_error):
    message = read_error(NoRegionSelectedError, [TUMOUR, make_feature(make_square(1000, 0, 100), name="Far")])
    assert "'Far'" in message and "1,000 × 800 µm" in message


def test_region_count_limit_is_exact(read, read_error):
    many = [make_feature(make_square(n % 90 * 10, n // 90 * 10, 5)) for n in range(limits.MAX_REGIONS + 1)]
    assert len(read(many[1:]).regions) == limits.MAX_REGIONS
    assert "1,001" in read_error(RoiLimitError, many)
    assert list_areas(read([*many, STROMA], "Stroma")) == [2_500]


def test_vertex_count_over_limit_is_rejected(read_error, monkeypatch):
    monkeypatch.setattr(limits, "MAX_VERTICES", 10_000)
    monkeypatch.setattr(limits, "MAX_OUTLINE_VERTICES", 2_000)
    assert "10,001" in read_error(RoiLimitError, make_feature([[0, 0]] * (limits.MAX_VERTICES + 1)))
    assert "2,001" in read_error(RoiLimitError, make_feature([[0, 0]] * (limits.MAX_OUTLINE_VERTICES + 1)))
    assert "10,001" in read_error(RoiLimitError, "<Annotations>" + "<Vertex />" * (limits.MAX_VERTICES + 1))


def test_self_intersections_over_limit_are_rejected(read_error):
    assert "5,000" in read_error(
        RoiLimitError, make_feature(np.random.default_rng(0).uniform(0, 800, (20_000, 2)).tolist())
    )


def test_area_over_limit_is_rejected(read_error):
    assert "625 mm²" in read_error(
        RoiLimitError, make_feature(make_square(0, 0, 25_000)), slide=BlankSlide(30_000, 30_000, 1)
    )


def test_file_size_over_limit_is_rejected_even_if_compressed(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(limits.MAX_FILE_MB * 1_000_000 + 1)
    (tmp_path / "packed").write_bytes(gzip.compress(bytes(1_000_000)) * 5_000)
    for name in ("large", "packed"):
        assert "100 MB" in get_read_error(RoiLimitError, [tmp_path / name], SLIDE)
