import pytest
from pydicom import Dataset

from lymph_dicom.slides.factory import open_slide
from lymph_dicom.slides.species import normalize_species
from tests.support.slides import make_tiled_dataset, make_tissue, save_datasets


@pytest.mark.parametrize(
    ("species", "texts"),
    [
        (
            "dog",
            [
                "DOG",
                " Canine species ",
                "Canis lupus familiaris",
                "Hündin",
                "Cão",
                "собака",
                "犬",
                "Dog (Beagle)",
            ],
        ),
        ("cat", ["Felis catus (organism)", "Domestic cat", "Katze, EKH", "kočka", "ネコ", "고양이"]),
        ("human", ["Homo sapiens", "Mensch"]),
    ],
)
def test_normalize_species_known_name_returns_species(species, texts):
    assert {normalize_species(text) for text in texts} == {species}


@pytest.mark.parametrize("text", ["Horse", "Prairie dog", "Cattle", "Canis lupus", "Meerkatze", "dog/cat"])
def test_normalize_species_other_text_is_unchanged(text):
    assert normalize_species(text) == text


@pytest.mark.parametrize(
    ("code", "description", "species"),
    [
        (None, None, None),
        (None, "unknown", None),
        (("448771007", "?"), None, "dog"),
        (("388626009", "?"), "EKH", "cat"),
        (("0", "Felis catus"), None, "cat"),
        (("35354009", "Equus caballus"), None, "Equus caballus"),
        (("448771007", "Dog"), "Katze", "cat or dog"),
    ],
)
def test_read_species_uses_code_and_description(tmp_path, code, description, species):
    dataset = make_tiled_dataset(make_tissue()[:9, :9], PatientSpeciesDescription=description)
    if code:
        dataset.PatientSpeciesCodeSequence = [item := Dataset()]
        item.CodeValue, item.CodeMeaning = code
    assert open_slide([save_datasets(tmp_path, dataset)]).species == species
