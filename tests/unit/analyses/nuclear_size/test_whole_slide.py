"""Maps, hot spots, sampling and exclusions, on synthetic point sets in place of segmented pixels."""

from types import SimpleNamespace

import numpy as np
import pytest
import shapely

from lymph_dicom.analyses.nuclear_size.exclusion import NOT_LYMPHOID, Exclusions
from lymph_dicom.analyses.nuclear_size.mitotic_count import count_mitoses, find_most_active_area
from lymph_dicom.analyses.nuclear_size.nucleus_table import NucleusTable
from lymph_dicom.analyses.nuclear_size.profile import BUILT_IN_PROFILES, VoteRule
from lymph_dicom.analyses.nuclear_size.refinement import refine_samples
from lymph_dicom.analyses.nuclear_size.sampling import SamplingPlan
from lymph_dicom.analyses.nuclear_size.scan import SlideScan
from lymph_dicom.analyses.nuclear_size.size_map import compute_size_map, find_hot_spots
from lymph_dicom.geometry.types import Outlines
from lymph_dicom.reasons import Reason, ReasonCode
from lymph_dicom.result import ExcludedArea
from lymph_dicom.roi.types import Region, RegionOrigin
from lymph_dicom.segmentation.nuclei import Nuclei
from tests.support.roi import BlankSlide

DOG = BUILT_IN_PROFILES["default"].species["dog"]
BLURRED = Reason(ReasonCode.BLURRED, "blurred")
SPACING_UM = 10
EMPTY = shapely.Polygon()


class LatticeScan(SlideScan):
    """A nucleus every SPACING_UM, whose diameter is that of the last of `foci` that contains it."""

    def __init__(self, *foci, diameter_um=4.3, mitoses_um=()):
        super().__init__(
            BlankSlide(1, 1), None, None, SimpleNamespace(name="", sha256="") if len(mitoses_um) else None
        )
        self.foci, self.diameter_um, self.mitoses_um = foci, diameter_um, np.reshape(mitoses_um, (-1, 2))
        self.scanned_um = EMPTY

    def scan_area(self, area_um, progress):
        self.scanned_um |= area_um
        parts = [np.empty((0, 2))]
        for part in shapely.get_parts(area_um)[: None if area_um.area else 0]:
            left, top, right, bottom = np.floor(np.array(part.bounds) / SPACING_UM)
            points = (np.mgrid[left : right + 1, top : bottom + 1].reshape(2, -1).T + 0.55) * SPACING_UM
            parts.append(points[shapely.contains_xy(part, points)])
        points = np.concatenate(parts)
        diameters = np.full(len(points), self.diameter_um)
        for shape_um, diameter_um in self.foci:
            diameters[shapely.contains_xy(shape_um, points)] = diameter_um
        outlines = Outlines(points.astype(np.float32), np.arange(len(points) + 1))
        return Nuclei(
            outlines, points, np.pi * diameters**2 / 4, np.ones(len(points)), np.zeros(len(points), bool)
        )

    @property
    def mitosis_scores(self):
        found = self.mitoses_um[shapely.contains_xy(self.scanned_um, self.mitoses_um)]
        return np.column_stack([found, np.ones(len(found))])


def make_table(
    scan, *shapes_um, origin=RegionOrigin.DRAWN, excluded=(), uncertain_um=EMPTY, species_reason=None
):
    regions = [Region(shape_um, str(index), origin) for index, shape_um in enumerate(shapes_um)]
    plan = SamplingPlan.from_regions(regions)
    nuclei = scan.scan_area(plan.voting_um, None)
    exclusions = Exclusions(tuple(excluded), EMPTY, 1, None, uncertain_um)
    table = NucleusTable(nuclei, len(nuclei), regions, plan, exclusions, DOG, VoteRule.AREA, species_reason)
    return refine_samples(table, scan, None) if plan.is_sampled else table


def make_disc(x_um, y_um, diameter_um):
    return shapely.Point(x_um, y_um).buffer(diameter_um / 2)


def list_hot_spots(table):
    return find_hot_spots(table, compute_size_map(table))


