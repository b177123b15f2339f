"""Grouping of instances into slides, and the slide that a file or a directory selects."""

import pytest
from pydicom import uid

from lymph_dicom.errors import SlideError
from lymph_dicom.slides.dicom.instances import group_slides, list_complete_levels, read_instance_header
from lymph_dicom.slides.errors import (
    AmbiguousSlideError,
    CorruptSlideError,
    IncompleteSlideError,
    NotASlideError,
)
from lymph_dicom.slides.factory import open_slide
from tests.support.slide_encodings import write_encoded_slide
from tests.support.slides import (
    downsample_by_two,
    make_concatenation,
    make_tiled_dataset,
    make_tissue,
    read_base_level,
    save_datasets,
)

NEW_SCAN = {"SeriesInstanceUID": "2.25.10", "FrameOfReferenceUID": "2.25.11"}


def read_instances(directory):
    return [read_instance_header(path) for path in sorted(directory.iterdir())]


def make_two_levels(base_options=None, **options):
    base = make_tiled_dataset(make_tissue(), **base_options or {})
    return base, make_tiled_dataset(downsample_by_two(make_tissue()), 0.5, like=base, **options)


@pytest.mark.parametrize(
    ("differences", "slide_count"),
    [
        ({"SeriesInstanceUID": "2.25.10"}, 1),
        ({"FrameOfReferenceUID": "2.25.11"}, 1),
        (NEW_SCAN | {"PyramidUID": "2.25.1"}, 1),
        (NEW_SCAN, 2),
        ({"PatientID": "OTHER"}, 2),
        ({"PatientName": "Other^Patient"}, 2),
        ({"ContainerIdentifier": "SLIDE-2"}, 2),
        ({"StudyInstanceUID": "2.25.12"}, 2),
    ],
    ids=str,
)
def test_group_slides_joins_by_scan_uids_within_one_patient(tmp_path, differences, slide_count):
    save_datasets(tmp_path, *make_two_levels({"PyramidUID": "2.25.1"}, **differences))
    assert len(group_slides(read_instances(tmp_path))) == slide_count


def test_group_slides_late_instance_merges_two_groups(tmp_path):
    base, half = make_two_levels(**NEW_SCAN)
    bridge = make_tiled_dataset(
        make_tissue(), like=base, flavor="LABEL", SeriesInstanceUID=half.SeriesInstanceUID
    )
    assert [
        len(scan) for scan in group_slides(read_instances(save_datasets(tmp_path, base, half, bridge)))
    ] == [3]


def test_list_complete_levels_omits_partial_and_label_images(tmp_path):
    base, half = make_two_levels()
    label = make_tiled_dataset(make_tissue(), like=base, flavor="LABEL")
    *early, last = read_instances(save_datasets(tmp_path, label, half, *make_concatenation(base)))

    def list_level_shapes(instances):
        return [(level[0].width, len(level)) for level in list_complete_levels(instances)]

    assert list_level_shapes([*early, *early]) == [(210, 1)]
    assert list_level_shapes([last, *early]) == [(420, 3), (210, 1)]


def test_open_slide_incomplete_base_level_raises(tmp_path):
    base, half = make_two_levels()
    with pytest.raises(IncompleteSlideError, match="2 of its 3"):
        open_slide([save_datasets(tmp_path, half, *make_concatenation(base)[:2])])


def test_open_slide_directory_of_several_slides_raises(tmp_path):
    first = make_tiled_dataset(make_tissue())
    save_datasets(
        tmp_path,
        first,
        make_tiled_dataset(make_tissue(seed=1), like=first, ContainerIdentifier="SLIDE-2", **NEW_SCAN),
    )
    with pytest.raises(AmbiguousSlideError, match=r"0\.dcm.*SLIDE-1.*1\.dcm.*SLIDE-2"):
        open_slide([tmp_path])
    assert (read_base_level(tmp_path / "1.dcm") == make_tissue(seed=1)).all()


