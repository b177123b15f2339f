"""Which DICOM documents count as ROIs, and which replaces which."""

import subprocess
import sys
from datetime import UTC, datetime
from itertools import permutations

import highdicom as hd
import pytest
from pydicom.sr.coding import Code
from pytest import approx

from lymph_dicom import PRODUCT_NAME
from lymph_dicom.outputs.dicom.codes import SCHEME
from lymph_dicom.roi import limits
from lymph_dicom.roi.documents import IgnoreCode, RoiDocument, read_roi_document, select_current_documents
from lymph_dicom.roi.errors import NoRegionSelectedError
from lymph_dicom.roi.reader import read_regions
from lymph_dicom.roi.shapes import SkipReason
from tests.support.roi import (
    get_read_error,
    list_areas,
    make_ann,
    make_dicom_slide,
    make_group,
    make_region_3d,
    make_report,
    make_square,
    save_roi,
)

TRIANGLE = [[0, 0], [80, 0], [0, 80]]


@pytest.fixture
def image(tmp_path):
    return make_dicom_slide(tmp_path)[0]


@pytest.fixture
def read_document(tmp_path):
    return lambda dataset: read_roi_document(save_roi(tmp_path / "roi", dataset))


def make_square_group(image, side=100, **options):
    return make_group(make_region_3d(image, make_square(0, 0, side)), **options)


def make_document(uid, predecessors=(), tracking=(), **fields):
    return RoiDocument(uid, predecessors=frozenset(predecessors), tracking_uids=frozenset(tracking), **fields)


def list_current_uids(objects):
    return [document.sop_instance_uid for document in select_current_documents(objects)]


def test_separate_documents_combine_and_resend_counts_once():
    assert list_current_uids(
        [make_document("a", tracking="1"), make_document("b", tracking="2"), make_document("a", tracking="1")]
    ) == ["a", "b"]


def test_reused_tracking_uid_replaces_older_document():
    assert list_current_uids([make_document("a", tracking="12"), make_document("b", tracking="1")]) == ["b"]


def test_content_time_outranks_arrival_order():
    newer, older = (
        make_document("b", tracking="1", saved_at=datetime(2027, 1, 2, tzinfo=UTC)),
        make_document("a", tracking="1", saved_at=datetime(2027, 1, 1, tzinfo=UTC)),
    )
    assert list_current_uids([newer, older]) == ["b"]


def test_content_time_is_compared_across_time_zone_offsets(image, read_document):
    documents = []
    for time, offset in (("021000", "+0100"), ("0250", "+0200")):
        report = make_report(image, make_square_group(image, uid="1.2"))
        report.update({"ContentDate": "20261025", "ContentTime": time, "TimezoneOffsetFromUTC": offset})
        documents.append(read_document(report))

    assert select_current_documents(documents) == documents[:1]


def test_predecessor_chain_leaves_last_in_any_order():
    chain = [
        make_document("a", tracking="1"),
        make_document("b", "a", tracking="1"),
        make_document("c", "b", tracking="1"),
    ]
    assert all(list_current_uids(order) == ["c"] for order in permutations(chain))


def test_replaced_files_give_no_regions(tmp_path):
    image, slide = make_dicom_slide(tmp_path)
    first, other = (
        make_report(image, make_square_group(image, 100)),
        make_report(image, make_square_group(image, 20, uid="1.2")),
    )
    corrected = make_report(image, make_square_group(image, 200), previous_versions=[first])
    redrawn = make_report(image, make_square_group(image, 40, uid="1.2"))
    paths = [
        save_roi(tmp_path / f"{n}.sr", report) for n, report in enumerate([corrected, first, other, redrawn])
    ]
    assert list_areas(read_regions(paths[1:3], slide)) == approx([2500, 100], rel=1e-3)
    assert list_areas(read_regions(paths, slide)) == approx([10_000, 400], rel=1e-3)


def test_report_without_regions_withdraws_predecessor(tmp_path):
    image, slide = make_dicom_slide(tmp_path)
    first = make_report(image, make_square_group(image))
    emptied = make_report(
        image, make_group(make_region_3d(image, [[1, 1]], "POINT")), previous_versions=[first]
    )
    paths = [save_roi(tmp_path / "first", first), save_roi(tmp_path / "emptied", emptied)]
    assert select_current_documents([read_roi_document(path) for path in paths]) == []
    assert get_read_error(NoRegionSelectedError, paths, slide)


