"""Every encoding of an image decodes to the same pixels."""

from functools import partial

import imagecodecs
import numpy as np
import pytest
from pydicom import uid

from lymph_dicom.demo.slide_writer import encode_tile
from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.slides.errors import AmbiguousSlideError
from lymph_dicom.slides.factory import open_slide
from tests.support.slide_encodings import LOSSLESS_ENCODINGS, LOSSY_ENCODINGS, write_encoded_slide
from tests.support.slides import (
    JPEG,
    RAW,
    TILE,
    encode_unmarked_jpeg,
    encode_with_pillow,
    list_frames,
    make_encoded_dataset,
    make_tiled_dataset,
    make_tissue,
    measure_difference,
    read_base_level,
    replace_frames,
    save_datasets,
    select_frames,
    to_ycbcr,
)

JPEG_LOSS = 4


@pytest.mark.parametrize("encoding", LOSSLESS_ENCODINGS)
def test_read_region_lossless_encoding_returns_exact_pixels(tmp_path, encoding):
    assert np.array_equal(
        read_base_level(write_encoded_slide(tmp_path, encoding, make_tissue())), make_tissue()
    )


@pytest.mark.parametrize("encoding", LOSSY_ENCODINGS)
def test_read_region_lossy_encoding_stays_within_jpeg_loss(tmp_path, encoding):
    assert (
        measure_difference(
            read_base_level(write_encoded_slide(tmp_path, encoding, make_tissue())), make_tissue()
        )
        < JPEG_LOSS
    )


@pytest.mark.parametrize(
    ("encoding", "note"),
    [
        ("focal planes", "3 focal planes; the sharpest (number 3)"),
        ("sparse focal planes", "3 focal planes; the sharpest (number 3)"),
        ("optical paths", "2 optical paths; the first in bright field (path 1)"),
        ("sparse optical paths", "2 optical paths; the first in bright field (path 1)"),
    ],
)
def test_open_slide_selected_plane_or_path_is_noted(tmp_path, encoding, note):
    (actual_note,) = open_slide([write_encoded_slide(tmp_path, encoding, make_tissue())]).notes
    assert note in actual_note


def test_read_region_jpeg_xl_labeled_ycbcr_returns_rgb(tmp_path):
    # pydicom cannot write the JPEG XL syntax, so a UID of the same length is replaced in the file.
    encode = partial(imagecodecs.jpegxl_encode, lossless=True, effort=1)
    dataset = make_encoded_dataset(make_tissue(), 0.25, encode, uid.HTJ2K, "YBR_FULL")
    path = save_datasets(tmp_path, dataset) / "0.dcm"
    path.write_bytes(path.read_bytes().replace(uid.HTJ2K.encode(), b"1.2.840.10008.1.2.4.110"))
    assert np.array_equal(read_base_level(path), make_tissue())


def test_open_slide_tilted_section_is_one_plane(tmp_path):
    dataset = make_tiled_dataset(make_tissue(), sparse=True)
    for index, groups in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        groups.PlanePositionSlideSequence[0].ZOffsetInSlideCoordinateSystem = index
    assert np.array_equal(read_base_level(save_datasets(tmp_path, dataset)), make_tissue())
    assert not open_slide([tmp_path]).notes


def test_read_region_absent_sparse_tile_is_white(tmp_path):
    save_datasets(tmp_path, select_frames(make_tiled_dataset(make_tissue(), sparse=True), [0, *range(2, 12)]))
    expected = make_tissue().copy()
    expected[:TILE, TILE : 2 * TILE] = 255
    assert np.array_equal(read_base_level(tmp_path), expected)
    assert (open_slide([tmp_path]).read_region(PixelBox(TILE, 0, 50, 50), 0.25) == 255).all()


def test_find_frame_corner_px_works_after_header_is_parsed(tmp_path):
    dataset = select_frames(make_tiled_dataset(make_tissue(), sparse=True), [6, 1])
    level = open_slide([save_datasets(tmp_path, dataset)]).levels[0]
    assert len(level.headers[0].PerFrameFunctionalGroupsSequence) == 2
    corners = [level.find_frame_corner_px(dataset.SOPInstanceUID, number) for number in range(4)]
    assert corners == [None, (2 * TILE, TILE), (TILE, 0), None]


def encode_jpeg_2000(tile, mct=0):
    return encode_with_pillow(tile, format="JPEG2000", no_jp2=True, mct=mct)


