"""Corrupt, unsupported or oversized DICOM input raises an error, and is never read as background."""

import random
from contextlib import suppress

import pytest
from pydicom import uid

from lymph_dicom.demo.slide_writer import encode_tile
from lymph_dicom.errors import SlideError
from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.slides.errors import (
    AmbiguousSlideError,
    CorruptSlideError,
    IncompleteSlideError,
    NotASlideError,
    SlideLimitError,
    UnsupportedFormatError,
)
from lymph_dicom.slides.factory import open_slide
from tests.support.slide_encodings import write_encoded_slide
from tests.support.slides import (
    JPEG,
    TILE,
    list_frames,
    make_concatenation,
    make_stacked_dataset,
    make_tiled_dataset,
    make_tissue,
    read_base_level,
    replace_frames,
    save_datasets,
    select_frames,
)


@pytest.mark.parametrize("fraction", [0.001, 0.01, 0.5, 0.999])
@pytest.mark.parametrize("encoding", ["raw", "JPEG", "empty offset table", "sparse, undefined lengths"])
def test_read_region_truncated_file_raises(tmp_path, encoding, fraction):
    path = write_encoded_slide(tmp_path, encoding, make_tissue()) / "0.dcm"
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * fraction)])
    with pytest.raises((CorruptSlideError, UnsupportedFormatError), match=r"0\.dcm"):
        read_base_level(path)


@pytest.mark.parametrize("syntax", [JPEG, uid.JPEG2000Lossless, uid.JPEGLSLossless])
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda frame: frame[: len(frame) // 2],
        lambda frame: frame[: len(frame) // 2] + b"\xff\xd9",
        lambda _: bytes(200),
    ],
    ids=["cut", "cut and closed", "zeroed"],
)
def test_read_region_undecodable_frame_raises_only_if_needed(tmp_path, syntax, corrupt):
    dataset = make_tiled_dataset(make_tissue(), syntax=syntax)
    frames = list_frames(dataset)
    frames[5] = corrupt(frames[5])
    slide = open_slide([save_datasets(tmp_path, replace_frames(dataset, frames))])
    assert slide.read_region(PixelBox(0, 0, TILE, TILE), 0.25).std() > 10
    with pytest.raises(CorruptSlideError, match="frame 6"):
        slide.read_region(PixelBox(TILE, TILE, 10, 10), 0.25)


@pytest.mark.parametrize("side", [100, 200])
def test_read_region_wrong_frame_size_raises(tmp_path, side):
    dataset = make_tiled_dataset(make_tissue(), syntax=JPEG)
    frames = [encode_tile(make_tissue()[:side, :side], JPEG), *list_frames(dataset)[1:]]
    with pytest.raises(CorruptSlideError, match=f"{side} × {side}"):
        read_base_level(save_datasets(tmp_path, replace_frames(dataset, frames)))


def test_read_region_missing_fragment_raises(tmp_path):
    dataset = make_tiled_dataset(make_tissue(), syntax=JPEG)
    replace_frames(dataset, list_frames(dataset)[1:], has_bot=False).NumberOfFrames = 12
    with pytest.raises(CorruptSlideError, match=r"11 .* 12"):
        read_base_level(save_datasets(tmp_path, dataset))


def test_open_slide_too_few_frames_raises(tmp_path):
    with pytest.raises(IncompleteSlideError, match=r"11 .* 12"):
        open_slide([save_datasets(tmp_path, select_frames(make_tiled_dataset(make_tissue()), range(11)))])


def test_open_slide_too_many_frames_raises(tmp_path):
    with pytest.raises(AmbiguousSlideError, match=r"12 .* 9"):
        open_slide(
            [save_datasets(tmp_path, make_tiled_dataset(make_tissue(), TotalPixelMatrixColumns=3 * TILE))]
        )


@pytest.mark.parametrize("missing_index", [0, 1, 2])
@pytest.mark.parametrize(
    ("options", "counted"),
    [({}, False), ({"sparse": True}, True), ({"sparse": True, "DimensionOrganizationType": None}, False)],
)
def test_open_slide_missing_concatenation_part_raises(tmp_path, options, counted, missing_index):
    parts = make_concatenation(make_tiled_dataset(make_tissue(), **options), counted=counted)
    del parts[missing_index]
    with pytest.raises(IncompleteSlideError):
        open_slide([save_datasets(tmp_path, *parts)])