def test_own_result_is_ignored_and_replaces_nothing(image, read_document):
    user_roi = make_report(image, make_square_group(image, uid="1.2"))
    own_result = make_report(
        image,
        make_square_group(image, uid="1.2"),
        previous_versions=[user_roi],
        manufacturer_model_name=PRODUCT_NAME,
    )
    assert read_document(own_result).ignore_code is IgnoreCode.OWN_RESULT
    assert list_current_uids([read_document(user_roi), read_document(own_result)]) == [
        user_roi.SOPInstanceUID
    ]


@pytest.mark.parametrize(
    "marker",
    [{"name": f"{PRODUCT_NAME} Field 1"}, {"finding": Code("large", SCHEME, "Large")}],
    ids=["named", "coded"],
)
def test_result_regions_saved_by_viewer_are_skipped(image, read_document, marker):
    assert read_document(make_report(image, make_square_group(image, **marker))).annotations.skipped == {
        SkipReason.EARLIER_RESULT: 1
    }
    with_a_new_one = read_document(
        make_report(
            image, make_square_group(image, uid="1.1", **marker), make_square_group(image, 50, uid="1.2")
        )
    )
    assert (with_a_new_one.ignore_code, with_a_new_one.tracking_uids) == (None, {"1.2"})


def test_other_algorithms_are_skipped(image, read_document):
    by_algorithm = make_report(
        image, make_square_group(image, algorithm_id=hd.sr.AlgorithmIdentification("Finder", "1"))
    )
    assert read_document(by_algorithm).annotations.skipped == {SkipReason.ALGORITHM: 1}
    assert read_document(
        make_ann(image, "POLYGON", [TRIANGLE], generation="AUTOMATIC")
    ).annotations.skipped == {SkipReason.ALGORITHM: 1}


def test_device_report_is_ignored_but_readable_explicitly(tmp_path, read_document):
    image, slide = make_dicom_slide(tmp_path)
    assert (
        read_document(make_report(image, make_square_group(image), person=False)).ignore_code
        is IgnoreCode.DEVICE_OBSERVER
    )
    assert list_areas(read_regions([tmp_path / "roi"], slide)) == approx([2500], rel=1e-3)


@pytest.mark.parametrize("generation", ["MANUAL", "SEMIAUTOMATIC"])
def test_ann_by_person_is_roi(image, read_document, generation):
    user_roi = read_document(make_ann(image, "POLYGON", [TRIANGLE], label="Nucleus", generation=generation))
    assert (user_roi.ignore_code, user_roi.image_uids) == (None, {image.SOPInstanceUID})
    assert (user_roi.patient_id, user_roi.study_uid) == (image.PatientID, image.StudyInstanceUID)


def test_report_on_ct_is_skipped(image, read_document):
    on_ct = make_report(image, make_square_group(image))
    evidence = (
        on_ct.CurrentRequestedProcedureEvidenceSequence[0]
        .ReferencedSeriesSequence[0]
        .ReferencedSOPSequence[0]
    )
    evidence.ReferencedSOPClassUID = "1.2.840.10008.5.1.4.1.1.2"
    assert read_document(on_ct).annotations.skipped == {SkipReason.NOT_ON_A_SLIDE: 1}
    assert read_document(on_ct).ignore_code is IgnoreCode.NO_SHAPES


def test_document_over_size_limit_is_ignored(image, read_document):
    huge = make_ann(image, "POLYGON", [TRIANGLE])
    huge.AnnotationGroupSequence[0].DoublePointCoordinatesData = bytes(limits.MAX_DICOM_MB * 1_000_000)
    assert read_document(huge).ignore_code is IgnoreCode.TOO_LARGE


@pytest.mark.parametrize(
    ("modules", "heavy"), [("reader field_sampling", "pydicom"), ("documents", "highdicom")]
)
def test_import_does_not_load_heavy_library(modules, heavy):
    imports = ", ".join(f"lymph_dicom.roi.{module}" for module in modules.split())
    subprocess.run(
        [sys.executable, "-c", f"import sys, {imports}; assert {heavy!r} not in sys.modules"], check=True
    )


def test_digest_depends_only_on_shapes_and_labels(image, read_document):
    def compute_digest(*groups):
        return read_document(make_report(image, *groups)).digest

    first = compute_digest(
        make_square_group(image, 100, name="ROI #1"), make_square_group(image, 50, name="ROI #2")
    )
    assert first == compute_digest(
        make_square_group(image, 50, name="ROI #1"), make_square_group(image, 100, name="ROI #2")
    )
    assert first != compute_digest(make_square_group(image, 100), make_square_group(image, 51))
    assert first != compute_digest(
        make_square_group(image, 100), make_square_group(image, 50, name="Necrosis")
    )
