"""`serve` and `worker` under Celery, with real PostgreSQL and Redis."""

import signal

import psutil
import pytest

from tests.support.environment import run_cli, wait_until
from tests.support.servers import Redis
from tests.support.service import (
    ServiceProcess,
    has_ended,
    list_received_datasets,
    make_phantom_slide,
    make_roi_report,
)


@pytest.fixture(scope="module")
def broker():
    with Redis() as broker:
        yield broker


@pytest.fixture(scope="module")
def service(tmp_path_factory, pacs, fault_injector, postgres, broker):
    cluster = {"database_url": postgres.create_database(), "broker_url": broker.url, "lease": 4}
    with ServiceProcess(
        tmp_path_factory.mktemp("cluster"), fault_injector.environment, pacs=pacs.address, **cluster
    ) as service:
        yield service


@pytest.fixture
def stalled_image(service, fault_injector):
    """A slide whose run stalls the first worker that takes it."""
    image = make_phantom_slide()
    fault_injector.stall_on(image)
    service.send(image, make_roi_report(image))
    return image


def test_worker_killed_run_is_completed_by_other_worker(service, pacs, fault_injector, stalled_image):
    assert service.list_children() == []
    with service.create_worker() as first_worker:
        worker_process = psutil.Process(fault_injector.wait_until_stalled(stalled_image))
        first_worker.stop(signal.SIGKILL)
        wait_until(lambda: has_ended(worker_process), 20)
    fault_injector.resume_run(stalled_image)

    with service.create_worker() as second_worker:
        service.wait_until_idle()
        assert second_worker.stop() == 0
    (run,) = service.list_runs(stalled_image)
    assert (run.result.verdict, run.attempt_count) == ("large", 2)
    assert len(list_received_datasets(pacs, stalled_image)) == 4


def test_worker_with_expired_lease_commits_nothing(service, pacs, fault_injector, stalled_image):
    with service.create_worker() as paused_worker:
        fault_injector.wait_until_stalled(stalled_image)
        with service.database.begin_write_transaction():  # so that it is not paused during a transaction
            paused_worker.process.send_signal(signal.SIGSTOP)
        fault_injector.resume_run(stalled_image)
        with service.create_worker():
            service.wait_until_idle()
        paused_worker.process.send_signal(signal.SIGCONT)
        assert paused_worker.stop() == 0

    (run,) = service.list_runs(stalled_image)
    assert len(service.list_events(run_id=run.id, action="analysed")) == 1
    assert [pacs.received.count(output.sop_instance_uid) for output in run.outputs] == [1] * 4
    assert all((service.data_dir / output.path).is_file() for output in run.outputs)


def test_worker_busy_does_not_prefetch_next_run(tmp_path, fault_injector, postgres):
    """The lease is an hour, so no task is sent twice, and a reserved task would never be executed."""
    busy_image, next_image = make_phantom_slide(), make_phantom_slide()
    fault_injector.stall_on(busy_image)
    with Redis() as broker:
        cluster = {"database_url": postgres.create_database(), "broker_url": broker.url, "lease": 3600}
        with (
            ServiceProcess(tmp_path, fault_injector.environment, **cluster) as service,
            service.create_worker(),
        ):
            service.send(busy_image, make_roi_report(busy_image))
            fault_injector.wait_until_stalled(busy_image)
            service.send(next_image, make_roi_report(next_image))
            service.wait_for_run(next_image, "queued")
            with service.create_worker():
                service.wait_for_run(next_image, "done")
            assert service.list_runs(busy_image)[0].state == "running"


def test_broker_restart_loses_no_run(service, pacs, broker):
    before, during = make_phantom_slide(), make_phantom_slide()
    service.send(before, make_roi_report(before))
    service.wait_for_run(before, "queued")
    broker.stop()
    service.send(during, make_roi_report(during))
    wait_until(lambda: "Runs wait for the broker" in service.log)
    broker.start()

    with service.create_worker():
        service.wait_until_idle()
    assert [len(list_received_datasets(pacs, image)) for image in (before, during)] == [4, 4]


def test_broker_unresponsive_times_out(service, pacs, broker):
    warnings = service.log.count("Runs wait for the broker")
    with broker.pause_server():
        service.send(image := make_phantom_slide(), make_roi_report(image))
        wait_until(lambda: service.log.count("Runs wait for the broker") > warnings, 90)

    with service.create_worker():
        service.wait_until_idle()
    assert len(list_received_datasets(pacs, image)) == 4


def test_worker_without_broker_is_rejected(tmp_path):
    assert "broker_url" in run_cli("worker", "--data-dir", tmp_path, status=1).stderr