STREAMS = {
    "subsampled YCbCr JPEG": (JPEG, partial(encode_tile, syntax=JPEG)),
    "full YCbCr JPEG": (JPEG, partial(encode_with_pillow, format="JPEG", quality=95, subsampling=0)),
    "marked RGB JPEG": (JPEG, partial(encode_with_pillow, format="JPEG", quality=95, keep_rgb=True)),
    "unmarked RGB JPEG": (JPEG, partial(encode_unmarked_jpeg, keep_rgb=True)),
    "unmarked YCbCr JPEG": (JPEG, partial(encode_unmarked_jpeg, keep_rgb=False)),
    "transformed JPEG 2000": (uid.JPEG2000Lossless, partial(encode_jpeg_2000, mct=1)),
    "RGB JPEG 2000": (uid.JPEG2000Lossless, encode_jpeg_2000),
    "YCbCr JPEG 2000": (uid.JPEG2000Lossless, lambda tile: encode_jpeg_2000(to_ycbcr(tile))),
}


@pytest.mark.parametrize("label", ["RGB", "YBR_FULL_422", "YBR_ICT"])
@pytest.mark.parametrize("stream", STREAMS)
def test_read_region_any_photometric_label_returns_correct_colors(tmp_path, stream, label):
    syntax, encode_frame = STREAMS[stream]
    pixels = make_tissue()[:200, :256]
    save_datasets(tmp_path, make_encoded_dataset(pixels, 0.25, encode_frame, syntax, label))
    assert measure_difference(read_base_level(tmp_path), pixels) < JPEG_LOSS


def test_read_region_rgb_jpeg_with_jfif_marker_returns_rgb(tmp_path):
    def encode_frame(tile):
        return encode_with_pillow(tile, format="JPEG")[:20] + encode_unmarked_jpeg(tile, keep_rgb=True)[2:]

    assert (
        measure_difference(
            read_base_level(
                save_datasets(tmp_path, make_encoded_dataset(make_tissue(), 0.25, encode_frame, JPEG, "RGB"))
            ),
            make_tissue(),
        )
        < JPEG_LOSS
    )


@pytest.mark.parametrize("label", ["RGB", "YBR_FULL_422", "YBR_ICT"])
def test_read_region_subsampled_jpeg_2000_is_converted_once(tmp_path, label):
    # From opj_compress: 16 × 16 pixels of YCbCr (150, 145, 163), 4:2:2, with no component transform.
    frame = bytes.fromhex(
        "ff4fff51002f000000000010000000100000000000000000000000100000001000000000000000000003070101070201"
        "070201ff52000c00000001000004040001ff5c00044040ff640005000178ff90000a0000000000450001ff93c3e72014"
        "005caff49d232400000000018484bfc3e71c14005caf2e61d6e00000000c2425c7d42014005caf2e61d6e00000000c24"
        "25ff7fffd9"
    )
    dataset = make_tiled_dataset(make_tissue()[:16, :16], tile_size=16, PhotometricInterpretation=label)
    assert (
        read_base_level(save_datasets(tmp_path, replace_frames(dataset, [frame], uid.JPEG2000)))
        == (199, 119, 180)
    ).all()


def test_read_region_mixed_color_spaces_returns_correct_colors(tmp_path):
    copied = make_encoded_dataset(
        make_tissue(), 0.25, partial(encode_unmarked_jpeg, keep_rgb=True), JPEG, "YBR_FULL_422"
    )
    frames = list_frames(copied)
    frames[::2] = list_frames(make_tiled_dataset(make_tissue(), syntax=JPEG))[::2]
    assert (
        measure_difference(
            read_base_level(save_datasets(tmp_path, replace_frames(copied, frames))), make_tissue()
        )
        < JPEG_LOSS
    )


def test_read_region_ambiguous_color_space_raises(tmp_path):
    ambiguous_pixels = np.full((TILE, TILE, 3), (120, 142, 150), np.uint8)
    encode_frame = partial(encode_with_pillow, format="JPEG", quality=100, keep_rgb=True)
    with pytest.raises(AmbiguousSlideError, match="YBR_FULL"):
        read_base_level(
            save_datasets(
                tmp_path, make_encoded_dataset(ambiguous_pixels, 0.25, encode_frame, JPEG, "YBR_FULL")
            )
        )


def test_read_region_uncompressed_ycbcr_is_converted(tmp_path):
    def encode_subsampled(tile):
        pairs = to_ycbcr(tile).reshape(-1, 6)
        return pairs[:, [0, 3, 1, 2]].tobytes()

    full = make_encoded_dataset(make_tissue(), 0.25, lambda tile: to_ycbcr(tile).tobytes(), RAW, "YBR_FULL")
    assert measure_difference(read_base_level(save_datasets(tmp_path / "full", full)), make_tissue()) < 2
    half = make_encoded_dataset(make_tissue(), 0.25, encode_subsampled, RAW, "YBR_FULL_422")
    assert (
        measure_difference(read_base_level(save_datasets(tmp_path / "half", half)), make_tissue()) < JPEG_LOSS
    )