def test_open_slide_open_ended_concatenation_adds_note(tmp_path):
    parts = make_concatenation(make_tiled_dataset(make_tissue(), sparse=True), counted=False)
    assert len(open_slide([save_datasets(tmp_path, *parts[:2])]).notes) == 1


def test_open_slide_missing_frame_positions_raises(tmp_path):
    no_positions = make_tiled_dataset(make_tissue(), DimensionOrganizationType=None)
    one_missing = make_tiled_dataset(make_tissue(), sparse=True)
    del one_missing.PerFrameFunctionalGroupsSequence[3].PlanePositionSlideSequence
    for number, dataset in enumerate([no_positions, one_missing]):
        with pytest.raises(AmbiguousSlideError, match="TILED_FULL"):
            open_slide([save_datasets(tmp_path / str(number), dataset)])


@pytest.mark.parametrize(
    ("attributes", "error_type", "value"),
    [
        (
            {"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2"},
            UnsupportedFormatError,
            "MONOCHROME2",
        ),
        ({"BitsAllocated": 16}, UnsupportedFormatError, "16-bit RGB"),
        ({"PhotometricInterpretation": "CMYK"}, UnsupportedFormatError, "CMYK"),
        ({"Rows": 0}, CorruptSlideError, "Rows"),
        ({"Rows": 100}, CorruptSlideError, "pixel data"),
        ({"PixelData": None}, CorruptSlideError, "pixel data"),
        ({"SOPClassUID": uid.CTImageStorage}, NotASlideError, "CT Image"),
        ({"Rows": 9000, "Columns": 9000}, SlideLimitError, "9,000.*8,192"),
        ({"NumberOfFrames": 2_000_000_000}, SlideLimitError, "2,000,000,000"),
        (
            {"TotalPixelMatrixColumns": 4 * 10**9, "sparse": True},
            SlideLimitError,
            "4,000,000,000.*2,000,000",
        ),
    ],
)
def test_read_region_invalid_header_raises(tmp_path, attributes, error_type, value):
    with pytest.raises(error_type, match=value):
        read_base_level(
            save_datasets(tmp_path, make_tiled_dataset(make_tissue()[:100, :100], **attributes)) / "0.dcm"
        )


def test_open_slide_too_many_focal_planes_raises(tmp_path):
    with pytest.raises(SlideLimitError, match=r"101.*100"):
        open_slide(
            [save_datasets(tmp_path, make_stacked_dataset([make_tissue()[:9, :9]] * 101, 0.25, sparse=False))]
        )


@pytest.mark.parametrize("syntax", [uid.MPEG2MPML, uid.DeflatedExplicitVRLittleEndian])
def test_open_slide_unsupported_transfer_syntax_raises(tmp_path, syntax):
    dataset = make_tiled_dataset(make_tissue())
    with pytest.raises(UnsupportedFormatError, match=syntax.name[:12]):
        open_slide([save_datasets(tmp_path, replace_frames(dataset, list_frames(dataset), syntax))])


def test_read_region_changed_file_raises(tmp_path):
    slide = open_slide([save_datasets(tmp_path, make_tiled_dataset(make_tissue()))])
    make_tiled_dataset(make_tissue(), syntax=JPEG).save_as(tmp_path / "0.dcm", enforce_file_format=True)
    with pytest.raises(CorruptSlideError, match="changed"):
        slide.read_region(PixelBox(0, 0, 10, 10), 0.25)


@pytest.mark.filterwarnings("ignore")
def test_read_region_fuzzed_header_raises_only_slide_error(tmp_path):
    path = (
        save_datasets(tmp_path, make_tiled_dataset(make_tissue()[:150, :150], sparse=True, syntax=JPEG))
        / "0.dcm"
    )
    content, rng, read = path.read_bytes(), random.Random(0), 0
    for _ in range(400):
        corrupted = bytearray(content)
        corrupted[rng.randrange(132, content.index(b"\xff\xd8\xff") + 200)] = rng.choice(
            [0, 255, rng.randrange(256)]
        )
        path.write_bytes(corrupted)
        with suppress(SlideError):
            read += open_slide([path]).read_region(PixelBox(0, 0, 150, 150), 0.25).shape == (150, 150, 3)
    assert 50 < read < 390
