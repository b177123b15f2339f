"""What happens once the quiet period has passed."""

import time

import pytest

from tests.support.environment import wait_until
from tests.support.service import ServiceProcess, list_received_datasets, make_phantom_slide, make_roi_report
from tests.support.slides import make_concatenation

QUIET_S = 0.5


@pytest.fixture(scope="module")
def service(tmp_path_factory, pacs):
    with ServiceProcess(tmp_path_factory.mktemp("quiet"), pacs=pacs.address, quiet_period=QUIET_S) as service:
        yield service


def test_quiet_period_without_roi_withholds_class_until_roi_arrives(service, pacs):
    service.send(image := make_phantom_slide())
    service.wait_until_idle()

    (run,) = service.list_runs(image)
    assert (run.trigger, run.result.verdict) == ("no-roi", "withheld")
    assert len(list_received_datasets(pacs, image, "seg")) == 1
    (report,) = list_received_datasets(pacs, image, "sr")
    assert "withheld" in report.SeriesDescription
    assert any(element.keyword == "NumericValue" for element in report.iterall())

    service.send(make_roi_report(image))
    service.wait_until_idle()
    assert [run.result.verdict for run in service.list_runs(image)] == ["withheld", "large"]
    assert "run 2 replaces run 1" in list_received_datasets(pacs, image, "sr")[1].SeriesDescription


def test_quiet_period_coarse_level_runs_until_finer_level_arrives(service):
    coarse = make_phantom_slide(0.5)
    service.send(coarse, make_roi_report(coarse))
    service.wait_until_idle()
    service.send(make_phantom_slide(1, like=coarse))
    service.wait_until_idle()
    service.send(make_phantom_slide(0.25, like=coarse))
    service.wait_until_idle()

    assert [(run.state, run.finest_mpp) for run in service.list_runs(coarse)] == [
        ("done", 0.5),
        ("done", 0.25),
    ]


def test_quiet_period_is_extended_while_own_transfer_is_open(service):
    coarse = make_phantom_slide(0.5)
    fine, roi = make_phantom_slide(0.25, like=coarse), make_roi_report(coarse)
    with service.open_association([coarse, roi]) as association:
        association.send_c_store(roi)
        association.send_c_store(coarse)
        wait_until(lambda: (slide := service.find_slide(coarse)) and slide.state == "settling")
        time.sleep(4 * QUIET_S)
        assert service.list_runs(coarse) == []
        association.send_c_store(fine)
        service.wait_for_run(fine, "done")  # with nothing missing, it does not wait for the transfer to end

    assert [run.finest_mpp for run in service.list_runs(coarse)] == [0.25]


def test_quiet_period_open_ended_sparse_level_is_superseded_by_late_part(service):
    whole = make_phantom_slide(matrix_size=(2048, 2048))
    first, second, late = make_concatenation(whole, parts=3, counted=False)
    with service.open_association([first, roi := make_roi_report(whole)]) as association:
        association.send_c_store(roi)
        association.send_c_store(first)
        wait_until(lambda: (slide := service.find_slide(first)) and "further parts" in slide.message)
        association.send_c_store(second)
    service.wait_until_idle()
    service.send(late)
    service.wait_until_idle()

    partial, full = service.list_runs(first)
    assert (len(partial.image_ids), len(full.image_ids)) == (2, 3)
    assert full.result.verdict == "large"


def test_quiet_period_too_coarse_slide_fails_with_mpp(service, pacs):
    too_coarse = make_phantom_slide(1)
    service.send(too_coarse, make_roi_report(too_coarse))
    service.wait_until_idle()

    (run,) = service.list_runs(too_coarse)
    assert run.state == "failed"
    assert run.message.startswith(f"{too_coarse.ContainerIdentifier} is too coarse")
    assert "1 µm/px" in run.message
    assert list_received_datasets(pacs, too_coarse) == []


def test_quiet_period_label_image_only_waits_for_tissue(service):
    service.send(label := make_phantom_slide(1, flavor="LABEL"))
    service.wait_until_idle()

    slide = service.find_slide(label)
    assert (slide.state, slide.runs) == ("waiting", [])
    assert "no image of the tissue" in slide.message
