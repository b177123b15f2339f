"""Routes choose the analysis and the destinations, or skip a slide."""

import pytest
from pydicom import Dataset

from db.models import Instance, Slide
from db.types import get_utc_now
from lymph_dicom.demo.mock_pacs import MockPacs
from tests.support.environment import wait_until
from tests.support.service import ServiceProcess, list_received_datasets, make_phantom_slide, make_roi_report


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    with MockPacs(tmp_path_factory.mktemp("archive")) as archive:
        yield archive


@pytest.fixture(scope="module")
def service(tmp_path_factory, pacs, archive):
    routes = [
        {"name": "not H&E", "attributes": {"TextValue": "CD* [DAB]"}, "skip": True},
        {"attributes": {"StudyDescription": "trial"}, "destinations": ["pacs"]},
        {"called_ae": "WHO", "profile": "who", "destinations": ["pacs"]},
        {
            "calling_ae": "haem?",
            "attributes": {"StudyDescription": "*lymph*"},
            "classify_without_roi": True,
            "wait_for_roi": False,
        },
    ]
    with ServiceProcess(
        tmp_path_factory.mktemp("routing"),
        pacs=pacs.address,
        destinations={"archive": {"address": archive.address, "outputs": ["sr"], "send_source": True}},
        outputs=["seg", "sr"],
        other_ae_titles=["WHO"],
        routes=routes,
        wait_for_roi=True,
        quiet_period=0,
    ) as service:
        yield service


def list_modalities(pacs, image):
    return sorted(dataset.Modality for dataset in list_received_datasets(pacs, image))


def test_default_route_sends_enabled_outputs_to_each_destination(service, pacs, archive):
    image = make_phantom_slide()
    service.send(image, make_roi_report(image))
    service.wait_until_idle()

    assert service.list_runs(image)[0].result.profile == "default"
    assert list_modalities(pacs, image) == ["SEG", "SR"]
    assert list_modalities(archive, image) == ["SM", "SR", "SR"]


def test_called_ae_route_selects_profile_and_destinations(service, pacs, archive):
    image = make_phantom_slide()
    service.send(image, make_roi_report(image), called_ae="WHO")
    service.wait_until_idle()

    (run,) = service.list_runs(image)
    assert (run.result.profile, run.result.verdict) == ("who", "intermediate")
    assert (list_modalities(pacs, image), list_modalities(archive, image)) == (["SEG", "SR"], [])


def test_forwarding_roi_of_purged_slide_follows_route(service, archive):
    image = make_phantom_slide(StudyDescription="trial")
    service.send(image, make_roi_report(image))
    service.wait_until_idle()
    instance = service.get_instance(image)
    with service.database.begin_write_transaction() as session:
        session.get_one(Instance, instance.id).purged_at = session.get_one(
            Slide, instance.slide_id
        ).purged_at = get_utc_now()
    service.send(make_roi_report(image, (4, 4, 60, 60)))
    service.wait_until_idle()

    assert list_modalities(archive, image) == []


def test_nested_attribute_route_skips_slide_but_forwards_it(service, pacs, archive):
    image, step, stain = make_phantom_slide(), Dataset(), Dataset()
    stain.TextValue = "cd20 [DAB]"
    step.SpecimenPreparationStepContentItemSequence = [stain]
    image.SpecimenDescriptionSequence[0].SpecimenPreparationSequence = [step]
    service.send(image, make_roi_report(image))
    service.wait_until_idle()

    slide = service.find_slide(image)
    assert (slide.state, slide.message, slide.runs) == ("skipped", "Route not H&E skips the slide.", [])
    assert (list_modalities(pacs, image), list_modalities(archive, image)) == ([], ["SM", "SR"])


@pytest.mark.parametrize(
    ("calling_ae", "description", "verdicts"),
    [("HAEM1", "Lymph node", ["large"]), ("HAEM1", "Skin", []), ("HAEM12", "Lymph node", [])],
)
def test_route_applies_only_if_all_conditions_match(service, calling_ae, description, verdicts):
    service.send(image := make_phantom_slide(StudyDescription=description), calling_ae=calling_ae)
    service.wait_until_idle()

    slide = service.find_slide(image)
    assert [run.result.verdict for run in slide.runs] == verdicts
    assert slide.message == ("" if verdicts else "The slide waits for an ROI.")


def test_forwarding_unresolved_route_sends_nothing(tmp_path, pacs, archive):
    with ServiceProcess(
        tmp_path,
        pacs={"address": pacs.address, "send_source": True},
        destinations={"archive": {"address": archive.address, "send_source": True}},
        other_ae_titles=["TRIAL"],
        routes=[{"called_ae": "TRIAL", "destinations": ["pacs"]}],
    ) as service:
        service.send(image := make_phantom_slide())
        wait_until(lambda: (slide := service.find_slide(image)) and slide.state == "settling")
        service.send(make_roi_report(image), called_ae="TRIAL")
        service.wait_until_idle()

    assert "SM" in list_modalities(pacs, image)
    assert list_modalities(archive, image) == []
