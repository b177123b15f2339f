"""Read with the dicomweb-client package, and compared with what was sent and what the PACS got."""

import numpy as np
import pytest
from dicomweb_client import DICOMwebClient
from pydicom import Dataset, uid
from requests import HTTPError

from tests.support.service import list_received_datasets, make_phantom_slide
from tests.support.slide_encodings import ENCODINGS
from tests.support.slides import TILE, list_frames, make_tissue
from tests.support.web import build_image_query


@pytest.fixture
def web(service):
    return DICOMwebClient(f"{service.url}/dicomweb", session=service.create_client())


def get_uids(dataset):
    return dataset.StudyInstanceUID, dataset.SeriesInstanceUID, dataset.SOPInstanceUID


def get_values(responses, keyword):
    return [Dataset.from_json(response)[keyword].value for response in responses]


def test_qido_study_lists_slide_roi_and_results(web, case):
    image, _ = case
    (study,) = map(Dataset.from_json, web.search_for_studies(search_filters={"PatientID": image.PatientID}))
    assert (study.StudyInstanceUID, study.PatientName) == (image.StudyInstanceUID, "Müller^Bello")
    assert study.ModalitiesInStudy == ["ANN", "DOC", "SEG", "SM", "SR"]
    assert study.NumberOfStudyRelatedInstances == 6

    series = web.search_for_series(image.StudyInstanceUID)
    assert sorted(get_values(series, "Modality")) == ["ANN", "DOC", "SEG", "SM", "SR", "SR"]
    slides = web.search_for_instances(
        image.StudyInstanceUID, search_filters={"Modality": "SM"}, fields=["ContainerIdentifier"]
    )
    assert get_values(slides, "ContainerIdentifier") == [image.ContainerIdentifier]
    instances = web.search_for_instances(search_filters={"SOPInstanceUID": image.SOPInstanceUID})
    assert get_values(instances, "NumberOfFrames") == [image.NumberOfFrames]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"PatientName": "MÜLLER*"}, True),
        ({"00100010": "m?ller^bello"}, True),
        ({"PatientName": "Müller"}, False),
        ({"PatientName": "%"}, False),
        ({"PatientName": "[A-Z]*"}, False),
        ({"StudyDate": "20260301-20260304"}, True),
        ({"StudyDate": "20260305-"}, False),
        ({"ModalitiesInStudy": "CT,SM"}, True),
        ({"ModalitiesInStudy": "CT"}, False),
        ({"PatientSex": "nobody states this"}, False),
    ],
    ids=str,
)
def test_qido_study_matching_follows_standard(web, case, filters, expected):
    assert (
        case[0].StudyInstanceUID
        in get_values(web.search_for_studies(search_filters=filters), "StudyInstanceUID")
    ) == expected


def test_qido_pages_concatenate_to_full_result(service, web, case):
    service.send_slide(make_phantom_slide())
    for search in web.search_for_studies, web.search_for_series:
        assert search(limit=1) + search(limit=1, offset=1) + search(offset=2) == search()


def test_wado_instances_equal_sent_and_delivered_instances(service, web, pacs, case):
    image, _ = case
    service.wait_until_idle()
    retrieved = {dataset.SOPInstanceUID: dataset for dataset in web.retrieve_study(image.StudyInstanceUID)}
    assert retrieved.pop(image.SOPInstanceUID).PixelData == image.PixelData
    assert len(retrieved) == 5
    for expected in list_received_datasets(pacs, image):
        assert retrieved[expected.SOPInstanceUID].to_json_dict() == expected.to_json_dict()
    assert web.retrieve_instance(*get_uids(image)).PixelData == image.PixelData


@pytest.mark.parametrize("output_type", ["ann", "pdf", "sr"])
def test_wado_metadata_and_bulk_data_rebuild_instance(service, web, pacs, case, output_type):
    service.wait_until_idle()
    (expected,) = list_received_datasets(pacs, case[0], output_type)
    (metadata,) = web.retrieve_series_metadata(*get_uids(expected)[:2])
    rebuilt = Dataset.from_json(metadata, lambda url: bytes(web.retrieve_bulkdata(url)[0]))
    del rebuilt.AvailableTransferSyntaxUID
    assert rebuilt.to_json_dict() == expected.to_json_dict()


