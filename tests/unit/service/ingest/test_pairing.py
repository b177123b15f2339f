"""Which CD20 slide an H&E slide gets, from the headers of a case's slides."""

import numpy as np
import pytest

from db.models import Case, Instance, Slide
from db.states import InstanceType
from lymph_dicom.demo.slide_writer import write_slide
from lymph_dicom.service.ingest.pairing import AmbiguousPairError, find_companion_slide, is_cd20
from tests.support.tissue_examples import make_specimen_description

HE = "hematoxylin stain, water soluble eosin stain"


@pytest.fixture
def add_slide(tmp_path):
    case = Case(study_uid="1.2.3")

    def add_slide(container_id, stain=None, block=None, **attributes):
        number = len(case.slides) + 1
        attributes |= {
            "ContainerIdentifier": container_id,
            "SpecimenDescriptionSequence": make_specimen_description(stain, block),
        }
        write_slide(tmp_path / f"{number}.dcm", np.zeros((8, 8, 3), np.uint8), 0.5, **attributes)
        image = Instance(kind=InstanceType.IMAGE, path=f"{number}.dcm")
        return Slide(id=number, case=case, container_id=container_id, instances=[image])

    return add_slide


@pytest.mark.parametrize(
    ("stain", "attributes", "expected"),
    [
        ("hematoxylin, anti-CD20 (L26)", {}, True),
        (None, {"SeriesDescription": "IHC cd 20"}, True),
        (None, {"ContainerDescription": "A1_CD-20"}, True),
        (None, {"SeriesDescription": "H&E, CD20 on order"}, False),
        (None, {"SeriesDescription": "CD200"}, False),
        (HE, {"SeriesDescription": "CD20 panel"}, False),
        (None, {"SeriesDescription": "L26-0412"}, False),
        (None, {}, False),
    ],
)
def test_is_cd20_reads_preparation_steps_before_descriptions(
    add_slide, tmp_path, stain, attributes, expected
):
    assert is_cd20(add_slide("L26-0412", stain, **attributes), tmp_path) == expected


def test_find_companion_slide_matches_block(add_slide, tmp_path):
    first, cd20_of_second = add_slide("S1", HE, "A1"), add_slide("S2", "CD20", "A2")
    second, third, cd20_of_first = (
        add_slide("S3", HE, "a2 "),
        add_slide("S4", HE, "A3"),
        add_slide("S5", "CD20", "A1"),
    )

    assert [find_companion_slide(slide, tmp_path) for slide in (first, second, third)] == [
        cd20_of_first,
        cd20_of_second,
        None,
    ]


def test_find_companion_slide_unique_pair_needs_no_block(add_slide, tmp_path):
    add_slide("S1"), add_slide("S2", "CD20"), add_slide("S3", "CD3")
    rescan, cd20_rescan = add_slide("S1"), add_slide("S2", "CD20")

    assert find_companion_slide(rescan, tmp_path) is cd20_rescan


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ([("S2", "CD20", "A1"), ("S3", "CD20", "A1")], "S2 and S3"),
        ([("S2", "CD20"), ("S3", "CD20")], "S2 and S3"),
        ([("S2", "CD20"), ("S3", HE, "A2")], "S2.*S3"),
    ],
)
def test_find_companion_slide_ambiguous_pair_raises(add_slide, tmp_path, others, message):
    slide = add_slide("S1", HE, "A1")
    for other in others:
        add_slide(*other)

    with pytest.raises(AmbiguousPairError, match=message):
        find_companion_slide(slide, tmp_path)
