"""HL7 delivery from the outbox, to an independent receiver. All results here are synthetic."""

import socket

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from pydicom import uid
from sqlalchemy import select

from db.models import Delivery, Result, Run, Slide
from db.queries import outbox
from db.queries.instances import find_instance_by_uid
from db.states import InstanceState, InstanceType, RunState, Trigger
from lymph_dicom.config.destination import Destination
from lymph_dicom.demo.mock_pacs import MockPacs
from lymph_dicom.errors import SettingsError
from lymph_dicom.net.client import check_destination
from lymph_dicom.net.errors import PeerUnavailableError
from lymph_dicom.service.corrections.correction import correct_slide
from lymph_dicom.service.jobs.verification import verify_verdict
from lymph_dicom.utils.dicom import build_dataset
from storescp.settings import TlsSettings
from tests.support.environment import find_free_port, wait_until
from tests.support.inline_service import InlineService
from tests.support.lis import decode_escapes, get_field, list_segments, read_field, read_observations, run_lis
from tests.support.network import make_minimal_dataset, make_small_slide
from tests.support.service import make_phantom_slide, make_roi_report

SLIDE = make_small_slide(PatientID="P-7")
SUMMARY = {
    "analysis": "nuclear-size",
    "title": "Nuclear size class",
    "verdict": "small",
    "counts": {"small": 900, "large": 100},
    "quantities": {
        "median_diameter_um": {"label": "Median diameter", "unit": "um"},
        "area_mm2": {"label": "Area", "unit": "mm2"},
        "sd_diameter_um": {"label": "Standard deviation", "unit": "um"},
    },
    "median_diameter_um": 5.25,
    "area_mm2": 1.5e-05,
    "sd_diameter_um": None,
    "regions": [{"label": "Tumor", "verdict": "small"}],
    "notes": ["Research use, decision support."],
}


@pytest.fixture
def lis(stack):
    return stack.enter_context(run_lis())


@pytest.fixture
def lis_node(start_node, lis):
    """A node that has slide 1, and delivers to `lis`."""
    identifiers = {"receiving_application": "LIS", "sending_facility": "PATH", "assigning_authority": "LAB"}
    node = start_node(destinations={"lis": {"address": lis.address, "hl7": identifiers}})
    node.finish_run([SLIDE], [], [])
    return node


def queue_report(node, verdict=None, summary=(), comment="", **attributes):
    """Add a run with an SR to slide 1, verified if it has a `verdict`, and queue it. Return the SR."""
    attributes = {
        "SpecificCharacterSet": "ISO_IR 192",
        "PatientName": "Doe^Rex",
        "AccessionNumber": "A-1",
        **attributes,
    }
    report = make_minimal_dataset(uid.Comprehensive3DSRStorage, SLIDE, **attributes)
    node.node.store_dataset(report, "test")
    with node.database.begin_write_transaction() as session:
        slide = session.get_one(Slide, 1)
        run = Run(
            key=uid.generate_uid(), number=len(slide.runs) + 1, trigger=Trigger.ROI, state=RunState.DONE
        )
        run.requested_by = run.analysis = run.profile = "test"
        run.verified_by, run.verified_comment = verdict and "Test^Pathologist", comment
        run.result = Result(verdict=verdict or "small", provisional=not verdict, classes=[])
        run.result.summary = {**SUMMARY, **dict(summary)}
        for name in (
            "headline",
            "model_name",
            "model_sha256",
            "profile",
            "software_version",
            "output_directory",
        ):
            setattr(run.result, name, "test")
        slide.runs.append(run)
        instance = find_instance_by_uid(session, report.SOPInstanceUID)
        instance.slide, instance.kind, instance.state = slide, InstanceType.RESULT, InstanceState.CATALOGUED
        outbox.queue_result(session, run, "lis", instance)
    node.node.wake_tasks()
    return report


def queue_withdrawal(node, report):
    """Queue a rejection note for `report`. Only its patient and its references are read."""
    reference = build_dataset(ReferencedSOPInstanceUID=report.SOPInstanceUID)
    note = make_minimal_dataset(uid.BasicTextSRStorage, report, ReferencedSOPSequence=[reference])
    note.AccessionNumber = report.AccessionNumber
    node.node.store_dataset(note, "test")
    with node.database.begin_write_transaction() as session:
        outbox.queue_rejection_note(session, find_instance_by_uid(session, note.SOPInstanceUID), "lis")
    node.node.wake_tasks()