def test_size_map_has_each_areas_diameter_and_no_value_outside_region():
    region = shapely.box(1000, 2000, 2000, 2600) - make_disc(1250, 2300, 300)
    size_map = compute_size_map(make_table(LatticeScan((shapely.box(1600, 0, 9000, 9000), 8)), region))
    columns, rows = (
        ((np.array([(1050, 2050), (1900, 2300), (1250, 2300)]) - size_map.origin_um) // size_map.cell_um)
        .astype(int)
        .T
    )
    assert size_map.diameter_um[rows, columns] == pytest.approx([4.3, 8, np.nan], nan_ok=True)
    assert size_map.category[rows, columns].tolist() == [0, 2, -1]


@pytest.mark.parametrize(("diameter_um", "verdict"), [(5.7, "intermediate"), (8, "large")])
@pytest.mark.parametrize("offset_um", [0, 21, 37])
def test_find_hot_spots_tenth_mm2_focus_is_located(diameter_um, verdict, offset_um):
    center_um = (500 + offset_um, 700 - offset_um)
    table = make_table(LatticeScan((make_disc(*center_um, 360), diameter_um)), shapely.box(0, 0, 1300, 1300))
    (hot_spot,) = list_hot_spots(table)
    assert (table.slide_finding.verdict, hot_spot.verdict) == ("small", verdict)
    assert hot_spot.center_um == pytest.approx(center_um, abs=32)
    assert 0.09 <= hot_spot.area_mm2 <= 0.16  # smoothing moves the border by less than a cell


@pytest.mark.parametrize(
    "scan",
    [
        LatticeScan((make_disc(500, 500, 250), 8)),
        LatticeScan((make_disc(500, 500, 500), 4.3), diameter_um=8),
        LatticeScan((make_disc(500, 500, 500), 5.1), diameter_um=5.0),
    ],
    ids=["small focus", "smaller class", "slide on a class boundary"],
)
def test_find_hot_spots_reports_none(scan):
    assert list_hot_spots(make_table(scan, shapely.box(0, 0, 1300, 1300))) == ()


def test_find_hot_spots_reports_focus_over_size_limit_as_large():
    table = make_table(LatticeScan((make_disc(500, 500, 360), 13)), shapely.box(0, 0, 1300, 1300))
    (hot_spot,) = list_hot_spots(table)
    assert (table.slide_finding.verdict, hot_spot.verdict) == ("small", "large")
    assert hot_spot.center_um == pytest.approx((500, 500), abs=32)


def test_find_hot_spots_separates_large_focus_from_intermediate_surroundings():
    scan = LatticeScan((make_disc(700, 700, 1100), 5.7), (make_disc(700, 700, 400), 8))
    assert [spot.verdict for spot in list_hot_spots(make_table(scan, shapely.box(0, 0, 2500, 1500)))] == [
        "large",
        "intermediate",
    ]


def test_find_hot_spots_gives_no_class_for_unsupported_species():
    scan, reason = LatticeScan((make_disc(500, 500, 500), 8)), Reason(ReasonCode.UNSUPPORTED_SPECIES, "")
    assert list_hot_spots(make_table(scan, shapely.box(0, 0, 1300, 1300), species_reason=reason)) == ()


@pytest.mark.parametrize("center_um", [(2048, 2048), (2176, 2176), (2048, 2176), (2111, 1990), (250, 250)])
def test_sampling_500_um_focus_is_found_at_any_position(center_um):
    scan = LatticeScan((make_disc(*center_um, 500), 7))
    table = make_table(scan, shapely.box(0, 0, 4000, 4000), origin=RegionOrigin.AUTOMATIC)
    (hot_spot,) = list_hot_spots(table)
    assert (hot_spot.verdict, compute_size_map(table).sampled) == ("large", True)
    assert hot_spot.center_um == pytest.approx(center_um, abs=64)
    assert scan.scanned_um.area < 0.15 * 4000**2


def test_refinement_does_not_vote_and_is_reported_only_in_hot_spots():
    scan = LatticeScan((make_disc(2000, 2000, 1500), 8))
    table = make_table(scan, shapely.box(0, 0, 4096, 4096), origin=RegionOrigin.AUTOMATIC)
    table = table.filter_refined(list_hot_spots(table)[0].shape_um)
    finding, objects = table.slide_finding, table.build_detections()
    assert finding.counts["large"] / table.voter_count == pytest.approx(np.pi * 750**2 / 4096**2, abs=0.02)
    assert list(finding.counts.values()) == np.bincount(objects.category).tolist()
    assert shapely.contains_xy(make_disc(2000, 2000, 2000), objects.centroid_um[table.voter_count :]).all()


def test_refinement_stays_within_budget_and_reaches_largest_focus_first():
    centers = [(make_disc(x, y, 450), 5.9) for x in range(500, 6000, 1000) for y in range(500, 6000, 1000)]
    scan = LatticeScan(*centers, (make_disc(5000, 5000, 500), 8))
    table = make_table(scan, shapely.box(0, 0, 6000, 6000), origin=RegionOrigin.AUTOMATIC)
    assert table.plan.complete_blocks.sum() <= 48 + 8
    assert list_hot_spots(table)[0].center_um == pytest.approx((5000, 5000), abs=64)


def test_drawn_region_is_never_sampled():
    assert not SamplingPlan.from_regions([Region(shapely.box(0, 0, 9000, 9000), "")]).is_sampled


@pytest.mark.parametrize("reason", [BLURRED, NOT_LYMPHOID])
def test_excluded_tiles_do_not_vote(reason):
    half = shapely.box(0, 0, 250, 500)
    table = make_table(
        LatticeScan((half, 8)), shapely.box(0, 0, 500, 500), excluded=[ExcludedArea(half, reason)]
    )
    (region_finding,) = table.summarize_regions()
    assert table.slide_finding == region_finding
    assert region_finding.counts == {"small": 1250, "intermediate": 0, "large": 0, "excluded": 1250}
    assert set(table.build_detections().exclusion) == {"", reason.code.replace("_", " ")}


@pytest.mark.parametrize(("side_um", "verdict"), [(1000, "indeterminate"), (3000, "small")])
def test_usable_fifth_of_region_gets_class_only_if_it_is_large(side_um, verdict):
    excluded = [ExcludedArea(shapely.box(0, 0, 0.8 * side_um, side_um), NOT_LYMPHOID)]
    finding = make_table(LatticeScan(), shapely.box(0, 0, side_um, side_um), excluded=excluded).slide_finding
    assert finding.verdict == verdict
    assert finding.counts["small"] == (side_um / SPACING_UM) ** 2 * (0.2 if verdict == "small" else 1)


def test_most_active_area_has_standard_size_and_contains_cluster():
    rng = np.random.default_rng(0)
    searched = shapely.box(0, 0, 5000, 3000) - make_disc(3900, 1500, 500)
    cluster = rng.uniform((3400, 1000), (4400, 2000), (200, 2))
    cluster = cluster[shapely.contains_xy(searched, cluster)]
    area = find_most_active_area(searched, np.vstack([cluster, rng.uniform(0, 3000, (100, 2))]))
    assert area.area == pytest.approx(2.37e6, rel=1e-4)
    assert searched.buffer(0.01).covers(area)
    assert shapely.contains_xy(area, cluster).all()


def test_count_mitoses_in_small_area_is_not_extrapolated_and_skips_excluded_tiles():
    scan = LatticeScan(mitoses_um=[(100, 100), (104, 100), (300, 300), (900, 900)])
    excluded = [ExcludedArea(shapely.box(500, 500, 1000, 1000), BLURRED)]
    mitoses = count_mitoses(make_table(scan, shapely.box(0, 0, 1000, 1000), excluded=excluded), scan)
    assert (mitoses.count, mitoses.area_mm2, mitoses.count_most_active()) == (2, 0.75, None)


def test_count_mitoses_on_sampled_slide_segments_most_active_area_completely():
    active = np.mgrid[3000:4000:30, 1000:2000:30].reshape(2, -1).T + 0.5
    scan = LatticeScan(mitoses_um=active)
    mitoses = count_mitoses(
        make_table(scan, shapely.box(0, 0, 5000, 5000), origin=RegionOrigin.AUTOMATIC), scan
    )
    assert scan.scanned_um.buffer(0.01).covers(mitoses.most_active_um)
    assert mitoses.count_most_active() >= 0.95 * len(active)
    assert mitoses.area_mm2 == pytest.approx(scan.scanned_um.area / 1e6)


@pytest.mark.parametrize("is_uncertain", [False, True])
def test_declined_focus_never_votes_and_is_hot_spot_only_if_uncertain(is_uncertain):
    focus = make_disc(500, 500, 500)
    options = {
        "excluded": [ExcludedArea(focus, NOT_LYMPHOID)],
        "uncertain_um": focus if is_uncertain else EMPTY,
    }
    table = make_table(LatticeScan((focus, 8)), shapely.box(0, 0, 1300, 1300), **options)
    assert table.slide_finding.counts["large"] == 0
    assert [hot_spot.verdict for hot_spot in list_hot_spots(table)] == ["large"] * is_uncertain
