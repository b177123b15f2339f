"""`retrieve` against a real Orthanc, with synthetic slides."""

import json
from contextlib import nullcontext
from datetime import date

import pytest
from pydicom import uid

from db.models import Delivery
from lymph_dicom.config.destination import Destination
from lymph_dicom.net.client import create_pacs_client
from lymph_dicom.net.connection import PeerConnection
from lymph_dicom.net.query import StudyQuery, list_slide_studies
from tests.support.environment import find_free_port, run_cli
from tests.support.lis import get_field, read_observations, run_lis
from tests.support.network import AE_TITLE, make_minimal_dataset, make_small_slide
from tests.support.orthanc import Orthanc, enter_loopback_namespace
from tests.support.service import ServiceProcess, make_phantom_slide, make_roi_report


@pytest.fixture(scope="module")
def orthanc(tmp_path_factory):
    with enter_loopback_namespace(), Orthanc(tmp_path_factory.mktemp("orthanc")) as orthanc:
        yield orthanc


def run_retrieve(service, *arguments, status=0):
    process = run_cli("retrieve", "--json", *arguments, env=service.environment, status=status)
    return process.stderr if status else json.loads(process.stdout)


@pytest.mark.parametrize(("method", "is_running"), [("c-get", False), ("c-move", True), ("wado-rs", False)])
def test_retrieve_analyzes_slide_with_its_roi_and_does_not_send_it_back(
    orthanc, tmp_path, method, is_running
):
    slide, other_slide = make_phantom_slide(), make_phantom_slide()
    orthanc.store_datasets(slide, make_roi_report(slide), other_slide)
    address = orthanc.dicomweb if method == "wado-rs" else orthanc.address
    pacs = {"address": address, "retrieve": method, "send_source": True, "outputs": ["sr"]}

    with run_lis() as lis:
        service = ServiceProcess(tmp_path, pacs=pacs, destinations={"lis": lis.address}, quiet_period=3600)
        orthanc.register_modality(AE_TITLE, service.port)
        with service if is_running else nullcontext():
            (row,) = run_retrieve(service, "--accession", slide.AccessionNumber)
            if is_running:
                assert run_retrieve(service, "--patient", slide.PatientID) == [row]

    assert (row["patient_id"], row["state"], row["verdict"]) == (slide.PatientID, "to review", "large")
    assert [run.trigger for run in service.list_runs(slide)] == ["roi"]
    assert service.list_slides(other_slide) == []
    assert len(service.list_events(action="received")) == 2
    with service.database.open_read_session() as session:
        deliveries = [(row.destination, bool(row.run_id), row.state) for row in session.query(Delivery)]
    assert sorted(deliveries) == [("lis", True, "delivered"), ("pacs", True, "delivered")]
    assert len(orthanc.read_datasets(slide.StudyInstanceUID)) == 3
    (text,) = lis.texts
    lis.parse_messages()
    assert (get_field(text, "PID_3"), read_observations(text)["verdict"]) == (slide.PatientID, "large")


def test_retrieve_of_slide_without_roi_skips_quiet_period(orthanc, tmp_path):
    orthanc.store_datasets(slide := make_phantom_slide())
    service = ServiceProcess(tmp_path, pacs=orthanc.dicomweb, quiet_period=3600)

    (row,) = run_retrieve(service, "--accession", slide.AccessionNumber)

    assert [(run.trigger, run.state) for run in service.list_runs(slide)] == [("no-roi", "done")]
    assert row["accession"] == slide.AccessionNumber


@pytest.fixture(scope="module")
def dated_studies(orthanc):
    for accession, patient_id, day in [
        ("H/1", "D_1", 1),
        ("H/2", "D_1", 2),
        ("H/3", "DX1", 3),
        ("K 4+ø", "K", 4),
        ("K-4+ø", "K", 4),
    ]:
        orthanc.store_datasets(
            make_small_slide(AccessionNumber=accession, PatientID=patient_id, StudyDate=f"2001010{day}")
        )
    report = make_minimal_dataset(uid.BasicTextSRStorage, make_small_slide(PatientID="D_1"), Modality="SR")
    orthanc.store_datasets(report)


@pytest.mark.parametrize("protocol", ["address", "dicomweb"])
@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({"accession": "H/2"}, ["H/2"]),
        ({"accession": "H/*"}, ["H/1", "H/2", "H/3"]),
        ({"patient_id": "D_1"}, ["H/1", "H/2"]),
        ({"patient_id": "D_1", "first_date": date(2001, 1, 2)}, ["H/2"]),
        ({"first_date": date(2001, 1, 2), "last_date": date(2001, 1, 3)}, ["H/2", "H/3"]),
        ({"accession": "K 4+ø"}, ["K 4+ø"]),
        ({"accession": "H/1&PatientID=DX1"}, []),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_list_slide_studies_returns_only_matching_studies(
    orthanc, dated_studies, protocol, conditions, expected
):
    orthanc.register_modality(AE_TITLE, find_free_port())
    client = create_pacs_client(PeerConnection(Destination(address=getattr(orthanc, protocol)), AE_TITLE))

    assert [study.accession for study in list_slide_studies(client, StudyQuery(**conditions))] == expected


def test_retrieve_dry_run_lists_studies_and_stores_nothing(orthanc, dated_studies, tmp_path):
    service = ServiceProcess(tmp_path, pacs=orthanc.dicomweb)

    rows = run_retrieve(service, "--since", "2001-01-01", "--until", "2001-01-02", "--dry-run")

    assert [(row["accession"], row["slide_series_count"]) for row in rows] == [("H/1", 1), ("H/2", 1)]
    assert not service.data_dir.exists()


def test_retrieve_with_rejected_instance_fails_and_names_study(orthanc, dated_studies, tmp_path):
    service = ServiceProcess(tmp_path, pacs=orthanc.dicomweb, max_instance_gb=1e-6)

    assert "H/3 is incomplete" in run_retrieve(service, "--accession", "H/3", status=1)


def test_retrieve_from_unreachable_pacs_fails_and_names_address(orthanc, tmp_path):
    service = ServiceProcess(tmp_path, pacs=f"PACS@127.0.0.1:{(port := find_free_port())}")

    assert f"127.0.0.1:{port}" in run_retrieve(service, "--patient", "D_1", status=1)


def test_retrieve_without_condition_is_usage_error(tmp_path):
    assert "--accession" in run_retrieve(ServiceProcess(tmp_path), status=2)
