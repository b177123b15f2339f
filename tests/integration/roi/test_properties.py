"""Properties that hold for any outline and any corruption."""

import json

import numpy as np
import pytest
import shapely
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pytest import approx

from lymph_dicom.errors import RegionError
from lymph_dicom.roi.polygons import repair_polygons, to_keyhole_rings
from lymph_dicom.roi.reader import read_regions
from tests.support import roi
from tests.support.roi import (
    BlankSlide,
    make_asap_xml,
    make_feature,
    make_imagescope_region,
    make_imagescope_xml,
    make_ndpa_xml,
    make_square,
    save_roi,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
BLANK_SLIDE = BlankSlide(768, 512, 0.5, **{
    "hamamatsu.XOffsetFromSlideCentre": "192000", "hamamatsu.YOffsetFromSlideCentre": "128000",
    "openslide.mpp-x": "0.5", "openslide.mpp-y": "0.5",
})  # fmt: skip
points = st.tuples(st.integers(-100, 800), st.integers(-100, 600))
scribbles = st.lists(points, min_size=3, max_size=15, unique=True)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@pytest.fixture(scope="module")
def scan(directory):
    return roi.make_dicom_slide(directory)


def encode_in_every_format(ring, scan):
    image, slide = scan
    return [
        (json.dumps(make_feature(ring)), BLANK_SLIDE),
        (make_asap_xml(ring), BLANK_SLIDE),
        (make_imagescope_xml([make_imagescope_region(ring)]), BLANK_SLIDE),
        (make_ndpa_xml(np.array(ring) * 500), BLANK_SLIDE),
        (roi.make_ann(image, "POLYGON", [ring]), slide),
        (roi.make_report(image, roi.make_group(roi.make_region_2d(image, [*ring, ring[0]]))), slide),
    ]


@settings(seeded, max_examples=40)
@given(scribbles)
def test_read_regions_any_format_gives_same_valid_region(directory, scan, ring):
    image = shapely.box(0, 0, *BLANK_SLIDE.size_um)
    enclosed_once = shapely.make_valid(shapely.Polygon(np.array(ring) / 2), method="structure") & image
    assume(enclosed_once.area > 1)
    first, *others = (
        read_regions([save_roi(directory / "roi", content)], slide).regions[0].shape_um
        for content, slide in encode_in_every_format(ring, scan)
    )
    assert first.is_valid and image.covers(first)
    assert first.area <= shapely.MultiPoint(ring).convex_hull.area / 4 + 1e-6
    assert [(other ^ first).area for other in others] == approx([0] * len(others), abs=1e-3)


@seeded
@given(scribbles)
def test_repair_follows_nonzero_winding_rule(ring):
    probes = np.random.default_rng(0).uniform(-100, 800, (200, 2))
    rays = (np.array([*ring, ring[0]]) - probes[:, None]) @ [1, 1j]
    turns = np.angle(rays[:, 1:] / rays[:, :-1]).sum(axis=1) / (2 * np.pi)
    inside = shapely.contains_xy(repair_polygons([[np.array(ring, float)]]), probes)
    assert (inside == (abs(turns) > 0.5)).all()


@seeded
@given(scribbles, st.lists(points, max_size=6))
def test_keyhole_rings_preserve_area(ring, holes):
    area = repair_polygons(
        [[np.array(ring, float), *(np.array(make_square(*at, 40), float) for at in holes)]]
    )
    assume(not area.is_empty)
    assert (repair_polygons([[ring] for ring in to_keyhole_rings(area)]) ^ area).area == approx(0, abs=1e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format_index", range(6))
def test_corrupt_bytes_give_valid_regions_or_region_error(directory, scan, format_index):
    content, slide = encode_in_every_format(make_square(10, 20, 300)[:-1], scan)[format_index]
    original = np.fromfile(save_roi(directory / "roi", content), np.uint8)
    random, error_count = np.random.default_rng(format_index), 0
    for _ in range(200):
        corrupted = original.copy()
        corrupted[random.integers(len(original), size=2)] = random.choice(original, size=2)
        corrupted.tofile(directory / "roi")
        try:
            assert all(
                region.shape_um.is_valid for region in read_regions([directory / "roi"], slide).regions
            )
        except RegionError:
            error_count += 1
    assert error_count


json_values = st.recursive(
    st.none() | st.floats() | st.sampled_from(["Polygon", "MultiPolygon", "Point", make_square(0, 0, 9)]),
    lambda values: (
        st.lists(values, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "features", "geometry", "coordinates", "name"]), values)
    ),
    max_leaves=8,
)


@seeded
@given(st.sampled_from(["geometry", "properties", "features", "id"]), json_values)
def test_arbitrary_json_gives_valid_regions_or_region_error(directory, key, value):
    try:
        selection = read_regions(
            [save_roi(directory / "roi", make_feature(make_square(0, 0, 9)) | {key: value})], BLANK_SLIDE
        )
    except RegionError as error:
        assert str(error).startswith("roi")
    else:
        assert all(region.shape_um.is_valid for region in selection.regions)