@pytest.mark.parametrize(
    "media_types", [None, ("image/jpeg",), (("application/octet-stream", "*"),)], ids=str
)
def test_wado_frames_default_to_stored_encoding(web, case, media_types):
    image, _ = case
    stored = list_frames(image)
    assert web.retrieve_instance_frames(*get_uids(image), [4, 1], media_types) == [stored[3], stored[0]]


def test_wado_frames_for_octet_stream_are_decoded(service, web):
    image = ENCODINGS["cropped JPEG 2000 edges"](make_tissue(), 0.25)
    service.send_slide(image)
    (frame,) = web.retrieve_instance_frames(*get_uids(image), [4], ("application/octet-stream",))
    tile, edge = np.frombuffer(frame, np.uint8).reshape(TILE, TILE, 3), make_tissue()[:TILE, 3 * TILE :]
    assert np.array_equal(tile[:, : edge.shape[1]], edge)


def test_wado_missing_file_gives_404_until_resent(service, web):
    image = make_phantom_slide()
    slide = service.send_slide(image)

    def fetch_frame_and_tile():
        tile = service.create_client().get(f"/slides/{slide.id}/tiles/0/0", params=build_image_query(slide))
        return web.retrieve_instance_frames(*get_uids(image), [1]), tile.status_code, tile.content

    before = fetch_frame_and_tile()
    (service.data_dir / service.get_instance(image).path).unlink()
    response = service.create_client().get(f"/dicomweb/studies/{image.StudyInstanceUID}")
    assert response.status_code == 404 and "doctor --files" in response.json()["detail"]

    image.private_block(0x0009, "An archive", create=True).add_new(1, "LO", "Moves every frame")
    service.send_slide(image)
    service.wait_until_idle()
    assert fetch_frame_and_tile() == before


def test_wado_metadata_omits_malformed_value(service, web):
    image = make_phantom_slide()
    image.ImagedVolumeDepth = float("nan")
    service.send_slide(image)
    metadata = service.create_client().get(f"/dicomweb/studies/{image.StudyInstanceUID}/metadata")
    assert "NaN" not in metadata.text
    assert get_values(metadata.json(), "SOPInstanceUID") == [image.SOPInstanceUID]


def test_dicomweb_invalid_requests_give_error_statuses(service, web, case):
    image, _ = case
    study, series, instance = get_uids(image)
    url = f"/dicomweb/studies/{study}/series/{series}/instances/{instance}"
    statuses = {
        f"{url}/frames/0": 404,
        f"{url}/frames/5": 404,
        f"{url}/frames/one": 400,
        f"{url}/bulkdata/00100010/7/x": 404,
        f"/dicomweb/studies/1.2.3/series/{series}/instances/{instance}/metadata": 404,
        "/dicomweb/studies?limit=-1": 400,
        "/dicomweb/studies?Colour=red": 400,
    }
    assert {path: service.create_client().get(path).status_code for path in statuses} == statuses
    assert service.create_client().post("/dicomweb/studies").status_code == 405
    assert service.create_client().delete(url).status_code == 405
    with pytest.raises(HTTPError, match="406"):
        web.retrieve_instance(study, series, instance, (("application/dicom", uid.JPEG2000Lossless),))


@pytest.mark.parametrize("syntax", [uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K])
def test_wado_htj2k_frames_have_jphc_media_type(service, syntax):
    image = ENCODINGS["cropped JPEG 2000 edges"](make_tissue(), 0.25)
    image.file_meta.TransferSyntaxUID = syntax  # the frames are served without being decoded
    service.send_slide(image)
    path = "/dicomweb/studies/{}/series/{}/instances/{}/frames/1".format(*get_uids(image))
    response = service.create_client().get(path, headers={"Accept": 'multipart/related; type="image/jphc"'})
    assert f"Content-Type: image/jphc; transfer-syntax={syntax}".encode() in response.content