def wait_until_drained(node):
    wait_until(lambda: "pending" not in node.list_delivery_states() or node.skip_retry_delays())
    return node.list_delivery_states()


def send_report(node, lis, *arguments, **options):
    """Deliver a report, and return the text that `lis` received."""
    queue_report(node, *arguments, **options)
    assert wait_until_drained(node)[-1] == "delivered"
    return lis.texts[-1]


def test_lis_message_is_valid_and_identifies_patient_and_order(lis_node, lis):
    identity = {"PatientName": "Doe^Rex^B^Dr^Jr", "PatientBirthDate": "20190304", "PatientSex": "M"}
    text = send_report(lis_node, lis, PatientSpeciesDescription="Dog", **identity)

    assert len(lis.parse_messages()) == 1
    expected = {
        "MSH_3": "LYMPH_DICOM",
        "MSH_4": "PATH",
        "MSH_5": "LIS",
        "MSH_12": "2.5.1",
        "PID_3": "P-7^^^LAB",
        "PID_5": "Doe^Rex^B^Jr^Dr",
        "PID_7": "20190304",
        "PID_8": "M",
        "PID_35": "^Dog",
        "OBR_2": "A-1",
        "OBR_4": "nuclear-size^Nuclear size class^L",
    }
    assert {name: get_field(text, name) for name in expected} == expected
    observations = read_observations(text)
    assert [observations[code] for code in ("verdict", "count_large", "median_diameter_um", "area_mm2")] == [
        *("small", "100", "5.25", "0.000015")
    ]
    assert not [code for code in observations if code.startswith(("sd_", "hot_spot", "mitoses", "region"))]
    assert SUMMARY["notes"][0] in [read_field(segment, "NTE_3") for segment in list_segments(text, "NTE")]


def test_lis_message_includes_regions_hot_spots_and_mitoses(lis_node, lis):
    summary = {
        "regions": [{"label": "Cortex", "verdict": "small"}, {"label": "Focus", "verdict": "large"}],
        "hot_spots": [{"verdict": "large", "center_um": [1012.0, 460.5], "area_mm2": 0.21}],
        "mitoses": {
            "count": 0,
            "area_mm2": 2.37,
            "positions_um": [],
            "confirmed_count": 0,
            "most_active_count": None,
        },
    }
    observations = read_observations(send_report(lis_node, lis, summary=summary, PatientName=""))

    lis.parse_messages()
    expected = {
        "region_label:2": "Focus",
        "region_verdict:2": "large",
        "hot_spot_verdict:1": "large",
        "hot_spot_area_mm2:1": "0.21",
        "hot_spot_x_um:1": "1012",
        "hot_spot_y_um:1": "460.5",
        "mitoses_count": "0",
        "mitoses_confirmed_count": "0",
        "mitoses_area_mm2": "2.37",
    }
    assert {code: observations[code] for code in expected} == expected


def test_lis_status_goes_from_preliminary_to_final_to_corrected(lis_node, lis):
    texts = [send_report(lis_node, lis, verdict) for verdict in (None, None, "small", "large")]

    lis.parse_messages()
    assert [get_field(text, "OBR_25") for text in texts] == ["P", "P", "F", "C"]
    for text in texts:
        assert {read_field(segment, "OBX_11") for segment in list_segments(text, "OBX")} == {
            get_field(text, "OBR_25")
        }
    assert len({get_field(text, "OBR_3") for text in texts}) == 1
    assert len({get_field(text, "MSH_10") for text in texts}) == 4
    observations = read_observations(texts[-1])
    assert (observations["verdict"], observations["model_verdict"]) == ("large", "small")
    assert [get_field(text, "OBX_16") for text in texts[1:3]] == ["", "^Test^Pathologist"]


