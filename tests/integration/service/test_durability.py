"""No acknowledged instance is lost, whichever process is killed and when."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from db.audit import GENESIS, compute_event_hash
from tests.support.environment import SOAK, run_cli, wait_until
from tests.support.service import (
    ServiceProcess,
    has_ended,
    list_received_datasets,
    make_phantom_slide,
    make_roi_report,
)


def assert_one_result_set_per_slide(service, pacs, images, modalities=("ANN", "DOC", "SEG", "SR")):
    service.wait_until_idle(timeout_s=1500)
    pacs_datasets = pacs.read_datasets()
    for image in images:
        (run,) = service.list_runs(image)
        arrived = [dataset for dataset in pacs_datasets if dataset.StudyInstanceUID == image.StudyInstanceUID]
        assert (run.state, tuple(sorted(dataset.Modality for dataset in arrived))) == ("done", modalities)
        assert {dataset.SOPInstanceUID for dataset in arrived} == {
            output.sop_instance_uid for output in run.outputs
        }
        assert len(service.list_events(run_id=run.id, action="analysed")) == 1
    previous = GENESIS
    for event in service.list_events():
        assert (event.id, event.previous_hash, event.hash) == (
            previous.id + 1,
            previous.hash,
            compute_event_hash(event),
        )
        previous = event


def make_slides_with_rois(slide_count):
    return [(image, make_roi_report(image)) for image in (make_phantom_slide() for _ in range(slide_count))]


@pytest.fixture(scope="module")
def service(tmp_path_factory, pacs, fault_injector):
    directory = tmp_path_factory.mktemp("durability")
    with ServiceProcess(
        directory, fault_injector.environment, pacs=pacs.address, quiet_period=3600, run_attempts=2
    ) as service:
        yield service


@pytest.mark.timeout(3000)
def test_service_random_sigkill_yields_one_result_set_per_slide(tmp_path, pacs):
    rng = random.Random(5)
    pairs = make_slides_with_rois(50 if SOAK else 6)
    with (
        ServiceProcess(tmp_path, pacs=pacs.address, quiet_period=3600) as service,
        ThreadPoolExecutor(1) as scanner,
    ):

        def is_in_phase(phase, image):
            runs = service.list_runs(image) if phase != "receive" else []
            states = {"analysis": ("running", "done"), "delivery": ("done",)}
            return phase == "receive" or any(run.state in states[phase] for run in runs)

        for index, (image, roi) in enumerate(pairs):
            phase, max_delay_s = [("receive", 0.15), ("analysis", 0.5), ("delivery", 0.05)][index % 3]
            sending = scanner.submit(service.try_send, image, roi)
            assert phase == "receive" or sending.result()
            wait_until(lambda: is_in_phase(phase, image))  # noqa: B023
            time.sleep(rng.uniform(0, max_delay_s))
            if index % 4 == 1:
                for worker in service.list_children():
                    worker.kill()
            else:
                service.stop(signal.SIGKILL)
                sending.result()
                service.start()
            if not sending.result():  # a scanner sends again only what was not acknowledged
                service.send(image, roi)

        assert_one_result_set_per_slide(service, pacs, [image for image, _ in pairs])
        assert not list((service.data_dir / "incoming").iterdir())
        assert len(list(service.data_dir.glob("results/*/*"))) == len(pairs)


@pytest.mark.timeout(3000)
def test_service_concurrent_senders_yield_one_result_set_per_slide(service, pacs):
    pairs = make_slides_with_rois(200 if SOAK else 8)
    with ThreadPoolExecutor(8) as senders:
        assert all(senders.map(lambda pair: service.try_send(*pair), pairs))

    assert_one_result_set_per_slide(service, pacs, [image for image, _ in pairs])


def test_decoder_crash_fails_only_that_run_after_max_attempts(service, pacs, fault_injector):
    (poison, poison_roi), (valid, valid_roi) = make_slides_with_rois(2)
    fault_injector.crash_on(poison)
    service.send(poison, poison_roi, valid, valid_roi)

    assert_one_result_set_per_slide(service, pacs, [valid])
    (run,) = service.list_runs(poison)
    assert (run.state, run.attempt_count) == ("failed", 2)
    assert "Segmentation fault" in run.message
    assert list_received_datasets(pacs, poison) == []


def test_decoder_hang_fails_run_at_timeout(tmp_path, fault_injector):
    ((image, roi),) = make_slides_with_rois(1)
    fault_injector.stall_on(image)
    with ServiceProcess(tmp_path, fault_injector.environment, run_timeout=1, run_attempts=1) as service:
        service.send(image, roi)
        assert "run_timeout, 1 s" in service.wait_for_run(image, "failed").message


def test_worker_exits_when_service_is_killed(service, pacs, fault_injector):
    ((image, roi),) = make_slides_with_rois(1)
    fault_injector.stall_on(image)
    service.send(image, roi)
    worker = psutil.Process(fault_injector.wait_until_stalled(image))
    service.stop(signal.SIGKILL)

    wait_until(lambda: has_ended(worker), 20)
    fault_injector.resume_run(image)
    assert_one_result_set_per_slide(service.start(), pacs, [image])


def test_sigterm_finishes_running_run_and_keeps_queued_run(service, pacs, fault_injector):
    (first, first_roi), (second, second_roi) = make_slides_with_rois(2)
    fault_injector.stall_on(first)
    service.send(first, first_roi, second, second_roi)
    worker = psutil.Process(fault_injector.wait_until_stalled(first))
    service.wait_for_run(second, "queued")
    stops = service.log.count("Stopping")
    for process in (worker, service.process):  # as a service manager signals the whole group
        process.terminate()
    wait_until(lambda: service.log.count("Stopping") > stops)
    fault_injector.resume_run(first)

    assert service.process.wait(120) == 0
    assert has_ended(worker)
    assert [
        (run.state, run.attempt_count) for run in service.list_runs(first) + service.list_runs(second)
    ] == [
        ("done", 1),
        ("queued", 0),
    ]
    assert len(list_received_datasets(pacs, first)) == 4
    assert_one_result_set_per_slide(service.start(), pacs, [first, second])


def test_run_exceeding_drain_timeout_is_requeued(tmp_path, fault_injector):
    ((image, roi),) = make_slides_with_rois(1)
    fault_injector.stall_on(image)
    with ServiceProcess(tmp_path, fault_injector.environment, drain_timeout=0.2) as service:
        service.send(image, roi)
        fault_injector.wait_until_stalled(image)

        assert service.stop() == 0
        assert [(run.state, run.failure_count) for run in service.list_runs(image)] == [("queued", 0)]


def test_database_restart_loses_no_run_or_slide(tmp_path, pacs, fault_injector, postgres):
    (first, first_roi), (second, second_roi) = make_slides_with_rois(2)
    fault_injector.stall_on(first)
    with ServiceProcess(
        tmp_path, fault_injector.environment, pacs=pacs.address, database_url=postgres.create_database()
    ) as service:
        service.send(first, first_roi)
        fault_injector.wait_until_stalled(first)
        postgres.stop()
        try:
            fault_injector.resume_run(first)
            wait_until(lambda: "A finished run waits for the database" in service.log)
            assert not service.try_send(second, second_roi)
        finally:
            postgres.start()
        service.send(second, second_roi)

        assert_one_result_set_per_slide(service, pacs, [first, second])
        assert " File " not in service.log


def test_executor_full_disk_defers_run_without_counting_attempt(service, pacs, fault_injector):
    ((image, roi),) = make_slides_with_rois(1)
    fault_injector.fill_disk()
    service.send(image, roi)
    (run,) = wait_until(lambda: [run for run in service.list_runs(image) if "No space left" in run.message])
    fault_injector.free_disk()

    assert (run.attempt_count, run.failure_count) == (0, 0)
    assert_one_result_set_per_slide(service, pacs, [image])


def test_serve_data_directory_in_use_is_rejected(service):
    refused = run_cli("serve", "--data-dir", service.data_dir, "--port", 0, status=1)

    assert f"Another `serve` (process {service.process.pid})" in refused.stderr
