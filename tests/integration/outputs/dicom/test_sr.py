from dataclasses import replace

import highdicom as hd
import numpy as np
import pytest
import shapely

from lymph_dicom.outputs.writer import write_outputs
from lymph_dicom.roi.documents import IgnoreCode, read_roi_document
from lymph_dicom.roi.types import Region
from tests.support.results import (
    FIRST_RUN,
    MEDIAN,
    MODEL_SHA256,
    ORIENTATIONS,
    TISSUES,
    VERIFIED_RUN,
    make_empty_result,
    make_nuclear_result,
    make_tissue_result,
    to_slide_mm,
)
from tests.support.validators import run_dsrdump

TWO_REGIONS = [
    Region(shapely.box(5, 5, 60, 90), "Cortex (left)"),
    Region(shapely.box(80, 20, 140, 70), "Sinus"),
]


@pytest.fixture
def read_groups(write_dicom):
    return lambda result: write_dicom(result, "sr", hd.sr.srread).content.get_planar_roi_measurement_groups()


def get_measurements(group):
    return {measurement.name.meaning: measurement.value for measurement in group.get_measurements()}


def get_evaluations(group):
    return [
        (evaluation.name.meaning, evaluation.value.meaning)
        for evaluation in group.get_qualitative_evaluations()
    ]


def to_polygon(outline):
    return shapely.make_valid(shapely.Polygon(outline[:, :2]), method="structure", keep_collapsed=False)


def test_sr_has_group_for_slide_and_each_region(slide, read_groups):
    result = make_nuclear_result(slide, TWO_REGIONS)
    findings = [*(finding for _, finding in result.regions), result.finding]

    for group, finding in zip(read_groups(result), findings, strict=True):
        assert get_measurements(group)["Count, large"] == finding.counts["large"]
        assert get_measurements(group)["Median diameter"] == pytest.approx(
            finding.measurements[MEDIAN], abs=1e-4
        )
        assert get_evaluations(group) == [
            ("Nuclear size class", "Large"),
            ("Status of the verdict", "Provisional"),
            ("Choice of region", "Drawn"),
        ]


def test_sr_tracking_identifiers_name_product_without_parentheses(slide, read_groups):
    assert [group.tracking_identifier for group in read_groups(make_nuclear_result(slide, TWO_REGIONS))] == [
        "lymph-dicom region 1: Cortex [left]",
        "lymph-dicom region 2: Sinus",
        "lymph-dicom slide",
    ]


@pytest.mark.parametrize("orientation", ORIENTATIONS, ids=str)
def test_sr_outlines_match_regions_and_slide_outline_covers_all(make_slide, read_groups, orientation):
    slide = make_slide(orientation=orientation, origin_mm=(20, 30), mpp=(0.25, 0.3))
    header = slide.levels[0].headers[0]
    *regions, slide_group = read_groups(make_nuclear_result(slide, TWO_REGIONS))

    for group, region in zip(regions, TWO_REGIONS, strict=True):
        expected_mm = shapely.transform(region.shape_um, lambda um: to_slide_mm(header, um / (0.25, 0.3)))
        assert group.roi.frame_of_reference_uid == header.FrameOfReferenceUID
        assert to_polygon(group.roi.value).hausdorff_distance(expected_mm) < 0.0007
        assert to_polygon(slide_group.roi.value).contains(expected_mm)


def test_sr_outlines_differ_from_roi_and_earlier_runs(slide, read_groups):
    result = make_nuclear_result(slide, [Region(shapely.box(0, 0, *slide.size_um), "All")])
    roi_mm = to_slide_mm(slide.levels[0].headers[0], [(0, 0), (600, 400)]).astype(np.float32)
    runs = [replace(result, run=replace(FIRST_RUN, number=number)) for number in (1, 2, 3)]
    outlines_mm = [roi_mm, *(group.roi.value[:, :2] for run in runs for group in read_groups(run))]

    assert len({tuple(outline.min(axis=0)) for outline in outlines_mm}) == 7


def test_sr_outline_preserves_holes_and_parts(slide, read_groups):
    ring = shapely.box(5, 5, 90, 90) - shapely.box(30, 30, 60, 60)
    shape_um = ring | shapely.box(110, 10, 140, 40)
    outline_mm = read_groups(make_nuclear_result(slide, [Region(shape_um, "Ring")]))[0].roi.value
    (x, y), probes_px = outline_mm[:, :2].T * 1000, np.array([(15, 70), (125, 25), (45, 45), (100, 70)]) * 4

    assert abs(np.sum((x[1:] - x[:-1]) * (y[1:] + y[:-1]))) / 2 == pytest.approx(shape_um.area, rel=0.04)
    inside = shapely.contains_xy(
        shapely.Polygon(outline_mm[:, :2]), *to_slide_mm(slide.levels[0].headers[0], probes_px).T
    )
    assert inside.tolist() == [True, True, False, False]