def test_lis_result_on_wrong_patient_is_withdrawn_and_issued_under_new_order(lis_node, lis):
    report = queue_report(lis_node, "small")
    wait_until_drained(lis_node)
    send_report(lis_node, lis, "small", PatientID="P-8")
    queue_withdrawal(lis_node, report)

    assert wait_until_drained(lis_node) == ["delivered"] * 3
    lis.parse_messages()
    original, reissued, withdrawal = lis.texts
    assert [get_field(text, "PID_3") for text in lis.texts] == ["P-7^^^LAB", "P-8^^^LAB", "P-7^^^LAB"]
    assert get_field(original, "OBR_3") == get_field(withdrawal, "OBR_3") != get_field(reissued, "OBR_3")
    assert get_field(reissued, "OBR_25") == "F"
    assert {read_field(segment, "OBX_11") for segment in list_segments(withdrawal, "OBX")} == {"W"}
    assert read_observations(withdrawal) == dict.fromkeys(read_observations(original), '""')


def test_lis_message_that_would_overwrite_later_one_is_cancelled(lis_node, lis):
    report = queue_report(lis_node)
    wait_until_drained(lis_node)
    send_report(lis_node, lis, "large")
    with lis_node.database.begin_write_transaction() as session:
        outbox.requeue_delivery(session.scalars(select(Delivery).order_by(Delivery.id)).first())
    queue_withdrawal(lis_node, report)

    assert wait_until_drained(lis_node) == ["cancelled", "delivered", "cancelled"]
    assert [get_field(text, "OBR_25") for text in lis.texts] == ["P", "F"]


def test_lis_withdrawal_of_unsent_result_is_cancelled(lis_node, lis):
    queue_withdrawal(lis_node, make_minimal_dataset(uid.Comprehensive3DSRStorage, SLIDE, AccessionNumber=""))

    assert (wait_until_drained(lis_node), lis.texts) == (["cancelled"], [])


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text('|^~\\&"\r\n\x0b\x1c\x01 aFXø犬', min_size=1, max_size=20).filter(str.split))
@example("x\rOBX|1|TX|verdict||large\x1c\r")
@example('""')
@example("Bjørn 犬 \\F\\")
def test_lis_message_keeps_user_text_as_text(lis_node, lis, text):
    regions = [{"label": text, "verdict": "small"}] * 2
    received = send_report(lis_node, lis, summary={"regions": regions, "notes": [text]}, PatientID="P|7~8&")

    segments = [line.split("|") for line in received.strip("\r").split("\r")]
    assert [fields[0] for fields in segments] == ["MSH", "PID", "ORC", "OBR", "NTE", "NTE", *["OBX"] * 13]
    (label, _), note = (
        (fields[5] for fields in segments if fields[0] == "OBX" and "region_label" in fields[3]),
        segments[5][3],
    )
    assert decode_escapes(label) == decode_escapes(note) == " ".join(text.split())
    assert label != '""' and not set("^~&") & set(label)
    assert decode_escapes(segments[1][3].split("^")[0]) == "P|7~8&"


@pytest.mark.parametrize(
    ("response", "state", "failure_code"),
    [
        ("MSA|CA|{control_id}", "delivered", None),
        ("MSA|AA|another", "failed", "invalid-response"),
        ("ZZZ|no acknowledgment", "failed", "invalid-response"),
        ("MSA|AE|{control_id}", "failed", "ack-AE"),
        ("MSA|CR|{control_id}", "failed", "ack-CR"),
        ("MSA|AR|{control_id}\rERR|||203^Unsupported version id^HL70357|E", "failed", "ack-AR"),
        ("MSA|AR|{control_id}", "pending", "ack-AR"),
        ("MSA|CE|{control_id}", "pending", "ack-CE"),
    ],
)
def test_lis_delivery_state_follows_acknowledgment(lis_node, lis, response, state, failure_code):
    lis.response = response
    queue_report(lis_node)
    wait_until(
        lambda: (
            (row := lis_node.list_rows(Delivery)[0]).state != "pending"
            or row.attempt_count > 5
            or lis_node.skip_retry_delays()
        )
    )

    assert [(row.state, row.failure_code) for row in lis_node.list_rows(Delivery)] == [(state, failure_code)]
    assert len(set(lis.texts)) == 1  # every attempt is the same message


