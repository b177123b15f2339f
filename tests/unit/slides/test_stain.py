import pytest

from lymph_dicom.slides.factory import open_slide
from lymph_dicom.slides.stain import Stain, read_stain
from lymph_dicom.utils.dicom import build_dataset
from tests.support.slides import make_tiled_dataset, make_tissue, save_datasets


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("L26-0412", Stain.UNSTATED),
        ("L26 0412 A1", Stain.UNSTATED),
        ("CD20-0412", Stain.UNSTATED),
        ("PAS/2026/17", Stain.UNSTATED),
        ("Eosinophilic granuloma", Stain.UNSTATED),
        ("L26-0412 HE", Stain.HE),
        ("H&E, CD20 ordered", Stain.HE),
        ("L26-0412_CD20", Stain.CD20),
        ("S24-1187 A2 L26", Stain.CD20),
        ("anti-CD20", Stain.CD20),
        ("L26-0412 CD3", Stain.OTHER),
        ("S24-1187 CD138", Stain.OTHER),
        ("Ki-67", Stain.OTHER),
    ],
)
def test_read_stain_from_label_ignores_accession_numbers(label, expected):
    assert read_stain(build_dataset(ContainerIdentifier=label)) is expected


def test_open_slide_stain_prefers_preparation_step_to_description(tmp_path):
    dataset = make_tiled_dataset(make_tissue()[:9, :9], SeriesDescription="H&E")
    item = build_dataset(ConceptNameCodeSequence=[build_dataset(CodeValue="424361007")], TextValue="L26")
    step = build_dataset(SpecimenPreparationStepContentItemSequence=[item])
    dataset.SpecimenDescriptionSequence[0].SpecimenPreparationSequence = [step]
    assert open_slide(save_datasets(tmp_path, dataset)).stain is Stain.CD20
