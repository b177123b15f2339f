"""Each of the five analyses, from C-STORE to valid results in a PACS."""

import numpy as np
import pytest

from lymph_dicom.config.settings import Settings
from lymph_dicom.demo.mock_pacs import MockPacs
from lymph_dicom.demo.slide_writer import build_slide_dataset
from lymph_dicom.service.jobs.reprocessing import RunOverrides, reprocess_slide
from tests.support import environment, tissue_examples
from tests.support.service import ServiceProcess, list_received_datasets
from tests.support.tissue_examples import MOSAIC_MPP, MPP, make_cell_sheet, make_specimen_description
from tests.support.validators import extract_pdf_text, list_dciodvfy_errors, run_dsrdump

CALLED_AE = {
    "morphometry": "MORPHOMETRY",
    "round-cell": "ROUND_CELL",
    "mast-cell-grade": "MAST_CELL",
    "skin-tumour": "SKIN",
    "follicular-grade": "FOLLICULAR",
}


@pytest.fixture(scope="module")
def pacs(tmp_path_factory):
    with MockPacs(tmp_path_factory.mktemp("pacs")) as pacs:
        yield pacs


@pytest.fixture(scope="module")
def service(tmp_path_factory, pacs, trained):
    settings = {
        "models": {kind: trained(kind).model for kind in CALLED_AE},
        "routes": [{"called_ae": title, "analysis": kind} for kind, title in CALLED_AE.items()],
        "classify_without_roi": True,
        "other_ae_titles": list(CALLED_AE.values()),
    }
    with ServiceProcess(
        tmp_path_factory.mktemp("service"), pacs=pacs.address, quiet_period=0, **settings
    ) as service:
        yield service


def send_slides(service, kind, *images):
    service.send(*images, called_ae=CALLED_AE[kind])
    service.wait_until_idle()


def validate_outputs(service, pacs, image, kind, directory):
    """Check the delivered objects with dciodvfy, dcmtk and poppler; return the result and SEG labels."""
    run = service.list_runs(image)[-1]
    assert (run.state, run.analysis) == ("done", kind), run.message
    seg, sr, pdf = (list_received_datasets(pacs, image, output)[-1] for output in ("seg", "sr", "pdf"))
    for name, dataset in {"seg": seg, "sr": sr}.items():
        dataset.save_as(directory / name)
        assert list_dciodvfy_errors(directory / name) == []
    assert run.result.headline in run_dsrdump(directory / "sr")
    assert "not a diagnosis" in " ".join(extract_pdf_text(pdf.EncapsulatedDocument))
    assert run.result.verdict in [event.verdict for event in service.list_events(run_id=run.id)]
    assert seg.pixel_array.any()
    return run.result, [segment.SegmentLabel.lower() for segment in seg.SegmentSequence]


@pytest.mark.parametrize("kind", ["morphometry", "round-cell", "mast-cell-grade"])
def test_routed_slide_is_classified_and_delivered(service, pacs, tmp_path, kind):
    send_slides(
        service, kind, image := build_slide_dataset(np.tile(make_cell_sheet("large cell"), (2, 2, 1)), MPP)
    )

    result, segments = validate_outputs(service, pacs, image, kind, tmp_path)

    assert result.verdict == "large cell"
    assert any(("measured" if kind == "morphometry" else "large cell") in label for label in segments)


def test_skin_slide_delivers_tissue_map(service, pacs, tmp_path, data):
    send_slides(
        service,
        "skin-tumour",
        image := build_slide_dataset(tissue_examples.make_mosaic(data, "reactive", 9), MOSAIC_MPP),
    )

    result, segments = validate_outputs(service, pacs, image, "skin-tumour", tmp_path)

    assert result.classes == ["follicular-lymphoma", "reactive"]
    assert all(any(tissue in label for label in segments) for tissue in ("dermis", "tumour"))


@pytest.fixture(scope="module")
def node():
    return tissue_examples.make_lymph_node(rich=[0, 1])


def make_slide_pair(node):
    he = build_slide_dataset(
        node,
        MPP,
        ContainerIdentifier="HE",
        SpecimenDescriptionSequence=make_specimen_description("H&E", "A1"),
    )
    identity = {"StudyInstanceUID": he.StudyInstanceUID, "ContainerIdentifier": "IHC"}
    return he, build_slide_dataset(
        tissue_examples.make_cd20_section(),
        4,
        SpecimenDescriptionSequence=make_specimen_description("CD20", "A1"),
        **identity,
    )


@pytest.mark.parametrize("order", [1, -1])
def test_he_and_cd20_slides_pair_in_either_order(service, pacs, tmp_path, node, order):
    he, cd20 = make_slide_pair(node)
    first, second = (he, cd20)[::order]
    send_slides(service, "follicular-grade", first)
    assert service.list_runs(first) == []

    send_slides(service, "follicular-grade", second)

    result, _ = validate_outputs(service, pacs, he, "follicular-grade", tmp_path)
    assert result.verdict == "high risk"
    assert service.list_runs(cd20) == []


def test_reprocess_with_counts_adds_who_grade(service, pacs, tmp_path, node):
    he, cd20 = make_slide_pair(node)
    send_slides(service, "follicular-grade", he, cd20)
    settings = Settings(data_dir=service.data_dir, models=service.settings["models"])

    reprocess_slide(
        service.database,
        settings,
        service.find_slide(he).id,
        "ada",
        RunOverrides(parameters={"centroblast_counts": [20] * 10}),
    )
    service.wait_until_idle()

    result, _ = validate_outputs(service, pacs, he, "follicular-grade", tmp_path)
    assert result.headline.startswith(
        "WHO grade 3, from the entered counts (mean 20.0); from the image: high risk"
    )


def test_serve_without_required_model_exits_with_training_command(tmp_path):
    (tmp_path / "settings.toml").write_text('analysis = "round-cell"\nhttp_port = 0')
    command = ["serve", "--config", tmp_path / "settings.toml", "--data-dir", tmp_path / "data"]

    stderr = environment.run_cli(
        *command, "--port", environment.find_free_port(), status=1, timeout=120
    ).stderr

    assert "lymph-dicom train round-cell MANIFEST --out DIR" in stderr