def test_lis_error_text_is_stored_but_not_logged(lis_node, lis, caplog):
    lis.response = "MSA|AE|{control_id}|Unknown: Doe\rERR|||204^Unknown key identifier|E||||No order for Rex"
    queue_report(lis_node)

    assert wait_until_drained(lis_node) == ["failed"]
    assert all(word in lis_node.list_rows(Delivery)[0].message for word in ("Doe", "Rex"))
    assert "AE" in caplog.text
    assert not any(word in caplog.text for word in ("Doe", "Rex"))


def test_lis_result_without_patient_id_is_not_sent(lis_node, lis):
    queue_report(lis_node, PatientID="")

    assert (wait_until_drained(lis_node), lis.texts) == (["failed"], [])
    assert lis_node.list_rows(Delivery)[0].failure_code == "no-patient-id"


def test_lis_without_response_times_out(start_node):
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        address = f"mllp://127.0.0.1:{silent_server.getsockname()[1]}"
        node = start_node(destinations={"lis": {"address": address, "timeout_s": 0.2}})
        node.finish_run([SLIDE], [], [])
        queue_report(node)

        assert wait_until(lambda: node.list_rows(Delivery)[0].failure_code) == "timeout"
        assert node.list_delivery_states() == ["pending"]


def test_lis_delivery_uses_tls(start_node, stack, certificates):
    server_tls = TlsSettings(certificate=certificates / "peer.pem", key=certificates / "peer.key")
    lis = stack.enter_context(run_lis(server_tls.create_server_context()))
    node = start_node(destinations={"lis": {"address": lis.address, "tls": {"ca": certificates / "ca.pem"}}})
    node.finish_run([SLIDE], [], [])

    assert get_field(send_report(node, lis), "OBR_25") == "P"


def test_check_destination_connects_to_lis_without_sending(lis):
    check_destination(Destination(address=lis.address), "US")
    with pytest.raises(PeerUnavailableError):
        check_destination(Destination(address=f"mllp://127.0.0.1:{find_free_port()}"), "US")
    assert lis.texts == []


def test_lis_destination_without_sr_output_is_rejected(start_node, lis):
    with pytest.raises(SettingsError, match='"sr"'):
        start_node(outputs=["seg"], destinations={"lis": lis.address})


def test_correct_withdraws_verified_result_from_lis_and_pacs_and_reissues_it(
    lis, stack, tmp_path, monkeypatch
):
    sop_classes = [uid.Comprehensive3DSRStorage, uid.KeyObjectSelectionDocumentStorage]
    pacs = stack.enter_context(MockPacs(tmp_path / "pacs", sop_classes=sop_classes))
    destinations = {
        "lis": lis.address,
        "pacs": {"address": pacs.address, "rejection_notes": True, "commitment": True},
    }
    service = stack.enter_context(InlineService(tmp_path / "data", monkeypatch, destinations=destinations))
    slide = make_phantom_slide(PatientID="WRONG")
    service.store_datasets(slide, make_roi_report(slide))
    service.run_until_idle()
    verify_verdict(service.database, 1, "Test^Pathologist", "small")
    service.run_until_idle()

    values = {"patient_id": "RIGHT", "patient_name": "Doe^Rex", "accession": "A-2"}
    correct_slide(service.database, service.settings, 1, values, "test", "Mislabeled", is_dry_run=False)
    service.run_until_idle()

    lis.parse_messages()
    statuses = [(get_field(text, "PID_3"), get_field(text, "OBX_11")) for text in lis.texts]
    assert sorted(statuses[2:]) == [("RIGHT", "P"), ("WRONG", "W")]
    assert statuses[:2] == [("WRONG", "P"), ("WRONG", "F")]
    final, withdrawal = lis.texts[1], lis.texts[statuses.index(("WRONG", "W"))]
    assert get_field(withdrawal, "OBR_3") == get_field(final, "OBR_3")
    assert read_observations(withdrawal) == dict.fromkeys(read_observations(final), '""')
    with service.database.open_read_session() as session:
        assert [row.state for row in session.scalars(select(Delivery).filter_by(run_id=None))] == [
            "delivered"
        ] * 2
