"""Results made from geometry alone, without an analysis or a neural network."""

from dataclasses import replace
from datetime import UTC, datetime

import highdicom as hd
import numpy as np
import shapely

from lymph_dicom.demo.slide_writer import write_slide
from lymph_dicom.geometry.types import Outlines
from lymph_dicom.reasons import Reason, ReasonCode
from lymph_dicom.result import (
    AnalysisMetadata,
    AnalysisResult,
    Category,
    Detections,
    ExcludedArea,
    Finding,
    Histogram,
    HotSpot,
    Mitoses,
    Predecessor,
    Quantity,
    RunInfo,
    SizeMap,
    Verification,
)
from lymph_dicom.roi.types import Region
from lymph_dicom.slides.factory import open_slide
from lymph_dicom.slides.info import SlideInfo

ORIENTATIONS = [
    orientation
    for across in (1, -1)
    for down in (1, -1)
    for orientation in ((across, 0, 0, 0, down, 0), (0, across, 0, down, 0, 0))
]
SIZES = (
    Category("small", (86, 180, 233)),
    Category("intermediate", (240, 228, 66)),
    Category("large", (213, 94, 0)),
    Category("excluded", (150, 150, 150), excluded=True),
)
TISSUES = (
    Category("dermis", (0, 158, 115)),
    Category("squamous cell carcinoma", (213, 94, 0)),
    Category("squamous cell papilloma", (86, 180, 233)),
)
DIAMETER = Quantity("diameter_um", "Diameter", "um")
MEDIAN = Quantity("median_diameter_um", "Median diameter", "um")
MEAN = Quantity("mean_diameter_um", "Mean diameter", "um")
AREA = Quantity("area_mm2", "Area analyzed", "mm2")
CUT_OFFS_UM = (3.31, 5.05, 6.21, 12.42)
MITOSES_UM = [[510.0, 310.0], [150.0, 250.0], [650.0, 450.0]]
MODEL_SHA256 = "0123456789abcdef" * 4
NOTE = "This is a nuclear size class, not a diagnosis."
FIRST_RUN = RunInfo(key="first", created_at=datetime(2026, 3, 4, 12, 30, tzinfo=UTC))
VERIFIED_RUN = RunInfo(
    number=2,
    key="second",
    created_at=datetime(2026, 3, 5, 9, 0, tzinfo=UTC),
    predecessor=Predecessor(1, "1.2.3.4", "1.2.3.4.5"),
    verification=Verification(
        "Test^Pathologist", "Test lab", "intermediate", FIRST_RUN.created_at, "Crushed."
    ),
)


def open_blank_slide(path, mpp=0.25, size_px=(600, 400), override_mpp=None, **options):
    """A sparse level of any size, which holds one grey tile."""
    write_slide(path, np.full((64, 64, 3), 200, np.uint8), mpp, matrix_size=size_px, **options)
    return open_slide([path], override_mpp)


def make_nuclear_result(slide, regions=None, pitch_um=14.0, vertex_count=24, **changes):
    """Round nuclei on a jittered grid. Most are large, and every tenth is excluded."""
    regions = regions or [Region(shapely.box(10, 10, *np.subtract(slide.size_um, 10)), "Cortex")]
    random = np.random.default_rng(0)
    centers = [_make_grid(region.shape_um, pitch_um) for region in regions]
    centers_um = np.concatenate(centers) + random.uniform(-0.5, 0.5, (sum(map(len, centers)), 2))
    region = np.repeat(np.arange(len(regions)), [len(group) for group in centers])
    diameters_um = random.normal(6.6, 1.2, len(centers_um)).clip(3.4, min(pitch_um - 1.2, 12))
    category = np.digitize(diameters_um, CUT_OFFS_UM[1:3])
    category[9::10] = 3
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)]).astype(np.float32)
    points_um = circle * (diameters_um / 2).astype(np.float32)[:, None, None]
    points_um += centers_um[:, None]

    def make_finding(mask, area_um2):
        included_um = diameters_um[mask & (category < 3)]
        counts = {size.name: int((category[mask] == index).sum()) for index, size in enumerate(SIZES)}
        area = {AREA: area_um2 / 1e6}
        if not len(included_um):
            return Finding("indeterminate", "Indeterminate: too few nuclei", counts, area, "too few nuclei")
        measured = {MEDIAN: np.median(included_um), MEAN: included_um.mean(), **area}
        return Finding("large", "Large (provisional)", counts, measured, provisional=True)

    result = AnalysisResult(
        slide=SlideInfo.from_reader(slide),
        method=AnalysisMetadata(
            "nuclear-size",
            "Nuclear size class",
            ("small", "intermediate", "large"),
            "test-model",
            MODEL_SHA256,
            "default",
            {"cut_offs_um": ", ".join(map(str, CUT_OFFS_UM))},
        ),
        finding=make_finding(region >= 0, sum(item.shape_um.area for item in regions)),
        regions=tuple(
            (item, make_finding(region == index, item.shape_um.area)) for index, item in enumerate(regions)
        ),
        objects=Detections(
            "nucleus",
            SIZES,
            Outlines(points_um.reshape(-1, 2), vertex_count * np.arange(len(centers_um) + 1)),
            centers_um,
            category,
            region,
            {DIAMETER: diameters_um},
            np.where(category == 3, "not round", ""),
        ),
        notes=(NOTE,),
        histogram=Histogram(DIAMETER, CUT_OFFS_UM),
        run=FIRST_RUN,
    )
    return replace(result, **changes)