@pytest.mark.parametrize(
    "difference", [{"origin_mm": (0.01, 0.01)}, {"FrameOfReferenceUID": "2.25.11"}, {}], ids=str
)
def test_open_slide_two_images_at_one_scale_raises(tmp_path, difference):
    first = make_tiled_dataset(make_tissue())
    save_datasets(tmp_path, first, make_tiled_dataset(make_tissue(seed=1), like=first, **difference))
    with pytest.raises(AmbiguousSlideError, match=r"[01]\.dcm, [01]\.dcm"):
        open_slide([tmp_path])
    assert (read_base_level(tmp_path / "1.dcm") == make_tissue(seed=1)).all()


@pytest.mark.parametrize(("encoding", "file"), [("concatenation", "1.dcm"), ("several series", "3.dcm")])
def test_open_slide_one_file_opens_whole_scan(tmp_path, encoding, file):
    assert (
        read_base_level(write_encoded_slide(tmp_path, encoding, make_tissue()) / file) == make_tissue()
    ).all()


def test_open_slide_finer_sibling_of_other_area_is_ignored(tmp_path):
    named = make_tiled_dataset(make_tissue(), 0.5)
    save_datasets(
        tmp_path, named, make_tiled_dataset(make_tissue(seed=1), 0.25, like=named, origin_mm=(9, 9))
    )
    assert (read_base_level(tmp_path / "0.dcm") == make_tissue()).all()


def test_open_slide_without_sibling_files_opens_one_level(tmp_path):
    save_datasets(tmp_path, *make_two_levels())
    assert [
        level.mpp_x for level in open_slide([tmp_path / "1.dcm"], include_sibling_files=False).levels
    ] == [0.5]


@pytest.mark.parametrize("flavor", ["LABEL", "OVERVIEW", "THUMBNAIL"])
def test_open_slide_only_associated_image_raises(tmp_path, flavor):
    with pytest.raises(NotASlideError, match=flavor.lower()):
        open_slide([save_datasets(tmp_path, make_tiled_dataset(make_tissue(), flavor=flavor))])


def test_open_slide_directory_skips_other_files_but_not_corrupt_level(tmp_path):
    base, half = make_two_levels()
    directory = save_datasets(
        tmp_path / "series",
        base,
        half,
        make_tiled_dataset(make_tissue(), SOPClassUID=uid.SegmentationStorage),
    )
    (directory / "notes.txt").write_text("Rex, left popliteal node")
    assert len(open_slide([tmp_path]).levels) == 2
    (directory / "0.dcm").write_bytes((directory / "0.dcm").read_bytes()[:900])
    with pytest.raises(CorruptSlideError, match=r"0\.dcm"):
        open_slide([tmp_path])


def test_open_slide_empty_directory_or_missing_path_raises(tmp_path):
    with pytest.raises(NotASlideError):
        open_slide([tmp_path])
    with pytest.raises(SlideError, match=r"lost\.svs.*No such file"):
        open_slide([tmp_path / "lost.svs"])


@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        ("ISO_IR 100", "Müller^Jürgen"),
        ("ISO_IR 101", "Wałęsa^Żaneta"),
        ("ISO_IR 144", "Иванов^Шарик"),
        ("ISO_IR 126", "Διονυσιος"),
        ("ISO_IR 192", "Nguyễn^小白"),
        ("GB18030", "王^小东"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎"),
        (["", "ISO 2022 IR 149"], "Hong^Gildong=洪^吉洞"),
    ],
)
def test_read_instance_header_decodes_character_set(tmp_path, character_set, name):
    save_datasets(
        tmp_path,
        make_tiled_dataset(
            make_tissue()[:9, :9], sparse=True, SpecificCharacterSet=character_set, PatientName=name
        ),
    )
    assert read_instance_header(tmp_path / "0.dcm").patient_name == name
    assert open_slide([tmp_path]).levels[0].headers[0].PatientName == name