def test_sr_outline_exists_for_dense_freehand_and_sliver(make_slide, read_groups):
    angles = np.linspace(0, 2 * np.pi, 20_000, endpoint=False)
    wavy = shapely.Polygon(
        1000 + (800 + 3 * np.sin(1500 * angles))[:, None] * np.c_[np.cos(angles), np.sin(angles)]
    )
    regions = [Region(wavy, "Freehand"), Region(shapely.box(10, 10, 10.2, 90), "Sliver")]
    freehand, sliver, _ = read_groups(
        make_nuclear_result(make_slide(size_px=(8000, 8000)), regions, pitch_um=200)
    )

    assert to_polygon(freehand.roi.value).area == pytest.approx(np.pi * 0.8**2, rel=0.01)
    assert to_polygon(sliver.roi.value).length == pytest.approx(0.16, rel=0.05)


@pytest.mark.parametrize(
    ("verdict", "provisional", "label"),
    [
        ("large", True, "LargeProvisional"),
        ("intermediate", True, "Int. provisional"),
        ("intermediate", False, "intermediate"),
        ("indeterminate", True, "indeterminate"),
        ("withheld", True, "withheld"),
    ],
)
def test_sr_finding_code_is_readable_in_ohif(slide, read_groups, verdict, provisional, label):
    result = make_nuclear_result(slide)
    result = replace(result, finding=replace(result.finding, verdict=verdict, provisional=provisional))

    assert read_groups(result)[-1].finding_type.CodeValue == label


def test_sr_long_names_with_same_prefix_get_distinct_codes(slide, read_groups):
    result = make_tissue_result(slide)
    verdicts = [
        replace(result, finding=replace(result.finding, verdict=tissue.name)) for tissue in TISSUES[1:]
    ]
    carcinoma, papilloma = (read_groups(variant)[-1] for variant in verdicts)

    assert carcinoma.finding_type.CodeValue != papilloma.finding_type.CodeValue
    assert carcinoma.finding_type.meaning == "Squamous cell carcinoma"
    assert len({measurement.name.CodeValue for measurement in carcinoma.get_measurements()}) == 30 + len(
        TISSUES
    )


def test_sr_omits_undefined_measurements(slide, read_groups):
    group = read_groups(make_empty_result(slide))[0]

    assert "Median diameter" not in get_measurements(group) and get_measurements(group)["Count, small"] == 0
    assert group.get_qualitative_evaluations()[0].value.CodeValue == "280416009"


def test_sr_verified_names_observer_and_both_verdicts(slide, write_dicom, read_groups):
    result = make_nuclear_result(slide, run=VERIFIED_RUN)
    sr, slide_group = write_dicom(result, "sr"), read_groups(result)[-1]
    (observer,) = sr.VerifyingObserverSequence
    (earlier,) = sr.PredecessorDocumentsSequence[0].ReferencedSeriesSequence

    assert (sr.VerificationFlag, observer.VerifyingObserverName) == ("VERIFIED", "Test^Pathologist")
    assert earlier.SeriesInstanceUID == "1.2.3.4"
    assert earlier.ReferencedSOPSequence[0].ReferencedSOPInstanceUID == "1.2.3.4.5"
    assert slide_group.finding_type.CodeValue == "intermediate"
    assert {("Nuclear size class", "Large"), ("Pathologist's verdict", "Intermediate")} < set(
        get_evaluations(slide_group)
    )
    assert write_dicom(make_nuclear_result(slide), "sr").VerificationFlag == "UNVERIFIED"


def test_sr_method_and_specimen_are_read_by_dcmtk(slide, tmp_path):
    (path,) = write_outputs(make_nuclear_result(slide), tmp_path, ["sr"])
    dump = run_dsrdump(path)
    specimen_uid = slide.levels[0].headers[0].SpecimenDescriptionSequence[0].SpecimenUID

    for text in (f"model_sha256={MODEL_SHA256}", "profile=default", specimen_uid, "SPECIMEN-1", "SLIDE-1"):
        assert f'="{text}"' in dump


@pytest.mark.parametrize("output", ["sr", "ann"])
def test_own_output_is_ignored_as_roi(slide, tmp_path, output):
    (path,) = write_outputs(make_nuclear_result(slide), tmp_path, [output])

    assert read_roi_document(path).ignore_code is IgnoreCode.OWN_RESULT