def make_mapped_result(slide, **changes):
    """A nuclear result with a size map, a hot spot, an excluded area and mitoses, for a 1 mm slide."""
    result = make_nuclear_result(slide, [Region(shapely.box(100, 200, 900, 800), "Cortex")], pitch_um=20)
    diameter_um = np.full((6, 8), 4.5, np.float32)
    diameter_um[1:4, 4:7], diameter_um[5, :2] = 7.25, np.nan
    category = np.where(np.isnan(diameter_um), -1, np.digitize(diameter_um, CUT_OFFS_UM[1:3])).astype(np.int8)
    finding = replace(
        result.finding, verdict="small", headline="Small (provisional)", count_vote="intermediate"
    )
    return replace(
        result,
        finding=finding,
        size_map=SizeMap((100.0, 200.0), 100.0, diameter_um, category),
        hot_spots=(HotSpot(shapely.box(500, 300, 800, 600), result.finding),),
        excluded_areas=(
            ExcludedArea(shapely.box(100, 700, 300, 800), Reason(ReasonCode.BLURRED, "blurred")),
        ),
        mitoses=Mitoses(
            np.array(MITOSES_UM),
            np.array([0.9, 0.8, 0.7]),
            0.46,
            "mitosis",
            MODEL_SHA256,
            shapely.box(400, 200, 900, 800),
        ),
        **changes,
    )


def make_verified_run(**changes):
    return replace(VERIFIED_RUN, verification=replace(VERIFIED_RUN.verification, **changes))


def make_empty_result(slide):
    return make_nuclear_result(slide, [Region(shapely.box(10, 10, 15, 15), "Glass")])


def make_tissue_result(slide, shapes=None, **changes):
    """`shapes` are (category index, polygon). By default: dermis, with a round tumour lying on it."""
    whole_um = shapely.box(0, 0, *slide.size_um)
    radius_um = min(slide.size_um) / 4
    shapes = shapes or [(0, whole_um.buffer(-radius_um / 2)), (1, whole_um.centroid.buffer(radius_um))]
    category, polygons = zip(*shapes, strict=True)
    finding = Finding(
        "squamous cell carcinoma",
        "Squamous cell carcinoma",
        {tissue.name: category.count(index) for index, tissue in enumerate(TISSUES)},
        {
            Quantity(f"irregularity_moment_{n}", f"Irregularity, moment {n}", "ratio"): n / 7
            for n in range(30)
        },
    )
    result = AnalysisResult(
        slide=SlideInfo.from_reader(slide),
        method=AnalysisMetadata(
            "skin-tumour", "Skin tumour", tuple(tissue.name for tissue in TISSUES), "skin", MODEL_SHA256
        ),
        finding=finding,
        regions=((Region(whole_um, "Section"), finding),),
        objects=Detections(
            "tissue",
            TISSUES,
            Outlines.from_polygons([shapely.get_coordinates(polygon.exterior)[:-1] for polygon in polygons]),
            shapely.get_coordinates(shapely.centroid(polygons)),
            np.array(category),
            np.zeros(len(shapes), int),
        ),
        notes=(),
        run=FIRST_RUN,
    )
    return replace(result, **changes)


def _make_grid(shape_um, pitch_um):
    left, top, right, bottom = shape_um.bounds
    x, y = np.mgrid[left + pitch_um / 2 : right : pitch_um, top + pitch_um / 2 : bottom : pitch_um]
    mask = shapely.contains_xy(shape_um, x, y)
    return np.column_stack([x[mask], y[mask]])


def to_slide_mm(header, points_px):
    """Continuous pixels to slide millimetres, by highdicom."""
    transformer = hd.spatial.ImageToReferenceTransformer.for_image(header, for_total_pixel_matrix=True)
    return transformer(np.asarray(points_px, float))[:, :2]
